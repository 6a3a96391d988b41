//! Computes and checks SHA-256 digests, written as `sha256:HEX`.

use std::io::{self, Read};

use ring::digest::{Context, Digest, SHA256};

use super::{Failure, Fault};

fn text(digest: Digest) -> String {
    format!("sha256:{}", hex::encode(digest))
}

pub(super) fn digest_of(bytes: &[u8]) -> String {
    text(ring::digest::digest(&SHA256, bytes))
}

pub(super) fn compare(found: &str, wanted: &str) -> Result<(), Failure> {
    if found == wanted {
        return Ok(());
    }
    Err(Fault::Image.because(format!("the content of {wanted} has another digest, {found}")))
}

/// Computes the digest of what is read through it. It also remembers a failure of its source,
/// which a decompressor would report as damage.
pub(super) struct Hashed<R> {
    source: R,
    sum: Context,
    pub failure: Option<Failure>,
}

impl<R> Hashed<R> {
    pub fn new(source: R) -> Self {
        Self { source, sum: Context::new(&SHA256), failure: None }
    }

    pub fn digest(&self) -> String {
        text(self.sum.clone().finish())
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer).inspect_err(|error| {
            self.failure = self.failure.take().or(Failure::inside(error).cloned());
        })?;
        self.sum.update(&buffer[..count]);
        Ok(count)
    }
}
