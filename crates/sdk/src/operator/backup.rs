//! The operator's call for a backup.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use allot_proto::v1 as api;
use allot_proto::v1::masters_client::MastersClient;
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::{Response, Status};

use super::{Operator, Repeat};
use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const SILENCE: Duration = Duration::from_secs(600);

impl Operator {
    /// Returns the contents of a backup file, with every change that was acknowledged before the
    /// call. It contains the environments of tasks, so keep it private.
    pub async fn save_backup(&self) -> Result<Vec<u8>, Error> {
        let bytes = Mutex::new(Vec::new());
        let store = |offset, part: &[u8]| {
            let mut bytes = bytes.lock();
            bytes.truncate(offset as usize);
            bytes.extend(part);
            Ok(())
        };
        self.fetch_backup(store).await.map(|_| bytes.into_inner())
    }

    /// As [`save_backup`](Self::save_backup), but writes to `file` from its start, and blocks while
    /// it does. A backup includes the archive, which may be larger than memory. The inner error is
    /// the file's.
    pub async fn save_backup_to(&self, file: &File) -> Result<io::Result<()>, Error> {
        let length = self.fetch_backup(|offset, part| file.write_all_at(part, offset)).await?;
        Ok(length.and_then(|length| file.set_len(length)))
    }

    /// Gives `store` each part with its offset, and returns the length.
    async fn fetch_backup(
        &self,
        store: impl Fn(u64, &[u8]) -> io::Result<()>,
    ) -> Result<io::Result<u64>, Error> {
        // All parts are read within one call, so that a change of leader restarts the whole
        // download.
        let store = &store;
        let fetch = |channel| async move {
            let mut client = MastersClient::new(channel);
            let answer = timeout(SILENCE, client.save_backup(api::SaveBackupRequest {})).await;
            let silent = |_| Status::cancelled("the master has stopped sending the backup");
            let mut parts = answer.map_err(silent)??.into_inner();
            let mut length = 0;
            while let Some(part) = timeout(SILENCE, parts.message()).await.map_err(silent)?? {
                if let Err(why) = store(length, &part.data) {
                    return Ok(Response::new(Err(why)));
                }
                length += part.data.len() as u64;
            }
            Ok(Response::new(Ok(length)))
        };
        self.0.call(Repeat::Safe, TIMEOUT, fetch).await
    }
}
