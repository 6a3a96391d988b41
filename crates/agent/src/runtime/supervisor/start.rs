//! The steps of a launch: sandbox, namespaces, cgroup, pipes, process. Also explains a failed exec.

use std::ffi::CString;
use std::fs::DirBuilder;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};

use nix::errno::Errno;

use super::output::Output;
use super::writer;
use crate::formats::{Bind, Cause, End, Launch, OutputWriter, Root};
use crate::runtime::cgroups::{Group, JoinFiles};
use crate::runtime::containment::Cells;
use crate::runtime::fetcher::{self, FetchRequest};
use crate::runtime::start::{self, Failure, Fetcher, Inherited, Namespaces, Program, Step};
use crate::runtime::stdin::StdinWriter;
use crate::sandbox::content::passing;
use crate::sandbox::data_dir::{DataDir, Stream};
use crate::sandbox::fetch::FetchResult;
use crate::sandbox::sandboxes::{self, TEMP_DIR};

/// A process that has been forked, and may not have executed its program yet.
pub(super) struct Child {
    pub pid: i32,
    pub pending_exec: PendingExec,
    pub outputs: [Output; 2],
    pub stdin: Option<StdinWriter>,
    pub writer: Option<OutputWriter>,
}

/// What is needed to learn whether the exec succeeded, and to explain a failure.
pub(crate) struct PendingExec {
    pub status_pipe: OwnedFd,
    /// Set if the task has files to fetch.
    pub fetch_request: Option<FetchRequest>,
    /// Set if it has an output writer: that one's status pipe, and the path of its file.
    writer: Option<(OwnedFd, String)>,
    program: String,
    /// The `PATH` that is searched, if the program is not given by its path.
    search: Option<String>,
    cwd: String,
    user: String,
    binds: Vec<Bind>,
    in_image: bool,
}

/// An error here is the machine's fault. A bad command shows up later, in [`PendingExec`].
pub(super) fn start(
    launch: &Launch,
    dir: &DataDir,
    group: Option<&Group>,
    inherited: &Inherited,
    cells: &mut Cells,
) -> Result<Child, String> {
    let user = launch.user.as_ref();
    let sandbox = &dir.sandbox(&launch.id);
    // Other tasks never see the sandbox of a task in an image, but its own other users must.
    let mode = if image_of(launch).is_some_and(Root::may_change_user) { 0o755 } else { 0o700 };
    // This must come first, because recovery assumes that a task without a sandbox never started.
    // It also fails if the id has been used before.
    DirBuilder::new()
        .mode(0o700)
        .create(sandbox)
        .and_then(|()| match mode {
            0o700 => Ok(()),
            _ => std::fs::set_permissions(sandbox, PermissionsExt::from_mode(mode)),
        })
        .and_then(|()| match user {
            Some(user) => std::os::unix::fs::chown(sandbox, Some(user.uid), Some(user.gid)),
            None => Ok(()),
        })
        .map_err(|error| format!("cannot make the sandbox {}: {error}", sandbox.display()))?;
    if let Some(link) = &launch.temp_link {
        sandboxes::make_temp_link(link.as_ref(), sandbox)
            .map_err(|error| format!("cannot make the link {link} for TMPDIR: {error}"))?;
    }
    let namespaces = launch.containment.as_ref().map(|it| cells.admit(&launch.id, it, user));
    let namespaces =
        namespaces.transpose().map_err(|error| format!("cannot contain the task: {error}"))?;
    let join_files = match group {
        Some(group) => group.create(&launch.limits).and_then(|()| group.join_files()),
        None => Ok(JoinFiles::default()),
    };
    let join_files = join_files.map_err(|error| error.to_string())?;
    spawn(launch, dir, &join_files, namespaces, inherited)
        .map_err(|error| format!("cannot start a process: {error}"))
}

fn image_of(launch: &Launch) -> Option<&Root> {
    launch.containment.as_ref()?.root.as_ref()
}

/// The request for the task's fetcher, and the descriptors that it names.
fn fetch_request(
    launch: &Launch,
    dir: &DataDir,
) -> io::Result<(Option<FetchRequest>, Vec<OwnedFd>)> {
    let Some(files) = &launch.files else { return Ok((None, Vec::new())) };
    let mut files = files.clone();
    let passed = passing::open(dir, &launch.id, &mut files)?;
    Ok((Some(FetchRequest::new(&Launch { files: Some(files), ..launch.clone() })?), passed))
}

