//! Conversions for the names of stored content.

use allot_model::{ContentId, Invalid};

use crate::v1;

impl From<ContentId> for v1::ContentId {
    fn from(id: ContentId) -> Self {
        Self { sha256: id.to_string(), size: id.size }
    }
}

impl TryFrom<v1::ContentId> for ContentId {
    type Error = Invalid;

    fn try_from(v1::ContentId { sha256, size }: v1::ContentId) -> Result<Self, Invalid> {
        Self::parse(&sha256, size)
    }
}
