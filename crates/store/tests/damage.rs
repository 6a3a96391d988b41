//! Damaged files: a store either opens with exactly what was acknowledged, or says that it cannot.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use allot_store::{Batch, Entry, Error, Format, Store};
use fastrand::Rng;
use tempfile::TempDir;

const FORMAT: Format = Format { kind: "test", version: 1 };
const LOG: &str = "state/sled/db";
const JOURNAL: &str = "state/journal";
/// A value that does not fit the journal, and so goes to sled at once.
const LARGE: usize = 300_000;
const COMMITS: &str = "state/commits";

fn read(dir: &Path) -> Result<Vec<Entry>, Error> {
    Store::open(dir, FORMAT)?.entries()
}

fn refusal(dir: &Path) -> String {
    match read(dir) {
        Err(Error::Damaged { detail, .. }) => detail,
        other => panic!("expected damage, got {:?}", other.map(|entries| entries.len())),
    }
}

fn put(dir: &Path, key: &str, value: &[u8]) {
    let mut batch = Batch::new();
    batch.put(key, value);
    Store::open(dir, FORMAT).unwrap().commit(batch).unwrap();
}

fn copy(from: &Path) -> TempDir {
    let to = tempfile::tempdir().unwrap();
    for dir in ["state", "state/sled"] {
        fs::create_dir(to.path().join(dir)).unwrap();
        for file in fs::read_dir(from.join(dir)).unwrap().map(Result::unwrap) {
            if file.path().is_file() {
                fs::copy(file.path(), to.path().join(dir).join(file.file_name())).unwrap();
            }
        }
    }
    to
}

/// A log of several segments. sled replays only what was written since it was last opened.
fn history(openings: usize) -> (TempDir, Vec<Entry>) {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(7));
    let mut expected = BTreeMap::new();
    for _ in 0..openings {
        let store = Store::open(dir.path(), FORMAT).unwrap();
        for _ in 0..90 / openings {
            let mut batch = Batch::new();
            for _ in 0..rng.usize(1..8) {
                let key = rng.u8(..).to_string().into_bytes();
                if let Some(&bytes) = [30, 300, 3000, 15_000].get(rng.usize(..5)) {
                    let value = vec![rng.u8(1..); bytes];
                    batch.put(key.clone(), value.clone());
                    expected.insert(key, value);
                } else {
                    expected.remove(&key);
                    batch.delete(key);
                }
            }
            store.commit(batch).unwrap();
        }
    }
    (dir, expected.into_iter().collect())
}

/// `DAMAGE_SEEDS` asks for more than the usual few.
fn survives_or_reports(file: &str, openings: usize, damage: impl Fn(&mut Vec<u8>, &mut Rng)) {
    let seeds = std::env::var("DAMAGE_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    let (sound, expected) = history(openings);
    let mut reported = 0;
    for seed in 0..seeds {
        let dir = copy(sound.path());
        let list = |folder| fs::read_dir(dir.path().join(folder)).unwrap().map(Result::unwrap);
        let files = list("state/sled").chain(list("state"));
        let mut files = files.filter(|it| it.file_name().to_string_lossy().starts_with(file));
        let path = files.next().unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes, &mut Rng::with_seed(seed));
        fs::write(path, bytes).unwrap();
        match read(dir.path()) {
            Ok(found) => {
                assert!(found == expected, "seed {seed}: the damage was skipped");
                println!("seed {seed}: harmless");
            }
            Err(Error::Damaged { detail, .. }) => {
                println!("seed {seed}: {detail}");
                // sled has rewritten its files by now, and a service manager starts us again.
                let again = read(dir.path());
                assert!(again.is_err() || again.unwrap() == expected, "seed {seed}: second start");
                reported += 1;
            }
            Err(other) => panic!("seed {seed}: {other}"),
        }
    }
    assert!(reported > 0, "no damage hit anything");
}

fn flip(bytes: &mut [u8], rng: &mut Rng) {
    bytes[rng.usize(..bytes.len())] ^= 1 << rng.u8(..8);
}

#[test]
fn a_flipped_bit_is_never_skipped() {
    for openings in [1, 3] {
        survives_or_reports("db", openings, |bytes, rng| flip(bytes, rng));
    }
}

#[test]
fn a_zeroed_block_is_never_skipped() {
    for openings in [1, 3] {
        survives_or_reports("db", openings, |bytes, rng| {
            // Every other one starts a segment, and so takes its header.
            let alignment = if rng.bool() { 4096 } else { 512 * 1024 };
            let start = rng.usize(..bytes.len()) / alignment * alignment;
            bytes[start..].iter_mut().take(4096).for_each(|byte| *byte = 0);
        });
    }
}

#[test]
fn a_log_that_is_cut_off_is_never_taken_for_whole() {
    for openings in [1, 3] {
        survives_or_reports("db", openings, |bytes, rng| bytes.truncate(rng.usize(..bytes.len())));
    }
}

#[test]
fn damage_to_the_index_or_the_settings_is_never_skipped() {
    for file in ["snap", "conf"] {
        survives_or_reports(file, 3, |bytes, rng| flip(bytes, rng));
    }
}

