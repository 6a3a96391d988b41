//! Reads files and directories in a sandbox for the master, with the rights of the task's user.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path};
use std::sync::Arc;

use allot_model::TaskId;
use allot_proto::v1::file_info::Kind;
use allot_proto::v1::relayed_response::Response;
use allot_proto::v1::{FileInfo, ReadFileRequest, ReadFileResponse, RelayedResponse};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use tokio::sync::{Semaphore, mpsc};
use tonic::Code;

use crate::formats::Credentials;
use crate::host::process;
use crate::host::procfs::fd_path;
use crate::host::users::CurrentUsers;
use crate::sandbox::content::inputs;
use crate::sandbox::data_dir::DataDir;
use crate::sandbox::reads::refusal;
use crate::sandbox::removals;

const CHUNK_BYTES: u64 = 1024 * 1024;
const CHUNK_ENTRIES: usize = 1000;
/// The largest directory that is listed. Its names are sorted in memory.
const MAX_ENTRIES: usize = 200_000;
const OPEN_READS: usize = 256;
/// How many reads may hold data in memory at one time.
const BUSY_READS: usize = 4;

pub(crate) type Refused = (Code, String);

#[derive(Clone)]
pub(crate) struct Browser {
    dir: DataDir,
    users: CurrentUsers,
    open: Arc<Semaphore>,
    busy: Arc<Semaphore>,
}

impl Browser {
    pub fn new(dir: DataDir, users: CurrentUsers) -> Self {
        let open = Semaphore::new(OPEN_READS).into();
        let busy = Semaphore::new(BUSY_READS).into();
        Self { dir, users, open, busy }
    }

    /// Sends the answer on `answers` in the background. An error is the answer, to be sent at once.
    pub fn begin(
        &self,
        id: u64,
        request: ReadFileRequest,
        answers: mpsc::Sender<RelayedResponse>,
    ) -> Result<(), Refused> {
        let open = self.open.clone().try_acquire_owned().map_err(|_| {
            (Code::Unavailable, format!("the agent is serving {OPEN_READS} files; try again"))
        })?;
        let browser = self.clone();
        tokio::spawn(async move {
            let _held = (open, browser.busy.clone().acquire_owned().await);
            let read =
                tokio::task::spawn_blocking(move || browser.read(&request, CHUNK_BYTES)).await;
            let answer = match read.unwrap_or_else(|it| Err((Code::Internal, it.to_string()))) {
                Ok(read) => RelayedResponse { id, response: Some(Response::ReadFile(read)) },
                Err((code, why)) => refusal(id, code, why),
            };
            let _ = answers.send(answer).await;
        });
        Ok(())
    }

    /// Reads a directory, or at most `max` bytes of a file. It blocks.
    pub fn read(&self, request: &ReadFileRequest, max: u64) -> Result<ReadFileResponse, Refused> {
        let task = request.task_id.parse::<TaskId>();
        let task = task.map_err(|why| (Code::InvalidArgument, why.to_string()))?;
        // Otherwise a reader could list files that are gone when it asks for them.
        inputs::remove_unchanged(&self.dir, task.as_str());
        let path = self.dir.sandbox(task.as_str());
        let removal = || removals::explain(&self.dir, task.as_str(), &request.tenant);
        let sandbox = File::open(&path).map_err(|error| {
            let why = "it has not started here, or its files were removed and the agent no \
                       longer knows when";
            let unknown = || format!("task {task} has no sandbox: {why}");
            match error.kind() {
                ErrorKind::NotFound => (Code::NotFound, removal().unwrap_or_else(unknown)),
                _ => (Code::Internal, format!("cannot open the sandbox of task {task}: {error}")),
            }
        })?;
        let read = || read(&sandbox, request.path.as_ref(), request.offset, max);
        let outcome = self.owner(&sandbox).and_then(|owner| match owner {
            Some(owner) => process::with_file_rights(&owner, read)?,
            None => read(),
        });
        outcome.map_err(|error| {
            let code = match error.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory => Code::NotFound,
                ErrorKind::PermissionDenied => Code::PermissionDenied,
                ErrorKind::InvalidInput | ErrorKind::InvalidFilename => Code::InvalidArgument,
                ErrorKind::Unsupported => Code::FailedPrecondition,
                _ => Code::Internal,
            };
            // The sandbox may have been emptied for a full disk, or removed during this read.
            let is_empty = || !fs::read_dir(&path).is_ok_and(|mut it| it.next().is_some());
            if code == Code::NotFound
                && is_empty()
                && let Some(why) = removal()
            {
                return (code, why);
            }
            (code, format!("cannot read {:?} of task {task}: {error}", request.path))
        })
    }

    /// The sandbox's owner, which a task cannot change, or `None` if that is the agent's own user.
    fn owner(&self, sandbox: &File) -> io::Result<Option<Credentials>> {
        let found = sandbox.metadata()?;
        let own = nix::unistd::geteuid();
        let listed =
            self.users.borrow().with_uid(found.uid()).and_then(|it| it.credentials.clone());
        let unlisted = Credentials { uid: found.uid(), gid: found.gid(), groups: Vec::new() };
        Ok((own.is_root() && found.uid() != 0).then_some(listed.unwrap_or(unlisted)))
    }
}

