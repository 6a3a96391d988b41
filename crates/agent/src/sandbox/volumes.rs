//! The directories of volumes. Every function here blocks.
//!
//! ```text
//! volumes/ID/data     what tasks mount
//! volumes/ID/record   the master's record, so that a restored master can find the volume again
//! volumes/ID/writer   the ids of the last task that could write it
//! ```
//!
//! Only the agent's user may enter `volumes/`. Nothing but [`VolumeDir::delete`] removes anything
//! from it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use allot_model::{Volume, VolumeId};
use allot_proto::v1;
use nix::unistd::{getegid, geteuid};
use prost::Message;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use tracing::warn;

use crate::Error;
use crate::formats::{Credentials, IdMap, Root};
use crate::host::procfs::fd_path;
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::tree::{
    change_owner_of_tree, copy_tree, free_unwritten_in_tree, remove_tree, size_of_tree,
    unless_absent,
};

const VOLUMES: &str = "volumes";

/// The host's user ids and group ids that a task's files can have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ids {
    pub uids: IdMap,
    pub gids: IdMap,
}

impl Ids {
    /// `user` is `None` for the agent's own. `root` is the task's image.
    pub(crate) fn of(user: Option<&Credentials>, root: Option<&Root>) -> Self {
        if let Some(root) = root {
            return Self { uids: root.uids, gids: root.gids };
        }
        let only = |on_host| IdMap { on_host, ..IdMap::default() };
        Self {
            uids: only(user.map_or(geteuid().as_raw(), |it| it.uid)),
            gids: only(user.map_or(getegid().as_raw(), |it| it.gid)),
        }
    }

    /// The uid and gid of the task's own user.
    pub(crate) fn own(self) -> (u32, u32) {
        (self.uids.on_host, self.gids.on_host)
    }

    /// As `UID GID`, followed by the start of the range of an image's other users, if it has one.
    fn text(self) -> String {
        let range = self.uids.range_start.map(|start| format!(" {start}")).unwrap_or_default();
        format!("{} {}{range}\n", self.uids.on_host, self.gids.on_host)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split_whitespace().map(|it| it.parse().ok());
        let ids = [numbers.next()??, numbers.next()??];
        let range_start = numbers.next().flatten();
        let [uids, gids] = ids.map(|on_host| IdMap { on_host, range_start, in_image: 0 });
        Some(Self { uids, gids })
    }
}

/// The id that a file of the last writer's must have for the next. The task's own files stay its
/// own, and those of an image's other users keep their owner inside the image. Applying this twice
/// changes nothing, so a hand-over that was cut short can be repeated.
fn translate(id: u32, old: IdMap, new: IdMap) -> u32 {
    let in_image = old.range_start.and_then(|start| id.checked_sub(start));
    match in_image.filter(|&it| it < IdMap::RANGE) {
        _ if id == old.on_host || id == new.on_host => new.on_host,
        Some(in_image) => new.host_id(in_image),
        None => id,
    }
}

/// The path of a volume's data, relative to the data directory.
pub(crate) fn data_path(id: &VolumeId) -> String {
    format!("{VOLUMES}/{id}/data")
}

/// The volumes on disk. Creates the directory for them if there is none.
pub(crate) fn list(dir: &DataDir) -> Result<Vec<Volume>, Error> {
    let path = dir.root().join(VOLUMES);
    (DirBuilder::new().recursive(true).mode(0o700).create(&path))
        .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o700)))
        .map_err(Error::io("create", &path))?;
    let entries = fs::read_dir(&path).map_err(Error::io("list", &path))?.flatten();
    let ids = entries.filter_map(|it| it.file_name().to_str()?.parse::<VolumeId>().ok());
    let read = |id: VolumeId| {
        let volume = VolumeDir::new(dir, &id);
        let record = volume.read_record().filter(|it| it.id == id && volume.exists());
        if record.is_none() {
            warn!("{} lacks its data or a readable record, and is left alone", volume.0.display());
        }
        record
    };
    Ok(ids.filter(|id| id.epoch().is_some()).filter_map(read).collect())
}

#[derive(Clone)]
pub(crate) struct VolumeDir(PathBuf);

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Replaces a file in one step, and durably.
fn replace(dir: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let next = dir.join("next");
    let mut file = File::create(&next)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(next, dir.join(name))?;
    sync(dir)
}

fn encode(volume: &Volume) -> Vec<u8> {
    v1::Volume::from(Volume { is_made: true, ..volume.clone() }).encode_to_vec()
}

impl VolumeDir {
    pub fn new(dir: &DataDir, id: &VolumeId) -> Self {
        Self(dir.root().join(VOLUMES).join(id.as_str()))
    }

    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    pub fn exists(&self) -> bool {
        self.data().is_dir()
    }

