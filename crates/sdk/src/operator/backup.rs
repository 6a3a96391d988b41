//! The operator's call for a backup.

use std::time::Duration;

use allot_proto::v1 as api;
use allot_proto::v1::masters_client::MastersClient;
use tonic::Response;

use super::{Operator, Repeat};
use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(600);

impl Operator {
    /// Returns the contents of a backup file, with every change that was acknowledged before the
    /// call. It contains the environments of tasks, so keep it private.
    pub async fn save_backup(&self) -> Result<Vec<u8>, Error> {
        // All parts are read within one call, so that a change of leader restarts the whole
        // download.
        let fetch = |channel| async move {
            let answer = MastersClient::new(channel).save_backup(api::SaveBackupRequest {}).await?;
            let mut parts = answer.into_inner();
            let mut bytes = Vec::new();
            while let Some(part) = parts.message().await? {
                bytes.extend(part.data);
            }
            Ok(Response::new(bytes))
        };
        self.0.call(Repeat::Safe, TIMEOUT, fetch).await
    }
}
