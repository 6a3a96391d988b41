//! Whether a task's volumes let it run on an agent. `state::volumes::needs` does most of the work.

use allot_model::{ResourceName, limits};

use crate::state::{Agent, Availability, Owner, State};
use crate::table::AccountKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VolumeMisfit {
    /// A volume is on another agent.
    Elsewhere,
    /// See [`Availability::wait`].
    Waits,
    /// The agent has its limit of volumes, or the owner's would take more than their part of its
    /// disk.
    TooMuch,
}

pub(crate) fn check_volumes(
    state: &State,
    owner: &Owner,
    member: AccountKey,
    availability: &Availability,
    agent: &Agent,
) -> Result<(), VolumeMisfit> {
    let Availability { pinned, new_disk, new_volumes, wait } = availability;
    if pinned.as_ref().is_some_and(|(key, _)| state.agent(*key).info.id != agent.info.id) {
        Err(VolumeMisfit::Elsewhere)
    } else if wait.is_some() {
        Err(VolumeMisfit::Waits)
    } else if *new_volumes != 0
        && (agent.volumes.len() + new_volumes > limits::VOLUMES_PER_AGENT
            || volume_disk_left(state, owner, member, agent).is_some_and(|left| left < *new_disk))
    {
        Err(VolumeMisfit::TooMuch)
    } else {
        Ok(())
    }
}

/// How much more of the agent's disk the owner's volumes may book, if there is a bound on that.
///
/// A volume cannot be revoked, so by default one principal's may have only half. A limit on disk,
/// for the account's role or one above it, replaces that default.
pub(crate) fn volume_disk_left(
    state: &State,
    owner: &Owner,
    account: AccountKey,
    agent: &Agent,
) -> Option<u64> {
    let mut limits = state.chain(account).flat_map(|it| state.account(it).settings.limit.iter());
    if owner.is_none() || limits.any(|(name, _)| *name == ResourceName::Disk) {
        return None;
    }
    let half = agent.info.resources.amounts().disk_bytes() / 2;
    let own = agent.volumes.iter().filter(|(_, it)| it.owner == *owner);
    let sizes = own.map(|(id, it)| it.size.max(state.volumes().rows[id].used.unwrap_or(0)));
    Some(sizes.fold(half, u64::saturating_sub))
}