#[test]
fn damage_to_the_journal_is_never_skipped() {
    survives_or_reports("journal", 1, |bytes, rng| flip(bytes, rng));
    survives_or_reports("journal", 1, |bytes, rng| bytes.truncate(rng.usize(..bytes.len())));
}

#[test]
fn frames_behind_a_lost_one_never_come_back() {
    let dir = tempfile::tempdir().unwrap();
    for (key, value) in [("a", b"1111"), ("b", b"2222"), ("c", b"3333")] {
        put(dir.path(), key, value);
    }
    let mut journal = fs::read(dir.path().join(JOURNAL)).unwrap();
    let second = journal.windows(4).position(|bytes| bytes == b"2222").unwrap();
    journal[second] ^= 1;
    fs::write(dir.path().join(JOURNAL), journal).unwrap();
    fs::write(dir.path().join(COMMITS), "1").unwrap();
    put(dir.path(), "d", b"4444");
    let keys: Vec<_> = read(dir.path()).unwrap().into_iter().map(|entry| entry.0).collect();
    assert_eq!(keys, [b"a", b"d"]);
}

#[test]
fn a_missing_file_is_not_a_new_store() {
    let sound = tempfile::tempdir().unwrap();
    let store = Store::open(sound.path(), FORMAT).unwrap();
    for (key, bytes) in [("in sled", LARGE), ("in the journal", 1)] {
        let mut batch = Batch::new();
        batch.put(key, vec![1; bytes]);
        store.commit(batch).unwrap();
    }
    drop(store);
    for (file, detail) in
        [(LOG, "only the first 0"), (JOURNAL, "only the first 1"), (COMMITS, "missing")]
    {
        let dir = copy(sound.path());
        fs::remove_file(dir.path().join(file)).unwrap();
        assert!(refusal(dir.path()).contains(detail));
    }
    fs::remove_dir_all(sound.path().join("state/sled")).unwrap();
    assert!(refusal(sound.path()).contains("only the first 0"));
    fs::write(sound.path().join(COMMITS), [0; 21]).unwrap();
    assert!(refusal(sound.path()).contains("number of commits"));
}

#[test]
fn a_torn_tail_is_dropped_only_if_it_was_never_acknowledged() {
    for (file, bytes) in [(JOURNAL, 3000), (LOG, LARGE)] {
        let dir = tempfile::tempdir().unwrap();
        put(dir.path(), "a", b"1");
        put(dir.path(), "b", &vec![0xb7; bytes]);
        let mut log = fs::read(dir.path().join(file)).unwrap();
        log.truncate(log.windows(100).position(|bytes| bytes == [0xb7; 100]).unwrap() + 1500);
        fs::write(dir.path().join(file), log).unwrap();
        let unacknowledged = copy(dir.path());

        assert_eq!(
            refusal(dir.path()),
            "2 commits were acknowledged, and only the first 1 can be read"
        );
        // The second is also how an operator accepts the loss.
        for dir in [unacknowledged, dir] {
            fs::write(dir.path().join(COMMITS), "1\r\n").unwrap();
            assert_eq!(read(dir.path()).unwrap(), [(b"a".to_vec(), b"1".to_vec())]);
        }
    }
}

#[test]
fn a_count_that_a_power_cut_left_behind_catches_up() {
    let dir = tempfile::tempdir().unwrap();
    put(dir.path(), "a", b"1");
    fs::write(dir.path().join(COMMITS), "0").unwrap();
    assert_eq!(read(dir.path()).unwrap().len(), 1);
    fs::write(dir.path().join(JOURNAL), "").unwrap();
    refusal(dir.path());
}

#[test]
fn an_index_that_was_never_finished_does_not_block_the_start() {
    let dir = tempfile::tempdir().unwrap();
    put(dir.path(), "a", b"1");
    fs::write(dir.path().join("state/sled/snap.0000000000001000.generating"), "").unwrap();
    assert_eq!(read(dir.path()).unwrap().len(), 1);
}

/// What is left when sled skips a change to a page: every message sound, and the last commit there.
#[test]
fn a_piece_that_is_missing_or_out_of_place_is_reported() {
    let sound = tempfile::tempdir().unwrap();
    let sled = |dir: &Path| {
        let config = sled::Config::new().path(dir.join("state/sled")).segment_size(512 * 1024);
        // Its lock outlasts a dropped database for a moment.
        let attempt = |_| config.open().map_err(|_| sleep(Duration::from_millis(20))).ok();
        (0..500).find_map(attempt).unwrap()
    };
    put(sound.path(), "a", &(0..LARGE).map(|at| (at / 4096) as u8).collect::<Vec<_>>());
    let stored: Vec<_> = sled(sound.path()).iter().map(Result::unwrap).collect();
    let [head, second, third, ..] = &stored[..] else { panic!("{} keys", stored.len()) };

    for (key, value, detail) in [
        (&head.0, None, "piece 0 of its log is missing"),
        (&third.0, None, "piece 2 of its log is missing"),
        (&head.0, Some(&second.1), "piece 0 of its log is wrong"),
        (&third.0, Some(&second.1), "piece 0 of its log is wrong"),
    ] {
        let dir = copy(sound.path());
        let db = sled(dir.path());
        db.fetch_and_update(key, |_| value.cloned()).unwrap();
        db.flush().unwrap();
        drop(db);
        assert_eq!(refusal(dir.path()), detail);
    }
}
