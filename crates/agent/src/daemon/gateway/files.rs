//! A gateway's reads of a sandbox. The task's output appears as the files `stdout` and `stderr`.

use allot_model::TaskId;
use allot_proto::v1::file_info::Kind;
use allot_proto::v1::{FileInfo, ReadFileRequest};
use tonic::Code;

use super::{AgentHandle, HandleError};
use crate::sandbox::browse::Refused;
use crate::sandbox::data_dir::Stream;
use crate::sandbox::segments::{self, Chunk};

const OUTPUTS: [(&str, Stream); 2] = [("stderr", Stream::Stderr), ("stdout", Stream::Stdout)];
/// The most entries in one listing. Each page of a thousand sorts the whole directory again.
const MAX_ENTRIES: usize = 10_000;

/// A part of a file.
#[derive(Debug)]
#[non_exhaustive]
pub struct FilePart {
    /// Where `data` starts. Later than requested, if the output in between has been dropped.
    pub offset: u64,
    /// Empty at the end of the file.
    pub data: Vec<u8>,
    /// The size of the whole file.
    pub size: u64,
}

impl From<Refused> for HandleError {
    fn from((code, why): Refused) -> Self {
        match code {
            Code::NotFound => Self::NotFound(why),
            Code::PermissionDenied => Self::Forbidden(why),
            Code::InvalidArgument | Code::FailedPrecondition => Self::Invalid(why),
            _ => Self::Unavailable(why),
        }
    }
}

fn stream_at(path: &str) -> Option<Stream> {
    OUTPUTS.iter().find(|(name, _)| *name == path).map(|&(_, stream)| stream)
}

/// Whether this path in a sandbox stands for the task's output.
pub fn is_output(path: &str) -> bool {
    stream_at(path).is_some()
}

impl AgentHandle {
    /// Reads up to `max` bytes of a file in the sandbox, with the rights of the task's user.
    pub async fn read(
        &self,
        task: &TaskId,
        path: &str,
        offset: u64,
        max: u64,
    ) -> Result<FilePart, HandleError> {
        let shared = self.0.clone();
        let task_id = task.to_string();
        let path = path.to_string();
        self.blocking(move || {
            if let Some(stream) = stream_at(&path) {
                let first = shared.dir.output(&task_id, stream);
                let failed = |why| HandleError::Unavailable(format!("cannot read {path}: {why}"));
                let Chunk { offset, data, .. } =
                    segments::read(&first, offset, max).map_err(failed)?;
                return Ok(FilePart { offset, data, size: segments::size(&first) });
            }
            let request = ReadFileRequest { task_id, path, offset, ..Default::default() };
            let read = shared.browser.read(&request, max)?;
            let file = read.info.filter(|info| info.kind() == Kind::File);
            let file = file.ok_or_else(|| HandleError::Invalid("that is a directory".into()))?;
            Ok(FilePart { offset, data: read.data, size: file.size })
        })
        .await?
    }

    /// Lists a directory in the sandbox, sorted by name.
    pub async fn list(&self, task: &TaskId, path: &str) -> Result<Vec<FileInfo>, HandleError> {
        let shared = self.0.clone();
        let task_id = task.to_string();
        let path = path.to_string();
        self.blocking(move || {
            let mut request = ReadFileRequest { task_id, path, ..Default::default() };
            let mut entries = Vec::new();
            loop {
                let read = shared.browser.read(&request, 0)?;
                if read.info.is_none_or(|info| info.kind() != Kind::Directory) {
                    return Err(HandleError::Invalid("that is not a directory".into()));
                }
                entries.extend(read.entries);
                if read.last {
                    break;
                } else if entries.len() >= MAX_ENTRIES {
                    let why =
                        format!("it has more than {MAX_ENTRIES} entries; name the files in it");
                    return Err(HandleError::Invalid(why));
                }
                request.offset = entries.len() as u64;
            }
            if request.path.is_empty() {
                entries.retain(|it| !is_output(&it.name));
                entries.extend(OUTPUTS.map(|(name, stream)| FileInfo {
                    name: name.into(),
                    kind: Kind::File.into(),
                    executable: false,
                    size: segments::size(&shared.dir.output(&request.task_id, stream)),
                }));
                entries.sort_by(|a, b| a.name.cmp(&b.name));
            }
            Ok(entries)
        })
        .await?
    }
}
