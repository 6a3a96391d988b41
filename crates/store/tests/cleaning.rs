//! Records that come and go: cleaning loses none, brings none back, and bounds the log.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc;

use allot_store::{Batch, Entry, Format, Store};
use fastrand::Rng;

const FORMAT: Format = Format { kind: "test", version: 1 };

#[derive(Default)]
struct Model(BTreeMap<Vec<u8>, Vec<u8>>);

impl Model {
    /// Low keys change often, and high ones so seldom that cleaning has to move them.
    fn change(&mut self, store: &Store, rng: &mut Rng) {
        let mut batch = Batch::new();
        for _ in 0..rng.usize(1..30) {
            let key = if rng.u8(..20) == 0 { rng.u8(..) } else { rng.u8(..20) };
            let key = key.to_string().into_bytes();
            if let Some(&bytes) = [0, 40, 900, 4076, 9000].get(rng.usize(..6)) {
                let value = rng.u32(..).to_be_bytes().repeat(bytes / 4);
                batch.put(key.clone(), value.clone());
                self.0.insert(key, value);
            } else {
                self.0.remove(&key);
                batch.delete(key);
            }
        }
        store.commit(batch).unwrap();
    }

    fn entries(&self) -> Vec<Entry> {
        self.0.clone().into_iter().collect()
    }
}

fn bytes_in_sled(dir: &Path) -> usize {
    let config = sled::Config::new().path(dir.join("state/sled")).segment_size(512 * 1024);
    // Its lock outlasts a dropped database for a moment.
    let pause = |_| std::thread::sleep(std::time::Duration::from_millis(20));
    let db = (0..3000).find_map(|_| config.open().map_err(pause).ok()).unwrap();
    db.iter().values().map(|value| value.unwrap().len()).sum()
}

#[test]
fn the_store_holds_what_a_map_would_in_a_log_of_bounded_length() {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let mut model = Model::default();
    for opening in 0..4 {
        let store = Store::open(dir.path(), FORMAT).unwrap();
        // A commit may come before any read, too.
        assert!(opening % 2 == 1 || store.entries().unwrap() == model.entries());
        (0..100).for_each(|_| model.change(&store, &mut rng));
        assert!(store.entries().unwrap() == model.entries(), "opening {opening}");
    }
    let (live, stored) = (model.0.values().map(Vec::len).sum::<usize>(), bytes_in_sled(dir.path()));
    assert!(stored < 3 * live + 512 * 1024, "{stored} bytes are stored for {live}");
}

#[test]
fn a_reader_holds_up_no_commit_and_sees_none_that_began_after_it() {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(2));
    let (store, mut model) = (Store::open(dir.path(), FORMAT).unwrap(), Model::default());
    (0..30).for_each(|_| model.change(&store, &mut rng));
    let before = model.entries();
    std::thread::scope(|scope| {
        let ((began, has_begun), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel::<()>());
        let reader = scope.spawn(|| {
            store.entries_where(move |_| {
                let _ = (began.send(()), may_go_on.recv());
                true
            })
        });
        has_begun.recv().unwrap();
        (0..30).for_each(|_| model.change(&store, &mut rng));
        drop(go_on);
        assert!(reader.join().unwrap().unwrap() == before);
    });
    (0..30).for_each(|_| model.change(&store, &mut rng));
    assert!(store.entries().unwrap() == model.entries());
}
