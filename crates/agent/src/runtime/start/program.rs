//! The program for a new process, prepared so that the forked child needs only system calls.

use std::ffi::CString;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use super::binds::c_path;
use super::exec_mark::ExecMark;
use super::namespaces::Namespaces;
use crate::formats::{Credentials, Launch, RunOptions};
use crate::sandbox::data_dir::in_image;

pub(crate) struct Program<'a> {
    /// The paths to try, in order.
    pub candidates: Vec<CString>,
    /// The `PATH` that was searched for them, if the program was not given by a path.
    pub search: Option<String>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub sandbox: CString,
    /// A directory to make in the sandbox, as the task's user.
    pub temp_dir: Option<CString>,
    pub cwd: Option<CString>,
    pub user: Option<&'a Credentials>,
    /// Set for a contained task, whose process also drops all privileges.
    pub namespaces: Option<Namespaces<'a>>,
    /// Set if the task's files are to be fetched first.
    pub fetcher: Option<Fetcher<'a>>,
    /// Descriptors that the fetcher, or else the program, gets under their own numbers.
    pub passed: Vec<BorrowedFd<'a>>,
    /// A pipe from the task's output writer. Nothing is executed until that has opened its file.
    pub gate: Option<BorrowedFd<'a>>,
    /// `None` for `/dev/null`.
    pub stdin: Option<BorrowedFd<'a>>,
    /// Whether stdin is a terminal, which becomes the controlling terminal.
    pub has_terminal: bool,
    /// Set for a process of `allot exec`.
    pub exec_mark: Option<ExecMark>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    /// Set for a task without a cgroup, which a new supervisor could not adopt.
    pub dies_with_parent: bool,
    /// Whether it keeps the limits and priorities that the supervisor was started with.
    pub keeps_attributes: bool,
    /// Set if one of its volumes is overfull.
    pub cannot_write_files: bool,
}

/// How to execute the fetcher. It inherits `request` and the status pipe.
pub(crate) struct Fetcher<'a> {
    pub request: BorrowedFd<'a>,
    pub program: [CString; 1],
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
}

impl<'a> Program<'a> {
    /// The launch's command, with its environment, directory and user.
    pub fn new(
        launch: &'a Launch,
        sandbox: &Path,
        [stdout, stderr]: [BorrowedFd<'a>; 2],
    ) -> io::Result<Self> {
        let c_strings = |texts: &[String]| -> Result<Vec<_>, _> {
            texts.iter().map(|text| CString::new(text.as_str())).collect()
        };
        let name = launch.executable();
        let mut env = c_strings(&launch.env)?;
        env.extend(c_strings(&launch.secret_env)?);
        // A `PATH` from a secret is not searched, because a failure would quote it.
        let search = launch.search_path();
        let directories = search.unwrap_or_default().split(':');
        Ok(Self {
            candidates: directories
                .map(|dir| c_path(Path::new(dir).join(name)))
                .collect::<Result<_, _>>()?,
            search: search.map(Into::into),
            argv: c_strings(&launch.argv)?,
            env,
            sandbox: c_path(launch.options.sandbox_in_task(sandbox))?,
            temp_dir: None,
            cwd: launch.cwd.as_deref().map(CString::new).transpose()?,
            user: launch.user.as_ref(),
            namespaces: None,
            fetcher: None,
            passed: Vec::new(),
            gate: None,
            stdin: None,
            has_terminal: false,
            exec_mark: None,
            stdout,
            stderr,
            dies_with_parent: false,
            keeps_attributes: launch.keeps_attributes,
            cannot_write_files: launch.options.cannot_write_files,
        })
    }

    /// `stdin` is what [`StdinWriter::open`](crate::runtime::stdin::StdinWriter::open) has made for
    /// the launch. A terminal also becomes stdout and stderr.
    pub fn set_stdin(&mut self, launch: &Launch, stdin: Option<BorrowedFd<'a>>) {
        self.stdin = stdin;
        if let Some(terminal) = stdin.filter(|_| launch.terminal.is_some()) {
            self.has_terminal = true;
            self.stdout = terminal;
            self.stderr = terminal;
        }
    }
}

impl Launch {
    pub(crate) fn set_stdin(&mut self, stdin: allot_model::Stdin) {
        self.has_input_pipe = stdin == allot_model::Stdin::Pipe;
        self.terminal = allot_proto::write_stdin(stdin).1;
    }

    /// The `PATH` in which to look for the program, if that is not given by a path.
    pub(crate) fn search_path(&self) -> Option<&str> {
        let path = self.env.iter().find_map(|variable| variable.strip_prefix("PATH="));
        (!self.executable().contains('/')).then_some(path.unwrap_or_default())
    }

    pub(crate) fn executable(&self) -> &str {
        self.program.as_ref().or(self.argv.first()).map_or("", String::as_str)
    }
}

impl RunOptions {
    /// Where the task sees its sandbox, given where that is on the host.
    pub(crate) fn sandbox_in_task<'a>(&self, on_host: &'a Path) -> &'a Path {
        if self.in_image { in_image::SANDBOX.as_ref() } else { on_host }
    }
}
