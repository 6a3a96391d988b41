//! The leader's recorder. It runs on the store's writer thread, and adds pages of entries to the
//! commits that hold their changes.

use std::collections::HashMap;
use std::sync::Arc;

use allot_core::Happening;
use allot_core::views::TaskView;
use allot_model::records::{Change, OWN_FRAMEWORKS, Record};
use allot_model::{Epoch, Time};
use allot_proto::store::ArchiveEntry;
use allot_proto::store::archive_entry::Entry as Kind;
use allot_store::Batch;

use super::entries::{self, NoteChange};
use super::live::{Live, LiveTask};
use super::outbox::Outbox;
use super::restored::Restored;
use super::{Archive, Term};
use crate::engine::Clock;
use crate::extension::Extension;

/// The epoch of the entries that were stored before the cluster had an archive.
const BEFORE_THE_ARCHIVE: Epoch = Epoch(0);

/// What the engine hands to the writer. It is stored all or not at all.
pub(crate) struct Flush {
    pub changes: Vec<Change>,
    pub happenings: Vec<Happening>,
    /// Entries that do not come from the core.
    pub entries: Vec<ArchiveEntry>,
    /// How many changes it counts as, for the core.
    pub count: u64,
    pub time: Time,
}

pub(crate) struct Recorder {
    pub term: Arc<Term>,
    outbox: Outbox,
    restored: Restored,
    epoch: Epoch,
    extensions: Vec<Arc<dyn Extension>>,
}

/// The outbox of a leader term that is starting.
pub(crate) struct Starting {
    archive: Arc<Archive>,
    outbox: Option<Outbox>,
    restored: Restored,
}

impl Recorder {
    /// Reads the outbox. `None` if the cluster has no archive, and must not begin one yet.
    pub fn find(
        archive: Arc<Archive>,
        stored: &[allot_store::Entry],
        may_begin: bool,
    ) -> Result<Option<Starting>, String> {
        let outbox = Outbox::read(stored)?;
        let restored = Restored::read(stored);
        Ok((may_begin || outbox.is_some()).then_some(Starting { archive, outbox, restored }))
    }

    pub fn record(&mut self, flush: Flush, batch: &mut Batch) {
        let Flush { happenings, mut entries, time, .. } = flush;
        let archive = &self.term.archive;
        let mut live = self.term.live.lock();
        live.forget_before(archive.position());
        for happening in happenings {
            match happening {
                Happening::Launched(record) => live.put(LiveTask::launched(record)),
                Happening::Updated { mut task, is_lost_work } if task.status.state.is_ended() => {
                    self.restored.correct(&mut task);
                    let released = entries::released(&task, time);
                    let number = self.outbox.next() + entries.len() as u64;
                    live.end(task.record.clone(), number, released);
                    entries.push(entries::ended(task, released, is_lost_work));
                }
                Happening::Updated { task, .. } => {
                    live.put(LiveTask::of(&task));
                    entries.push(entries::update(&task, time));
                }
                Happening::Event { tenant, event } => {
                    self.restored.observe(&event);
                    entries.push(entries::event(tenant, *event));
                }
                Happening::Note { framework, owner, key, old, new } => {
                    entries.extend(self.entries_of(NoteChange {
                        framework: framework.as_str(),
                        owner: owner.as_ref(),
                        key: key.as_str(),
                        old: old.as_deref().unwrap_or_default(),
                        new: &new,
                        time,
                    }));
                }
            }
        }
        drop(live);
        self.outbox.add(entries, self.epoch, time, batch);
        self.outbox.trim(archive.needed_from(), batch);
    }

    fn entries_of(&self, note: NoteChange) -> Vec<ArchiveEntry> {
        self.extensions.iter().flat_map(|it| it.archive_entries(note)).collect()
    }

    /// The ended runs that a cluster has stored before it had an archive.
    fn earlier_runs(&self, records: &[Record], time: Time) -> Vec<ArchiveEntry> {
        let mut own = HashMap::new();
        for record in records {
            if let Record::Framework(it) = record
                && it.info.name.as_str().starts_with(OWN_FRAMEWORKS)
            {
                own.insert(&it.id, it);
            }
        }
        let mut entries = Vec::new();
        for record in records {
            if let Record::Note(id, key, new) = record
                && let Some(framework) = own.get(id)
            {
                let owner = framework.principal.as_ref();
                let framework = framework.info.name.as_str();
                let note = NoteChange { framework, owner, key: key.as_str(), old: &[], new, time };
                entries.extend(self.entries_of(note));
            }
        }
        entries.retain(|it| matches!(it.entry, Some(Kind::Run(_))));
        entries
    }
}

/// Each stored task, with its latest status if it has one.
fn tasks_in(records: &[Record]) -> impl Iterator<Item = TaskView> {
    let progresses = records.iter().filter_map(|record| match record {
        Record::Progress(it) => Some((&it.latest.task, it)),
        _ => None,
    });
    let progresses: HashMap<_, _> = progresses.collect();
    records.iter().filter_map(move |record| {
        let Record::Task(record) = record else { return None };
        let record = record.clone();
        Some(match progresses.get(&record.spec.id) {
            Some(it) => TaskView { record, status: it.latest.clone(), started_at: it.started_at },
            None => LiveTask::launched(record).into_view(),
        })
    })
}

impl Starting {
    /// If the cluster begins its archive now, this adds the history in `records` to `batch`.
    pub fn start(
        self,
        records: &[Record],
        epoch: Epoch,
        clock: Clock,
        extensions: Vec<Arc<dyn Extension>>,
        batch: &mut Batch,
    ) -> Recorder {
        let Self { archive, outbox, mut restored } = self;
        restored.await_agents(records);
        let is_new = outbox.is_none();
        let now = clock.now();
        let mut live = Live::default();
        let mut ended = Vec::new();
        for task in tasks_in(records) {
            if !task.status.state.is_ended() {
                live.put(LiveTask::of(&task));
            } else if is_new {
                ended.push((entries::released(&task, now), task));
            }
        }
        let outbox = outbox.unwrap_or_else(|| Outbox::create(archive.position(), batch));
        let term = Arc::new(Term::new(archive, live, clock));
        let mut recorder = Recorder { term, outbox, restored, epoch, extensions };
        if is_new {
            ended.sort_by_key(|(released, _)| *released);
            let entry = |(released, task): (Time, TaskView)| {
                let is_lost_work = task.is_lost_work();
                entries::ended(task, released, is_lost_work)
            };
            let mut entries: Vec<_> = ended.into_iter().map(entry).collect();
            entries.extend(recorder.earlier_runs(records, now));
            recorder.outbox.add(entries, BEFORE_THE_ARCHIVE, now, batch);
        }
        recorder
    }
}
