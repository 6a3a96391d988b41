//! A framework's waiting tasks: a queue for each shape and priority, which is one demand.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use allot_model::{DemandKey, Resources, Time, limits};

use super::arrivals::Durations;

/// One demand is kept for executors.
const DEMANDS: usize = limits::DEMANDS_PER_FRAMEWORK - 1;

/// A task that has been taken from its queue.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub name: &'a str,
    pub class: usize,
    pub since: Time,
    pub duration: Duration,
}

pub struct Batch<'a> {
    pub name: &'a str,
    pub since: Time,
    pub count: u64,
    pub durations: Durations,
}

pub struct Class<'a> {
    pub key: DemandKey,
    pub shape: &'a Resources,
    pub priority: i32,
    /// Why no agent could ever run such a task, if that is so.
    pub never_fits: Option<String>,
    pub queue: VecDeque<Batch<'a>>,
    pub waiting: u64,
}

#[derive(Default)]
pub struct Backlog<'a> {
    pub classes: Vec<Class<'a>>,
    by_kind: HashMap<(&'a Resources, i32), usize>,
    /// The classes with waiting tasks that are declared to the master, up to its limit on demands.
    pub active: BTreeSet<usize>,
    /// The classes with waiting tasks that are over that limit.
    undeclared: VecDeque<usize>,
    pub waiting: u64,
}

pub fn class_of(key: &DemandKey) -> Option<usize> {
    key.as_str().strip_prefix("shape-")?.parse().ok()
}

impl<'a> Backlog<'a> {
    pub fn class(
        &mut self,
        shape: &'a Resources,
        priority: i32,
        never_fits: impl FnOnce() -> Option<String>,
    ) -> usize {
        *self.by_kind.entry((shape, priority)).or_insert_with(|| {
            let key = format!("shape-{}", self.classes.len()).parse().expect("a valid key");
            let (never_fits, queue) = (never_fits(), VecDeque::new());
            self.classes.push(Class { key, shape, priority, never_fits, queue, waiting: 0 });
            self.classes.len() - 1
        })
    }

    /// Keeps the queue in order of time.
    pub fn add(&mut self, class: usize, batch: Batch<'a>) {
        let it = &mut self.classes[class];
        if it.waiting == 0 && !self.active.contains(&class) {
            if self.active.len() < DEMANDS {
                self.active.insert(class);
            } else {
                self.undeclared.push_back(class);
            }
        }
        it.waiting += batch.count;
        self.waiting += batch.count;
        it.queue.insert(it.queue.partition_point(|it| it.since <= batch.since), batch);
    }

    pub fn take(&mut self, class: usize) -> Option<Job<'a>> {
        let it = &mut self.classes[class];
        let batch = it.queue.front_mut()?;
        let duration = batch.durations.take_next();
        let job = Job { name: batch.name, class, since: batch.since, duration };
        batch.count -= 1;
        if batch.count == 0 {
            it.queue.pop_front();
        }
        it.waiting -= 1;
        self.waiting -= 1;
        Some(job)
    }

    /// Deactivates the class if it is empty, and then returns the class that replaces it, if any.
    pub fn retire(&mut self, class: usize) -> Option<Option<usize>> {
        (self.classes[class].waiting == 0 && self.active.remove(&class))
            .then(|| self.undeclared.pop_front().inspect(|&next| _ = self.active.insert(next)))
    }
}
