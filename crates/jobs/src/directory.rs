//! The directory of all jobs: who owns each name, and whether that job is ready.
//!
//! It is the only state that the owners' schedulers share. Its lock is held for one lookup or one
//! page, and never while a scheduler works or waits.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use allot_sdk::{Invalid, Refusal, RefusalKind, suggestion};
use parking_lot::Mutex;

use crate::scheduler::Owner;

const OWNERS: usize = 1000;
/// To suggest a correction, an unknown name is compared with this many names before and after it.
const NEIGHBOURS: usize = 500;

/// Whether the jobs that list this one in `after` may start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    Pending,
    /// It has failed or is stopped, so it will not become ready unless someone changes it.
    GivenUp,
}

#[derive(Clone)]
pub struct Entry {
    pub owner: Owner,
    pub is_cron: bool,
    pub after: Arc<[String]>,
    pub readiness: Readiness,
}

#[derive(Default)]
pub struct Directory(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_name: BTreeMap<String, Entry>,
    /// How many jobs each owner has. No count is zero.
    counts: BTreeMap<Owner, usize>,
}

impl Directory {
    pub fn get(&self, name: &str) -> Option<Entry> {
        self.0.lock().by_name.get(name).cloned()
    }

    /// Fails if `owner` is new, and the limit on owners has been reached.
    pub fn check_owner_limit(&self, owner: &Owner) -> Result<(), Invalid> {
        let counts = &self.0.lock().counts;
        let added = usize::from(!counts.contains_key(owner));
        Invalid::unless_within("principals with jobs", counts.len() + added, OWNERS)
    }

    /// Adds or replaces an entry. Returns false, and changes nothing, if another owner has the
    /// name.
    pub fn put(&self, name: &str, entry: Entry) -> bool {
        let entries = &mut *self.0.lock();
        match entries.by_name.get_mut(name) {
            Some(old) if old.owner != entry.owner => return false,
            Some(old) => *old = entry,
            None => {
                *entries.counts.entry(entry.owner.clone()).or_default() += 1;
                entries.by_name.insert(name.into(), entry);
            }
        }
        true
    }

    pub fn set_readiness(&self, name: &str, readiness: Readiness) {
        if let Some(entry) = self.0.lock().by_name.get_mut(name) {
            entry.readiness = readiness;
        }
    }

    pub fn remove(&self, name: &str) {
        let entries = &mut *self.0.lock();
        let Some(Entry { owner, .. }) = entries.by_name.remove(name) else { return };
        entries.counts.entry(owner.clone()).and_modify(|count| *count -= 1);
        if entries.counts.get(&owner) == Some(&0) {
            entries.counts.remove(&owner);
        }
    }

    pub fn owners(&self) -> Vec<Owner> {
        self.0.lock().counts.keys().cloned().collect()
    }

    /// Up to `size` jobs whose names come after `token`, in order.
    pub fn page(&self, token: &str, size: usize) -> Vec<(String, Owner)> {
        let entries = self.0.lock();
        let later = entries.by_name.range::<str, _>((Excluded(token), Unbounded));
        later.take(size).map(|(name, it)| (name.clone(), it.owner.clone())).collect()
    }

    pub fn owner_of(&self, name: &str) -> Result<Owner, Refusal> {
        self.get(name).map(|it| it.owner).ok_or_else(|| self.no_such_job(name))
    }

    /// The full name of the job with this name or unique prefix.
    pub fn full_name(&self, text: &str) -> Result<String, Refusal> {
        let names: Vec<_> = (self.0.lock().by_name.range::<str, _>((Included(text), Unbounded)))
            .map(|(name, _)| name.clone())
            .take_while(|name| !text.is_empty() && name.starts_with(text))
            .take(5)
            .collect();
        match &names[..] {
            [] => Err(self.no_such_job(text)),
            [first, _, ..] if first != text => Err(Refusal::new(
                RefusalKind::Conflict,
                format!("{text:?} matches several jobs: {}", names.join(", ")),
            )
            .with_code(allot_sdk::ErrorCode::AmbiguousName)),
            [first, ..] => Ok(first.clone()),
        }
    }

    pub fn no_such_job(&self, name: &str) -> Refusal {
        Refusal::new(RefusalKind::NotFound, self.describe_absence(name, "see `allot job list`"))
    }

    /// Says that there is no such job, and suggests a similar name. If there is none, it gives
    /// `remedy`.
    pub fn describe_absence(&self, name: &str, remedy: &str) -> String {
        let name = &name[..name.floor_char_boundary(80)];
        let entries = self.0.lock();
        let before = entries.by_name.range::<str, _>((Unbounded, Excluded(name))).rev();
        let after = entries.by_name.range::<str, _>((Excluded(name), Unbounded));
        let near = before.take(NEIGHBOURS).chain(after.take(NEIGHBOURS));
        let near: Vec<_> = near.map(|(name, _)| name.clone()).collect();
        drop(entries);
        let hint = suggestion(name, near.iter().map(String::as_str));
        format!("there is no job named {name:?}; {}", hint.as_deref().unwrap_or(remedy))
    }
}
