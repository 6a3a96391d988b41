//! How a simulated framework answers an offer.

use std::cmp::Reverse;

use allot_model::scheduler::{Accept, Call, Launch, Offer};
use allot_model::{Command, OfferId, Resources, TaskKind, TaskSpec, limits};

use super::backlog::{Job, class_of};
use super::frameworks::{Attempt, executors_key, task_id};
use super::{World, fit};
use crate::scenario::Behaviour;

impl<'a> World<'a> {
    pub(super) fn use_hoard(&mut self, framework: usize) {
        for offer in self.frameworks[framework].offers.keys().copied().collect::<Vec<_>>() {
            self.answer(framework, offer);
        }
    }

    pub(super) fn answer(&mut self, framework: usize, id: OfferId) {
        let it = &mut self.frameworks[framework];
        let (spec, Some(offer)) = (it.spec, it.offers.remove(&id)) else { return };
        let jobs = if offer.open {
            self.fill(framework, &offer)
        } else {
            self.fill_slots(framework, &offer)
        };
        if jobs.is_empty() && spec.behaviour == Behaviour::Hoards {
            self.frameworks[framework].offers.insert(id, offer);
        } else if jobs.is_empty() {
            self.call(framework, Call::Decline { offer: id, refuse: spec.refuse });
        } else {
            let launches = jobs.iter().map(|&job| self.launch(framework, &offer, job)).collect();
            self.call(framework, Call::Accept(Accept { offer: id, launches }));
            for job in jobs.into_iter().flatten() {
                self.retire(framework, job.class);
            }
            self.update_demand(framework);
        }
    }

    /// Withdraws an empty class's demand, so that an undeclared class can be declared.
    fn retire(&mut self, framework: usize, class: usize) {
        let backlog = &mut self.frameworks[framework].backlog;
        if let Some(Some(next)) = backlog.retire(class) {
            // If the launch is dropped, the master still has the demand.
            let it = &backlog.classes[class];
            let none = allot_model::Demand::new(it.key.clone(), it.shape.clone(), 0);
            self.call(framework, Call::Declare(none));
            self.declare(framework, next);
        }
    }

    /// `None` stands for an executor.
    fn fill_slots(&mut self, framework: usize, offer: &Offer) -> Vec<Option<Job<'a>>> {
        let backlog = &mut self.frameworks[framework].backlog;
        let slots = offer.slots.iter().flat_map(|(key, slots)| (0..*slots).map(|_| class_of(key)));
        let jobs = slots.filter_map(|class| match class {
            Some(class) => backlog.take(class).map(Some),
            None => Some(None),
        });
        jobs.take(limits::TASKS_PER_CALL).collect()
    }

    /// Fills an open offer: highest priority first, then oldest, until no task fits.
    fn fill(&mut self, framework: usize, offer: &Offer) -> Vec<Option<Job<'a>>> {
        let it = &mut self.frameworks[framework];
        let attribute = |name: &str| match name {
            "hostname" => Some(offer.hostname.to_string()),
            _ => offer.attributes.get(name).map(String::from),
        };
        let (mut left, mut jobs) = (offer.resources.clone(), Vec::new());
        let is_allowed = fit::allows(it.spec, attribute);
        while is_allowed && jobs.len() < limits::TASKS_PER_CALL {
            let fitting = it.backlog.active.iter().filter_map(|&number| {
                let class = &it.backlog.classes[number];
                let mut needs = class.shape.clone();
                needs += &Resources::from(offer.overhead.clone());
                let order =
                    (Reverse(class.priority), class.queue.front()?.since, Reverse(class.waiting));
                Some((order, number, left.pick(&needs)?))
            });
            let Some((_, class, taken)) = fitting.min_by_key(|it| it.0) else { break };
            left -= &taken;
            jobs.push(it.backlog.take(class));
        }
        jobs
    }

    fn launch(&mut self, framework: usize, offer: &Offer, job: Option<Job<'a>>) -> Launch {
        self.launches += 1;
        self.attempts.insert(self.launches, Attempt { job, launched_at: self.now });
        let it = &mut self.frameworks[framework];
        let mut task =
            TaskSpec::new(task_id(self.launches), Resources::default(), Command::default());
        task.grace = it.spec.stop_time;
        task.checkpoints = it.spec.checkpoints;
        let demand = match (job, &it.spec.behaviour) {
            (Some(job), behaviour) => {
                let class = &it.backlog.classes[job.class];
                task.resources = class.shape.clone();
                it.running += 1;
                self.meter.running += 1;
                self.meter.count_waiting(class.shape, 1, false);
                if let (Behaviour::Spark { .. }, Some(executor)) =
                    (behaviour, offer.executors.first())
                {
                    task.kind =
                        TaskKind::InExecutor { executor: executor.clone(), data: [].into() };
                }
                (!offer.open).then(|| class.key.clone())
            }
            (None, behaviour) => {
                if let Behaviour::Spark { executor, .. } = behaviour {
                    (task.resources, task.kind) = (executor.clone(), TaskKind::Executor);
                }
                it.executors.insert(task.id.clone());
                Some(executors_key())
            }
        };
        if task.executor().is_none() {
            task.command.argv.push("work".into());
        }
        Launch { task, demand }
    }
}
