//! Receives a large file from another member, a part at a time: an archive, or an item of content.

use std::io::Write;
use std::time::Duration;

use allot_proto::store::FilePart;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::blocking;

pub(super) const PART_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the sink once all of the file is in it. Writing to it may block.
pub(super) async fn receive<W: Write + Send + 'static>(
    mut parts: Streaming<FilePart>,
    mut sink: W,
) -> Result<W, Status> {
    loop {
        let part = timeout(PART_TIMEOUT, parts.message()).await.unwrap_or(Ok(None))?;
        let data = part.ok_or_else(|| Status::aborted("the copy is cut short"))?.data;
        if data.is_empty() {
            return Ok(sink);
        }
        sink = blocking(move || sink.write_all(&data).map(|()| sink)).await?;
    }
}
