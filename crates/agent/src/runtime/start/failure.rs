//! How a child that fails before or at its exec tells its parent why, through the status pipe.

use std::os::fd::{OwnedFd, RawFd};

use nix::errno::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    JoinCgroup,
    Contain,
    Prepare,
    BecomeUser,
    ChangeDirectory,
    Execute,
    /// Opening the source of the mount with this index in [`Namespaces::binds`](super::Namespaces::binds).
    Open(u16),
    /// Creating that mount's target, and mounting on it.
    Mount(u16),
    /// Waiting for the output writer to open its file.
    OpenOutput,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub step: Step,
    pub errno: Errno,
}

impl Step {
    pub(super) fn failed(self) -> impl Fn(Errno) -> Failure {
        move |errno| Failure { step: self, errno }
    }

    /// A step is sent as its position in this list, and its mount's index.
    fn all(index: u16) -> [Self; 9] {
        use Step::{
            BecomeUser, ChangeDirectory, Contain, Execute, JoinCgroup, Mount, Open, OpenOutput,
            Prepare,
        };
        [
            JoinCgroup,
            Contain,
            Prepare,
            BecomeUser,
            ChangeDirectory,
            Execute,
            Open(index),
            Mount(index),
            OpenOutput,
        ]
    }
}

impl Failure {
    pub(super) fn write(self, status_writer: RawFd) {
        let index = if let Step::Open(index) | Step::Mount(index) = self.step { index } else { 0 };
        let position = Step::all(index).iter().position(|step| *step == self.step);
        let [low, high] = index.to_le_bytes();
        let bytes = [position.unwrap_or_default() as u8, self.errno as u8, low, high];
        // SAFETY: the buffer has the length given.
        unsafe { libc::write(status_writer, bytes.as_ptr().cast(), bytes.len()) };
    }

    /// Reads the status pipe once it is readable. A successful exec closes it with nothing written.
    pub fn read(status_pipe: &OwnedFd) -> Option<Self> {
        let mut bytes = [0; 4];
        nix::unistd::read(status_pipe, &mut bytes).ok().filter(|&count| count == bytes.len())?;
        let [position, errno, low, high] = bytes;
        let step = *Step::all(u16::from_le_bytes([low, high])).get(usize::from(position))?;
        Some(Self { step, errno: Errno::from_raw(errno.into()) })
    }
}
