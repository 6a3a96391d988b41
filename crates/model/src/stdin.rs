//! Where a process's standard input comes from.

/// Where the standard input of a task, or of a command inside one, comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stdin {
    /// `/dev/null`.
    #[default]
    Null,
    /// A pipe that a client writes to.
    Pipe,
    /// A terminal that starts with this size. It is also stdout and stderr.
    Terminal(WindowSize),
}

impl std::fmt::Display for Stdin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Null => "none",
            Self::Pipe => "pipe",
            Self::Terminal(_) => "terminal",
        })
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

impl Default for WindowSize {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}
