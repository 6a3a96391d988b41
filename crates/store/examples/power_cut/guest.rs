//! Inside the machine: checks both stores against what their batches must add up to, then writes.

use std::collections::BTreeMap;
use std::path::Path;

use allot_store::{Batch, Format, Store};
use fastrand::Rng;

pub const WORKLOADS: [&str; 2] = ["small", "large"];

const FORMAT: Format = Format { kind: "test", version: 1 };
/// Holds the number of the last batch. It sorts before all other keys.
const LAST: &[u8] = b"";

/// The keys that a batch writes, each with its new length in words or `None` for its removal.
/// Large batches span sled's segments, and their records would be blobs if they were stored whole.
fn writes(workload: &str, number: u64) -> Vec<(Vec<u8>, Option<usize>)> {
    let mut rng = Rng::with_seed(number);
    let (count, keys, words) =
        if workload == "small" { (1..20, 250, 1..80) } else { (2..5, 6, 17_000..40_000) };
    let count = rng.usize(count);
    let write = |_| (vec![rng.u8(..keys)], (rng.u8(..6) > 0).then(|| rng.usize(words.clone())));
    (0..count).map(write).chain([(LAST.to_vec(), Some(1))]).collect()
}

fn value(number: u64, words: usize) -> Vec<u8> {
    number.to_be_bytes().repeat(words)
}

/// The number of batches in the store, which must hold these and nothing else.
fn check(store: &Store, workload: &str) -> u64 {
    let found = store.entries().unwrap();
    let last = found.first().map_or(0, |(_, it)| u64::from_be_bytes(*it.first_chunk().unwrap()));
    let mut latest = BTreeMap::new();
    for number in 1..=last {
        latest.extend(writes(workload, number).into_iter().map(|(key, it)| (key, (number, it))));
    }
    let expected = (latest.into_iter())
        .filter_map(|(key, (number, words))| Some((key, value(number, words?))));
    assert!(expected.eq(found), "the {workload} store is not what {last} whole batches leave");
    last
}

pub fn run(dir: &Path, workload: &str) {
    let stores = WORKLOADS.map(|name| {
        let store = Store::open(dir.join(name), FORMAT).unwrap();
        let last = check(&store, name);
        println!("found {name} {last}");
        (name, store, last)
    });
    // The other store is closed first, since its syncs would flush the drive for this one.
    let mut stores = Vec::from(stores);
    stores.retain(|(name, ..)| *name == workload);
    let Some((_, store, last)) = stores.pop() else { return };
    for number in (last + 1..).take(10_000) {
        let mut batch = Batch::new();
        for (key, words) in writes(workload, number) {
            match words {
                Some(words) => batch.put(key, value(number, words)),
                None => batch.delete(key),
            }
        }
        store.commit(batch).unwrap();
        println!("committed {number}");
    }
}
