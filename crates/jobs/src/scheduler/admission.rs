//! The checks before a job is stored: the caller's rights, its dependencies in `after`, and size
//! limits.

use std::collections::BTreeMap;

use allot_sdk::{Grant, Invalid, Refusal, RefusalKind, TokenKind, limits};
use prost::Message;

use super::job::Job;
use super::{Scheduler, framework_of};
use crate::spec::{FAILED_INDICES, Spec};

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
    pub(super) fn check_after(&self, spec: &Spec) -> Result<(), Invalid> {
        let name = &spec.message.name;
        let after = &spec.message.after;
        let known = self
            .jobs
            .get(name)
            .filter(|it| it.state.has_started)
            .map(|it| &it.spec().message.after);
        for other in after.iter().filter(|it| known.is_none_or(|known| !known.contains(it))) {
            let Some(entry) = self.directory.get(other) else {
                return Err(Invalid::in_field(
                    "after",
                    self.directory.describe_absence(other, "run it first"),
                ));
            };
            if entry.is_cron {
                return Err(Invalid::in_field(
                    "after",
                    format!("{other} is a cron job, which never ends"),
                ));
            }
        }
        // Search for a cycle. This maps each reachable job to the job from which it was reached.
        let mut reached: BTreeMap<_, _> =
            after.iter().map(|it| (it.clone(), name.clone())).collect();
        let mut frontier = after.clone();
        while let Some(from) = frontier.pop() {
            let Some(entry) = self.directory.get(&from) else { continue };
            for next in &*entry.after {
                if next == name {
                    let back = std::iter::successors(Some(&from), |it| reached.get(*it));
                    let mut cycle: Vec<_> = back.map(String::as_str).collect();
                    cycle.reverse();
                    return Err(Invalid::in_field(
                        "after",
                        format!(
                            "{} -> {name} is a cycle; take {:?} out",
                            cycle.join(" -> "),
                            cycle[1]
                        ),
                    ));
                }
                if !reached.contains_key(next) {
                    reached.insert(next.clone(), from.clone());
                    frontier.push(next.clone());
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
    match &spec.task.command.user {
        Some(user) if !grant.task_users.contains(user) => {
            let hint =
                spec.task.image.as_ref().map(|_| "; for a user of the image, use image_user");
            deny("user", format!("may not run tasks as {user:?}{}", hint.unwrap_or_default()))
        }
        _ => Ok(()),
    }
}

impl Job {
    /// An estimate, with space for as many failed indices as the job may have.
    pub(super) fn stored_bytes(&self) -> usize {
        let failures = self
            .spec()
            .batch()
            .map_or(0, |it| it.max_failed.min(self.state.count).min(FAILED_INDICES));
        let specs = self.revisions.values().map(|it| it.spec.message.encoded_len());
        specs.sum::<usize>() + 1024 + 4 * failures as usize
    }
}
