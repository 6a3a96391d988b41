//! A cell: the namespaces that one principal's tasks share, and the init process that holds them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use nix::poll::PollFlags;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

use super::template::{self, Sources};
use super::{Context, init};
use crate::formats::{CellSpec, Credentials, IdMap, Root};
use crate::host::process::{has_event, open_pidfd};
use crate::runtime::start::{self, in_helper, user_namespace};
use crate::sandbox::data_dir::DataDir;

const INIT_START: Duration = Duration::from_secs(60);

/// After this is dropped, its init exits as soon as no other process is left in the cell.
pub(super) struct Cell {
    pub spec: CellSpec,
    pub init_pid: i32,
    pub init: OwnedFd,
    pub sources: Sources,
    socket: UnixStream,
    hidden: Vec<Option<(u64, u64)>>,
    /// The user namespaces of its tasks in images. Tasks with the same maps share one.
    user_namespaces: Mutex<HashMap<(IdMap, IdMap), Weak<File>>>,
}

impl Cell {
    /// The init is a child of this process. It increments `reap_events` when it reaps an orphan.
    pub fn start(
        spec: &CellSpec,
        user: Option<&Credentials>,
        dir: &DataDir,
        reap_events: BorrowedFd,
    ) -> io::Result<Self> {
        let hidden = hidden_files(spec);
        let plan = template::plan(spec, user, dir)?;
        let (mut socket, far_end) = UnixStream::pair()?;
        let (sources, init_pid) = in_helper(|| {
            make_namespaces()?;
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
            let sources = template::build(spec, &plan, dir)?;
            Ok((sources, start::start_init(init::NAME, far_end.as_fd(), reap_events)?))
        })?;
        drop(far_end);
        socket.set_read_timeout(Some(INIT_START))?;
        let mut answer = [0];
        socket.read_exact(&mut answer).cannot("start the init of a PID namespace")?;
        if answer != [init::READY] {
            let error = io::Error::from_raw_os_error(answer[0].into());
            return Err(error).cannot("mount /proc and start an init");
        }
        let init = open_pidfd(init_pid)?;
        Ok(Self {
            spec: spec.clone(),
            init_pid,
            init,
            sources,
            socket,
            hidden,
            user_namespaces: Mutex::default(),
        })
    }

    /// The user namespace for a task in this image.
    pub fn user_namespace(&self, root: &Root) -> io::Result<Arc<File>> {
        let mut known = self.user_namespaces.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(namespace) = known.get(&(root.uids, root.gids)).and_then(Weak::upgrade) {
            return Ok(namespace);
        }
        known.retain(|_, namespace| namespace.strong_count() > 0);
        let namespace = start::make_user_namespace(root.uids, root.gids, self.init.as_fd());
        let namespace = Arc::new(namespace.cannot("make a user namespace for an image")?);
        known.insert((root.uids, root.gids), Arc::downgrade(&namespace));
        Ok(namespace)
    }

    /// False if the init has exited, or if a hidden file has been replaced and so is visible again.
    pub fn takes_tasks(&self) -> bool {
        hidden_files(&self.spec) == self.hidden && !has_event(&self.socket, PollFlags::POLLIN)
    }
}

/// The device and inode of each hidden file.
fn hidden_files(spec: &CellSpec) -> Vec<Option<(u64, u64)>> {
    spec.hidden.iter().map(|path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()))).collect()
}

/// An agent that is not root also needs a user namespace, which maps only its own ids.
fn make_namespaces() -> io::Result<()> {
    let uid = geteuid();
    let gid = getegid();
    let user = user_namespace();
    if !user.is_empty() {
        unshare(user).cannot("make a user namespace")?;
        let maps = [
            ("setgroups", "deny".into()),
            ("gid_map", format!("{gid} {gid} 1")),
            ("uid_map", format!("{uid} {uid} 1")),
        ];
        for (file, text) in maps {
            fs::write(format!("/proc/self/{file}"), text).cannot("use a user namespace")?;
        }
    }
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWPID)
        .cannot("make namespaces")
}
