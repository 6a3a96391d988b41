//! Which optional features an agent has, or a task needs.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;

/// A set of features that not every agent has. Written like `images,mounts`, or `none`.
///
/// An agent that does not contain tasks has neither images nor mounts. An agent of release 0.1 has
/// none of these features.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Features {
    /// Running a task in a container image.
    pub images: bool,
    /// Volumes, directories of the host, and secrets as files.
    pub mounts: bool,
    /// Secrets, as variables, files or registry logins.
    pub secrets: bool,
    /// Passing input or a terminal to a task.
    pub stdin: bool,
    /// Files and directories that the masters store, and that a task names by their hash.
    pub content: bool,
    /// Writing a task's output to a file as well.
    pub output: bool,
    /// Fetching the answer to a POST, which is how a job's webhook is called.
    pub post: bool,
}

impl Features {
    /// Every feature of this release.
    pub const ALL: Self = Self {
        images: true,
        mounts: true,
        secrets: true,
        stdin: true,
        content: true,
        output: true,
        post: true,
    };

    /// Those of these features that `available` lacks.
    #[inline]
    pub fn missing_from(self, available: Self) -> Self {
        Self {
            images: self.images && !available.images,
            mounts: self.mounts && !available.mounts,
            secrets: self.secrets && !available.secrets,
            stdin: self.stdin && !available.stdin,
            content: self.content && !available.content,
            output: self.output && !available.output,
            post: self.post && !available.post,
        }
    }

    /// Whether the set holds no feature.
    #[inline]
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// The name of each feature in the set.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let Self { images, mounts, secrets, stdin, content, output, post } = self;
        [
            ("images", images),
            ("mounts", mounts),
            ("secrets", secrets),
            ("stdin", stdin),
            ("content", content),
            ("output", output),
            ("post", post),
        ]
        .into_iter()
        .filter_map(|(name, on)| on.then_some(name))
    }
}

impl FromStr for Features {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut set = Self::default();
        for name in text.to_ascii_lowercase().split(',') {
            match name.trim() {
                "images" => set.images = true,
                "mounts" => set.mounts = true,
                "secrets" => set.secrets = true,
                "stdin" => set.stdin = true,
                "content" => set.content = true,
                "output" => set.output = true,
                "post" => set.post = true,
                "none" | "" => {}
                _ => {
                    let why = "use images, mounts, secrets, stdin, content, output and post";
                    return Err(Invalid::value("features", text, why));
                }
            }
        }
        Ok(set)
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.names().collect::<Vec<_>>().join(",");
        f.pad(if names.is_empty() { "none" } else { &names })
    }
}
