//! One master's files: what is stored, what survives a restart, and what may be removed.

use std::fs;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ring::digest::{SHA256, digest};

use super::*;

const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

fn key(owner: &str, bytes: &[u8]) -> Key {
    let sha256 = digest(&SHA256, bytes).as_ref().try_into().unwrap();
    Key::named(owner, ContentId { sha256, size: bytes.len() as u64 }).unwrap()
}

fn put(store: &Arc<ContentStore>, key: &Key, bytes: &[u8]) -> io::Result<()> {
    let mut draft = store.begin(key.clone())?;
    draft.write_all(bytes)?;
    draft.finish()
}

#[test]
fn only_the_named_bytes_are_stored_and_only_for_their_owner() {
    let dir = tempfile::tempdir().unwrap();
    let store = ContentStore::open(dir.path(), WEEK).unwrap();
    let ann = key("ann", b"abc");
    for wrong in [&b"abd"[..], b"ab", b"abcd"] {
        assert_eq!(put(&store, &ann, wrong).unwrap_err().kind(), ErrorKind::InvalidData);
    }
    assert!(!store.has(&ann));
    put(&store, &ann, b"abc").unwrap();
    put(&store, &key("-", b""), b"").unwrap();
    std::mem::forget(store.begin(key("bob", b"abc")).unwrap());

    let again = ContentStore::open(dir.path(), WEEK).unwrap();
    assert_eq!(Vec::from_iter(again.list().into_keys()), [key("-", b""), ann.clone()]);
    assert_eq!(again.fingerprint(), store.fingerprint());
    assert!(!dir.path().join("state/content/+drafts").exists());
    assert_eq!(Vec::from_iter(again.parts(ann, 1).flat_map(Result::unwrap)), b"bc");
}

#[test]
fn a_lease_keeps_an_item_and_a_need_does_not_shorten_it() {
    let dir = tempfile::tempdir().unwrap();
    let store = ContentStore::open(dir.path(), WEEK).unwrap();
    let ann = key("ann", b"abc");
    put(&store, &ann, b"abc").unwrap();
    let now = SystemTime::now();
    assert!(store.touch(&ann, now - WEEK).unwrap());
    assert!(!store.remove_unless_leased(&ann, now).unwrap());
    assert!(store.remove_unless_leased(&ann, now + store.lease).unwrap());
    assert_eq!((store.touch(&ann, now).unwrap(), store.fingerprint()), (false, 0));
}

#[test]
fn a_damaged_item_is_not_served_and_makes_way_for_a_sound_copy() {
    let dir = tempfile::tempdir().unwrap();
    let store = ContentStore::open(dir.path(), WEEK).unwrap();
    let ann = key("ann", b"abc");
    put(&store, &ann, b"abc").unwrap();
    fs::write(dir.path().join(format!("state/content/ann/{}-3", ann.id)), "abd").unwrap();
    assert!(matches!(Vec::from_iter(store.parts(ann.clone(), 0))[..], [Err(_)]));
    assert!(!store.has(&ann));
}
