//! What the agent and its supervisor say to each other: protobuf, each message after its length.
//!
//! The two may be of different releases. Fields are only ever added, and any other change raises
//! [`VERSION`].

use std::time::Duration;

use prost::Message;

use crate::host::users::Credentials;
use crate::runtime::cgroups::{Layout, Limits};
use crate::runtime::containment::Containment;

pub(crate) const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RequestFrame {
    #[prost(oneof = "Request", tags = "1, 2, 3, 4, 5, 20, 21, 22, 23")]
    pub request: Option<Request>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Request {
    /// Comes first. The answer is every start and end that the supervisor holds, then `Holding`.
    #[prost(message, tag = "1")]
    Hello(Hello),
    #[prost(message, tag = "2")]
    Launch(Box<Launch>),
    #[prost(string, tag = "3")]
    Kill(String),
    /// The task's end is in the agent's store.
    #[prost(string, tag = "4")]
    Forget(String),
    /// Adopt a task that this supervisor does not hold, or else kill its remains and report its end.
    #[prost(message, tag = "5")]
    Abandon(Abandon),
    /// End a task for the disk that it takes.
    #[prost(message, tag = "20")]
    Overflow(Overflow),
    #[prost(message, tag = "21")]
    KillWithin(KillWithin),
    #[prost(message, tag = "22")]
    Read(Read),
    /// Whether the agent has a master, without which it hears from no reader.
    #[prost(bool, tag = "23")]
    Reachable(bool),
}

/// The reader of a task with backpressure is there, and has had what lies before these offsets.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Read {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(uint64, tag = "2")]
    pub stdout: u64,
    #[prost(uint64, tag = "3")]
    pub stderr: u64,
}

/// A kill with this grace period. It can only shorten one that is under way.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct KillWithin {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(uint64, tag = "2")]
    pub grace_millis: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Hello {
    /// Where to make the cgroups of the tasks launched from now on.
    #[prost(message, optional, tag = "1")]
    pub cgroups: Option<Layout>,
    /// Kill every task when this connection ends.
    #[prost(bool, tag = "2")]
    pub embedded: bool,
    /// The agent's process. If its program is another, the supervisor changes to that.
    #[prost(int32, optional, tag = "20")]
    pub pid: Option<i32>,
    /// With less than this free, less output is kept.
    #[prost(uint64, tag = "21")]
    pub disk_reserve: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Launch {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, repeated, tag = "2")]
    pub argv: Vec<String>,
    /// The whole environment, as `NAME=VALUE`.
    #[prost(string, repeated, tag = "3")]
    pub env: Vec<String>,
    #[prost(string, optional, tag = "4")]
    pub cwd: Option<String>,
    /// `None` for the supervisor's own.
    #[prost(message, optional, tag = "5")]
    pub user: Option<Credentials>,
    #[prost(message, required, tag = "6")]
    pub limits: Limits,
    #[prost(message, required, tag = "20")]
    pub terms: Terms,
    /// For messages.
    #[prost(string, tag = "8")]
    pub user_name: String,
    #[prost(message, optional, tag = "30")]
    pub files: Option<crate::sandbox::fetch::Files>,
    /// For the ledger, which takes it out.
    #[prost(message, optional, boxed, tag = "31")]
    pub health: Option<Box<crate::runtime::health::Health>>,
    /// For a custom executor. It is in `env` too, and the supervisor has no use for it.
    #[prost(string, optional, tag = "40")]
    pub executor_secret: Option<String>,
    /// Executed in place of the first word of `argv`.
    #[prost(string, optional, tag = "50")]
    pub program: Option<String>,
    /// Whether to make the directory for temporary files in the sandbox.
    #[prost(bool, tag = "60")]
    pub has_temp_dir: bool,
    /// Where to make a link to that directory, if its own path is too long for `TMPDIR`.
    #[prost(string, optional, tag = "61")]
    pub temp_link: Option<String>,
    /// The task of an embedded agent keeps the limits and priorities of the person who runs it.
    #[prost(bool, tag = "62")]
    pub keeps_attributes: bool,
    /// Only for a supervisor that says it [can contain](Holding::can_contain).
    #[prost(message, optional, tag = "70")]
    pub containment: Option<Containment>,
}

/// What a supervisor must know of a running task. The agent stores them, for an adoption.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub(crate) struct Terms {
    #[prost(uint64, tag = "1")]
    pub grace_millis: u64,
    #[prost(uint64, optional, tag = "2")]
    pub time_limit_millis: Option<u64>,
    /// Kept of each stream.
    #[prost(uint64, optional, tag = "3")]
    pub output_bytes: Option<u64>,
    /// Of the sandbox. Zero is no limit.
    #[prost(uint64, tag = "4")]
    pub disk_bytes: u64,
    #[prost(bool, tag = "5")]
    pub cpu_cap: bool,
    #[prost(bool, tag = "6")]
    pub backpressure: bool,
    #[prost(bool, tag = "7")]
    pub contained: bool,
}

