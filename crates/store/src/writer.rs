//! Group commit: one thread that turns whatever has queued up into one batch and one sync.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use crate::{Batch, Error, Store};

/// A group is closed once it holds this much, since sled keeps a whole batch in memory.
const GROUP_BYTES: usize = 4 * 1024 * 1024;

/// Where a [`Writer`] puts its batches: a [`Store`], or something that stands in front of one.
pub trait Sink: Send + 'static {
    /// Stores the whole batch or none of it, and returns once it is durable.
    fn commit(&mut self, batch: Batch) -> Result<(), Error>;
}

impl Sink for Store {
    fn commit(&mut self, batch: Batch) -> Result<(), Error> {
        Store::commit(self, batch)
    }
}

impl Sink for std::sync::Arc<Store> {
    fn commit(&mut self, batch: Batch) -> Result<(), Error> {
        Store::commit(self, batch)
    }
}

/// Stores changes of type `T` in order, without making their sender wait.
///
/// The queue has no bound of its own. The sender knows how many changes it has submitted and how
/// many are durable, and must stop taking on work when the two are too far apart.
///
/// Dropping the writer waits until all that was submitted is stored, then drops the sink.
#[derive(Debug)]
pub struct Writer<T> {
    queue: Option<Sender<Vec<T>>>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> Writer<T> {
    /// Starts the thread, on which both functions run.
    ///
    /// `encode` adds one change to a batch. After each sync, `report` is told how many changes are
    /// durable, counted from the start. Once it is given an error nothing more is stored, and the
    /// daemon must stop, because its memory is ahead of its disk.
    pub fn start(
        sink: impl Sink,
        encode: impl FnMut(T, &mut Batch) + Send + 'static,
        mut report: impl FnMut(Result<u64, Error>) + Send + 'static,
    ) -> Result<Self, Error> {
        let (queue, queued) = mpsc::channel();
        let run = move || {
            let write = || write(sink, &queued, encode, |durable| report(Ok(durable)));
            match catch_unwind(AssertUnwindSafe(write)) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => report(Err(error)),
                Err(_) => report(Err(Error::Writer("it panicked, which is a bug".into()))),
            }
        };
        let thread = thread::Builder::new().name("store-writer".into()).spawn(run);
        let thread = thread.map_err(|cause| Error::Writer(format!("cannot start it: {cause}")))?;
        Ok(Self { queue: Some(queue), thread: Some(thread) })
    }

    /// Queues changes that are stored all or not at all. Never blocks.
    pub fn submit(&self, changes: Vec<T>) {
        if let Some(queue) = &self.queue
            && !changes.is_empty()
        {
            // The thread is gone only after a failure, which it has reported.
            let _ = queue.send(changes);
        }
    }
}

impl<T> Drop for Writer<T> {
    fn drop(&mut self) {
        self.queue = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn write<T>(
    mut sink: impl Sink,
    queued: &Receiver<Vec<T>>,
    mut encode: impl FnMut(T, &mut Batch),
    mut report: impl FnMut(u64),
) -> Result<(), Error> {
    let mut count = 0;
    while let Ok(first) = queued.recv() {
        let mut batch = Batch::new();
        for changes in std::iter::once(first).chain(queued.try_iter()) {
            count += changes.len() as u64;
            changes.into_iter().for_each(|change| encode(change, &mut batch));
            if batch.bytes() >= GROUP_BYTES {
                break;
            }
        }
        sink.commit(batch)?;
        report(count);
    }
    Ok(())
}