    fn read_record(&self) -> Option<Volume> {
        v1::Volume::decode(&*fs::read(self.0.join("record")).ok()?).ok()?.try_into().ok()
    }

    /// The directory appears whole or not at all, and survives a power cut.
    pub fn make(&self, volume: &Volume) -> io::Result<()> {
        let new = self.0.with_extension("new");
        unless_absent(remove_tree(&new))?;
        fs::create_dir(&new)?;
        fs::create_dir(new.join("data"))?;
        fs::set_permissions(new.join("data"), Permissions::from_mode(0o755))?;
        replace(&new, "record", &encode(volume))?;
        fs::rename(&new, &self.0)?;
        self.0.ancestors().skip(1).take(2).try_for_each(sync)
    }

    /// Writes nothing if the record is the same, so a full disk does not stop the volume's tasks.
    pub fn store_record(&self, volume: &Volume) -> io::Result<()> {
        let record = encode(volume);
        if fs::read(self.0.join("record")).is_ok_and(|old| old == record) {
            return Ok(());
        }
        replace(&self.0, "record", &record)
    }

    /// As in Docker, a new volume starts with what its first writer's image has at its path.
    pub fn seed(&self, tree: &Path, path: &str, ids: Ids, size: u64) -> io::Result<()> {
        if self.0.join("writer").exists() || fs::read_dir(self.data())?.next().is_some() {
            return Ok(());
        }
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let found = openat2(File::open(tree)?, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
        let Ok(found) = found else { return Ok(()) };
        let source = fs::read_link(fd_path(&found))?;
        let draft = self.0.join("seed");
        unless_absent(remove_tree(&draft))?;
        let owner = |uid, gid| (ids.uids.host_id(uid), ids.gids.host_id(gid));
        let copied = copy_tree(&source, &draft, size, owner).and_then(|()| {
            // The task must be able to write its volume, even if only root may in the image.
            if fs::metadata(&source)?.uid() == 0 {
                std::os::unix::fs::chown(&draft, Some(ids.own().0), Some(ids.own().1))?;
            }
            fs::rename(&draft, self.data())
        });
        copied.inspect_err(|_| _ = remove_tree(&draft))
    }

    /// If the last writer was another user, gives its files to this one. No other task may be
    /// writing.
    pub fn hand_over(&self, new: Ids) -> io::Result<()> {
        let stored = unless_absent(fs::read_to_string(self.0.join("writer")))?;
        // The image's user counts too, because the same host ids then mean other users.
        let text = format!("{}{} {}\n", new.text(), new.uids.in_image, new.gids.in_image);
        if stored.as_ref() == Some(&text) {
            return Ok(());
        }
        let old = stored.as_ref().and_then(|it| Ids::parse(it.lines().next()?));
        let old = old.unwrap_or(Ids::of(None, None));
        change_owner_of_tree(&self.data(), |uid, gid| {
            (translate(uid, old.uids, new.uids), translate(gid, old.gids, new.gids))
        })?;
        replace(&self.0, "writer", text.as_bytes())
    }

    /// Frees the blocks that its files have reserved and never written. No content changes.
    pub fn free_unwritten(&self) {
        let _ = free_unwritten_in_tree(&self.data());
    }

    /// The bytes that it holds, or `None` if it is too deep to measure.
    pub fn measure(&self) -> Option<u64> {
        size_of_tree(&self.data())
    }

    /// Renames the directory first, so that a crash leaves no part of it to be found as a volume.
    pub fn delete(&self) -> io::Result<()> {
        let removed = self.0.with_extension("removed");
        unless_absent(remove_tree(&removed))?;
        unless_absent(remove_tree(&self.0.with_extension("new")))?;
        match fs::rename(&self.0, &removed) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            renamed => renamed.and_then(|()| remove_tree(&removed))?,
        }
        self.0.parent().map_or(Ok(()), sync)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_files_keep_their_owner_inside_it_when_the_writer_changes() {
        let map = |in_image, on_host, range_start| IdMap { in_image, on_host, range_start };
        let old = map(0, 1000, Some(500_000));
        for (new, expected) in [
            (map(999, 1000, Some(500_000)), [1000, 1000, 500_033, 7]),
            (map(0, 1001, Some(600_000)), [1001, 600_999, 600_033, 7]),
            (map(0, 1000, None), [1000, 1000, 1000, 7]),
        ] {
            let once = [1000, 500_999, 500_033, 7].map(|id| translate(id, old, new));
            assert_eq!(once, expected);
            assert_eq!(once.map(|id| translate(id, old, new)), expected);
        }
    }
}