impl Terms {
    pub fn time_limit(&self) -> Option<Duration> {
        self.time_limit_millis.map(Duration::from_millis)
    }
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Overflow {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub why: String,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Adoption {
    #[prost(message, required, tag = "1")]
    pub terms: Terms,
    /// Which of the cgroup's processes is the command.
    #[prost(int32, optional, tag = "2")]
    pub leader: Option<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Abandon {
    #[prost(string, tag = "1")]
    pub id: String,
    /// The layout under which it was launched.
    #[prost(message, optional, tag = "2")]
    pub cgroups: Option<Layout>,
    /// `None` if the machine has started again since.
    #[prost(message, optional, tag = "20")]
    pub adoption: Option<Adoption>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct NoticeFrame {
    #[prost(oneof = "Notice", tags = "1, 2, 3, 4, 5, 6, 20, 21")]
    pub notice: Option<Notice>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Notice {
    #[prost(message, tag = "1")]
    Holding(Holding),
    #[prost(message, tag = "2")]
    Started(Started),
    /// No process of the task is left, and all its output is in the files.
    #[prost(message, tag = "3")]
    Ended(End),
    /// The task's output has grown.
    #[prost(string, tag = "4")]
    Wrote(String),
    /// This supervisor is stopping, and has not touched the launch. It is for the next one.
    #[prost(message, tag = "5")]
    Returned(Box<Launch>),
    /// Comes last, from a supervisor that has told every end. It has not read any other launch.
    #[prost(message, tag = "6")]
    Leaving(()),
    /// The task has a process that SIGKILL has not ended. Its end follows if that changes.
    #[prost(string, tag = "20")]
    Stuck(String),
    /// The supervisor has changed to the agent's program since it told what it holds.
    #[prost(message, tag = "21")]
    Upgraded(()),
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Holding {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// The tasks that have not ended.
    #[prost(string, repeated, tag = "2")]
    pub tasks: Vec<String>,
    /// The supervisor's process.
    #[prost(int32, optional, tag = "20")]
    pub pid: Option<i32>,
    /// One that cannot would start a task that is to be contained as if it were not.
    #[prost(bool, tag = "21")]
    pub can_contain: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Started {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(uint64, tag = "2")]
    pub unix_micros: u64,
    /// The command's process, which also names its process group.
    #[prost(int32, optional, tag = "20")]
    pub leader: Option<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct End {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(uint64, optional, tag = "2")]
    pub started_unix_micros: Option<u64>,
    #[prost(uint64, tag = "3")]
    pub unix_micros: u64,
    #[prost(enumeration = "Cause", tag = "4")]
    pub cause: i32,
    /// Explains `BadCommand`, `Fault` and `DiskLimit`.
    #[prost(string, tag = "5")]
    pub message: String,
    #[prost(int32, optional, tag = "6")]
    pub exit_code: Option<i32>,
    #[prost(int32, optional, tag = "7")]
    pub signal: Option<i32>,
    #[prost(uint64, tag = "8")]
    pub oom_kills: u64,
    #[prost(uint64, optional, tag = "9")]
    pub mem_limit: Option<u64>,
    #[prost(uint64, optional, tag = "10")]
    pub mem_peak: Option<u64>,
    #[prost(uint64, tag = "11")]
    pub output_bytes: u64,
    /// Output that could not be written to disk.
    #[prost(uint64, tag = "12")]
    pub lost_output_bytes: u64,
    #[prost(uint64, optional, tag = "20")]
    pub cpu_micros: Option<u64>,
    #[prost(uint64, optional, tag = "21")]
    pub throttled_micros: Option<u64>,
    /// The supervisor that started it died, and with it the means to learn its exit status.
    #[prost(bool, tag = "22")]
    pub adopted: bool,
    /// The processes that outlived the command and were ended, and the names of the first few.
    #[prost(uint32, tag = "23")]
    pub leftovers: u32,
    #[prost(string, repeated, tag = "24")]
    pub leftover_names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub(crate) enum Cause {
    /// An earlier supervisor may have started it.
    Abandoned = 0,
    /// The command ended by itself.
    Exited = 1,
    Killed = 2,
    /// The supervisor was told to stop.
    Shutdown = 3,
    /// The command could not be started as written.
    BadCommand = 4,
    /// The supervisor could not prepare for it.
    Fault = 5,
    /// Abandoned, and it has no sandbox, which is the first thing that a launch makes.
    NoTrace = 6,
    FetchFailed = 30,
    TimeLimit = 20,
    DiskLimit = 21,
}

pub(crate) fn put_frame(message: &impl Message, buffer: &mut Vec<u8>) {
    let body = message.encode_to_vec();
    buffer.extend((body.len() as u32).to_le_bytes());
    buffer.extend(body);
}

/// Bytes that have arrived, and are taken out one whole message at a time.
#[derive(Default)]
pub(crate) struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
}

impl Inbox {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.extend(bytes);
    }

    fn frame(&self) -> Option<&[u8]> {
        let (length, rest) = self.bytes[self.taken..].split_first_chunk()?;
        rest.get(..u32::from_le_bytes(*length) as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.taken == self.bytes.len()
    }

    pub fn has_frame(&self) -> bool {
        self.frame().is_some()
    }

    pub fn take<M: Message + Default>(&mut self) -> std::io::Result<Option<M>> {
        let Some(frame) = self.frame() else { return Ok(None) };
        let message = M::decode(frame)?;
        self.taken += size_of::<u32>() + frame.len();
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_whole_however_the_bytes_arrive() {
        let sent = ["a", "bb"].map(|id| RequestFrame { request: Some(Request::Kill(id.into())) });
        let mut bytes = Vec::new();
        sent.iter().for_each(|frame| put_frame(frame, &mut bytes));
        for size in 1..=bytes.len() {
            let (mut inbox, mut received) = (Inbox::default(), Vec::<RequestFrame>::new());
            for piece in bytes.chunks(size) {
                inbox.extend(piece);
                received.extend(std::iter::from_fn(|| inbox.take().unwrap()));
            }
            assert_eq!(received, sent);
        }
    }
}
