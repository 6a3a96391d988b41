//! Probes whether this agent can contain tasks, by containing one test process.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;

use super::cell::Cell;
use super::task_mounts::TaskMounts;
use crate::formats::{CellSpec, Containment, Launch, Root};
use crate::host::process;
use crate::runtime::cgroups::JoinFiles;
use crate::runtime::start::{self, Failure, Inherited, Program, Step};
use crate::sandbox::data_dir::{DataDir, EXECUTORS, TEMP_LINKS};
use crate::sandbox::space::Space;
use crate::sandbox::tree::remove_tree;

/// No task can have this id.
const TASK: &str = "+probe";

/// The error gives the cause and a remedy. The probe writes nothing to disk, which may be full.
pub(crate) fn probe(spec: &CellSpec, dir: &DataDir) -> Result<(), String> {
    contain(spec, &Containment::default(), dir)
        .map_err(|error| format!("{error}{}", remedy(&error)))
}

/// As [`probe`], for running tasks in images. Call it only if `probe` has succeeded.
pub(crate) fn probe_images(spec: &CellSpec, dir: &DataDir) -> Result<(), String> {
    let (uids, gids) = start::own_id_maps(0, 0);
    // Any directory can stand in for an image.
    let root = Root { tree: TEMP_LINKS.into(), uids, gids, ..Root::default() };
    let _ = remove_tree(&dir.scratch(TASK));
    let outcome = contain(spec, &Containment { root: Some(root), ..Containment::default() }, dir);
    let _ = remove_tree(&dir.scratch(TASK));
    match outcome {
        // A full disk says nothing about the kernel, and will not last.
        Err(error) if Space::of(dir.root()).free > 1 << 20 => Err(format!(
            "{error}; images need Linux 5.19 or later with overlayfs and user namespaces, and a data \
             directory on a local file system such as ext4 or XFS"
        )),
        _ => Ok(()),
    }
}

fn contain(spec: &CellSpec, containment: &Containment, dir: &DataDir) -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    let cell = Arc::new(Cell::start(spec, None, dir, null.as_fd())?);
    let init = cell.init_pid;
    let outcome = start_process(cell, containment, dir, &null);
    process::kill_and_reap(init);
    outcome
}

fn start_process(
    cell: Arc<Cell>,
    containment: &Containment,
    dir: &DataDir,
    null: &File,
) -> io::Result<()> {
    let mut mounts = TaskMounts::new(cell, dir, 0, TASK);
    let namespace = mounts.make(containment)?;
    let mut launch = Launch::default();
    launch.options.in_image = containment.root.is_some();
    let mut program = Program::new(&launch, &dir.sandbox(TASK), [null.as_fd(); 2])?;
    // Any directory can stand in for a sandbox.
    program.namespaces = Some(mounts.furnish(&namespace, EXECUTORS, false, containment, None)?);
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
