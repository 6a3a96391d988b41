//! The keeper: the one thread that writes this master's archive. It applies pages, enforces
//! retention, and freezes or replaces the file when asked.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_archive::{Reader, Retention, Snapshot, Writer};
use allot_proto::store::ArchivePage;
use allot_store::Store;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{OwnedRwLockReadGuard, oneshot};
use tonic::Status;
use tracing::{info, warn};

use super::{Archive, Order, Progress, path_in};
use crate::access::wall_clock;
use crate::{Config, Error};

/// Pages gather for this long, because each transaction costs a sync.
const GATHER: Duration = Duration::from_millis(250);
const IDLE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// Retention gets at least this long in each round.
const TRIM_SLICE: Duration = Duration::from_millis(20);
/// The archive shrinks to leave this much of the disk to the cluster's state...
const KEPT_FREE_BYTES: u64 = 512 << 20;
/// ...but not below this size, since something else has then filled the disk.
const LEAST_BYTES: u64 = 256 << 20;
const PART_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Archive(#[from] allot_archive::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Failure {
    fn is_damage(&self) -> bool {
        matches!(self, Self::Archive(error) if error.is_damage())
    }
}

/// The archive's file, which SQLite does not change for as long as this lives.
pub(crate) struct Frozen {
    /// The number of the first entry that it lacks.
    pub position: u64,
    pub length: u64,
    _snapshot: Mutex<Snapshot>,
    file: Arc<File>,
    _not_replaced: OwnedRwLockReadGuard<()>,
}

impl Frozen {
    /// The file's bytes, a part at a time. Blocks.
    pub fn parts(self: Arc<Self>) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        (0..self.length).step_by(PART_BYTES as usize).map(move |start| {
            let mut part = vec![0; PART_BYTES.min(self.length - start) as usize];
            self.file.read_exact_at(&mut part, start).map(|()| part)
        })
    }
}

/// Dropping it stops the thread, once that has applied what it has.
pub(crate) struct Keeper {
    pub archive: Arc<Archive>,
    stopped: oneshot::Receiver<()>,
}

impl Keeper {
    /// Opens the archive, or creates it. The thread holds `store`, for its lock. Blocks.
    pub fn start(config: &Config, store: Arc<Store>, is_alone: bool) -> Result<Self, Error> {
        let archive = Arc::new(Archive { path: path_in(&config.data_dir), ..Archive::default() });
        archive.set_position_of_others(if is_alone { u64::MAX } else { 0 });
        let retention = Retention { age: config.keep_history, bytes: config.history_bytes };
        let mut work =
            Work { archive: archive.clone(), retention, is_alone, open: None, skipped: 0 };
        let opened = match work.publish() {
            Err(failure) if failure.is_damage() => work.set_aside(&failure),
            opened => opened,
        };
        opened
            .map_err(|why| Error::Archive { path: archive.path.clone(), why: why.to_string() })?;
        let (running, stopped) = oneshot::channel();
        let run = move || {
            work.run();
            drop((store, running));
        };
        let thread = std::thread::Builder::new().name("master-archive".into()).spawn(run);
        thread.map_err(|why| Error::Internal(format!("cannot start a thread: {why}")))?;
        Ok(Self { archive, stopped })
    }

    fn signal_stop(&self) {
        self.archive.inbox.lock().is_stopping = true;
        self.archive.has_work.notify_one();
    }

    pub async fn stop(mut self) {
        self.signal_stop();
        let _ = (&mut self.stopped).await;
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.signal_stop();
    }
}

struct Open {
    writer: Writer,
    /// For copies. It stays open, because closing any descriptor of a file releases the locks that
    /// SQLite holds on it.
    file: Arc<File>,
}

struct Work {
    archive: Arc<Archive>,
    retention: Retention,
    /// There is no other member to copy from.
    is_alone: bool,
    open: Option<Open>,
    skipped: u64,
}

impl Work {
    fn run(mut self) {
        let mut is_failing = false;
        let mut pause = Duration::ZERO;
        loop {
            let (orders, is_stopping) = self.wait(pause, is_failing);
            let outcome = match self.round(orders) {
                Err(failure) if failure.is_damage() => self.set_aside(&failure).map(|()| true),
                outcome => outcome,
            };
            match (&outcome, std::mem::replace(&mut is_failing, outcome.is_err())) {
                (Err(why), false) => warn!("cannot write the archive, and will try again: {why}"),
                (Ok(_), true) => info!("the archive is being written again"),
                _ => {}
            }
            if is_stopping {
                return;
            }
            pause = outcome.map_or(RETRY, |has_more| if has_more { Duration::ZERO } else { IDLE });
        }
    }

    /// Waits for work, for at most `pause`.
    fn wait(&self, pause: Duration, is_failing: bool) -> (Vec<Order>, bool) {
        let position = self.archive.position();
        let had_gap = self.archive.progress.borrow().has_gap;
        let mut until = Instant::now() + pause;
        let mut inbox = self.archive.inbox.lock();
        while !inbox.is_stopping && inbox.orders.is_empty() {
            inbox.drop_before(position);
            let has_new_gap = !had_gap && inbox.end_of_gap(position).is_some();
            if !is_failing && (inbox.has_page_at(position) || has_new_gap) {
                let gather = if inbox.is_hurried { Duration::ZERO } else { GATHER };
                until = until.min(Instant::now() + gather);
            }
            if self.archive.has_work.wait_until(&mut inbox, until).timed_out() {
                break;
            }
        }
        inbox.is_hurried = false;
        (std::mem::take(&mut inbox.orders), inbox.is_stopping)
    }