fn spawn(
    launch: &Launch,
    dir: &DataDir,
    join_files: &JoinFiles,
    namespaces: Option<Namespaces>,
    inherited: &Inherited,
) -> io::Result<Child> {
    let (fetch_request, passed) = fetch_request(launch, dir)?;
    let user = launch.user.as_ref();
    // Only root may look at the descriptors of a contained output writer.
    let are_pipes_hidden =
        launch.output_path.is_some() && namespaces.is_some() && !nix::unistd::geteuid().is_root();
    let open = |stream| -> io::Result<_> {
        let (output, writer) = Output::open(user)?;
        let is_adoptable = !join_files.lists.is_empty() && !are_pipes_hidden;
        Ok((output, if is_adoptable { Output::make_persistent(writer, stream)? } else { writer }))
    };
    let (mut stdout, stdout_writer) = open(Stream::Stdout)?;
    let (mut stderr, stderr_writer) = open(Stream::Stderr)?;
    let (stdin, stdin_reader) = StdinWriter::open(launch, namespaces.as_ref())?.unzip();
    if let Some(terminal) = stdin.as_ref().filter(|it| it.is_terminal) {
        stdout.pipe = terminal.fd.as_ref().map(OwnedFd::try_clone).transpose()?;
        stderr.pipe = None;
    }
    let mut outputs = [stdout_writer, stderr_writer];
    let start_writer = |path| {
        writer::start(launch, path, &mut outputs, join_files, namespaces.as_ref(), inherited)
    };
    let writer = launch.output_path.as_deref().map(start_writer).transpose()?;
    let mut program = Program {
        passed: passed.iter().map(AsFd::as_fd).collect(),
        gate: writer.as_ref().map(|it| it.gate.as_fd()),
        temp_dir: launch.has_temp_dir.then(|| CString::new(TEMP_DIR)).transpose()?,
        namespaces,
        dies_with_parent: join_files.lists.is_empty(),
        ..Program::new(launch, &dir.sandbox(&launch.id), outputs.each_ref().map(AsFd::as_fd))?
    };
    program.set_stdin(launch, stdin_reader.as_ref().map(AsFd::as_fd));
    if let Some(request) = &fetch_request {
        let of_image = image_of(launch).map_or(&[][..], |root| &root.variables);
        let is_kept = |variable: &&CString| {
            let name = variable.to_str().unwrap_or_default().split('=').next().unwrap_or_default();
            fetcher::keeps_variable(name) && of_image.iter().all(|it| it != name)
        };
        program.fetcher = Some(Fetcher {
            request: request.0.as_fd(),
            program: [c"/proc/self/exe".into()],
            argv: vec![CString::new(fetcher::NAME)?],
            env: program.env.iter().filter(is_kept).cloned().collect(),
        });
        // The fetcher enters the directory itself, since it may be among the files.
        program.cwd.take_if(|_| !launch.options.in_image);
    }
    let binds = program.namespaces.as_ref().map(Namespaces::binds).unwrap_or_default();
    let (pid, status_pipe) = start::spawn(&program, join_files, inherited)?;
    let split = |it: writer::Started| ((it.status_pipe, it.writer.path.clone()), it.writer);
    let (of_writer, writer) = writer.map(split).unzip();
    let pending_exec = PendingExec::new(launch, status_pipe);
    let pending_exec = PendingExec { fetch_request, binds, writer: of_writer, ..pending_exec };
    Ok(Child { pid, pending_exec, outputs: [stdout, stderr], stdin, writer })
}

impl PendingExec {
    pub fn new(launch: &Launch, status_pipe: OwnedFd) -> Self {
        Self {
            status_pipe,
            fetch_request: None,
            writer: None,
            program: launch.executable().into(),
            search: launch.search_path().map(Into::into),
            cwd: launch.cwd.clone().unwrap_or_default(),
            user: launch.user_name.clone(),
            binds: Vec::new(),
            in_image: launch.options.in_image,
        }
    }

