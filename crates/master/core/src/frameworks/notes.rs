//! The few values that a framework keeps for its next instance.

use std::sync::Arc;

use allot_model::records::{Record, RecordKey};
use allot_model::{Invalid, NoteKey, Refusal, RefusalKind, limits};

use crate::Core;
use crate::table::FrameworkKey;

impl Core {
    pub(crate) fn set_note(
        &mut self,
        framework: FrameworkKey,
        key: NoteKey,
        value: Arc<[u8]>,
    ) -> Result<(), Refusal> {
        let row = &mut self.frameworks.rows[framework];
        if row.notes.get(&key).map_or(value.is_empty(), |old| *old == value) {
            return Ok(());
        }
        if self.out.uncommitted() >= self.settings.max_uncommitted {
            return Err(Refusal::new(
                RefusalKind::Busy,
                "the master's storage is behind; try again later",
            ));
        }
        if value.is_empty() {
            row.notes.remove(&key);
            self.out.delete(RecordKey::Note(row.record.id.clone(), key));
        } else {
            let notes = row.notes.len() + usize::from(!row.notes.contains_key(&key));
            Invalid::unless_within("notes", notes, limits::NOTES)?;
            Invalid::unless_within("bytes in a note", value.len(), limits::NOTE_BYTES)?;
            row.notes.insert(key.clone(), value.clone());
            self.out.put(Record::Note(row.record.id.clone(), key, value));
        }
        Ok(())
    }

    pub(super) fn drop_notes(&mut self, framework: FrameworkKey) {
        let row = &mut self.frameworks.rows[framework];
        for key in std::mem::take(&mut row.notes).into_keys() {
            self.out.delete(RecordKey::Note(row.record.id.clone(), key));
        }
    }
}
