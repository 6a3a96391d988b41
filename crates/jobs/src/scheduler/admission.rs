//! The checks before a job is stored: the caller's rights, its dependencies in `after`, and size
//! limits.

use std::collections::BTreeMap;

use allot_sdk::{Grant, Invalid, Refusal, RefusalKind, TokenKind, limits};
use prost::Message;

use super::job::Job;
use super::{Scheduler, framework_of};
use crate::directory::JobId;
use crate::spec::{Spec, Step};

/// The most jobs that one owner may have.
pub(super) const JOBS: usize = 1000;
/// The most bytes in one owner's jobs. The rest of the framework's space for notes is for retries
/// and logs.
pub(super) const BYTES: usize = 8 << 20;
/// The notes left for further log segments. Each job has up to four of its own: its state, two
/// specs, and either a third spec or its first log segment. A few more are needed while a spec is
/// replaced.
pub const SPARE_NOTES: usize = limits::NOTES - 4 * JOBS - 6;

impl Scheduler {
    /// The job that `text` stands for in `job`'s `after`: the owner's own, or else the one that it
    /// has stood for before, or else the one that holds the name.
    fn meant_by(&self, job: Option<&Job>, text: &str) -> Option<JobId> {
        let before = job.and_then(|it| it.state.after_owners.get(text));
        match before.filter(|_| !self.jobs.contains_key(text)) {
            Some(owner) => Some(JobId::new(owner, text)),
            None => self.directory.referred_to(&self.owner, text),
        }
    }

    /// Fixes what the plain names in `after` stand for. Returns a remark about those that newly
    /// stand for another owner's job.
    pub(super) fn bind_after(&self, job: &mut Job) -> String {
        let mut others = Vec::new();
        let mut owners = BTreeMap::new();
        for text in job.spec().message.after.iter().filter(|it| !it.contains('/')) {
            let Some(id) = self.meant_by(Some(job), text) else { continue };
            if id.owner != self.owner && !job.state.after_owners.contains_key(text) {
                others.push(format!("you have no job {text}, so it waits for {id}"));
            }
            owners.insert(text.clone(), id.owner);
        }
        job.state.after_owners = owners;
        others.join("; ")
    }

    /// With `is_new_run`, the job is to wait again even for the jobs that it has already waited for.
    pub(super) fn check_after(&self, spec: &Spec, is_new_run: bool) -> Result<(), Invalid> {
        let name = &spec.message.name;
        let own_id = self.id_of(name);
        let refuse = |why: String| Err(Invalid::in_field("after", why));
        let started = self.jobs.get(name).filter(|it| it.state.has_started && !is_new_run);
        let known = started.map_or(&[][..], |it| &it.spec().message.after);
        let mut frontier = Vec::new();
        for text in &spec.message.after {
            let id = self.meant_by(self.jobs.get(name), text);
            match id.as_ref().and_then(|it| self.directory.get(it)) {
                _ if known.contains(text) => {}
                None => return refuse(self.directory.describe_absence(text, "run it first")),
                Some(entry) if entry.is_cron => {
                    return refuse(format!("{text} is a cron job, which never ends"));
                }
                Some(_) => {}
            }
            frontier.extend(id);
        }

        // Search for a cycle. This maps each reachable job to the job from which it was reached.
        let mut reached: BTreeMap<_, _> =
            frontier.iter().map(|it| (it.clone(), own_id.clone())).collect();
        while let Some(from) = frontier.pop() {
            let Some(entry) = self.directory.get(&from) else { continue };
            for next in entry.after.iter().cloned() {
                if next == own_id {
                    let back = std::iter::successors(Some(&from), |it| reached.get(*it));
                    let mut cycle: Vec<_> = back.map(|it| self.shown(it)).collect();
                    cycle.reverse();
                    let path = cycle.join(" -> ");
                    return refuse(format!("{path} -> {name} is a cycle; take {:?} out", cycle[1]));
                }
                if !reached.contains_key(&next) {
                    reached.insert(next.clone(), from.clone());
                    frontier.push(next);
                }
            }
        }
        Ok(())
    }

    pub(super) fn check_size(&self, job: &Job) -> Result<(), Invalid> {
        self.directory.check_owner_limit(&self.owner)?;
        if let Some(over @ 1..) = framework_of(&self.owner).len().checked_sub(limits::NAME_BYTES) {
            let length = self.owner.as_ref().map_or(0, |it| it.as_str().len());
            return Err(Invalid::new(format!(
                "the name of a principal with jobs has at most {} characters, and this one has \
                 {length}; use a token for a principal with a shorter name",
                length - over
            )));
        }
        let others = self.jobs.values().filter(|it| it.name != job.name);
        let sizes: Vec<_> = others.chain([job]).map(Job::stored_bytes).collect();
        let remedy = |why| Invalid::new(format!("{why}; wait for some to end, or remove some"));
        Invalid::unless_within("jobs of one owner", sizes.len(), JOBS).map_err(remedy)?;
        Invalid::unless_within("bytes in the jobs of one owner", sizes.iter().sum(), BYTES)
            .map_err(remedy)
    }
}

/// The owner's framework has an admin's rights, so the master does not check the caller's role and
/// user. That must be done here.
pub(super) fn check_rights(grant: Option<&Grant>, spec: &Spec) -> Result<(), Refusal> {
    let Some(grant) = grant.filter(|it| it.kind != TokenKind::Admin) else { return Ok(()) };
    let deny = |field, why: String| {
        let message = format!("{field}: the token of {} {why}", grant.principal);
        Err(Refusal::new(RefusalKind::Denied, message).about(Some(field)))
    };
    if !grant.allows_role(&spec.role) {
        return deny("role", format!("is not for the role {}", spec.role));
    }
    for (task, _) in spec.tasks() {
        if let Some(user) = task.command.user.as_ref().filter(|it| !grant.task_users.contains(it)) {
            let hint = task.image.as_ref().map(|_| "; for a user of the image, use image_user");
            return deny(
                "user",
                format!("may not run tasks as {user:?}{}", hint.unwrap_or_default()),
            );
        }
    }
    Ok(())
}

impl Job {
    /// An estimate, with space for as many failed indices as the job may have.
    pub(super) fn stored_bytes(&self) -> usize {
        let failures = |(step, size): (&Step, u64)| step.policy.max_failed.min(size);
        let steps = self.spec().steps.iter().filter(|_| self.spec().service().is_none());
        let failures: u64 = steps.zip(self.sizes()).map(failures).sum();
        let specs = self.revisions.values().map(|it| it.spec.message.encoded_len());
        specs.sum::<usize>() + 1024 * self.spec().tasks().count() + 4 * failures as usize
    }
}
