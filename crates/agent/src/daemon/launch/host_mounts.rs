//! Decides which paths of the host a task may mount.

use std::path::{Component, Path, PathBuf};

use allot_model::{Invalid, Mount, MountSource};

use crate::formats::Bind;
use crate::tasks::Rejection;

/// The directories of `--allow-mount`. Each is kept as it was given, and with its links resolved.
#[derive(Default)]
pub(crate) struct AllowedMounts(Vec<(PathBuf, String)>);

impl AllowedMounts {
    pub fn new(dirs: &[PathBuf]) -> Result<Self, Invalid> {
        let resolve = |dir: &PathBuf| {
            let invalid =
                |why: String| Invalid::value("--allow-mount", &dir.to_string_lossy(), why);
            let real = dir.canonicalize().map_err(|error| invalid(error.to_string()))?;
            let real = real.to_str().ok_or_else(|| invalid("it must be UTF-8".into()))?;
            Ok((dir.clone(), real.to_owned()))
        };
        dirs.iter().map(resolve).collect::<Result<_, _>>().map(Self)
    }

    /// This looks only at the text of each path. The task's first process opens it, with the rights
    /// of the task's user, and checks again where it leads.
    pub fn binds(&self, mounts: &[Mount], is_for_root: bool) -> Result<Vec<Bind>, Rejection> {
        let mut binds = Vec::new();
        for mount in mounts {
            let MountSource::Host(source) = &mount.source else { continue };
            let path = Path::new(source);
            let climbs = path.components().any(|part| part == Component::ParentDir);
            let holders =
                self.0.iter().filter(|it| path.starts_with(&it.0) || path.starts_with(&it.1));
            let Some((_, allowed)) = holders.min_by_key(|it| it.1.len()).filter(|_| !climbs) else {
                return Err(Rejection::bad_command(self.refusal(source)));
            };
            binds.push(Bind {
                source: source.clone(),
                allowed: Some(allowed.clone()),
                as_root: is_for_root,
                target: mount.plain_path(),
                read_only: mount.read_only,
            });
        }
        Ok(binds)
    }

    fn refusal(&self, source: &str) -> String {
        let dirs = Vec::from_iter(self.0.iter().map(|(dir, _)| dir.to_string_lossy())).join(", ");
        let allowed = if dirs.is_empty() { "no mounts".into() } else { format!("only {dirs}") };
        format!(
            "cannot mount {source}: this agent allows {allowed}; its operator can add a directory \
             to --allow-mount"
        )
    }
}
