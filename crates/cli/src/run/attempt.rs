//! One try at one index, and the task id that says which it is.

use allot_model::{Outcome, TaskId};

/// The length of the random part of an id.
const UNIQUE: usize = 12;
/// How often an index is submitted again when the SDK, which itself tries six times, reports it as
/// dropped.
const MOST_DROPS: u32 = 3;

/// Of two tries at an index, the later is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attempt {
    pub index: u64,
    /// How many of `--retries` were spent before it.
    pub retry: u32,
    /// How many tries before it were revoked.
    pub revocations: u32,
    /// How many tries since the last that ran were dropped, and so never started.
    pub drops: u32,
}

/// What a client's task ids start with. A name may be used again by a later run, and an id may
/// not; nor can a client that attaches know which ids were spent on tasks that were dropped.
pub fn new_id_prefix(name: Option<&str>) -> String {
    let unique = uuid::Uuid::new_v4().simple().to_string();
    format!("{}-{}", name.unwrap_or("run"), &unique[..UNIQUE])
}

impl Attempt {
    /// The try that follows this one's end, if any. A dropped task never started, and a revoked one
    /// is not at fault, so neither spends a retry.
    pub fn next(self, outcome: Outcome, retries: u32) -> Option<Self> {
        match outcome {
            Outcome::Finished | Outcome::Killed => None,
            Outcome::Revoked => {
                Some(Self { revocations: self.revocations.checked_add(1)?, drops: 0, ..self })
            }
            Outcome::Dropped => {
                (self.drops < MOST_DROPS).then(|| Self { drops: self.drops + 1, ..self })
            }
            _ => (self.retry < retries).then(|| Self { retry: self.retry + 1, drops: 0, ..self }),
        }
    }

    pub fn id(self, id_prefix: &str) -> TaskId {
        let part = |word, number| if number > 0 { format!(".{word}-{number}") } else { "".into() };
        let (retry, again) = (part("retry", self.retry), part("again", self.drops));
        let back = part("back", self.revocations);
        let id = format!("{id_prefix}.{}{retry}{back}{again}", self.index);
        id.parse().expect("the run's name leaves room for the numbers")
    }

    /// Reads an id of any of the run's clients, whose stems are all as long as `id_prefix`.
    pub fn of(id: &str, id_prefix: &str) -> Option<Self> {
        let mut parts = id.get(id_prefix.len()..)?.strip_prefix('.')?.split('.');
        let index = parts.next()?.parse().ok()?;
        let mut attempt = Self { index, retry: 0, revocations: 0, drops: 0 };
        for part in parts {
            match part.split_once('-')? {
                ("retry", number) => attempt.retry = number.parse().ok()?,
                ("back", number) => attempt.revocations = number.parse().ok()?,
                ("again", number) => attempt.drops = number.parse().ok()?,
                // The SDK's own reruns stand for the same try.
                _ => {}
            }
        }
        Some(attempt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drops_spend_no_retries_and_have_a_bound_of_their_own() {
        let at = |retry, drops| Attempt { index: 0, retry, revocations: 0, drops };
        assert_eq!(at(0, 0).next(Outcome::Dropped, 0), Some(at(0, 1)));
        assert_eq!(at(0, 1).next(Outcome::Failed, 1), Some(at(1, 0)));
        assert_eq!(at(1, 0).next(Outcome::Lost, 1), None);
        assert_eq!(at(0, MOST_DROPS).next(Outcome::Dropped, 9), None);
    }

    #[test]
    fn a_revocation_spends_no_retry_and_gives_a_later_try() {
        let revoked = Attempt { index: 0, retry: 1, revocations: 99, drops: 2 };
        let next = revoked.next(Outcome::Revoked, 1).unwrap();
        assert_eq!(next, Attempt { revocations: 100, drops: 0, ..revoked });
        assert!(next > revoked);
    }

    #[test]
    fn the_longest_name_leaves_room_for_the_largest_numbers() {
        let id_prefix = new_id_prefix(Some(&"n".repeat(crate::run::args::NAME_BYTES)));
        let (retry, revocations) = (u32::MAX, u32::MAX);
        let id = Attempt { index: u64::MAX, retry, revocations, drops: MOST_DROPS }.id(&id_prefix);
        assert!(format!("{id}.rerun-5").parse::<TaskId>().is_ok());
    }

    #[test]
    fn another_client_reads_the_attempt_from_the_id() {
        let name = Some("a.1.retry-9");
        for (retry, revocations, drops) in [(0, 0, 0), (2, 0, 0), (0, 4, 0), (0, 0, 1), (3, 1, 2)] {
            let attempt = Attempt { index: 40, retry, revocations, drops };
            let id = attempt.id(&new_id_prefix(name));
            for id in [id.to_string(), format!("{id}.rerun-2")] {
                assert_eq!(Attempt::of(&id, &new_id_prefix(name)), Some(attempt));
            }
        }
        assert_eq!(Attempt::of("short", &new_id_prefix(name)), None);
    }
}
