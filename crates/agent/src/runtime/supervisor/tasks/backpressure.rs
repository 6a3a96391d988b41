//! Backpressure: makes a task wait for the reader of its output, as it would on a pipe.
//!
//! The supervisor stops reading a stream that is too far ahead of its reader. If the reader stays
//! silent for too long, the task continues without it.

use std::time::{Duration, Instant};

use nix::sys::epoll::{EpollEvent, EpollFlags};

use super::{Key, TOKENS_PER_TASK, Tasks};
use crate::formats::ReaderPosition;
use crate::sandbox::data_dir::Stream;

/// A reader that is silent for this long has left. A live one reports several times as often.
const READER_SILENCE: Duration = Duration::from_secs(30);
/// The longer timeout while the agent or the master is away, when no reader can report.
const OUTAGE: Duration = Duration::from_secs(600);

impl Tasks {
    /// A reader has had everything before these offsets, and wants the rest.
    pub fn on_read(&mut self, ReaderPosition { id, stdout, stderr }: &ReaderPosition) {
        let Some(&key) = self.by_id.get(id) else { return };
        for (stream, offset) in Stream::BOTH.into_iter().zip([*stdout, *stderr]) {
            let Some(task) = self.live.get_mut(&key).filter(|it| it.has_backpressure()) else {
                return;
            };
            task.reader_heard = Some(Instant::now());
            let output = &mut task.outputs[stream as usize];
            output.read = output.read.max(Some(offset));
            if output.read > output.paused_until {
                self.resume(key, stream);
            }
        }
    }

    /// Readers can reach the agent only while it is connected to a master.
    pub fn set_master_connected(&mut self, is_connected: bool) {
        let now = Instant::now();
        self.master_connected_since = is_connected.then_some(now);
        let waiting =
            self.live.iter().filter(|(_, it)| it.waits_for_reader() || it.input.is_some());
        for key in waiting.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.set_timer(key, now);
        }
    }

    /// When a blocked task gives up on its reader.
    pub(super) fn reader_deadline(&self, key: Key) -> Option<Instant> {
        let heard = self.live.get(&key).filter(|task| task.waits_for_reader())?.reader_heard?;
        Some(match self.master_connected_since {
            Some(since) => heard.max(since) + READER_SILENCE,
            None => heard + OUTAGE,
        })
    }

    pub(super) fn pause(&mut self, key: Key, stream: Stream, until: u64) {
        let Some(task) = self.live.get_mut(&key) else { return };
        let now = Instant::now();
        task.reader_heard = Some(now);
        let output = &mut task.outputs[stream as usize];
        output.paused_until = Some(until);
        // Remove the pipe, because epoll reports a hangup even if all events are masked.
        let _ = output.pipe.as_ref().map(|pipe| self.epoll.delete(pipe));
        self.set_timer(key, now);
    }

    /// Unblocks the task. If the reader returns, backpressure applies again.
    pub(super) fn forget_reader(&mut self, key: Key) {
        for stream in Stream::BOTH {
            if let Some(task) = self.live.get_mut(&key) {
                task.outputs[stream as usize].read = None;
            }
            self.resume(key, stream);
        }
    }

    fn resume(&mut self, key: Key, stream: Stream) {
        let Some(task) = self.live.get_mut(&key) else { return };
        let output = &mut task.outputs[stream as usize];
        let event = EpollEvent::new(EpollFlags::EPOLLIN, key * TOKENS_PER_TASK + stream as u64);
        if output.paused_until.take().is_some()
            && let Some(Err(error)) = output.pipe.as_ref().map(|pipe| self.epoll.add(pipe, event))
        {
            self.stop_unwatched(key, error);
        }
    }
}
