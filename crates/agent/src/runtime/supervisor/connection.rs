//! The supervisor's end of its connection to the agent. It blocks only when the supervisor exits.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::framing::{self, FrameReader};
use crate::formats::{Notice, NoticeFrame, Request, RequestFrame};

/// How long an exiting supervisor waits for an agent that does not read.
const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Connection {
    stream: UnixStream,
    token: u64,
    frames: FrameReader,
    /// In effect bounded by the number of tasks, because each starts and ends only once.
    send_queue: Vec<u8>,
    awaits_writable: bool,
}

impl Connection {
    pub fn new(stream: UnixStream, epoll: &Epoll, token: u64) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        Ok(Self {
            stream,
            token,
            frames: FrameReader::default(),
            send_queue: Vec::new(),
            awaits_writable: false,
        })
    }

    pub fn close(self, epoll: &Epoll) {
        let _ = epoll.delete(&self.stream);
    }

    /// Reads only when every buffered request has been taken, so that a backlog stays in the agent.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        if self.has_request() {
            return Ok(());
        }
        match self.stream.read(buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.frames.extend(&buffer[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The socket, if nothing is buffered in either direction. Only then can it survive an upgrade.
    pub fn socket_if_idle(&self) -> Option<BorrowedFd<'_>> {
        (self.frames.is_empty() && self.send_queue.is_empty()).then(|| self.stream.as_fd())
    }

    pub fn has_request(&self) -> bool {
        self.frames.has_frame()
    }

    /// Also returns `None` for a request from a newer release.
    pub fn take_request(&mut self) -> io::Result<Option<Request>> {
        Ok(self.frames.take::<RequestFrame>()?.and_then(|frame| frame.request))
    }

    pub fn is_backed_up(&self) -> bool {
        !self.send_queue.is_empty()
    }

    pub fn send(&mut self, notices: impl Iterator<Item = Notice>, epoll: &Epoll) -> io::Result<()> {
        for notice in notices {
            framing::put_frame(&NoticeFrame { notice: Some(notice) }, &mut self.send_queue);
        }
        while self.is_backed_up() {
            match self.stream.write(&self.send_queue) {
                Ok(count) => drop(self.send_queue.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        if self.awaits_writable != self.is_backed_up() {
            self.awaits_writable = self.is_backed_up();
            let mut flags = EpollFlags::EPOLLIN;
            flags.set(EpollFlags::EPOLLOUT, self.awaits_writable);
            epoll.modify(&self.stream, &mut EpollEvent::new(flags, self.token))?;
        }
        Ok(())
    }

    /// Sends everything that is queued, and then `Exiting`. It blocks.
    pub fn send_exiting(&mut self) -> io::Result<()> {
        framing::put_frame(
            &NoticeFrame { notice: Some(Notice::Exiting(())) },
            &mut self.send_queue,
        );
        self.stream.set_nonblocking(false)?;
        self.stream.set_write_timeout(Some(TIMEOUT))?;
        self.stream.write_all(&std::mem::take(&mut self.send_queue))
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::epoll::EpollCreateFlags;

    use super::*;

    #[test]
    fn an_agent_that_is_behind_hears_everything_before_the_supervisor_leaves() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        let mut connection = Connection::new(ours, &epoll, 0).unwrap();
        let mut sent = vec![Notice::Wrote("x".repeat(100_000)); 100];
        connection.send(sent.iter().cloned(), &epoll).unwrap();
        assert!(connection.is_backed_up());

        let stopping = std::thread::spawn(move || connection.send_exiting());
        let mut bytes = Vec::new();
        let mut frames = FrameReader::default();
        theirs.read_to_end(&mut bytes).unwrap();
        stopping.join().unwrap().unwrap();
        frames.extend(&bytes);
        let heard = std::iter::from_fn(|| frames.take::<NoticeFrame>().unwrap()?.notice);
        sent.push(Notice::Exiting(()));
        assert!(heard.eq(sent));
    }
}
