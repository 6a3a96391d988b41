//! State that changes often, kept in notes as a snapshot and a log of the changes since.
//!
//! The log is cut into segments, a note each, and a change rewrites only the last. A new snapshot is
//! due once the log is as large as the old one. So the bytes written for each change, on average, do
//! not depend on the size of the state.
//!
//! Each snapshot has a new epoch, and a segment counts only beside the snapshot of its own epoch.
//! So the notes can be read whichever of the writes was the last to be stored.

/// A segment takes no more changes once it has this many bytes of them. A snapshot that is no larger
/// is simply written again.
const SEGMENT_BYTES: usize = 512;

/// What the writer of such notes has stored. It touches no note itself.
#[derive(Clone, Debug, Default)]
pub struct NoteLog {
    epoch: u64,
    snapshot_bytes: usize,
    segments: usize,
    logged_bytes: usize,
    /// The changes in the last segment.
    last: Vec<u8>,
}

impl NoteLog {
    /// Gives all that was appended since the snapshot of `epoch`, in order. `segment` looks a note up
    /// by its number. The first write after this is a snapshot.
    pub fn read<B: AsRef<[u8]>>(
        epoch: u64,
        segment: impl Fn(usize) -> Option<B>,
    ) -> (Self, Vec<u8>) {
        let segments: Vec<_> = (0..).map_while(segment).collect();
        let own = segments.iter().map_while(|it| it.as_ref().strip_prefix(&epoch.to_le_bytes()));
        let appended = own.flatten().copied().collect();
        (Self { epoch, segments: segments.len(), ..Self::default() }, appended)
    }

    /// How many segments are stored.
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// Whether changes may be logged after a snapshot of this size.
    pub fn may_follow(snapshot_bytes: usize) -> bool {
        snapshot_bytes > SEGMENT_BYTES
    }

    /// Gives the number of a segment and its new value, or `None` if a snapshot is to be written
    /// instead. `latest` goes behind `changes`, and the next append to the segment replaces it.
    pub fn append(
        &mut self,
        changes: &[u8],
        latest: &[u8],
        most_segments: usize,
    ) -> Option<(usize, Vec<u8>)> {
        let is_full = self.segments == 0 || self.last.len() >= SEGMENT_BYTES;
        if !Self::may_follow(self.snapshot_bytes)
            || self.logged_bytes + changes.len() > self.snapshot_bytes
            || (is_full && self.segments >= most_segments)
        {
            return None;
        }
        if is_full {
            self.segments += 1;
            self.last.clear();
        }
        self.logged_bytes += changes.len();
        self.last.extend(changes);
        Some((self.segments - 1, [&self.epoch.to_le_bytes()[..], &self.last, latest].concat()))
    }

    /// The epoch that the next snapshot is to hold.
    pub fn next_epoch(&self) -> u64 {
        self.epoch + 1
    }

    /// Records that snapshot. Gives the segments to remove after it is written, in that order.
    pub fn restart(&mut self, snapshot_bytes: usize) -> impl Iterator<Item = usize> + use<> {
        let next = Self { epoch: self.next_epoch(), snapshot_bytes, ..Self::default() };
        (0..std::mem::replace(self, next).segments).rev()
    }
}
