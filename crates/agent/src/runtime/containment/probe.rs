//! Probes whether this agent can contain tasks, by containing one test process.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;

use super::cell::Cell;
use super::task_mounts::TaskMounts;
use crate::formats::{CellSpec, Containment, Launch};
use crate::host::process;
use crate::runtime::cgroups::JoinFiles;
use crate::runtime::start::{
    self, Failure, Inherited, Mounts, Namespaces, OwnMounts, Program, Step,
};
use crate::sandbox::data_dir::{DataDir, EXECUTORS};

const TASK: &str = "probe";

/// The error gives the cause and a remedy. The probe writes nothing to disk, which may be full.
pub(crate) fn probe(spec: &CellSpec, dir: &DataDir) -> Result<(), String> {
    let attempt = || {
        let null = File::options().write(true).open("/dev/null")?;
        let cell = Arc::new(Cell::start(spec, None, dir, null.as_fd())?);
        let init = cell.init_pid;
        let outcome = start_process(cell, dir, &null);
        process::kill_and_reap(init);
        outcome
    };
    attempt().map_err(|error| format!("{error}{}", remedy(&error)))
}

fn start_process(cell: Arc<Cell>, dir: &DataDir, null: &File) -> io::Result<()> {
    let namespace = TaskMounts::new(cell.clone(), dir, 0, TASK).make(&Containment::default())?;
    let own_mounts = OwnMounts {
        namespace: namespace.as_fd(),
        data_dir: cell.sources.data_dir.as_fd(),
        // Any directory can stand in for a sandbox.
        sandbox: std::ffi::CString::new(EXECUTORS)?,
        is_reused: false,
    };
    let launch = Launch::default();
    let mut program = Program::new(&launch, &dir.sandbox(TASK), [null.as_fd(); 2])?;
    program.namespaces =
        Some(Namespaces { member: cell.init.as_fd(), mounts: Mounts::Own(own_mounts) });
    let (pid, status_pipe) = start::spawn(&program, &JoinFiles::default(), &Inherited::read()?)?;
    process::wait(pid, 0);
    match Failure::read(&status_pipe) {
        // The test process has no program, so reaching the exec is success.
        Some(Failure { step: Step::Execute, .. }) => Ok(()),
        Some(Failure { errno, .. }) => {
            let error = io::Error::from(errno);
            Err(io::Error::new(error.kind(), format!("cannot confine a process: {error}")))
        }
        None => Err(io::Error::other("a process died while it was being confined")),
    }
}

fn remedy(error: &io::Error) -> &'static str {
    let is_root = nix::unistd::geteuid().is_root();
    let apparmor =
        std::fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
    match error.kind() {
        ErrorKind::Unsupported => "; it needs Linux 5.12 or later, with namespaces and seccomp",
        ErrorKind::PermissionDenied if is_root => {
            "; root needs CAP_SYS_ADMIN for it, which a container usually lacks"
        }
        ErrorKind::PermissionDenied if apparmor.is_ok_and(|it| it.trim() == "1") => {
            "; AppArmor restricts user namespaces here, so load Allot's profile or run the agent as root"
        }
        ErrorKind::PermissionDenied | ErrorKind::StorageFull if !is_root => {
            "; allow user namespaces (sysctl user.max_user_namespaces), or run the agent as root"
        }
        _ => "",
    }
}
