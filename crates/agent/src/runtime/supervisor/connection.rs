//! The supervisor's end of its connection to the agent. It blocks only to say goodbye.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::framing::{self, FrameReader};
use crate::formats::{Notice, NoticeFrame, Request, RequestFrame};

/// How long a supervisor that is leaving waits for an agent that reads nothing.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Connection {
    stream: UnixStream,
    token: u64,
    inbox: FrameReader,
    /// Bounded by the number of tasks: each starts and ends once.
    outbox: Vec<u8>,
    awaits_room: bool,
}

impl Connection {
    pub fn new(stream: UnixStream, epoll: &Epoll, token: u64) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        Ok(Self {
            stream,
            token,
            inbox: FrameReader::default(),
            outbox: Vec::new(),
            awaits_room: false,
        })
    }

    pub fn close(self, epoll: &Epoll) {
        let _ = epoll.delete(&self.stream);
    }

    /// Reads more only once every request in hand is taken, so a backlog waits in the agent.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        if self.has_request() {
            return Ok(());
        }
        match self.stream.read(buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.inbox.extend(&buffer[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The socket, while no part of a message is held on this side of it.
    pub fn at_rest(&self) -> Option<BorrowedFd<'_>> {
        (self.inbox.is_empty() && self.outbox.is_empty()).then(|| self.stream.as_fd())
    }

    pub fn has_request(&self) -> bool {
        self.inbox.has_frame()
    }

    /// `None` also for a request that only a later release knows.
    pub fn take_request(&mut self) -> io::Result<Option<Request>> {
        Ok(self.inbox.take::<RequestFrame>()?.and_then(|frame| frame.request))
    }

    pub fn is_backed_up(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub fn send(&mut self, notices: impl Iterator<Item = Notice>, epoll: &Epoll) -> io::Result<()> {
        for notice in notices {
            framing::put_frame(&NoticeFrame { notice: Some(notice) }, &mut self.outbox);
        }
        while self.is_backed_up() {
            match self.stream.write(&self.outbox) {
                Ok(count) => drop(self.outbox.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        if self.awaits_room != self.is_backed_up() {
            self.awaits_room = self.is_backed_up();
            let mut flags = EpollFlags::EPOLLIN;
            flags.set(EpollFlags::EPOLLOUT, self.awaits_room);
            epoll.modify(&self.stream, &mut EpollEvent::new(flags, self.token))?;
        }
        Ok(())
    }

    /// Sends all that is left, and then the last notice.
    pub fn take_leave(&mut self) -> io::Result<()> {
        framing::put_frame(&NoticeFrame { notice: Some(Notice::Exiting(())) }, &mut self.outbox);
        self.stream.set_nonblocking(false)?;
        self.stream.set_write_timeout(Some(PATIENCE))?;
        self.stream.write_all(&std::mem::take(&mut self.outbox))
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

        let leaving = std::thread::spawn(move || connection.take_leave());
        let (mut bytes, mut inbox) = (Vec::new(), FrameReader::default());
        theirs.read_to_end(&mut bytes).unwrap();
        leaving.join().unwrap().unwrap();
        inbox.extend(&bytes);
        let heard = std::iter::from_fn(|| inbox.take::<NoticeFrame>().unwrap()?.notice);
        sent.push(Notice::Exiting(()));
        assert!(heard.eq(sent));
    }
}
