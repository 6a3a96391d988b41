//! Reads one layer: decompresses it, checks its digest, and hands the tar stream to a consumer.
//!
//! The consumer runs on a second thread, so that writing files overlaps with decompression. Only a
//! few chunks are in memory at a time, whatever the layer's size.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::budget::too_large;
use super::digest::{Hashed, compare};
use super::manifest::Layer;
use super::{Failure, Fault};
use crate::sandbox::fetch::unpack::compression::Gzip;
use crate::sandbox::fetch::unpack::tar;

const CHUNK_BYTES: usize = 256 << 10;
const QUEUED_CHUNKS: usize = 4;

/// Succeeds only if the consumer has, and the layer has its digest. What the consumer has written
/// must be discarded otherwise. Returns how many bytes were decompressed. `before` counts those of
/// the layers beneath, and `limit` applies to the sum.
pub(super) fn read(
    layer: &Layer,
    source: impl Read,
    (before, limit): (u64, u64),
    consume: impl FnOnce(&mut dyn Read) -> Result<(), Failure> + Send,
) -> Result<u64, Failure> {
    let mut total = before;
    let mut stored = Hashed::new(source);
    let (sender, receiver) = sync_channel(QUEUED_CHUNKS);
    let (produced, consumed) = std::thread::scope(|scope| {
        let consumer = std::thread::Builder::new().spawn_scoped(scope, move || {
            let mut chunks = Chunks { receiver, current: Cursor::default() };
            consume(&mut chunks)?;
            // The digest also covers what follows the end of the tar archive.
            chunks.receiver.iter().for_each(drop);
            Ok(())
        });
        let consumer = consumer.map_err(Failure::of_cache)?;
        let produced = produce(&mut stored, layer.is_diff_id, (&mut total, limit), sender);
        let consumed = consumer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok::<_, Failure>((produced, consumed))
    })?;
    // The consumer sees a failure of the source as a truncated archive, so that is checked last.
    if let Some(failure) = stored.failure.take() {
        return Err(failure);
    }
    let outcome = match produced {
        Ok(Produced::Abandoned) => consumed,
        Ok(Produced::All { diff_id }) => {
            compare(&diff_id.unwrap_or_else(|| stored.digest()), &layer.digest).and(consumed)
        }
        Err(error) => Err(Failure::inside(&error).cloned().unwrap_or_else(|| {
            let why = format!("cannot read the layer {}: {error}", layer.digest);
            Fault::of_io(&error).because(why)
        })),
    };
    outcome.map(|()| total - before)
}

enum Produced {
    All {
        diff_id: Option<String>,
    },
    /// The consumer has failed.
    Abandoned,
}

fn produce(
    stored: impl Read,
    wants_diff_id: bool,
    limit: (&mut u64, u64),
    sender: SyncSender<Vec<u8>>,
) -> io::Result<Produced> {
    let mut content = decompress(stored)?;
    if !wants_diff_id {
        let is_complete = send_all(&mut content, limit, &sender)?;
        return Ok(if is_complete { Produced::All { diff_id: None } } else { Produced::Abandoned });
    }
    let mut content = Hashed::new(content);
    let is_complete = send_all(&mut content, limit, &sender)?;
    let diff_id = Some(content.digest());
    Ok(if is_complete { Produced::All { diff_id } } else { Produced::Abandoned })
}

/// Returns false if the consumer has gone.
fn send_all(
    content: &mut dyn Read,
    (total, limit): (&mut u64, u64),
    sender: &SyncSender<Vec<u8>>,
) -> io::Result<bool> {
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        *total += content.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)? as u64;
        if *total > limit {
            return Err(too_large(limit).into());
        }
        if chunk.is_empty() {
            return Ok(true);
        }
        if sender.send(chunk).is_err() {
            return Ok(false);
        }
    }
}

/// Goes by the first bytes, because media types are often wrong.
fn decompress<'a>(mut stored: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    (&mut stored).take(tar::BLOCK as u64).read_to_end(&mut start)?;
    let input = BufReader::with_capacity(64 << 10, Cursor::new(start.clone()).chain(stored));
    Ok(match start[..] {
        _ if start.is_empty() || tar::is_header(&start) => Box::new(input),
        [0x1f, 0x8b, ..] => Box::new(Gzip::new(input)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Zstd { input, frame: FrameDecoder::new() })
        }
        _ => return Err(io::Error::other("it is neither tar, gzip nor zstd")),
    })
}

/// Reads every frame, and skips the skippable ones. The decoder refuses windows over 128 MiB.
struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    fn start_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.input) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => io::copy(&mut (&mut self.input).take(length.into()), &mut io::sink()).map(drop),
            started => started.map_err(io::Error::other),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.input, one_block).map_err(io::Error::other)?;
            } else if self.input.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.start_frame()?;
            }
        }
        self.frame.read(buffer)
    }
}

struct Chunks {
    receiver: Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty() {
            self.current = Cursor::new(self.receiver.recv().unwrap_or_default());
        }
        self.current.read(buffer)
    }
}
