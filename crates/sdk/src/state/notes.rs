//! Notes: what the program keeps at the master for the instance that comes after it.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::scheduler::Call;
use allot_model::{Invalid, NoteKey, limits};

use super::State;

/// As the program has them, with the one that was set last at the end. None is empty.
pub(super) type Notes = Vec<(NoteKey, Arc<[u8]>)>;

impl State {
    pub(crate) fn note(&self, key: &NoteKey) -> Option<Arc<[u8]>> {
        self.notes.iter().find(|note| note.0 == *key).map(|note| note.1.clone())
    }

    pub(crate) fn note_keys(&self) -> Vec<NoteKey> {
        self.notes.iter().map(|note| note.0.clone()).collect()
    }

    pub(crate) fn set_note(&mut self, key: NoteKey, value: Arc<[u8]>) -> Result<(), Invalid> {
        Invalid::unless_within("bytes in a note", value.len(), limits::NOTE_BYTES)?;
        match self.note(&key) {
            old if old.as_deref().unwrap_or_default() == &*value => return Ok(()),
            Some(_) => self.notes.retain(|note| note.0 != key),
            None => Invalid::unless_within("notes", self.notes.len() + 1, limits::NOTES)?,
        }
        if !value.is_empty() {
            self.notes.push((key.clone(), value.clone()));
        }
        // A value that has yet to leave is replaced where it waits. The new one so overtakes
        // acknowledgements, which is harmless, and never another note.
        match self.calls.iter_mut().rfind(|call| matches!(call, Call::Note { .. })) {
            Some(Call::Note { key: last, value: waiting }) if *last == key => *waiting = value,
            _ => self.call(Call::Note { key, value }),
        }
        Ok(())
    }

    /// Takes on an earlier instance's notes, or sends what a broken connection lost. Removals go
    /// first, to make room under the master's limit.
    pub(super) fn settle_notes(&mut self, stored: BTreeMap<NoteKey, Arc<[u8]>>) {
        if self.inheritance.is_some() {
            self.notes = stored.into_iter().collect();
            return;
        }
        let removed = stored.keys().filter(|key| self.note(key).is_none());
        let removed = removed.map(|key| (key.clone(), Arc::default()));
        let changed = self.notes.iter().filter(|(key, value)| stored.get(key) != Some(value));
        for (key, value) in removed.chain(changed.cloned()).collect::<Vec<_>>() {
            self.call(Call::Note { key, value });
        }
    }
}
