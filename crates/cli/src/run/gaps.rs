//! The messages about missing output, shared by `allot run` and `allot logs`.

use allot_sdk::Stream;

/// Bytes are missing in the middle of a stream.
pub fn lost(stream: Stream, bytes: u64) -> String {
    let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
    format!(
        "skipped {bytes} bytes of {stream}, which are lost: the agent has rotated them away, or its \
         disk was full"
    )
}

/// Bytes are missing at the end of the output.
pub fn lost_end(bytes: u64) -> String {
    format!("the last {bytes} bytes of output are lost: the agent's disk could not store them")
}
