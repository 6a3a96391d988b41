//! Uploads, which arrive in parts. Each part names its offset, so sending one again does no harm,
//! and two clients that send the same content advance one upload together.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_model::ContentId;
use allot_proto::v1::WriteContentResponse;
use parking_lot::Mutex;
use tonic::Status;

use super::draft::Draft;
use super::eviction::Eviction;
use super::keeper::Account;
use super::{ContentKeeper, Key, on_disk};

/// An upload without a new part for this long is dropped.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);
const UPLOADS_PER_OWNER: usize = 64;

/// Empty once the upload has succeeded or failed.
type SharedDraft = Arc<tokio::sync::Mutex<Option<Draft>>>;

/// One owner's uploads, each with the time of its last part.
#[derive(Default)]
pub(super) struct Uploads(Mutex<HashMap<ContentId, (SharedDraft, Instant)>>);

impl Uploads {
    pub fn ids(&self) -> Vec<ContentId> {
        self.0.lock().keys().copied().collect()
    }

    fn resume(&self, id: ContentId) -> Option<SharedDraft> {
        let mut uploads = self.0.lock();
        let (draft, last_part) = uploads.get_mut(&id)?;
        *last_part = Instant::now();
        Some(draft.clone())
    }

    pub fn drop_abandoned(&self) {
        let mut uploads = self.0.lock();
        let abandoned = uploads.extract_if(|_, (draft, last_part)| {
            last_part.elapsed() >= ABANDONED_AFTER && Arc::strong_count(draft) == 1
        });
        let abandoned = Vec::from_iter(abandoned);
        if !abandoned.is_empty() {
            tokio::task::spawn_blocking(move || drop(abandoned));
        }
    }
}

impl ContentKeeper {
    /// A part that is not the next one is ignored. The answer says which is.
    pub async fn write(
        &self,
        key: Key,
        offset: u64,
        data: Vec<u8>,
    ) -> Result<WriteContentResponse, Status> {
        let id = key.id;
        if !self.store.has(&key) {
            let account = self.account(&key.owner);
            let mut draft = self.upload_of(&account, &key).await?.lock_owned().await;
            let written = on_disk(move || {
                let Some(open) = draft.take() else { return Ok(None) };
                let rest = append(open, id, offset, &data);
                if !matches!(rest, Ok(Some(_))) {
                    account.uploads.0.lock().remove(&id);
                }
                *draft = rest?;
                Ok(draft.as_ref().map(Draft::written))
            });
            if let Some(offset) = written.await? {
                return Ok(WriteContentResponse { offset, is_stored: false });
            }
        }
        let is_stored = self.secure(&key).await?;
        Ok(WriteContentResponse { offset: if is_stored { id.size } else { 0 }, is_stored })
    }

    /// The upload in progress, or a new one if there is room for it.
    async fn upload_of(&self, account: &Account, key: &Key) -> Result<SharedDraft, Status> {
        if let Some(draft) = account.uploads.resume(key.id) {
            return Ok(draft);
        }
        let _turn = account.admission.lock().await;
        if let Some(draft) = account.uploads.resume(key.id) {
            return Ok(draft);
        }
        account.uploads.drop_abandoned();
        if self.store.has(key) {
            return Ok(SharedDraft::default());
        }
        if account.uploads.ids().len() >= UPLOADS_PER_OWNER {
            let why = format!("you have your limit of {UPLOADS_PER_OWNER} unfinished uploads");
            return Err(Status::resource_exhausted(why));
        }
        self.make_room(&key.owner, &[key.id], Eviction::Real).await?;
        let store = self.store.clone();
        let begun = key.clone();
        let draft = SharedDraft::new(Some(on_disk(move || store.begin(begun)).await?).into());
        account.uploads.0.lock().insert(key.id, (draft.clone(), Instant::now()));
        Ok(draft)
    }
}

/// Returns the draft, unless it is now complete and stored.
fn append(mut draft: Draft, id: ContentId, offset: u64, data: &[u8]) -> io::Result<Option<Draft>> {
    if offset == draft.written() {
        draft.write_all(data)?;
    }
    if draft.written() < id.size { Ok(Some(draft)) } else { draft.finish().map(|()| None) }
}
