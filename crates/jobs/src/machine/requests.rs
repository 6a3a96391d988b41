//! What people ask for. A request is tried on a copy of its job, so one that is refused changes
//! nothing, and a plan is the same request without the last step.

use std::collections::{BTreeMap, BTreeSet};

use allot_sdk::api::change_job_request::Change;
use allot_sdk::api::job_plan::Difference;
use allot_sdk::{Grant, Indices, Invalid, Refusal, RefusalKind, Time, TokenKind, api, suggestion};
use prost::Message;

use super::job::{Job, Place, Revision, State, Update};
use super::{Effects, Machine, Owner};
use crate::spec::{FAILED_INDICES, Kind, Spec, flaw};

const OWNERS: usize = 1000;
/// Of one owner. Each has up to four notes, and the rest of the notes' room is for retries.
const JOBS: usize = 1000;
const BYTES: usize = 8 << 20;

/// What a job would need of the cluster, and what it has there.
pub struct Footprint {
    pub spec: Spec,
    pub places: Vec<Place>,
}

fn refuse<T>(kind: RefusalKind, message: String) -> Result<T, Refusal> {
    Err(Refusal::new(kind, message))
}

impl Machine {
    pub(super) fn named(&self, name: &str) -> Result<&Job, Refusal> {
        self.jobs
            .get(name)
            .ok_or_else(|| Refusal::new(RefusalKind::NotFound, self.no_such_job(name)))
    }

    fn no_such_job(&self, name: &str) -> String {
        let hint = suggestion(name, self.jobs.keys().map(String::as_str));
        format!(
            "there is no job named {:?}; {}",
            &name[..name.floor_char_boundary(80)],
            hint.unwrap_or("see `allot job list`".into())
        )
    }

    fn owned(&self, grant: Option<&Grant>, name: &str) -> Result<&Job, Refusal> {
        let job = self.named(name)?;
        match grant.filter(|it| !it.rules_over(job.owner.as_ref())) {
            Some(it) => refuse(
                RefusalKind::Denied,
                format!("job {name} belongs to another principal than {}", it.principal),
            ),
            None if job.state.is_removed => refuse(
                RefusalKind::Conflict,
                format!(
                    "job {name} is being removed; wait for its tasks to end, or if their agent is dead, run `allot agent gone`"
                ),
            ),
            None => Ok(job),
        }
    }

