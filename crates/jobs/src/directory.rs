//! The directory of all jobs: what each name stands for, and whether that job is ready.
//!
//! It is the only state that the owners' schedulers share. Its lock is held for one lookup or one
//! page, and never while a scheduler works or waits.
//!
//! Each owner has its own names. The first job to have a name also *holds* it: programs of other
//! owners reach that job by the plain name, and a later job of that name can never take its place.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use allot_sdk::{ErrorCode, Invalid, Refusal, RefusalKind, suggestion};
use parking_lot::Mutex;

use crate::figures::RunFigures;
use crate::scheduler::Owner;

const OWNERS: usize = 1000;
/// To suggest a correction, an unknown name is compared with this many names before and after it.
const NEIGHBOURS: usize = 500;
/// The most jobs that an ambiguous name lists.
const SHOWN: usize = 5;

/// One job in the cluster. It is written `OWNER/NAME`, or `NAME` if it has no owner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId {
    pub name: String,
    pub owner: Owner,
}

impl JobId {
    pub fn new(owner: &Owner, name: &str) -> Self {
        Self { name: name.into(), owner: owner.clone() }
    }

    /// `None` unless the text is `OWNER/NAME`.
    pub fn qualified(text: &str) -> Option<Self> {
        let (owner, name) = text.split_once('/')?;
        Some(Self { name: name.into(), owner: Some(owner.parse().ok()?) })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.owner {
            Some(owner) => write!(f, "{owner}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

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
    pub is_cron: bool,
    pub holds_name: bool,
    pub after: Arc<[JobId]>,
    pub readiness: Readiness,
    pub figures: RunFigures,
}

#[derive(Default)]
pub struct Directory(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    jobs: BTreeMap<JobId, Entry>,
    /// How many jobs each owner has. No count is zero.
    counts: BTreeMap<Owner, usize>,
}

impl Entries {
    fn from(&self, name: &str) -> impl Iterator<Item = (&JobId, &Entry)> {
        self.jobs.range((Included(JobId::new(&None, name)), Unbounded))
    }

    fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a JobId, &'a Entry)> {
        self.from(name).take_while(move |(id, _)| id.name == name)
    }

    fn holder(&self, name: &str) -> Option<JobId> {
        self.named(name).find(|(_, it)| it.holds_name).map(|(id, _)| id.clone())
    }

    /// The job that `text` names beyond doubt: by its owner, as one of `caller`'s, or as one that
    /// has no owner and so no other name.
    fn certain(&self, caller: &Owner, text: &str) -> Option<JobId> {
        let candidates =
            [JobId::qualified(text), Some(JobId::new(caller, text)), Some(JobId::new(&None, text))];
        candidates.into_iter().flatten().find(|id| self.jobs.contains_key(id))
    }
}

fn only_one(text: &str, mut found: Vec<JobId>) -> Result<Option<JobId>, Refusal> {
    if found.len() <= 1 {
        return Ok(found.pop());
    }
    let names = Vec::from_iter(found.iter().map(ToString::to_string)).join(", ");
    let message = format!("{text:?} matches several jobs: {names}");
    Err(Refusal::new(RefusalKind::Conflict, message).with_code(ErrorCode::AmbiguousName))
}

impl Directory {
    pub fn get(&self, id: &JobId) -> Option<Entry> {
        self.0.lock().jobs.get(id).cloned()
    }

    /// Fails if `owner` is new, and the limit on owners has been reached.
    pub fn check_owner_limit(&self, owner: &Owner) -> Result<(), Invalid> {
        let counts = &self.0.lock().counts;
        let added = usize::from(!counts.contains_key(owner));
        Invalid::unless_within("principals with jobs", counts.len() + added, OWNERS)
    }

    /// Adds or replaces an entry. Returns whether it holds its name, which it cannot if another job
    /// does.
    pub fn put(&self, id: JobId, mut entry: Entry) -> bool {
        let entries = &mut *self.0.lock();
        entry.holds_name &= entries.holder(&id.name).is_none_or(|holder| holder == id);
        let holds_name = entry.holds_name;
        let owner = id.owner.clone();
        if entries.jobs.insert(id, entry).is_none() {
            *entries.counts.entry(owner).or_default() += 1;
        }
        holds_name
    }

    pub fn update(&self, id: &JobId, readiness: Readiness, figures: RunFigures) {
        if let Some(entry) = self.0.lock().jobs.get_mut(id) {
            entry.readiness = readiness;
            entry.figures = figures;
        }
    }

    pub fn remove(&self, id: &JobId) {
        let entries = &mut *self.0.lock();
        if entries.jobs.remove(id).is_some() {
            entries.counts.entry(id.owner.clone()).and_modify(|count| *count -= 1);
            if entries.counts.get(&id.owner) == Some(&0) {
                entries.counts.remove(&id.owner);
            }
        }
    }

    pub fn owners(&self) -> Vec<Owner> {
        self.0.lock().counts.keys().cloned().collect()
    }

    /// Up to `size` jobs that come after the one that `token` names, by name and then by owner.
    pub fn page(&self, token: &str, size: usize) -> Vec<(JobId, Entry)> {
        let last = JobId::qualified(token).unwrap_or_else(|| JobId::new(&None, token));
        let entries = self.0.lock();
        let later = entries.jobs.range((Excluded(last), Unbounded));
        later.take(size).map(|(id, it)| (id.clone(), it.clone())).collect()
    }

    /// The job that holds this name.
    pub fn holder(&self, name: &str) -> Option<JobId> {
        self.0.lock().holder(name)
    }

    /// The job that one of `owner`'s programs means by `text`, in `after` or in discovery.
    pub fn referred_to(&self, owner: &Owner, text: &str) -> Option<JobId> {
        let entries = self.0.lock();
        entries.certain(owner, text).or_else(|| entries.holder(text))
    }

    pub fn readiness(&self, id: &JobId) -> Option<Readiness> {
        self.0.lock().jobs.get(id).map(|it| it.readiness)
    }

    /// The job that a person means by this whole name. It is never a guess between two jobs.
    pub fn named(&self, caller: &Owner, text: &str) -> Result<Option<JobId>, Refusal> {
        let entries = self.0.lock();
        match entries.certain(caller, text) {
            Some(id) => Ok(Some(id)),
            None => {
                only_one(text, entries.named(text).take(SHOWN).map(|it| it.0.clone()).collect())
            }
        }
    }

    /// Like `named`, but `text` may also be a unique prefix.
    pub fn matching(&self, caller: &Owner, text: &str) -> Result<JobId, Refusal> {
        if let Some(id) = self.named(caller, text)? {
            return Ok(id);
        }
        let found = (self.0.lock().from(text).map(|it| it.0.clone()))
            .take_while(|id| !text.is_empty() && id.name.starts_with(text))
            .take(SHOWN)
            .collect();
        only_one(text, found)?.ok_or_else(|| self.no_such_job(text))
    }

    pub fn no_such_job(&self, name: &str) -> Refusal {
        Refusal::new(RefusalKind::NotFound, self.describe_absence(name, "see `allot job list`"))
    }

    /// Says that there is no such job, and suggests a similar name. If there is none, it gives
    /// `remedy`.
    pub fn describe_absence(&self, text: &str, remedy: &str) -> String {
        let text = &text[..text.floor_char_boundary(80)];
        let name = text.rsplit('/').next().unwrap_or(text);
        let entries = self.0.lock();
        let namesake = entries.named(name).next().map(|(id, _)| format!("did you mean \"{id}\"?"));
        let before = entries.jobs.range(..JobId::new(&None, name)).rev();
        let near = before.take(NEIGHBOURS).chain(entries.from(name).take(NEIGHBOURS));
        let near: Vec<_> = near.map(|(id, _)| id.name.clone()).collect();
        drop(entries);
        let hint = namesake.or_else(|| suggestion(name, near.iter().map(String::as_str)));
        format!("there is no job named {text:?}; {}", hint.as_deref().unwrap_or(remedy))
    }
}
