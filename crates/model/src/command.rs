//! The program that a task runs, with its arguments and environment.

use std::collections::BTreeMap;

use crate::Invalid;

/// A program with its arguments, environment, directory and user. No shell is involved.
// Options of a task belong in `TaskTemplate`, where the compiler finds each use that lacks them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// The program, then its arguments. A program without a `/` is looked up in the task's `PATH`.
    pub argv: Vec<String>,
    /// Added to the few variables that the agent sets.
    pub env: BTreeMap<String, String>,
    /// The working directory. The default is the sandbox. A relative path starts at the sandbox.
    pub cwd: Option<String>,
    /// One of the users that the agent permits. The default is the first of them.
    pub user: Option<String>,
    /// The file to execute, if it is not `argv[0]`. The program still sees `argv[0]` as its name.
    pub program: Option<String>,
}

impl Command {
    /// A command that runs `argv` in the sandbox as the default user.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Every string in it but those of `env`.
    pub(crate) fn texts(&self) -> impl Iterator<Item = &String> {
        let Self { argv, env: _, cwd, user, program } = self;
        argv.iter().chain(cwd).chain(user).chain(program)
    }

    /// With an image, `argv` may be empty, or be only arguments for the image's entrypoint.
    #[doc(hidden)]
    pub fn validate(&self, has_image: bool) -> Result<(), Invalid> {
        let program = self.argv.first().map(|first| self.program.as_ref().unwrap_or(first));
        if !has_image && program.is_none_or(String::is_empty) {
            return Err(
                Invalid::new("the command is empty; name a program to run").about("command")
            );
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            let why = "it is empty or contains '='";
            return Err(Invalid::value("variable name", name, why).about("env"));
        }
        if self.texts().any(|text| text.contains('\0')) {
            return Err(Invalid::new("the command contains a NUL byte").about("command"));
        }
        if self.env.iter().any(|(name, value)| name.contains('\0') || value.contains('\0')) {
            return Err(Invalid::new("the environment contains a NUL byte").about("env"));
        }
        Ok(())
    }
}
