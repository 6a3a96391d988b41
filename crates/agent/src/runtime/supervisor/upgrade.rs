//! Upgrades the supervisor by executing the agent's executable in the same process.
//!
//! Children, pending signals and the subreaper flag survive an exec by themselves. The rest of the
//! state is passed in an in-memory file, along with the descriptors that it refers to.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use prost::Message;

use crate::formats::{Handover, Hello};
use crate::host::process;
use crate::host::procfs::fd_path;
use crate::sandbox::data_dir::DataDir;

/// The agent's executable, if it is a different file from this process's.
pub(super) fn newer_program(hello: &Hello) -> Option<File> {
    let program = File::open(format!("/proc/{}/exe", hello.pid?)).ok()?;
    let theirs = program.metadata().ok()?;
    let ours = fs::metadata("/proc/self/exe").ok()?;
    ((theirs.dev(), theirs.ino()) != (ours.dev(), ours.ino())).then_some(program)
}

impl Handover {
    /// Returns only if the exec fails, and has then changed nothing.
    pub(crate) fn execute(&self, program: &File, dir: &DataDir, kept: &[BorrowedFd]) -> io::Error {
        let set =
            |flag| kept.iter().try_for_each(|fd| fcntl(fd, FcntlArg::F_SETFD(flag)).map(drop));
        let attempt = || -> io::Result<Infallible> {
            let mut file = File::from(memfd_create(c"handover", MFdFlags::empty())?);
            file.write_all(&self.encode_to_vec())?;
            let path = CString::new(fd_path(program).as_os_str().as_encoded_bytes())?;
            let dir = CString::new(dir.root().as_os_str().as_encoded_bytes())?;
            let number = CString::new(file.as_raw_fd().to_string())?;
            set(FdFlag::empty())?;
            // The standard library's exec would unblock signals, and a pending one would be lost.
            Ok(nix::unistd::execv(&path, &[super::NAME, &dir, &number])?)
        };
        let Err(error) = attempt();
        let _ = set(FdFlag::FD_CLOEXEC);
        error
    }

    /// `number` is the descriptor that [`execute`](Self::execute) passed as an argument.
    pub(crate) fn receive(number: &OsStr) -> io::Result<Self> {
        let number = number.to_string_lossy().parse().map_err(io::Error::other)?;
        let mut file = File::from(process::inherit(number)?);
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        Ok(Self::decode(&bytes[..])?)
    }
}