    /// Returns whether there is more to do at once.
    fn round(&mut self, orders: Vec<Order>) -> Result<bool, Failure> {
        for order in orders {
            match order {
                Order::Freeze(reply) => {
                    let unavailable = |why| Status::unavailable(format!("the archive: {why}"));
                    drop(reply.send(self.freeze().map_err(unavailable)));
                }
                Order::Replace(reply) => self.replace().map(|()| _ = reply.send(()))?,
                Order::Skip(reply) => self.skip_gap().map(|()| _ = reply.send(()))?,
            }
        }
        if self.is_alone {
            self.skip_gap()?;
        }
        let began = Instant::now();
        let has_more_pages = self.apply()?;
        self.publish()?;
        // Removing an entry costs about as much as adding it.
        let has_more_to_trim = self.trim(TRIM_SLICE + 2 * began.elapsed())?;
        self.publish()?;
        Ok(has_more_pages || has_more_to_trim)
    }

    fn open(&mut self) -> Result<&mut Open, Failure> {
        let open = match self.open.take() {
            Some(open) => open,
            None => {
                let writer = Writer::open(&self.archive.path)?;
                Open { writer, file: File::open(&self.archive.path)?.into() }
            }
        };
        Ok(self.open.insert(open))
    }

    fn publish(&mut self) -> Result<(), Failure> {
        let writer = &self.open()?.writer;
        let (position, bytes) = (writer.position(), writer.bytes()?);
        let mut inbox = self.archive.inbox.lock();
        inbox.drop_before(position);
        let has_gap = inbox.end_of_gap(position).is_some();
        drop(inbox);
        let progress = Progress { position, has_gap, bytes, skipped: self.skipped };
        self.archive.progress.send_if_modified(|it| std::mem::replace(it, progress) != progress);
        Ok(())
    }

    /// Returns whether it has left pages that were waiting.
    fn apply(&mut self) -> Result<bool, Failure> {
        let archive = self.archive.clone();
        let writer = &mut self.open()?.writer;
        let inbox = archive.inbox.lock();
        let (pages, wanted) = (inbox.pages_from(writer.position()), inbox.wanted_position);
        drop(inbox);
        if pages.is_empty() {
            return Ok(false);
        }
        let decoded = pages.iter().map(|page| ArchivePage::decode(&**page));
        let decoded = decoded.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
        writer.apply(decoded)?;
        Ok(writer.position() < wanted)
    }

    fn trim(&mut self, slice: Duration) -> Result<bool, Failure> {
        let began = Instant::now();
        let mut retention = self.retention;
        let Open { writer, file } = self.open()?;
        let disk = nix::sys::statvfs::fstatvfs(&**file).map_err(io::Error::from)?;
        let room = file.metadata()?.len() + disk.blocks_available() * disk.fragment_size();
        retention.bytes =
            retention.bytes.min(room.saturating_sub(KEPT_FREE_BYTES).max(LEAST_BYTES));
        while writer.trim(wall_clock(), retention)? {
            if began.elapsed() >= slice {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Copies that overlap share one frozen file, since it cannot be brought up to date meanwhile.
    fn freeze(&mut self) -> Result<Arc<Frozen>, Failure> {
        let archive = self.archive.clone();
        if let Some(frozen) = archive.frozen.lock().upgrade() {
            return Ok(frozen);
        }
        let Open { writer, file } = self.open()?;
        if !writer.checkpoint()? {
            return Err(io::Error::other("a long query is reading it; try again").into());
        }
        let snapshot = Reader::open(&archive.path)?.begin()?;
        let frozen = Arc::new(Frozen {
            position: snapshot.position(),
            length: file.metadata()?.len(),
            _snapshot: snapshot.into(),
            file: file.clone(),
            _not_replaced: archive.file_lock.clone().try_read_owned().map_err(io::Error::other)?,
        });
        *archive.frozen.lock() = Arc::downgrade(&frozen);
        Ok(frozen)
    }

    /// Closes the file, lets `change` move files around, and opens what is then there.
    fn reopen(&mut self, change: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), Failure> {
        let archive = self.archive.clone();
        let _no_readers = archive.file_lock.blocking_write();
        self.open = None;
        for ending in ["sqlite-wal", "sqlite-shm"] {
            match fs::remove_file(archive.path.with_extension(ending)) {
                Err(why) if why.kind() != io::ErrorKind::NotFound => return Err(why.into()),
                _ => {}
            }
        }
        change(&archive.path)?;
        archive.path.parent().into_iter().try_for_each(|dir| File::open(dir)?.sync_all())?;
        self.publish()
    }

    fn replace(&mut self) -> Result<(), Failure> {
        let incoming = self.archive.incoming_path();
        self.reopen(|path| fs::rename(incoming, path))
    }

    fn set_aside(&mut self, why: &Failure) -> Result<(), Failure> {
        let aside = self.archive.path.with_extension("damaged");
        warn!("the archive is damaged ({why}), and is moved to {}", aside.display());
        self.reopen(|path| fs::rename(path, aside))
    }

    fn skip_gap(&mut self) -> Result<(), Failure> {
        let position = self.open()?.writer.position();
        let Some(end) = self.archive.inbox.lock().end_of_gap(position) else { return Ok(()) };
        warn!(
            "no master has entries {position} to {} of the archive, so the history and the usage \
             lack them",
            end - 1
        );
        self.open()?.writer.skip_to(end)?;
        self.skipped += end - position;
        self.publish()
    }
}
