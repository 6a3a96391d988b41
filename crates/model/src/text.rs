//! The text of an id, stored inline when it is short.
//!
//! Ids are copied, compared and hashed many times for each task. Behind a pointer, each of those
//! is a cache miss on a large cluster, and a copy is an atomic operation as well.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// The longest text that is stored inline. With these, a `Text` takes 24 or 40 bytes.
pub(crate) const SHORT: usize = 22;
pub(crate) const LONG: usize = 38;

/// Holds no NUL. It compares and hashes as its `str` does.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Text<const N: usize> {
    /// The length, and the bytes with zeros after them.
    Inline(u8, [u8; N]),
    /// Longer than `N`.
    Shared(Arc<str>),
}

impl<const N: usize> Text<N> {
    #[inline]
    pub fn new(text: &str) -> Self {
        let mut bytes = [0; N];
        match bytes.get_mut(..text.len()) {
            Some(start) => start.copy_from_slice(text.as_bytes()),
            None => return Self::Shared(text.into()),
        }
        Self::Inline(text.len() as u8, bytes)
    }

    #[inline]
    pub fn as_str(&self) -> &str {
        match self {
            Self::Inline(len, bytes) => {
                str::from_utf8(&bytes[..usize::from(*len)]).expect("it was copied from a str")
            }
            Self::Shared(text) => text,
        }
    }
}

impl<const N: usize> std::fmt::Display for Text<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}

impl<const N: usize> Ord for Text<N> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let (Self::Inline(_, mine), Self::Inline(_, theirs)) = (self, other) else {
            return self.as_str().cmp(other.as_str());
        };
        // Eight bytes at a time. The last word overlaps the one before it.
        for at in (0..N.div_ceil(8)).map(|word| (word * 8).min(N - 8)) {
            let word = |bytes: &[u8; N]| u64::from_be_bytes(std::array::from_fn(|i| bytes[at + i]));
            if word(mine) != word(theirs) {
                return word(mine).cmp(&word(theirs));
            }
        }
        Ordering::Equal
    }
}

impl<const N: usize> PartialOrd for Text<N> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<const N: usize> Hash for Text<N> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_of_every_length_read_back_and_compare_as_strings() {
        let ending = |last| (0..SHORT + 3).map(move |len| format!("{}{last}", "b".repeat(len)));
        let all: Vec<_> = ["", "a", "c", "ac", "ca"].into_iter().flat_map(ending).collect();
        for (a, b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
            let (left, right) = (Text::<SHORT>::new(a), Text::<SHORT>::new(b));
            assert_eq!((left.as_str(), left.cmp(&right), left == right), (&**a, a.cmp(b), a == b));
        }
    }
}
