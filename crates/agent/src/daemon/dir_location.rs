//! Detects a data directory that has been moved or copied. Two agents must never share one id.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use allot_model::Invalid;
use allot_store::Batch;
use prost::Message;
use tracing::{info, warn};

use crate::Error;
use crate::daemon::state::{self, Identity, State};
use crate::formats::DirLocation;
use crate::sandbox::data_dir::DataDir;

#[derive(Debug, PartialEq, Eq)]
enum Relation {
    /// The same path on the same machine, which includes a backup restored in place.
    Same,
    Moved,
    Copy,
}

impl DirLocation {
    pub(crate) fn of(dir: &Path) -> Result<Self, Error> {
        let path = dir.canonicalize().map_err(Error::io("resolve", dir))?;
        let found = fs::metadata(&path).map_err(Error::io("read", dir))?;
        Ok(Self {
            machine: fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().into(),
            path: path.to_string_lossy().into_owned(),
            device: found.dev(),
            inode: found.ino(),
        })
    }

    fn relation_to(&self, was: &Self) -> Relation {
        if self.machine != was.machine {
            Relation::Copy
        } else if self.path == was.path {
            Relation::Same
        } else if (self.device, self.inode) == (was.device, was.inode) {
            Relation::Moved
        } else {
            Relation::Copy
        }
    }
}

/// Records where the directory is now. A copy becomes a new agent, with a new id and no tasks.
pub(crate) fn check(state: &mut State, dir: &DataDir) -> Result<(), Error> {
    let here = DirLocation::of(dir.root())?;
    let was = &state.location;
    if here == *was {
        return Ok(());
    }
    let mut batch = Batch::new();
    match here.relation_to(was) {
        Relation::Same => {}
        Relation::Moved => {
            if File::open(dir.supervisor().join("lock")).is_ok_and(|it| it.try_lock().is_err()) {
                return Err(Invalid::new(format!(
                    "the data directory has been moved from {}, where its supervisor still runs \
                     tasks; move it back, or stop them by sending allot-supervisor SIGTERM",
                    was.path
                ))
                .into());
            }
            info!("the data directory has been moved from {}", was.path);
        }
        Relation::Copy => {
            // If the copy was made with hard links, these would lead to the original's supervisor.
            for path in ["socket", "lock", "ends"].map(|name| dir.supervisor().join(name)) {
                match fs::remove_file(&path) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    result => result.map_err(Error::io("remove", &path))?,
                }
            }
            let Identity { agent, key, .. } = Identity::generate()?;
            state.identity.key = key;
            let original = std::mem::replace(&mut state.identity.agent, agent);
            let machine = if here.machine == was.machine { "" } else { " on another machine" };
            warn!(
                "the data directory is a copy of {}{machine}; this agent takes a new id, and \
                 leaves agent {original} and its tasks alone",
                was.path
            );
            state::put_identity(&mut batch, &state.identity);
            state.tasks.drain(..).for_each(|(id, _)| state::put_task(&mut batch, &id, None));
        }
    }
    batch.put(state::LOCATION, here.encode_to_vec());
    Ok(state.store.commit(batch)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_path_or_the_same_directory_on_the_same_machine_keeps_the_identity() {
        let location = |machine: &str, path: &str, inode| DirLocation {
            machine: machine.into(),
            path: path.into(),
            device: 1,
            inode,
        };
        let was = location("m", "/a", 1);
        assert_eq!(location("m", "/a", 2).relation_to(&was), Relation::Same);
        assert_eq!(location("m", "/b", 1).relation_to(&was), Relation::Moved);
        assert_eq!(location("m", "/b", 2).relation_to(&was), Relation::Copy);
        assert_eq!(location("other", "/a", 1).relation_to(&was), Relation::Copy);
    }
}
