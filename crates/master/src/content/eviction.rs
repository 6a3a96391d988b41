//! Removes *spare* content, which is neither needed nor leased: when it is old, when its owner's
//! quota is used up, and when the disk is short of space.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use allot_model::content::eviction_order;
use allot_model::display::brief;
use allot_model::units::format_size_rounded;
use allot_model::{ContentId, limits};
use tonic::Status;
use tracing::{debug, warn};

use super::{ContentKeeper, Key, Owner, no_room, on_disk};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// The last use of needed content is brought up to date this often.
const REFRESH_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Eviction {
    Real,
    /// Only find out whether there would be room.
    DryRun,
}

fn bytes_of<'a>(ids: impl IntoIterator<Item = &'a ContentId>) -> u64 {
    ids.into_iter().map(|id| id.size).fold(0, u64::saturating_add)
}

/// The first few of `spare`, which together free so many bytes and items. `None` if all do not.
fn enough(spare: &[Key], bytes: u64, items: usize) -> Option<&[Key]> {
    let mut freed = 0;
    let mut count = 0;
    while freed < bytes || count < items {
        freed += spare.get(count)?.id.size;
        count += 1;
    }
    Some(&spare[..count])
}

impl ContentKeeper {
    /// The spare ones among these items, in the order in which to remove them.
    async fn spare(&self, mut items: BTreeMap<Key, SystemTime>) -> Result<Vec<Key>, Status> {
        let now = SystemTime::now();
        items.retain(|_, last_used| !self.store.is_leased(*last_used, now));
        let needed = self.needed(items.keys().cloned().collect()).await?;
        items.retain(|key, _| !needed.contains(key));
        let describe = |(key, time): (Key, _)| (key.clone(), key.owner, time, key.id.size);
        Ok(eviction_order(items.into_iter().map(describe).collect()))
    }

    /// Returns whether all are gone. One may have been leased since it was found to be spare.
    async fn remove(&self, keys: &[Key]) -> Result<bool, Status> {
        let store = self.store.clone();
        let keys = keys.to_vec();
        on_disk(move || {
            keys.iter().try_fold(true, |are_gone, key| {
                debug!("removing the content {} of {}", key.id, key.owner_name());
                Ok(store.remove_unless_leased(key, SystemTime::now())? && are_gone)
            })
        })
        .await
    }

    /// Fails unless the owner's quota and the disk have room for `wanted`, once spare content is gone.
    pub(super) async fn make_room(
        &self,
        owner: &Owner,
        wanted: &[ContentId],
        eviction: Eviction,
    ) -> Result<(), Status> {
        // Uploads first, so that one that finishes meanwhile is not missed.
        let mut counted = BTreeSet::from_iter(self.account(owner).uploads.ids());
        let stored = self.store.list_of(owner);
        counted.extend(stored.keys().map(|key| key.id).chain(wanted.iter().copied()));
        let quota = self.quota.min(self.store.disk().total / 2);
        let bytes = bytes_of(&counted).saturating_sub(quota);
        let items = counted.len().saturating_sub(limits::CONTENT_ITEMS);
        if bytes > 0 || items > 0 {
            let spare = self.spare(stored).await?;
            let Some(victims) = enough(&spare, bytes, items) else {
                let others = counted.iter().filter(|id| !wanted.contains(id));
                let kept = bytes_of(others) - bytes_of(spare.iter().map(|key| &key.id));
                return Err(self.over_quota(quota, bytes_of(wanted), kept));
            };
            if eviction == Eviction::Real && !self.remove(victims).await? {
                return Err(Status::resource_exhausted("your other files are in use; try again"));
            }
        }

        let disk = self.store.disk();
        if let Err(full) = disk.check_room(bytes_of(wanted)) {
            let spare = self.spare(self.store.list()).await?;
            let victims = enough(&spare, disk.shortage(bytes_of(wanted)), 0);
            let victims = victims.ok_or_else(|| no_room(full.to_string()))?;
            if eviction == Eviction::Real {
                self.remove(victims).await?;
            }
        }
        Ok(())
    }

    fn over_quota(&self, quota: u64, wanted: u64, kept: u64) -> Status {
        let limit = if wanted.saturating_add(kept) <= quota {
            format!("{} files and directories", limits::CONTENT_ITEMS)
        } else if quota < self.quota {
            format!("{}, half of the master's disk", format_size_rounded(quota))
        } else {
            format!("{}, the master's --content-quota", format_size_rounded(quota))
        };
        let remedy = match kept {
            0 => "send less".into(),
            _ => format!(
                "{} is needed by your runs and jobs, or was sent or used in the last {}, so remove \
                 a job or end a run and wait that long, or send less",
                format_size_rounded(kept),
                brief(self.store.lease)
            ),
        };
        let wanted = format_size_rounded(wanted);
        no_room(format!(
            "{wanted} more would take your files past their limit of {limit}; {remedy}"
        ))
    }

    pub(super) async fn sweep_while_leading(self) {
        while !self.engine.is_stopping() {
            tokio::time::sleep(SWEEP_INTERVAL.min(self.keep_for)).await;
            self.accounts.lock().values().for_each(|account| account.uploads.drop_abandoned());
            if let Err(why) = self.sweep().await
                && !self.engine.is_stopping()
            {
                warn!("cannot remove old content: {}", why.message());
            }
        }
    }

    async fn sweep(&self) -> Result<(), Status> {
        let now = SystemTime::now();
        let age = |last_used: &SystemTime| now.duration_since(*last_used).unwrap_or_default();
        let mut items = self.store.list();
        items.retain(|_, last_used| age(last_used) >= REFRESH_INTERVAL.min(self.keep_for));
        let needed = self.needed(items.keys().cloned().collect()).await?;
        items.retain(|key, last_used| !needed.contains(key) && age(last_used) >= self.keep_for);
        self.remove(&Vec::from_iter(items.into_keys())).await?;

        // Dated back, so that it is no lease: removing a job must free its room at once.
        let last_used = now - self.store.lease;
        let store = self.store.clone();
        on_disk(move || needed.iter().try_for_each(|key| store.touch(key, last_used).map(drop)))
            .await?;

        if let shortage @ 1.. = self.store.disk().shortage(0) {
            let spare = self.spare(self.store.list()).await?;
            self.remove(enough(&spare, shortage, 0).unwrap_or(&spare)).await?;
        }
        Ok(())
    }
}
