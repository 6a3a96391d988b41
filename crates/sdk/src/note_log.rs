//! Keeps frequently changing state in notes, as a snapshot and a log of the changes since.
//!
//! The log is split into segments of one note each, and a change rewrites only the last segment. A
//! new snapshot is written once the log is as large as the old snapshot. So the average number of
//! bytes written for a change does not depend on the size of the state.
//!
//! Each snapshot has a new epoch, and a segment is valid only with the snapshot of its own epoch.
//! So the notes stay readable if the writer dies after any write.

/// A segment is full at this size. A snapshot no larger than this is rewritten on every change, and
/// has no log.
const SEGMENT_BYTES: usize = 512;

/// Tracks what has been stored. The caller reads and writes the notes.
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
    /// Returns everything that was appended since the snapshot of `epoch`, in order. `segment`
    /// looks up a segment's note by its number. The next write after this must be a snapshot.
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

    /// Returns the number of the segment to write and its new value, or `None` if a snapshot must
    /// be written instead. `latest` is for values of which only the last matters: it is written
    /// after `changes`, and replaced by the next append to the same segment.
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

    /// The epoch to store in the next snapshot.
    pub fn next_epoch(&self) -> u64 {
        self.epoch + 1
    }

    /// Records that a new snapshot is being written. Returns the segments to remove afterwards, in
    /// the order in which to remove them.
    pub fn restart(&mut self, snapshot_bytes: usize) -> impl Iterator<Item = usize> + use<> {
        let next = Self { epoch: self.next_epoch(), snapshot_bytes, ..Self::default() };
        (0..std::mem::replace(self, next).segments).rev()
    }
}
