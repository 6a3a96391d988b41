//! Puts a task's label before each line of one of its streams.

/// A longer line is broken, so that a task which writes no newline cannot fill the memory.
const LONGEST_LINE: usize = 64 * 1024;

pub struct Lines {
    /// Without a label, bytes pass through unchanged.
    label: Option<String>,
    unfinished: Vec<u8>,
}

impl Lines {
    pub fn new(label: Option<String>) -> Self {
        Self { label, unfinished: Vec::new() }
    }

    /// Takes in `data`, and returns the lines that are now complete.
    pub fn push(&mut self, data: Vec<u8>) -> Vec<u8> {
        if self.label.is_none() {
            return data;
        }
        let mut shown = Vec::with_capacity(data.len());
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.unfinished.len() >= LONGEST_LINE {
                self.end_line(&mut shown);
            }
        }
        shown
    }

    /// How many bytes wait for the end of their line.
    pub fn held_back(&self) -> u64 {
        self.unfinished.len() as u64
    }

    /// Returns the last line, if it had no newline.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut shown = Vec::new();
        self.end_line(&mut shown);
        shown
    }

    fn end_line(&mut self, shown: &mut Vec<u8>) {
        if let (Some(label), Some(&last)) = (&self.label, self.unfinished.last()) {
            shown.extend_from_slice(label.as_bytes());
            shown.append(&mut self.unfinished);
            shown.extend((last != b'\n').then_some(b'\n'));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_shown_whole_however_it_arrives() {
        let mut lines = Lines::new(Some("[7] ".into()));
        assert_eq!(lines.push(b"on".into()), b"");
        assert_eq!(lines.push(b"e\n\ntw".into()), b"[7] one\n[7] \n");
        assert_eq!(lines.finish(), b"[7] tw\n");
        assert_eq!(lines.finish(), b"");
    }

    #[test]
    fn an_endless_line_is_not_held_back() {
        let mut lines = Lines::new(Some("[0] ".into()));
        assert_eq!(lines.push(vec![b'x'; LONGEST_LINE]).len(), LONGEST_LINE + 5);
    }
}
