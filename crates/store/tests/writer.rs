//! Group commit, against a sink whose syncs end when the test says so.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use allot_store::{Batch, Error, Format, Sink, Store, Writer};

const PATIENCE: Duration = Duration::from_secs(60);

struct Scripted {
    began: Sender<usize>,
    outcomes: Receiver<Result<(), Error>>,
}

impl Sink for Scripted {
    fn commit(&mut self, batch: Batch) -> Result<(), Error> {
        self.began.send(batch.len()).unwrap();
        self.outcomes.recv_timeout(PATIENCE).unwrap()
    }
}

fn start(sink: impl Sink) -> (Writer<u8>, Receiver<Result<u64, Error>>) {
    let (report, reports) = mpsc::channel();
    let encode = |change: u8, batch: &mut Batch| {
        assert_ne!(change, u8::MAX, "this change stands for a bug");
        batch.put([change], "");
    };
    (Writer::start(sink, encode, move |progress| drop(report.send(progress))).unwrap(), reports)
}

#[test]
fn what_queues_during_one_sync_shares_the_next_and_a_failure_ends_it_all() {
    let ((began, syncs), (finish, outcomes)) = (mpsc::channel(), mpsc::channel());
    let (writer, reports) = start(Scripted { began, outcomes });
    writer.submit(vec![0]);
    assert_eq!(syncs.recv_timeout(PATIENCE), Ok(1));
    (1..=50).for_each(|n| writer.submit(vec![n, n + 100]));
    assert!(reports.try_recv().is_err(), "nothing is durable before the sync ends");

    finish.send(Ok(())).unwrap();
    assert_eq!(reports.recv_timeout(PATIENCE).unwrap().unwrap(), 1);
    assert_eq!(syncs.recv_timeout(PATIENCE), Ok(100));
    finish.send(Ok(())).unwrap();
    assert_eq!(reports.recv_timeout(PATIENCE).unwrap().unwrap(), 101);

    writer.submit(vec![1]);
    assert_eq!(syncs.recv_timeout(PATIENCE), Ok(1));
    writer.submit(vec![2]);
    finish.send(Err(Error::Writer("the disk is full".into()))).unwrap();
    drop(writer);
    assert!(matches!(reports.iter().collect::<Vec<_>>()[..], [Err(Error::Writer(_))]));
    assert_eq!(syncs.iter().count(), 0);
}

#[test]
fn dropping_the_writer_stores_what_was_submitted_and_a_panic_is_reported() {
    let dir = tempfile::tempdir().unwrap();
    let open = || Store::open(dir.path(), Format { kind: "test", version: 1 }).unwrap();
    let (writer, _) = start(open());
    (0..200).for_each(|n| writer.submit(vec![n]));
    drop(writer);

    let (writer, reports) = start(open());
    writer.submit(vec![201, u8::MAX]);
    assert!(matches!(reports.recv_timeout(PATIENCE), Ok(Err(Error::Writer(_)))));
    drop(writer);
    assert_eq!(open().entries().unwrap().len(), 200);
}
