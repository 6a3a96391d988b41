//! The store on a real directory.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use allot_store::{Batch, Error, Format, KEY_BYTES, Store};

const FORMAT: Format = Format { kind: "master", version: 2 };

fn put(store: &Store, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    let mut batch = Batch::new();
    batch.put(key, value);
    store.commit(batch).unwrap();
}

fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|at| (at % 251) as u8).collect()
}

#[test]
fn records_of_any_size_read_back_after_reopening() {
    let dir = tempfile::tempdir().unwrap();
    let nested = dir.path().join("not/yet/there");
    let store = Store::open(&nested, FORMAT).unwrap();
    let sizes = [0, 1, 4095, 4096, 4097, 256 * 1024, 3 << 20];
    let expected: Vec<_> = (0..).zip(sizes).map(|(n, size)| (vec![n], pattern(size))).collect();
    let mut batch = Batch::new();
    for (key, value) in expected.clone() {
        batch.put(key.clone(), "superseded");
        batch.put(key, value);
    }
    batch.delete("gone");
    put(&store, "gone", pattern(10_000));
    store.commit(batch).unwrap();
    drop(store);
    assert!(Store::open(&nested, FORMAT).unwrap().entries().unwrap() == expected);
}

#[test]
fn the_largest_keys_and_large_values_never_become_blobs() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), FORMAT).unwrap();
    let blobs = || fs::read_dir(dir.path().join("state/sled/blobs")).unwrap().count();
    let key = |n: u32| [&n.to_be_bytes()[..], &[b'k'; KEY_BYTES - 4]].concat();
    for n in 0..60 {
        put(&store, key(n), pattern(256 * 1024));
        assert_eq!(blobs(), 0);
    }
    // Removals make sled merge pages.
    for n in (0..60).map(|n| n * 7 % 60) {
        let mut batch = Batch::new();
        batch.delete(key(n));
        store.commit(batch).unwrap();
        assert_eq!(blobs(), 0);
    }
    assert_eq!(store.entries().unwrap(), []);
}

#[test]
fn a_batch_with_an_oversized_key_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), FORMAT).unwrap();
    let mut batch = Batch::new();
    batch.put("a", "1");
    batch.put(vec![b'z'; KEY_BYTES + 1], "2");
    assert!(matches!(store.commit(batch), Err(Error::TooLarge { what: "key", .. })));
    assert_eq!(store.entries().unwrap(), []);
}

#[test]
fn another_format_is_refused_and_left_untouched() {
    let dir = tempfile::tempdir().unwrap();
    put(&Store::open(dir.path(), FORMAT).unwrap(), "a", "1");
    let refusal = |format| Store::open(dir.path(), format).unwrap_err().to_string();
    assert!(refusal(Format { version: 1, ..FORMAT }).contains("version 2, which is newer"));
    assert!(refusal(Format { version: 3, ..FORMAT }).contains("cannot convert"));
    assert!(refusal(Format { kind: "agent", ..FORMAT }).contains("(master, not agent)"));
    assert_eq!(Store::open(dir.path(), FORMAT).unwrap().entries().unwrap().len(), 1);

    let marker = dir.path().join("state/format");
    fs::write(&marker, b"\xff").unwrap();
    assert!(refusal(FORMAT).contains("damaged"));
    fs::remove_file(&marker).unwrap();
    assert!(refusal(FORMAT).contains("format is missing"));
}

#[test]
fn a_directory_in_use_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let _first = Store::open(dir.path(), FORMAT).unwrap();
    assert!(matches!(Store::open(dir.path(), FORMAT), Err(Error::InUse { .. })));
}

#[test]
fn a_directory_that_cannot_be_made_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let message = Store::open(file.path().join("data"), FORMAT).unwrap_err().to_string();
    let expected = format!("cannot create the directory {}", file.path().display());
    assert!(message.starts_with(&expected), "{message}");
}

#[test]
fn the_state_is_private() {
    let dir = tempfile::tempdir().unwrap();
    let state = dir.path().join("state");
    fs::create_dir(&state).unwrap();
    fs::set_permissions(&state, fs::Permissions::from_mode(0o755)).unwrap();
    let _store = Store::open(dir.path(), FORMAT).unwrap();
    assert_eq!(fs::metadata(state).unwrap().permissions().mode() & 0o777, 0o700);
}

