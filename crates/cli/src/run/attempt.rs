//! One attempt at one index, and the task id that encodes it, as in `NAME-RANDOM.7.retry-1`.

use allot_model::TaskId;
use allot_sdk::batch::Attempts;

/// The length of the random part of an id.
const UNIQUE: usize = 12;

/// Of two attempts at an index, the later compares as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attempt {
    pub index: u64,
    /// How the attempts before this one ended.
    pub counts: Attempts,
}

/// The start of this client's task ids. It has a random part because ids must never repeat: a later
/// run may use the same name, and a client that attaches cannot know the ids of dropped tasks.
pub fn new_id_prefix(name: Option<&str>) -> String {
    let unique = uuid::Uuid::new_v4().simple().to_string();
    format!("{}-{}", name.unwrap_or("run"), &unique[..UNIQUE])
}

impl Attempt {
    pub fn id(self, id_prefix: &str) -> TaskId {
        let Attempts { failures, requeues, drops, .. } = self.counts;
        let mut id = format!("{id_prefix}.{}", self.index);
        for (word, count) in [("retry", failures), ("back", requeues), ("again", drops)] {
            if count > 0 {
                id += &format!(".{word}-{count}");
            }
        }
        id.parse().expect("the run's name leaves room for the numbers")
    }

    /// Parses a task id from any of the run's clients. All their prefixes have the same length.
    pub fn of(id: &str, id_prefix: &str) -> Option<Self> {
        let mut parts = id.get(id_prefix.len()..)?.strip_prefix('.')?.split('.');
        let index = parts.next()?.parse().ok()?;
        let mut counts = Attempts::default();
        for part in parts {
            match part.split_once('-')? {
                ("retry", number) => counts.failures = number.parse().ok()?,
                ("back", number) => counts.requeues = number.parse().ok()?,
                ("again", number) => counts.drops = number.parse().ok()?,
                // The SDK's own reruns, `.rerun-N`, belong to the same attempt.
                _ => {}
            }
        }
        Some(Self { index, counts })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempt(index: u64, failures: u32, requeues: u32, drops: u32) -> Attempt {
        Attempt { index, counts: Attempts { failures, requeues, interruptions: 0, drops } }
    }

    #[test]
    fn the_longest_name_leaves_room_for_the_largest_numbers() {
        let id_prefix = new_id_prefix(Some(&"n".repeat(crate::run::args::NAME_BYTES)));
        let id = attempt(u64::MAX, u32::MAX, u32::MAX, 9).id(&id_prefix);
        assert!(format!("{id}.rerun-5").parse::<TaskId>().is_ok());
    }

    #[test]
    fn another_client_reads_the_attempt_from_the_id() {
        let name = Some("a.1.retry-9");
        for (retry, revocations, drops) in [(0, 0, 0), (2, 0, 0), (0, 4, 0), (0, 0, 1), (3, 1, 2)] {
            let attempt = attempt(40, retry, revocations, drops);
            let id = attempt.id(&new_id_prefix(name));
            for id in [id.to_string(), format!("{id}.rerun-2")] {
                assert_eq!(Attempt::of(&id, &new_id_prefix(name)), Some(attempt));
            }
        }
        assert_eq!(Attempt::of("short", &new_id_prefix(name)), None);
    }
}