    /// Call this once the status pipe is readable. If the exec failed, it records why in `end`.
    pub fn has_started(&self, end: &mut End) -> bool {
        let (cause, why) = match (
            self.fetch_request.as_ref().map(FetchRequest::result),
            Failure::read(&self.status_pipe),
        ) {
            (None | Some(Some(FetchResult::Fetched)), None) => return true,
            (Some(None), Some(Failure { step: Step::Execute, errno })) => {
                let user = &self.user;
                let why = errno.desc().to_lowercase();
                (
                    Cause::FetchFailed,
                    format!("{user} cannot run the agent's program to fetch files: {why}"),
                )
            }
            (_, Some(failure)) => {
                self.explain(failure, end);
                return false;
            }
            (Some(Some(FetchResult::Failed(why))), None) => (Cause::FetchFailed, why),
            (Some(Some(FetchResult::Fault(why))), None) => (Cause::Fault, why),
            (Some(None), None) => {
                (Cause::FetchFailed, "the process that fetches its files died".into())
            }
        };
        // If the task is being killed, that stays the cause.
        if end.cause() == Cause::Exited {
            end.set_cause(cause);
            end.message = why;
        }
        false
    }

    fn explain(&self, Failure { step, errno }: Failure, end: &mut End) {
        let Self { program, cwd, user, .. } = self;
        let why = errno.desc().to_lowercase();
        let (exit_code, message) = match (step, errno, &self.search) {
            (Step::JoinCgroup, ..) => (None, format!("cannot join the task's cgroup: {why}")),
            (Step::Contain, ..) => (None, format!("cannot contain the task's process: {why}")),
            (Step::Prepare, ..) => (None, format!("cannot prepare the task's process: {why}")),
            (Step::BecomeUser, ..) => (None, format!("cannot become the user {user}: {why}")),
            (Step::OpenOutput, ..) => {
                let (status_pipe, path) = self.writer.as_ref().map(|it| (&it.0, &*it.1)).unzip();
                let of_writer = status_pipe.and_then(Failure::read);
                writer::explain_start(path.unwrap_or_default(), user, errno, of_writer)
            }
            (Step::Open(index) | Step::Mount(index), ..) => {
                let bind = self.binds.get(usize::from(index)).cloned().unwrap_or_default();
                explain_mount(&bind, Failure { step, errno }, user)
            }
            (Step::Execute, Errno::ENOENT, Some(path)) if self.in_image => (
                Some(127),
                format!("program {program:?} not found in the image, whose PATH is {path:?}"),
            ),
            (Step::Execute, Errno::EIO | Errno::ENFILE, _) => {
                (None, format!("cannot run {program:?}: {why}"))
            }
            (Step::ChangeDirectory, ..) => {
                (Some(126), format!("cannot enter the working directory {cwd:?} as {user}: {why}"))
            }
            (Step::Execute, Errno::ENOENT, Some(path)) => (
                Some(127),
                format!(
                    "program {program:?} not found in PATH {path:?}; install it on the agent or \
                     give its full path"
                ),
            ),
            (Step::Execute, Errno::ENOENT, None) => (
                Some(127),
                format!("program {program:?} not found, or the interpreter that it names is not"),
            ),
            (Step::Execute, Errno::ENOEXEC, _) => (
                Some(126),
                format!(
                    "cannot run {program:?}: it is not an executable for this machine; a script needs a \
                     first line such as #!/bin/sh"
                ),
            ),
            (Step::Execute, ..) => (Some(126), format!("cannot run {program:?} as {user}: {why}")),
        };
        end.set_cause(if exit_code.is_some() { Cause::BadCommand } else { Cause::Fault });
        end.exit_code = exit_code;
        end.message = message;
    }
}

/// The exit code, if the task is at fault, and the message.
fn explain_mount(
    bind: &Bind,
    Failure { step, errno }: Failure,
    user: &str,
) -> (Option<i32>, String) {
    let Bind { source, target, .. } = bind;
    let why = errno.desc().to_lowercase();
    match (step, &bind.allowed, errno) {
        (Step::Open(_), None, _) => (None, format!("cannot open {source} to mount it: {why}")),
        (Step::Open(_), Some(allowed), Errno::EXDEV) => {
            (Some(126), format!("cannot mount {source}: a link leads outside {allowed}"))
        }
        (Step::Open(_), ..) => {
            (Some(126), format!("cannot open {source} as {user} to mount it: {why}"))
        }
        (_, _, Errno::E2BIG) => (
            Some(126),
            format!("cannot create {target}: its directory is too large; mount it elsewhere"),
        ),
        _ => (Some(126), format!("cannot mount on {target}: {why}")),
    }
}