/// Runs itself as the victim. Every fourth batch spans more than one of sled's segments.
#[test]
fn a_killed_process_leaves_every_acknowledged_batch_whole() {
    const NAME: &str = "a_killed_process_leaves_every_acknowledged_batch_whole";
    const KEYS: u8 = 20;
    let value = |round: u64| round.to_be_bytes().repeat([5000, 1, 40, 600][round as usize % 4]);
    let round_of = |store: &Store| {
        let entries = store.entries().unwrap();
        let Some((_, first)) = entries.first() else { return 0 };
        let round = u64::from_be_bytes(*first.first_chunk().unwrap());
        assert_eq!(entries.len(), usize::from(KEYS));
        assert!(entries.iter().all(|(_, found)| *found == value(round)), "round {round} is torn");
        round
    };

    if let Some(dir) = std::env::var_os("STORE_VICTIM_DIR") {
        let store = Store::open(dir, FORMAT).unwrap();
        for round in (round_of(&store) + 1..).take(1000) {
            let mut batch = Batch::new();
            (0..KEYS).for_each(|key| batch.put([key], value(round)));
            store.commit(batch).unwrap();
            println!("\ncommitted {round}");
        }
        return;
    }

    let dir = tempfile::tempdir().unwrap();
    for kill in 0..12 {
        let mut victim = Command::new(std::env::current_exe().unwrap())
            .args([NAME, "--exact", "--nocapture"])
            .env("STORE_VICTIM_DIR", dir.path())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut rounds = BufReader::new(victim.stdout.take().unwrap())
            .lines()
            .filter_map(|line| line.ok()?.strip_prefix("committed ")?.parse::<u64>().ok());
        let seen = rounds.nth(kill % 5);
        // Moves the kill to another point of the next write each time.
        std::thread::sleep(std::time::Duration::from_micros(700 * kill as u64));
        victim.kill().unwrap();
        victim.wait().unwrap();
        let acknowledged = rounds.last().or(seen).expect("the victim committed nothing");
        assert!(round_of(&Store::open(dir.path(), FORMAT).unwrap()) >= acknowledged);
    }
}

/// Runs itself under a limit on the size of files, which fails writes as a full disk does.
#[test]
fn a_write_that_fails_is_reported_and_costs_nothing_acknowledged() {
    const NAME: &str = "a_write_that_fails_is_reported_and_costs_nothing_acknowledged";
    if let Some(dir) = std::env::var_os("STORE_VICTIM_DIR") {
        let store = Store::open(dir, FORMAT).unwrap();
        let commit = |n: u32| {
            let mut batch = Batch::new();
            batch.put(n.to_be_bytes(), pattern(50_000));
            store.commit(batch)
        };
        let (stored, error) = (0..1000).find_map(|n| Some((n, commit(n).err()?))).unwrap();
        assert!(error.to_string().contains("File too large"), "{error}");
        assert!(commit(0).unwrap_err().to_string().contains("an earlier write failed"));
        println!("\nstored {stored}");
        return;
    }

    let dir = tempfile::tempdir().unwrap();
    let victim = Command::new("sh")
        .args(["-c", r#"trap "" XFSZ; ulimit -f 4096; exec "$@""#, "sh"])
        .arg(std::env::current_exe().unwrap())
        .args([NAME, "--exact", "--nocapture"])
        .env("STORE_VICTIM_DIR", dir.path())
        .output()
        .unwrap();
    assert!(victim.status.success(), "{}", String::from_utf8_lossy(&victim.stderr));
    let stdout = String::from_utf8(victim.stdout).unwrap();
    let stored: usize =
        stdout.lines().find_map(|l| l.strip_prefix("stored ")?.parse().ok()).unwrap();

    let store = Store::open(dir.path(), FORMAT).unwrap();
    let entries = store.entries().unwrap();
    assert!(stored > 0 && (stored..=stored + 1).contains(&entries.len()), "{}", entries.len());
    assert!(entries.iter().all(|(_, value)| *value == pattern(50_000)));
    put(&store, "again", "with room");
}
