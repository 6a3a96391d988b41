//! Handles revocation notices. A drain moves a service's instances. For any other revocation of an
//! instance, the owner's batch tasks on the same agent are offered instead.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use allot_sdk::{Quantities, RevocationId, TaskId, Time};

use super::job::{Job, LiveTask, Phase, TaskName};
use super::{Effect, Effects, Scheduler};

impl Scheduler {
    pub(super) fn on_revocation(
        &mut self,
        id: &RevocationId,
        named: &[TaskId],
        protected: &[TaskId],
        is_drain: bool,
        signal_at: Option<Time>,
    ) -> Effects {
        for id in named {
            if let Some(job) = TaskName::parse(id).and_then(|it| self.jobs.get_mut(it.job)) {
                job.on_launch(id);
            }
        }
        let named: BTreeSet<_> = named.iter().collect();
        for job in self.jobs.values_mut().filter(|it| it.spec().service().is_some()) {
            for (task_id, task) in &mut job.tasks {
                match signal_at.filter(|_| named.contains(task_id)) {
                    Some(at) => task.signals_at.insert(id.clone(), at),
                    None => task.signals_at.remove(id),
                };
                let is_drained = is_drain && named.contains(task_id);
                if is_drained != (task.drain.as_ref() == Some(id)) {
                    task.drain = is_drained.then(|| id.clone());
                    self.dirty.insert(job.name.clone());
                }
            }
        }
        if is_drain {
            return Vec::new();
        }
        self.offer_substitutes(id, &named, protected)
    }

    /// Offers batch tasks in place of each named instance for which there are enough of them.
    fn offer_substitutes(
        &mut self,
        id: &RevocationId,
        named: &BTreeSet<&TaskId>,
        protected: &[TaskId],
    ) -> Effects {
        let own = self.jobs.values();
        let all: Vec<(&Job, &TaskId, &LiveTask)> =
            own.flat_map(|job| job.tasks.iter().map(move |(id, it)| (job, id, it))).collect();
        let is_service = |job: &Job| job.spec().service().is_some();
        let (named, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|it| named.contains(it.1));
        let (services, mut given): (Vec<_>, Vec<_>) =
            named.into_iter().partition(|it| is_service(it.0));
        let Some(agent) = services.iter().find_map(|it| Some(&it.2.placement.as_ref()?.agent))
        else {
            return Vec::new();
        };
        // The master answers a substitution with another notice of the same id, which must not be
        // answered again. An agent has one revocation at a time.
        if self.answered.insert(agent.clone(), id.clone()).as_ref() == Some(id) {
            return Vec::new();
        }

        let amounts = |task: &LiveTask| {
            task.placement.as_ref().map(|it| it.resources.amounts().clone()).unwrap_or_default()
        };
        let protected: BTreeSet<_> = protected.iter().collect();
        let mut spare = others;
        spare.retain(|(job, id, task)| {
            let is_on_agent = task.placement.as_ref().is_some_and(|it| it.agent == *agent);
            let is_running = task.phase == Phase::Running && !task.is_stopping;
            is_on_agent && is_running && !is_service(job) && !protected.contains(id)
        });
        // Tasks are given up from the end: the lowest priority first, and then the youngest.
        spare.sort_by_key(|(job, _, it)| {
            (Reverse(job.spec().step(&it.step).map(|it| it.priority)), it.healthy_since)
        });
        let mut freed = Quantities::default();
        let mut is_any_spared = false;
        for &service in &services {
            // Ports are ignored. The waiting task probably does not need them, and the master
            // checks that.
            let needed = amounts(service.2)
                .map(|name, amount| if name.as_str() == "ports" { 0 } else { amount });
            let mut trial = freed.clone();
            let mut taken = 0;
            for (_, _, task) in spare.iter().rev() {
                if needed.fits_within(&trial) {
                    break;
                }
                trial += &amounts(task);
                taken += 1;
            }
            if needed.fits_within(&trial) {
                given.extend(spare.split_off(spare.len() - taken));
                freed = trial.beyond(&needed);
                is_any_spared = true;
            } else {
                given.push(service);
            }
        }
        let tasks = given.into_iter().map(|(_, id, _)| id.clone()).collect();
        is_any_spared.then(|| Effect::Substitute(id.clone(), tasks)).into_iter().collect()
    }
}
