//! A framework's notes: a small key-value store that outlives each instance of its scheduler.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::records::{OWN_FRAMEWORKS, Record, RecordKey};
use allot_model::scheduler::{Event, NoteSwap, check_notes};
use allot_model::{NoteKey, Refusal, RefusalKind};

use crate::io::Happening;
use crate::state::State;
use crate::table::FrameworkKey;

impl State {
    /// Sets all of the notes or none. An empty value removes its note.
    pub fn set_notes(
        &mut self,
        framework: FrameworkKey,
        mut values: BTreeMap<NoteKey, Arc<[u8]>>,
    ) -> Result<(), Refusal> {
        let row = &mut self.frameworks.rows[framework];
        values
            .retain(|key, value| row.notes.get(key).map_or(!value.is_empty(), |old| old != value));
        if !values.is_empty() && self.gate.uncommitted() >= self.settings.max_uncommitted {
            return Err(Refusal::new(
                RefusalKind::Busy,
                "the master's storage is behind; try again later",
            ));
        }
        let old_size = |key| row.notes.get(key).map_or(0, |it| it.len());
        let sizes = values.iter().map(|(key, value)| (old_size(key), value.len()));
        row.note_bytes = check_notes(row.notes.len(), row.note_bytes, sizes)?;
        let name = &row.record.info.name;
        let is_reported = self.settings.has_archive && name.as_str().starts_with(OWN_FRAMEWORKS);
        for (key, value) in values {
            if is_reported {
                self.gate.report(Happening::Note {
                    framework: name.clone(),
                    owner: row.record.principal.clone(),
                    key: key.clone(),
                    old: row.notes.get(&key).cloned(),
                    new: value.clone(),
                });
            }
            if value.is_empty() {
                row.notes.remove(&key);
                self.gate.delete(RecordKey::Note(row.record.id.clone(), key));
            } else {
                row.notes.insert(key.clone(), value.clone());
                self.gate.put(Record::Note(row.record.id.clone(), key, value));
            }
        }
        Ok(())
    }

    pub fn swap_notes(
        &mut self,
        framework: FrameworkKey,
        number: u64,
        swaps: Vec<NoteSwap>,
    ) -> Result<(), Refusal> {
        let notes = &self.frameworks.rows[framework].notes;
        let has = |key: &NoteKey, value: &[u8]| notes.get(key).map_or(&[][..], |it| it) == value;
        let applied = swaps.iter().all(|it| has(&it.key, &it.expected))
            || swaps.iter().all(|it| has(&it.key, &it.value));
        if applied {
            self.set_notes(framework, swaps.into_iter().map(|it| (it.key, it.value)).collect())?;
        }
        self.tell_when_durable(framework, Event::Swapped { number, applied });
        Ok(())
    }

    pub(super) fn drop_notes(&mut self, framework: FrameworkKey) {
        let row = &mut self.frameworks.rows[framework];
        row.note_bytes = 0;
        for key in std::mem::take(&mut row.notes).into_keys() {
            self.gate.delete(RecordKey::Note(row.record.id.clone(), key));
        }
    }
}
