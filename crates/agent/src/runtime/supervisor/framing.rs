//! Framing for the protocol in `proto/allot/agent/supervisor.proto`: each message follows its
//! length.

use prost::Message;

/// The version of that protocol. An agent refuses to work with a supervisor of another version.
pub(crate) const VERSION: u32 = 1;

pub(crate) fn put_frame(message: &impl Message, buffer: &mut Vec<u8>) {
    let body = message.encode_to_vec();
    buffer.extend((body.len() as u32).to_le_bytes());
    buffer.extend(body);
}

/// Buffers received bytes, and returns them as whole messages.
#[derive(Default)]
pub(crate) struct FrameReader {
    bytes: Vec<u8>,
    taken: usize,
}

impl FrameReader {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.extend(bytes);
    }

    fn frame(&self) -> Option<&[u8]> {
        let (length, rest) = self.bytes[self.taken..].split_first_chunk()?;
        rest.get(..u32::from_le_bytes(*length) as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.taken == self.bytes.len()
    }

    pub fn has_frame(&self) -> bool {
        self.frame().is_some()
    }

    pub fn take<M: Message + Default>(&mut self) -> std::io::Result<Option<M>> {
        let Some(frame) = self.frame() else { return Ok(None) };
        let message = M::decode(frame)?;
        self.taken += size_of::<u32>() + frame.len();
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::{Request, RequestFrame};

    #[test]
    fn messages_come_out_whole_however_the_bytes_arrive() {
        let sent = ["a", "bb"].map(|id| RequestFrame { request: Some(Request::Kill(id.into())) });
        let mut bytes = Vec::new();
        sent.iter().for_each(|frame| put_frame(frame, &mut bytes));
        for size in 1..=bytes.len() {
            let mut frames = FrameReader::default();
            let mut received = Vec::<RequestFrame>::new();
            for part in bytes.chunks(size) {
                frames.extend(part);
                received.extend(std::iter::from_fn(|| frames.take().unwrap()));
            }
            assert_eq!(received, sent);
        }
    }
}
