//! A drive with a volatile cache, served to qemu as a network block device.
//!
//! With a plain image, all that the guest had sent to its drive would outlive qemu in the host's
//! page cache, flushed or not. Here it is durable only after a flush.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::Receiver;

use fastrand::Rng;

const BLOCK: usize = 4096;
const OLD_STYLE_GREETING: &[u8] = b"NBDMAGIC\x00\x00\x42\x02\x81\x86\x12\x53";
const HAS_FLAGS_AND_FLUSH: u32 = 0b101;
const REPLY: u32 = 0x6744_6698;
const READ: u16 = 0;
const WRITE: u16 = 1;
const FLUSH: u16 = 3;

pub struct Disk {
    image: File,
    /// Blocks with their offsets, oldest first.
    cache: Vec<(u64, Vec<u8>)>,
}

impl Disk {
    pub fn open(image: &Path) -> Self {
        let image = File::options().read(true).write(true).open(image).unwrap();
        Self { image, cache: Vec::new() }
    }

    /// Serves until `fuse` has given a number, that many more requests have come, and one of them
    /// has left something in the cache.
    pub fn serve(&mut self, stream: &mut UnixStream, fuse: &Receiver<u32>) -> io::Result<()> {
        let size = self.image.metadata()?.len().to_be_bytes();
        let flags = HAS_FLAGS_AND_FLUSH.to_be_bytes();
        stream.write_all(&[OLD_STYLE_GREETING, &size, &flags, &[0; 124]].concat())?;
        let mut left = None;
        while left != Some(0) || self.cache.is_empty() {
            let mut request = [0; 28];
            stream.read_exact(&mut request)?;
            let kind = u16::from_be_bytes(request[6..8].try_into().unwrap());
            let offset = u64::from_be_bytes(request[16..24].try_into().unwrap());
            let mut data = vec![0; u32::from_be_bytes(request[24..].try_into().unwrap()) as usize];
            match kind {
                READ => self.read(offset, &mut data),
                WRITE => {
                    stream.read_exact(&mut data)?;
                    assert_eq!((offset as usize % BLOCK, data.len() % BLOCK), (0, 0));
                    let blocks = data.chunks(BLOCK).map(Vec::from);
                    self.cache.extend((offset..).step_by(BLOCK).zip(blocks));
                    data.clear();
                }
                FLUSH => self.flush(),
                _ => panic!("request {kind} was never offered"),
            }
            stream
                .write_all(&[&REPLY.to_be_bytes()[..], &[0; 4], &request[8..16], &data].concat())?;
            left = left.map(|left: u32| left.saturating_sub(1)).or_else(|| fuse.try_recv().ok());
        }
        Ok(())
    }

    /// Keeps about this share of the cached blocks. Gives how many, and of how many.
    pub fn lose_cache(mut self, share: f64, rng: &mut Rng) -> (usize, usize) {
        let cached = self.cache.len();
        self.cache.retain(|_| rng.f64() < share);
        let kept = self.cache.len();
        self.flush();
        (kept, cached)
    }

    fn read(&self, offset: u64, data: &mut [u8]) {
        self.image.read_exact_at(data, offset).unwrap();
        let wanted = offset..offset + data.len() as u64;
        for (at, block) in self.cache.iter().filter(|(at, _)| wanted.contains(at)) {
            data[(at - offset) as usize..][..BLOCK].copy_from_slice(block);
        }
    }

    fn flush(&mut self) {
        for (offset, block) in self.cache.drain(..) {
            self.image.write_all_at(&block, offset).unwrap();
        }
    }
}
