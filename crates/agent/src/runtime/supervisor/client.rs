//! The agent's client for the supervisor: connects to the running one, or starts a new one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::framing::{self, FrameReader};
use crate::formats::{Hello, Notice, NoticeFrame, Request, RequestFrame};
use crate::host::procfs::fd_path;
use crate::sandbox::data_dir::DataDir;

const LOG_BYTES: u64 = 1024 * 1024;

pub(crate) struct Client {
    stream: UnixStream,
    frames: FrameReader,
    send_queue: Vec<u8>,
    buffer: Vec<u8>,
    /// Set if this agent started the supervisor.
    child: Option<Child>,
}

impl Client {
    pub async fn connect(dir: &DataDir, hello: Hello) -> io::Result<Self> {
        // A socket's path is limited to 107 bytes, and the data directory's path may be longer. So
        // open the directory, and reach the socket through the short path `/proc/self/fd/N/socket`.
        let home = File::open(dir.supervisor())?;
        let path = fd_path(&home).join("socket");
        let (stream, child) = match UnixStream::connect(&path).await {
            Ok(stream) => (stream, None),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                // Bind and connect before starting the supervisor, so there is no need to wait for
                // it.
                let _ = fs::remove_file(&path);
                let listener = UnixListener::bind(&path)?;
                (UnixStream::connect(&path).await?, Some(start(dir, listener)?))
            }
            Err(error) => return Err(error),
        };
        let buffer = vec![0; 16 * 1024];
        let mut client =
            Self { stream, frames: FrameReader::default(), send_queue: Vec::new(), buffer, child };
        client.send(Request::Hello(hello));
        Ok(client)
    }

    /// Queues a request, which [`exchange`](Self::exchange) writes.
    pub fn send(&mut self, request: Request) {
        framing::put_frame(&RequestFrame { request: Some(request) }, &mut self.send_queue);
    }

    /// Writes the queued requests, and waits for notices. Safe to cancel.
    pub async fn exchange(&mut self) -> io::Result<Vec<Notice>> {
        loop {
            let mut notices = Vec::new();
            while let Some(frame) = self.frames.take::<NoticeFrame>()? {
                notices.extend(frame.notice);
            }
            if !notices.is_empty() {
                return Ok(notices);
            }
            tokio::select! {
                biased;
                ready = self.stream.writable(), if !self.send_queue.is_empty() => {
                    match ready.and_then(|()| self.stream.try_write(&self.send_queue)) {
                        Ok(count) => drop(self.send_queue.drain(..count)),
                        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                        // The supervisor is gone, but its last notices must still be read.
                        Err(_) => self.send_queue.clear(),
                    }
                }
                ready = self.stream.readable() => {
                    match ready.and_then(|()| self.stream.try_read(&mut self.buffer)) {
                        Ok(0) => return Err(io::Error::other("it closed the connection")),
                        Ok(count) => self.frames.extend(&self.buffer[..count]),
                        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                        Err(error) => return Err(error),
                    }
                }
            }
        }
    }

    /// Writes the queued requests, and closes the sending side of the socket.
    pub async fn hang_up(&mut self) {
        let _ = self.stream.write_all(&self.send_queue).await;
        let _ = self.stream.shutdown().await;
    }

    /// Waits until a supervisor that this agent started has exited.
    pub async fn exited(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.wait().await;
        }
    }
}

fn start(dir: &DataDir, listener: UnixListener) -> io::Result<Child> {
    let log = File::options().create(true).append(true).open(dir.supervisor_log())?;
    if log.metadata()?.len() > LOG_BYTES {
        log.set_len(0)?;
    }
    // `/proc/self/exe` is the running program, even after an upgrade has replaced its file.
    Command::new("/proc/self/exe")
        .arg0(OsStr::from_bytes(super::NAME.to_bytes()))
        .arg(dir.root())
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()
}
