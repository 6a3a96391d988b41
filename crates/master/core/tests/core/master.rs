//! The core with a disk and a clock of the test's own, checked after every input.

use std::collections::{BTreeMap, VecDeque};

use allot_core::views::PageRequest;
use allot_core::{Core, Effects, Input, Message, Placement, Settings};
use allot_model::agent::Order;
use allot_model::records::{Change, Record, RecordKey};
use allot_model::scheduler::{Event, Verdict};
use allot_model::{Epoch, Time};

pub struct Master {
    pub core: Core,
    pub settings: Settings,
    pub epoch: Epoch,
    pub now: Time,
    /// Changes since the first start.
    pub writes: u64,
    pub placements: Vec<Placement>,
    disk: BTreeMap<RecordKey, Record>,
    backup: BTreeMap<RecordKey, Record>,
    /// The changes of each input that are not yet on disk.
    unsynced: VecDeque<Vec<Change>>,
    committed: u64,
}

impl Master {
    pub fn new(settings: Settings) -> Self {
        let (epoch, now) = (Epoch(1), Time::default());
        let core =
            Core::recover(settings.clone(), "c".parse().unwrap(), epoch, now, vec![]).unwrap();
        let (placements, disk, backup, unsynced) = Default::default();
        Self {
            core,
            settings,
            epoch,
            now,
            writes: 0,
            placements,
            disk,
            backup,
            unsynced,
            committed: 0,
        }
    }

    pub fn age(&self) -> std::time::Duration {
        self.now.since(Time::default())
    }

    pub fn handle(&mut self, input: Input) -> Vec<Message> {
        let is_tick = matches!(input, Input::Tick);
        let mut effects = Effects::default();
        self.core.handle(self.now, input, &mut effects);
        self.core.check_invariants().unwrap();
        if is_tick {
            self.core.check_nothing_is_left_free().unwrap();
        }
        self.placements.append(&mut effects.placements);
        if !effects.changes.is_empty() {
            self.writes += effects.changes.len() as u64;
            self.unsynced.push_back(effects.changes);
        }
        effects.messages.iter().for_each(|message| self.check_durable(message));
        effects.messages
    }

    /// Nobody is told of anything that a crash could still undo.
    fn check_durable(&self, message: &Message) {
        let is_stored =
            |key| assert!(self.disk.contains_key(&key), "{message:?} came before its record");
        match message {
            Message::Agent(_, Order::Launch(launch)) => {
                is_stored(RecordKey::Task(launch.task.id.clone()))
            }
            Message::Scheduler(_, Event::Subscribed(s)) => {
                is_stored(RecordKey::Framework(s.framework.clone()))
            }
            Message::Scheduler(_, Event::Launched { results, .. }) => (results.iter())
                .filter(|result| result.verdict == Verdict::Accepted)
                .for_each(|result| is_stored(RecordKey::Task(result.task.clone()))),
            Message::Scheduler(_, Event::Update(status)) => {
                let stored = self.disk.get(&RecordKey::Progress(status.task.clone()));
                assert!(
                    matches!(stored, Some(Record::Progress(p)) if p.latest.sequence >= status.sequence),
                    "{message:?} came before its record"
                );
            }
            _ => {}
        }
    }

    /// After a tick, each waiting demand has an obstacle on every agent.
    pub fn check_explanations(&self) {
        let agents = self.core.status().agents;
        for brief in self.core.explain(self.now, "").unwrap().demands {
            let framework = brief.framework.as_str();
            let full = self.core.explain_demand(self.now, framework, &brief.demand.key, false);
            let full = full.unwrap();
            assert_eq!((brief.blocked, brief.summary), (full.blocked, full.summary));
        }
        for framework in self.core.list_frameworks(&PageRequest::default()).items {
            for why in self.core.explain(self.now, framework.id.as_str()).unwrap().demands {
                if why.place_in_line != 0 {
                    assert_eq!(
                        why.causes.iter().map(|cause| cause.agents).sum::<u64>(),
                        agents,
                        "{why:?}"
                    );
                    assert!(why.causes.iter().all(|cause| !cause.remedy().is_empty()), "{why:?}");
                }
            }
        }
    }

    /// Makes the changes of one more input durable.
    pub fn sync_one(&mut self) -> Option<Vec<Message>> {
        for change in self.unsynced.pop_front()? {
            self.committed += 1;
            self.store(change);
        }
        Some(self.handle(Input::Committed(self.committed)))
    }

    fn store(&mut self, change: Change) {
        match change {
            Change::Put(record) => self.disk.insert(record.key(), record),
            Change::Delete(key) => self.disk.remove(&key),
        };
    }

    pub fn save(&mut self) {
        self.backup = self.disk.clone();
    }

    /// Puts the backup on the disk, for the next start.
    pub fn restore(&mut self) {
        self.disk = self.backup.clone();
        self.epoch.0 += 1;
        let records: Vec<_> = self.disk.values().cloned().collect();
        allot_core::restoration(&records, self.epoch).into_iter().for_each(|it| self.store(it));
    }

    /// What was not synced is lost.
    pub fn crash(&mut self) {
        self.unsynced.clear();
        self.committed = 0;
        self.epoch.0 += 1;
        let records = self.disk.values().rev().cloned().collect();
        let cluster = "c".parse().unwrap();
        self.core =
            Core::recover(self.settings.clone(), cluster, self.epoch, self.now, records).unwrap();
        self.core.check_invariants().unwrap();
    }
}