    pub fn plan(
        &self,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<(api::JobPlan, Footprint), Refusal> {
        let (plan, job) = self.try_run(grant, request)?;
        let places = job.tasks.values().filter_map(|it| it.place.clone()).collect();
        Ok((plan, Footprint { spec: job.spec().clone(), places }))
    }

    pub fn run(
        &mut self,
        now: Time,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<(api::JobPlan, Effects), Refusal> {
        let (plan, job) = self.try_run(grant, request)?;
        Ok((plan, self.commit(now, job)))
    }

    fn commit(&mut self, now: Time, mut job: Job) -> Effects {
        if job.stored.0.as_ref() != Some(&job.state) {
            job.state.changed_at = now;
        }
        let effects = job.store().into_iter().map(|effect| (job.owner.clone(), effect)).collect();
        self.stale.insert(job.name.clone());
        self.jobs.insert(job.name.clone(), job);
        effects
    }

    fn try_run(
        &self,
        grant: Option<&Grant>,
        request: api::RunJobRequest,
    ) -> Result<(api::JobPlan, Job), Refusal> {
        let mut message = request.spec.unwrap_or_default();
        let old = self
            .jobs
            .contains_key(&message.name)
            .then(|| self.owned(grant, &message.name))
            .transpose()?;
        if message.role.is_empty() {
            message.role = match (old, grant) {
                (Some(old), _) => old.spec().role.to_string(),
                (_, Some(it)) => it.default_role()?.to_string(),
                _ => Some(request.default_role)
                    .filter(|it| !it.is_empty())
                    .unwrap_or("default".into()),
            };
        }
        let command = message.task.as_mut().and_then(|it| it.command.as_mut());
        if let Some((command, grant)) = command.zip(grant) {
            // An admin who runs another's file must not change whom its tasks run as.
            let usual = match old.filter(|it| it.owner.as_ref() != Some(&grant.principal)) {
                Some(old) => old.spec().task.command.user.as_ref(),
                None => grant.task_users.first(),
            };
            command.user = command.user.take().or(usual.cloned());
        }
        let spec = Spec::read(message)?;
        check_rights(grant, &spec)?;
        self.check_after(&spec)?;
        let (count, mut plan) =
            (spec.message.count, api::JobPlan { is_new: old.is_none(), ..Default::default() });
        let job = match old {
            None => {
                let state = State { count, revision: 1, revisions_made: 1, ..State::default() };
                let owner = grant.map(|it| it.principal.clone());
                Job::new(
                    owner,
                    spec.message.name.clone(),
                    [(1, Revision::new(spec, 1))].into(),
                    state,
                )
            }
            Some(old) if old.spec().kind_name() != spec.kind_name() => {
                let why = format!(
                    "{} is a {} job; remove it first, or choose another name",
                    old.name,
                    old.spec().kind_name()
                );
                return Err(flaw("kind", why).into());
            }
            Some(old) => {
                plan.differences = spec.differences(old.spec());
                let mut job = old.clone();
                if !plan.differences.is_empty() {
                    job.revise(spec, false);
                }
                if count != old.state.count {
                    let (before, after) = (old.state.count.to_string(), count.to_string());
                    plan.differences.push(Difference { key: "count".into(), before, after });
                }
                job.set_count(count);
                job.resume();
                job
            }
        };
        self.check_size(&job)?;
        job.count_changes(old, &mut plan);
        Ok((plan, job))
    }

    pub fn change(
        &mut self,
        now: Time,
        grant: Option<&Grant>,
        name: &str,
        change: Change,
    ) -> Result<Effects, Refusal> {
        let mut job = self.owned(grant, name)?.clone();
        let conflict = |why: &str| refuse(RefusalKind::Conflict, format!("job {name} {why}"));
        let has_succeeded = matches!(job.spec().kind, Kind::Batch(_)) && job.is_ready(now);
        match change {
            Change::Restart(_) | Change::Rollback(_) if has_succeeded => {
                return conflict(
                    "has succeeded, and finished work never runs again; remove it and run it anew",
                );
            }
            Change::Scale(count) => {
                job.spec().check_count(count)?;
                job.state.update.iter_mut().for_each(|it| it.from_count = count);
                job.set_count(count);
            }
            Change::Restart(_) => match job.spec().kind.clone() {
                Kind::Service(_) if job.state.is_stopped => job.resume(),
                Kind::Service(_) => job.revise(job.spec().clone(), true),
                Kind::Batch(_) => {
                    job.state.runs.last_mut().into_iter().for_each(|it| it.resume(true));
                    job.resume();
                }
                Kind::Cron(cron) => {
                    job.resume();
                    let skipped = job.state.skipped_runs;
                    job.run_is_due(now, cron.overlap);
                    if job.state.skipped_runs != skipped {
                        return conflict("has a run going, and its overlap allows no other now");
                    }
                }
            },
            Change::Rollback(_) if job.state.update.is_some() => {
                job.roll_back("it was asked for".into())
            }
            Change::Rollback(_) => {
                let Some(previous) = job.state.previous else {
                    return conflict("has no earlier description");
                };
                let spec = job.revisions[&previous].spec.clone();
                self.check_after(&spec)?;
                job.revise(spec, false);
            }
            Change::Stop(_) => {
                job.roll_back("the job was stopped during the update".into());
                job.state.is_stopped = true;
            }
            Change::Remove(_) => {
                let awaits = |it: &&Job| {
                    !it.state.has_started && it.spec().message.after.contains(&job.name)
                };
                if let Some(other) = self
                    .jobs
                    .values()
                    .find(|it| awaits(it) && it.owner == job.owner && !it.state.is_removed)
                {
                    return conflict(&format!("is awaited by {}; remove that first", other.name));
                }
                (job.state.is_stopped, job.state.is_removed) = (true, true);
            }
        }
        if !job.state.is_stopped {
            check_rights(grant, job.spec())?;
            self.check_size(&job)?;
        }
        Ok(self.commit(now, job))
    }

    fn check_after(&self, spec: &Spec) -> Result<(), Invalid> {
        let (name, after) = (&spec.message.name, &spec.message.after);
        let known = self
            .jobs
            .get(name)
            .filter(|it| it.state.has_started)
            .map(|it| &it.spec().message.after);
        for other in after.iter().filter(|it| known.is_none_or(|known| !known.contains(it))) {
            let Some(job) = self.jobs.get(other) else {
                return Err(flaw(
                    "after",
                    self.no_such_job(other).replace("see `allot job list`", "run it first"),
                ));
            };
            if matches!(job.spec().kind, Kind::Cron(_)) {
                return Err(flaw("after", format!("{other} is a cron job, which never ends")));
            }
        }
        // Each job that can be reached, and the one from which it was.
        let mut reached: BTreeMap<_, _> = after.iter().map(|it| (it, name)).collect();
        let mut frontier: Vec<_> = after.iter().collect();
        while let Some(from) = frontier.pop() {
            for next in self.jobs.get(from).into_iter().flat_map(|it| &it.spec().message.after) {
                if next == name {
                    let back = std::iter::successors(Some(from), |it| reached.get(it).copied());
                    let mut cycle: Vec<_> = back.map(String::as_str).collect();
                    cycle.reverse();
                    return Err(flaw(
                        "after",
                        format!(
                            "{} -> {name} is a cycle; take {:?} out",
                            cycle.join(" -> "),
                            cycle[1]
                        ),
                    ));
                }
                if !reached.contains_key(next) {
                    reached.insert(next, from);
                    frontier.push(next);
                }
            }
        }
        Ok(())
    }

    fn check_size(&self, job: &Job) -> Result<(), Invalid> {
        let owners: BTreeSet<&Owner> =
            self.jobs.values().chain([job]).map(|it| &it.owner).collect();
        Invalid::unless_within("principals with jobs", owners.len(), OWNERS)?;
        let others = self.jobs.values().filter(|it| it.owner == job.owner && it.name != job.name);
        let sizes: Vec<_> = others.chain([job]).map(Job::stored_bytes).collect();
        let remedy = |why| Invalid::new(format!("{why}; remove jobs that are done"));
        Invalid::unless_within("jobs of one owner", sizes.len(), JOBS).map_err(remedy)?;
        Invalid::unless_within("bytes in the jobs of one owner", sizes.iter().sum(), BYTES)
            .map_err(remedy)
    }
}

/// The owner's framework has an admin's rights, so what a token may start is decided here.
fn check_rights(grant: Option<&Grant>, spec: &Spec) -> Result<(), Refusal> {
    let Some(grant) = grant.filter(|it| it.kind != TokenKind::Admin) else { return Ok(()) };
    let (principal, role) = (&grant.principal, &spec.role);
    match &spec.task.command.user {
        _ if !grant.allows_role(role) => refuse(
            RefusalKind::Denied,
            format!("role: the token of {principal} is not for the role {role}"),
        ),
        Some(user) if !grant.task_users.contains(user) => refuse(
            RefusalKind::Denied,
            format!("user: the token of {principal} may not run tasks as {user:?}"),
        ),
        _ => Ok(()),
    }
}

impl Job {
    /// With room for a record of as many failures as it may have.
    fn stored_bytes(&self) -> usize {
        let failures = self
            .spec()
            .batch()
            .map_or(0, |it| it.max_failed.min(self.state.count).min(FAILED_INDICES));
        let specs = self.revisions.values().map(|it| it.spec.message.encoded_len());
        specs.sum::<usize>() + 1024 + 4 * failures as usize
    }

    /// Makes `spec` the description. Its tasks replace the present ones if they differ, or `always`.
    fn revise(&mut self, spec: Spec, always: bool) {
        let (old, old_generation) = (self.state.revision, self.target().generation);
        let stable = self.state.update.as_ref().map_or(old, |it| it.from);
        let alike = [old, stable]
            .map(|it| &self.revisions[&it])
            .into_iter()
            .find(|it| !always && it.spec.has_same_tasks(&spec));
        let is_new_work = !spec.has_same_work(self.spec());
        self.state.revisions_made += 1;
        let (number, is_service) = (self.state.revisions_made, spec.service().is_some());
        let generation = alike.map_or(number, |it| it.generation);
        self.revisions.insert(number, Revision::new(spec, generation));
        (self.state.revision, self.state.rolled_back, self.state.next_run) = (number, None, None);
        if is_service && self.is_active() && generation != self.revisions[&stable].generation {
            let fresh = Update {
                from: old,
                from_count: self.state.count,
                claimed: Indices::default(),
                failures: 0,
            };
            let update = self.state.update.get_or_insert(fresh);
            if generation != old_generation {
                (update.failures, self.batch_since) = (0, None);
                self.setbacks.clear();
            }
            return;
        }
        if self.state.update.take().is_none() && !always {
            self.state.previous = Some(old);
        }
        if matches!(self.spec().kind, Kind::Batch(_)) {
            match self.state.runs.last_mut() {
                Some(run) if !run.has_succeeded() => run.resume(generation != old_generation),
                // It waits for the jobs in `after` again.
                Some(_) if is_new_work => {
                    (self.state.run_is_queued, self.state.has_started) = (true, false)
                }
                _ => {}
            }
        }
    }

    fn set_count(&mut self, count: u64) {
        self.state.count = count;
        if matches!(self.spec().kind, Kind::Batch(_))
            && !self.state.run_is_queued
            && let Some(run) = self.state.runs.last_mut().filter(|it| it.count != count)
        {
            run.count = count;
            run.resume(false);
        }
    }

    fn resume(&mut self) {
        if std::mem::take(&mut self.state.is_stopped) && matches!(self.spec().kind, Kind::Batch(_))
        {
            self.state.runs.last_mut().into_iter().for_each(|it| it.resume(false));
        }
    }

    fn count_changes(&self, old: Option<&Job>, plan: &mut api::JobPlan) {
        let unfinished = |job: &Job| match (&job.spec().kind, job.latest_run()) {
            _ if job.state.is_stopped => 0,
            (Kind::Batch(_), Some(run)) => {
                run.ended.gaps(0..run.count).map(|it| it.end - it.start).sum()
            }
            _ => job.state.count,
        };
        let (before, after) = (old.map_or(0, unfinished), unfinished(self));
        (plan.starts, plan.stops) = (after.saturating_sub(before), before.saturating_sub(after));
        let is_outdated = |it: &&super::job::Live| {
            it.index < after && !it.is_stopping && it.series != self.target().generation
        };
        plan.replaces = self
            .spec()
            .service()
            .map_or(0, |_| self.tasks.values().filter(is_outdated).count() as u64);
        plan.needed = after.min(self.spec().batch().map_or(u64::MAX, |it| it.parallelism));
        plan.revision = self.state.revision;
    }
}
