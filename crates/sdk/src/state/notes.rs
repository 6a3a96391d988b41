//! Notes: small values that the program stores at the master for its successor.
//!
//! The SDK keeps a full copy. After a reconnection it compares that with the master's, and sends
//! the differences.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::scheduler::{Call, NoteSwap, check_notes};
use allot_model::{Invalid, NoteKey, limits};
use tokio::sync::oneshot;

use super::State;
use crate::Error;

const SWAP_BYTES: usize = limits::WIRE_BYTES / 2;

/// The swaps that the master has not answered, by number, each with the keys that it changes.
pub(super) type Swaps = BTreeMap<u64, (Vec<NoteKey>, oneshot::Sender<bool>)>;

/// The number of the swap that repairs the notes after a reconnection. Nobody waits for its answer.
const CATCH_UP: u64 = 0;

/// The notes as the program last set them. No value is empty.
#[derive(Default)]
pub(super) struct Notes {
    /// Each value with the sequence number of the write that set it.
    values: BTreeMap<NoteKey, (u64, Arc<[u8]>)>,
    writes: u64,
    bytes: usize,
}

impl Notes {
    fn get(&self, key: &NoteKey) -> Option<&Arc<[u8]>> {
        self.values.get(key).map(|(_, value)| value)
    }

    fn set(&mut self, key: NoteKey, value: Arc<[u8]>) {
        self.bytes = self.bytes + value.len() - self.get(&key).map_or(0, |old| old.len());
        self.writes += 1;
        if value.is_empty() {
            self.values.remove(&key);
        } else {
            self.values.insert(key, (self.writes, value));
        }
    }

    /// Applies all of the changes, or none if the result would exceed a limit.
    fn change(&mut self, values: BTreeMap<NoteKey, Arc<[u8]>>) -> Result<(), Invalid> {
        let old_size = |key| self.get(key).map_or(0, |it| it.len());
        let sizes = values.iter().map(|(key, value)| (old_size(key), value.len()));
        check_notes(self.values.len(), self.bytes, sizes)?;
        values.into_iter().for_each(|(key, value)| self.set(key, value));
        Ok(())
    }

    /// The swaps that turn `stored` into these notes: removals first, then the rest in the order in
    /// which they were written.
    fn differences(&self, stored: &BTreeMap<NoteKey, Arc<[u8]>>) -> Vec<NoteSwap> {
        let swap = |key: &NoteKey| {
            let [expected, value] =
                [stored.get(key), self.get(key)].map(|it| it.cloned().unwrap_or_default());
            NoteSwap::new(key.clone(), expected, value)
        };
        let removed = stored.keys().filter(|key| self.get(key).is_none());
        let mut changed: Vec<_> =
            self.values.iter().filter(|(key, (_, it))| stored.get(*key) != Some(it)).collect();
        changed.sort_by_key(|(_, (write, _))| write);
        removed.chain(changed.into_iter().map(|(key, _)| key)).map(swap).collect()
    }
}

fn check_swap(swaps: &[NoteSwap]) -> Result<(), Invalid> {
    let bytes = swaps.iter().map(|it| it.key.as_str().len() + it.expected.len() + it.value.len());
    Invalid::unless_within("bytes in one swap", bytes.sum(), SWAP_BYTES)?;
    Invalid::unless_within("notes in one swap", swaps.len(), limits::NOTES)
}

impl State {
    pub fn note(&self, key: &NoteKey) -> Option<Arc<[u8]>> {
        self.notes.get(key).cloned()
    }

    pub fn note_keys(&self) -> Vec<NoteKey> {
        self.notes.values.keys().cloned().collect()
    }

    pub fn set_note(&mut self, key: NoteKey, value: Arc<[u8]>) -> Result<(), Invalid> {
        if self.note(&key).unwrap_or_default() == value {
            return Ok(());
        }
        self.notes.change([(key.clone(), value.clone())].into())?;
        // If the last unsent write is to the same note, its value is replaced. The new value may
        // then overtake acknowledgements, which is harmless, but it never overtakes another note.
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

    /// Returns `None` if a note does not have the expected value. Otherwise the receiver gets the
    /// master's answer.
    pub fn swap_notes(
        &mut self,
        swaps: Vec<NoteSwap>,
    ) -> Result<Option<oneshot::Receiver<bool>>, Error> {
        self.stop_error().map_or(Ok(()), Err)?;
        check_swap(&swaps)?;
        if swaps.iter().any(|it| self.note(&it.key).unwrap_or_default() != it.expected) {
            return Ok(None);
        }
        self.notes.change(swaps.iter().map(|it| (it.key.clone(), it.value.clone())).collect())?;
        let (answer, answered) = oneshot::channel();
        self.counter += 1;
        self.swaps.insert(self.counter, (swaps.iter().map(|it| it.key.clone()).collect(), answer));
        self.call(Call::Swap { number: self.counter, swaps });
        Ok(Some(answered))
    }

    pub(super) fn on_swapped(&mut self, number: u64, applied: bool) {
        if let Some((_, answer)) = self.swaps.remove(&number) {
            let _ = answer.send(applied);
        }
    }

    /// On the first connection, adopts the stored notes. On a later one, sends the writes that were
    /// lost.
    pub(super) fn sync_notes(&mut self, mut stored: BTreeMap<NoteKey, Arc<[u8]>>) {
        if self.inherited.is_some() {
            self.notes = Notes::default();
            return stored.into_iter().for_each(|(key, value)| self.notes.set(key, value));
        }
        // The lost writes cannot be replayed in order, since some have been overwritten. Sending
        // them as one atomic swap ensures that a successor never sees a later write without an
        // earlier one.
        let lost = self.notes.differences(&stored);
        if lost.len() > 1 && check_swap(&lost).is_ok() {
            stored.extend(lost.iter().map(|it| (it.key.clone(), it.value.clone())));
            self.call(Call::Swap { number: CATCH_UP, swaps: lost });
        }
        // Unanswered swaps are sent again, expecting whatever the master will then have. That is
        // safe because this instance is the only writer, and has already checked what the program
        // expected.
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
        // Removals go first, to stay within the master's limits.
        for NoteSwap { key, value, .. } in self.notes.differences(&stored) {
            self.call(Call::Note { key, value });
        }
        self.calls.extend(again);
    }
}
