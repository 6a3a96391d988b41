//! Notes: what the program keeps at the master for the instance that comes after it.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::scheduler::{Call, NoteSwap, check_notes};
use allot_model::{Invalid, NoteKey};
use tokio::sync::oneshot;

use super::State;
use crate::Error;

const SWAP_BYTES: usize = allot_model::limits::WIRE_BYTES / 2;

/// The swaps that await their answers, by number, each with its keys.
pub(super) type Swaps = BTreeMap<u64, (Vec<NoteKey>, oneshot::Sender<bool>)>;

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
        if self.note(&key).unwrap_or_default() == value {
            return Ok(());
        }
        self.change_notes(&[(key.clone(), value.clone())].into())?;
        // A value that has yet to leave is replaced where it waits. The new one so overtakes
        // acknowledgements, which is harmless, and never another note.
        match self
            .calls
            .iter_mut()
            .rfind(|call| matches!(call, Call::Note { .. } | Call::Swap { .. }))
        {
            Some(Call::Note { key: last, value: waiting }) if *last == key => *waiting = value,
            _ => self.call(Call::Note { key, value }),
        }
        Ok(())
    }

    fn change_notes(&mut self, values: &BTreeMap<NoteKey, Arc<[u8]>>) -> Result<(), Invalid> {
        let kept = self.notes.iter().filter(|(key, _)| !values.contains_key(key));
        check_notes(kept.map(|(_, value)| value).chain(values.values()).map(|it| it.len()))?;
        self.notes.retain(|(key, _)| !values.contains_key(key));
        self.notes.extend(values.clone().into_iter().filter(|(_, value)| !value.is_empty()));
        Ok(())
    }

    /// `None` if a note is not as expected. Otherwise the receiver gets the master's answer.
    pub(crate) fn swap_notes(
        &mut self,
        swaps: Vec<NoteSwap>,
    ) -> Result<Option<oneshot::Receiver<bool>>, Error> {
        self.stopped.clone().map_or(Ok(()), Err)?;
        let bytes =
            swaps.iter().map(|it| it.key.as_str().len() + it.expected.len() + it.value.len()).sum();
        Invalid::unless_within("bytes in one swap", bytes, SWAP_BYTES)?;
        Invalid::unless_within("notes in one swap", swaps.len(), allot_model::limits::NOTES)?;
        if swaps.iter().any(|it| self.note(&it.key).unwrap_or_default() != it.expected) {
            return Ok(None);
        }
        self.change_notes(&swaps.iter().map(|it| (it.key.clone(), it.value.clone())).collect())?;
        let (answer, answered) = oneshot::channel();
        self.numbered += 1;
        self.swaps.insert(self.numbered, (swaps.iter().map(|it| it.key.clone()).collect(), answer));
        self.call(Call::Swap { number: self.numbered, swaps });
        Ok(Some(answered))
    }

    pub(super) fn swapped(&mut self, number: u64, applied: bool) {
        if let Some((_, answer)) = self.swaps.remove(&number) {
            let _ = answer.send(applied);
        }
    }

    pub(crate) fn why_stopped(&self) -> Option<Error> {
        self.stopped.clone()
    }

    /// Takes on an earlier instance's notes, or sends what a broken connection lost. Removals go
    /// first, to make room under the master's limit.
    pub(super) fn settle_notes(&mut self, mut stored: BTreeMap<NoteKey, Arc<[u8]>>) {
        if self.inheritance.is_some() {
            self.notes = stored.into_iter().collect();
            return;
        }
        // This instance is the only writer, so what a swap expected still holds, whichever of its
        // earlier writes were lost.
        let mut again = Vec::new();
        for (&number, (keys, _)) in &self.swaps {
            let swap = |key: &NoteKey| {
                let value = self.note(key).unwrap_or_default();
                NoteSwap::new(
                    key.clone(),
                    stored.insert(key.clone(), value.clone()).unwrap_or_default(),
                    value,
                )
            };
            again.push(Call::Swap { number, swaps: keys.iter().map(swap).collect() });
        }
        stored.retain(|_, value| !value.is_empty());
        let removed = stored.keys().filter(|key| self.note(key).is_none());
        let removed = removed.map(|key| (key.clone(), Arc::default()));
        let changed = self.notes.iter().filter(|(key, value)| stored.get(key) != Some(value));
        for (key, value) in removed.chain(changed.cloned()).collect::<Vec<_>>() {
            self.call(Call::Note { key, value });
        }
        self.calls.extend(again);
    }
}
