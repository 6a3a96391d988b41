//! The commits that sled has yet to be given.
//!
//! A commit to sled wakes its threads and waits for the disk several times. One to this short file,
//! which is written over and over in place, is one write and one sync. When the file is full, sled
//! gets all that it holds in one batch, along with a new salt.
//!
//! A frame is a block's length and a CRC-32 (4 bytes each), and the block. Each CRC goes on from the
//! one before, and the first from the salt, so no frame that is left from an earlier round passes.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::{Batch, Error, block};

const JOURNAL_BYTES: usize = 256 * 1024;
const HEAD_BYTES: usize = 8;
/// The file grows by this much at a time, so that most syncs need not store its size.
const GROWTH_BYTES: usize = 4096;

pub(crate) struct Journal {
    file: File,
    path: PathBuf,
    file_bytes: usize,
    /// Where the next frame goes, and the CRC of the one before.
    end: usize,
    checksum: u32,
    pub(crate) commits: u64,
    pub(crate) writes: Batch,
}

fn checksum(before: u32, block: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(before);
    hasher.update(block);
    hasher.finalize()
}

impl Journal {
    /// Takes the frames up to the first that is torn or old. The caller syncs the file.
    pub(crate) fn open(path: &Path, salt: u32) -> Result<Self, Error> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let (mut file, mut bytes) = (file.map_err(Error::io("open", path))?, Vec::new());
        file.read_to_end(&mut bytes).map_err(Error::io("read", path))?;
        let (path, file_bytes, writes) = (path.into(), bytes.len(), Batch::new());
        let mut journal =
            Self { file, path, file_bytes, end: 0, checksum: salt, commits: 0, writes };
        while let Some((block, checksum)) = journal.next_frame(&bytes) {
            block::writes(block).for_each(|write| journal.writes.push(write));
            journal.pass(block.len(), checksum);
        }
        Ok(journal)
    }

    fn next_frame<'a>(&self, file: &'a [u8]) -> Option<(&'a [u8], u32)> {
        let (length, rest) = file[self.end..].split_first_chunk()?;
        let (sum, rest) = rest.split_first_chunk()?;
        let (block, sum) =
            (rest.get(..u32::from_be_bytes(*length) as usize)?, u32::from_be_bytes(*sum));
        (!block.is_empty() && checksum(self.checksum, block) == sum).then_some((block, sum))
    }

    fn pass(&mut self, block_bytes: usize, checksum: u32) {
        self.end += HEAD_BYTES + block_bytes;
        self.checksum = checksum;
        self.commits += 1;
    }

    pub(crate) fn has_room_for(&self, batch: &Batch) -> bool {
        self.end + HEAD_BYTES + batch.writes().map(block::bytes_of).sum::<usize>() <= JOURNAL_BYTES
    }

    /// Returns once the batch is durable.
    pub(crate) fn append(&mut self, batch: &Batch) -> Result<(), Error> {
        let mut frame = vec![0; HEAD_BYTES];
        batch.writes().for_each(|write| block::push(&mut frame, write));
        let (head, block) = frame.split_at_mut(HEAD_BYTES);
        let (block_bytes, sum) = (block.len(), checksum(self.checksum, block));
        head.copy_from_slice([block_bytes as u32, sum].map(u32::to_be_bytes).as_flattened());
        if self.end + frame.len() > self.file_bytes {
            self.file_bytes = (self.end + frame.len()).next_multiple_of(GROWTH_BYTES);
            frame.resize(self.file_bytes - self.end, 0);
        }
        self.file.write_all_at(&frame, self.end as u64).map_err(Error::io("write", &self.path))?;
        self.file.sync_data().map_err(Error::io("sync", &self.path))?;
        self.pass(block_bytes, sum);
        self.writes.append(batch);
        Ok(())
    }

    /// Starts the next round, and gives the writes of this one.
    pub(crate) fn turn_over(&mut self, salt: u32) -> Batch {
        (self.end, self.checksum, self.commits) = (0, salt, 0);
        std::mem::take(&mut self.writes)
    }
}
