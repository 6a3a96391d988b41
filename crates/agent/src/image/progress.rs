//! What a pull's thread and the agent's loop share: how far the pull is, and whether to stop.

use std::io::{self, Read};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use allot_model::units::format_size_rounded;

use super::{Failure, Fault};

const CANCEL_POLL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Progress {
    is_cancelled: AtomicBool,
    /// In bytes of the layers as they are stored.
    done: AtomicU64,
    total: AtomicU64,
    /// Why the pull is not advancing.
    delay: Mutex<Option<String>>,
}

impl Progress {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub fn set_delay(&self, why: Option<String>) {
        *self.delay.lock().unwrap_or_else(PoisonError::into_inner) = why;
    }

    pub fn delay(&self) -> Option<String> {
        self.delay.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Such as `12MiB of 40MiB`.
    pub fn describe(&self) -> String {
        self.delay().unwrap_or_else(|| match self.total.load(Relaxed) {
            0 => "reading its manifest".into(),
            total => {
                let done = format_size_rounded(self.done().min(total));
                format!("{done} of {}", format_size_rounded(total))
            }
        })
    }

    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub fn set(&self, done: u64, total: u64) {
        self.done.store(done, Relaxed);
        self.total.store(total, Relaxed);
    }

    pub(super) fn check(&self) -> Result<(), Failure> {
        if self.is_cancelled.load(Relaxed) {
            return Err(Fault::Cancelled.because("the pull was cancelled"));
        }
        Ok(())
    }

    pub(super) fn sleep(&self, pause: Duration) -> Result<(), Failure> {
        let began = Instant::now();
        while let Some(left) = pause.checked_sub(began.elapsed()) {
            self.check()?;
            std::thread::sleep(left.min(CANCEL_POLL));
        }
        Ok(())
    }

    /// Counts what is read through it, and fails once the pull is cancelled.
    pub(super) fn counting<R: Read>(&self, source: R) -> Counted<'_, R> {
        Counted { progress: self, source }
    }
}

pub(super) struct Counted<'a, R> {
    progress: &'a Progress,
    source: R,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.progress.check()?;
        let count = self.source.read(buffer)?;
        self.progress.done.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}