fn read(sandbox: &File, path: &Path, offset: u64, max: u64) -> io::Result<ReadFileResponse> {
    let mut place = sandbox.try_clone()?;
    for part in path.components().filter(|part| *part != Component::CurDir) {
        let Component::Normal(name) = part else {
            let why = "give a path within the sandbox, with no leading '/' and no '..'";
            return Err(io::Error::new(ErrorKind::InvalidInput, why));
        };
        // `O_PATH` does not really open the file, so a FIFO cannot block it.
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        place = openat(&place, name, flags, Mode::empty())?.into();
        if kind(&place.metadata()?) == Kind::Other {
            let why = format!("{name:?} is a link or a special file, and those are not read");
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
    }
    let found = place.metadata()?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut response =
        ReadFileResponse { info: Some(info(name.into(), &found)), ..Default::default() };
    // This path leads to the file that was checked, even if it has since been renamed.
    let pinned = fd_path(&place);
    if found.is_dir() {
        (response.entries, response.last) = list(&pinned, offset)?;
    } else {
        let mut file = File::open(pinned)?;
        let wanted = found.len().saturating_sub(offset).min(max);
        file.seek(SeekFrom::Start(offset.min(found.len())))?;
        let count = file.take(wanted).read_to_end(&mut response.data)? as u64;
        response.last = count < max || offset + count >= found.len();
    }
    Ok(response)
}

fn list(dir: &Path, offset: u64) -> io::Result<(Vec<FileInfo>, bool)> {
    let names = fs::read_dir(dir)?.take(MAX_ENTRIES + 1).map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    if names.len() > MAX_ENTRIES {
        let why = format!("it has more than {MAX_ENTRIES} entries; name the files in it");
        return Err(io::Error::new(ErrorKind::Unsupported, why));
    }
    names.sort_unstable();
    let rest = usize::try_from(offset).ok().and_then(|offset| names.get(offset..));
    let rest = rest.unwrap_or_default();
    let entries = rest.iter().take(CHUNK_ENTRIES).map(|name| {
        let shown = name.to_string_lossy().into_owned();
        match fs::symlink_metadata(dir.join(name)) {
            Ok(found) if name.to_str().is_some() => info(shown, &found),
            _ => FileInfo { name: shown, kind: Kind::Other.into(), ..FileInfo::default() },
        }
    });
    Ok((entries.collect(), rest.len() <= CHUNK_ENTRIES))
}

fn kind(found: &Metadata) -> Kind {
    match found.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Directory,
        _ => Kind::Other,
    }
}

fn info(name: String, found: &Metadata) -> FileInfo {
    let size = if found.is_file() { found.len() } else { 0 };
    let executable = found.is_file() && found.mode() & 0o100 != 0;
    FileInfo { name, kind: kind(found).into(), size, executable }
}
