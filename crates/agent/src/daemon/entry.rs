//! Starts a later process in a running task: a health check, or the command of an `allot exec`.
//!
//! The process gets what the task's command had. The user and the directory come from the task's
//! record. The environment may hold secrets, so only the supervisor keeps it, in memory.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use allot_model::TaskId;
use allot_proto::v1::Assignment;
use prost::Message;

use crate::daemon::launch::{Launcher, PATH};
use crate::formats::{Environment, Launch, Setting};
use crate::host::procfs::Stat;
use crate::runtime::cgroups::Group;
use crate::runtime::containment::TaskProcess;
use crate::runtime::start::{self, ExecMark, Inherited, Program};
use crate::runtime::stdin::StdinWriter;
use crate::tasks::TaskRecord;

/// The way into one running task.
pub(crate) struct Entry {
    /// Without a command.
    pub launch: Launch,
    pub group: Option<Group>,
    sandbox: PathBuf,
    command_pid: i32,
    /// For a contained task, the process whose namespaces to enter.
    process: Option<io::Result<TaskProcess>>,
}

/// A process that has been forked, and may not have executed its program yet.
pub(crate) struct Forked {
    pub pid: i32,
    /// For [`start::Failure::read`].
    pub status_pipe: OwnedFd,
    pub stdin: Option<StdinWriter>,
}

impl Entry {
    /// Call [`set_environment`](Self::set_environment) next.
    pub fn new(launcher: &Launcher, id: &TaskId, record: &TaskRecord) -> io::Result<Self> {
        let sandbox = launcher.dir.sandbox(id.as_str());
        let Setting { user, user_name, cwd } = match &record.setting {
            Some(setting) => Setting::clone(setting),
            None => earlier_setting(launcher, record, fs::metadata(&sandbox)?.uid())?,
        };
        let launch = Launch {
            id: id.to_string(),
            env: record.health.as_ref().map(|it| it.env.clone()).unwrap_or_default(),
            cwd,
            user,
            user_name,
            keeps_attributes: launcher.embedded,
            options: record.options,
            ..Launch::default()
        };
        let group = record.cgroups.clone().map(|layout| Group::of(Arc::new(layout), id.as_str()));
        let command_pid = record.command_pid.unwrap_or(0);
        let open = || TaskProcess::open(command_pid, group.as_ref());
        let process = record.options.contained.then(open);
        Ok(Self { launch, group, sandbox, command_pid, process })
    }

    /// `kept` is the supervisor's copy. It has none if it did not start the task itself, or did so
    /// as release 0.1. The command's own memory is read then, which blocks.
    pub fn set_environment(&mut self, kept: &[u8]) {
        if let Some(kept) = Environment::decode(kept).ok().filter(|it| !it.variables.is_empty()) {
            self.launch.env = kept.variables;
            return;
        }
        // Servers such as Redis overwrite that memory with their title, so it only fills gaps.
        let found = fs::read(format!("/proc/{}/environ", self.command_pid)).unwrap_or_default();
        let found = found.split(|&byte| byte == 0).filter_map(|it| str::from_utf8(it).ok());
        let found = found.filter_map(|it| it.split_once('=')).filter(|it| !it.0.contains(' '));
        for (name, value) in found.chain([("PATH", PATH)]) {
            let start = format!("{name}=");
            if !self.launch.env.iter().any(|it| it.starts_with(&start)) {
                self.launch.env.push(start + value);
            }
        }
    }

    /// Whether the task's command has ended.
    pub fn is_over(&self) -> bool {
        match &self.process {
            Some(Ok(process)) => process.has_ended(),
            Some(Err(error)) => error.kind() == io::ErrorKind::NotFound,
            None => {
                self.command_pid != 0 && Stat::of(self.command_pid).is_none_or(|it| it.is_zombie)
            }
        }
    }

    /// Starts `launch`, which is [`Self::launch`] with a command. It blocks. A terminal takes the
    /// place of `outputs`. A process with a mark dies with the calling thread.
    pub fn start(
        &self,
        launch: &Launch,
        outputs: [OwnedFd; 2],
        exec_mark: Option<ExecMark>,
    ) -> io::Result<Forked> {
        if let Some(user) = &launch.user {
            // Only the pipe's owner may reopen it as /dev/stdout.
            let chown = |it| std::os::unix::fs::fchown(it, Some(user.uid), Some(user.gid));
            outputs.iter().try_for_each(chown)?;
        }
        let join_files = self.group.as_ref().map(Group::join_files).transpose();
        let join_files = join_files.map_err(|error| io::Error::other(error.to_string()))?;
        let process = self.process.as_ref().map(Result::as_ref).transpose();
        let process = process.map_err(|error| io::Error::other(error.to_string()))?;
        let mounts = process.map(|it| it.mounts(launch.options.in_image)).transpose()?;
        let namespaces = process.zip(mounts.as_ref()).map(|(it, mounts)| it.namespaces(mounts));
        let (stdin, reader) = StdinWriter::open(launch, namespaces.as_ref())?.unzip();
        let mut program = Program::new(launch, &self.sandbox, outputs.each_ref().map(AsFd::as_fd))?;
        program.set_stdin(launch, reader.as_ref().map(AsFd::as_fd));
        program.namespaces = namespaces;
        program.exec_mark = exec_mark;
        program.dies_with_parent = exec_mark.is_some();
        let (pid, status_pipe) =
            start::spawn(&program, &join_files.unwrap_or_default(), &Inherited::read()?)?;
        Ok(Forked { pid, status_pipe, stdin })
    }
}

/// Release 0.1 stored no setting. A sandbox belongs to its task's user, who cannot give it away.
fn earlier_setting(launcher: &Launcher, record: &TaskRecord, owner: u32) -> io::Result<Setting> {
    if let Some(health) = record.health.as_ref().filter(|it| !it.argv.is_empty()) {
        let user_name = owner.to_string();
        return Ok(Setting { user: health.user.clone(), user_name, cwd: health.cwd.clone() });
    }
    let user = (launcher.users.with_uid(owner))
        .ok_or_else(|| io::Error::other("its user is no longer among the agent's --task-users"))?;
    let task = Assignment::decode(&*record.assignment).ok().and_then(|it| it.task);
    let cwd = task.and_then(|it| it.command?.cwd);
    Ok(Setting { user: user.credentials.clone(), user_name: user.name.clone(), cwd })
}
