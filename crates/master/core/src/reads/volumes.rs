//! The listing of volumes, and the words for a volume that keeps a task from starting.

use allot_model::units::format_size_rounded;
use allot_model::{AgentId, Principal, Quantities, VolumeId, VolumeName, limits};

use super::Cluster;
use super::listings::{after, page};
use crate::fit::{self, VolumeMisfit};
use crate::state::{Agent, Availability, Owner, State, VolumeWait, disk};
use crate::table::AccountKey;
use crate::views::{Page, PageRequest, VolumeState, VolumeView};

const TASKS_SHOWN: usize = 10;

impl Cluster {
    /// The volumes of one owner, or all, in no useful order.
    pub fn list_volumes(
        &self,
        owner: Option<&Option<Principal>>,
        request: &PageRequest,
    ) -> Page<VolumeView> {
        page(after(&self.state.volumes().rows, request), request, |id, row| {
            let is_wanted = owner.is_none_or(|owner| *owner == row.record.owner);
            is_wanted.then(|| volume_view(&self.state, id))
        })
    }

    /// How many volumes the agent has, and the disk that they book.
    pub fn volumes_on(&self, agent: &AgentId) -> (u64, Quantities) {
        let count =
            |it: &Agent| (it.volumes.len() as u64, disk(it.volume_disk()).amounts().clone());
        self.state.agents().with_id(agent).map(count).unwrap_or_default()
    }
}

pub(crate) fn volume_view(state: &State, id: &VolumeId) -> VolumeView {
    let row = &state.volumes().rows[id];
    let mut volume = row.record.clone();
    let key = state.agent_of(&volume);
    let users = state.volumes().users_of(&volume).zip(key);
    let tasks = users.into_iter().flat_map(|(users, agent)| users.tasks_on(agent));
    let tasks: Vec<_> = tasks.take(TASKS_SHOWN).cloned().collect();
    let agent = key.map(|key| state.agent(key));
    if let Some((placement, agent)) = volume.placement.as_mut().zip(agent) {
        placement.hostname.clone_from(&agent.info.hostname);
    }
    let volume_state = match agent {
        _ if volume.is_removed => VolumeState::Removing,
        None if volume.placement.is_none() => VolumeState::Unplaced,
        None => VolumeState::AgentGone,
        Some(agent) if agent.session.is_none() => VolumeState::AgentAway,
        Some(_) if row.is_missing => VolumeState::Missing,
        Some(_) if row.used.is_some_and(|used| used > volume.size) => VolumeState::Overfull,
        Some(_) if tasks.is_empty() => VolumeState::Idle,
        Some(_) => VolumeState::InUse,
    };
    VolumeView { volume, state: volume_state, used: row.used, tasks }
}

/// What keeps a task with these volumes off the agent, and what would change that.
pub(crate) fn describe_volume_misfit(
    state: &State,
    owner: &Owner,
    member: AccountKey,
    availability: &Availability,
    agent: &Agent,
    misfit: VolumeMisfit,
) -> (String, String) {
    let host = &agent.info.hostname;
    let left = fit::volume_disk_left(state, owner, member, agent);
    match (misfit, left.filter(|&left| left < availability.new_disk)) {
        (VolumeMisfit::Elsewhere, _) => (
            describe_pin(state, availability).unwrap_or_default(),
            "a task runs only where its volumes are".into(),
        ),
        (VolumeMisfit::Waits, _) => describe_volume_wait(state, owner, availability),
        (VolumeMisfit::TooMuch, Some(left)) => (
            format!(
                "its new volumes need {} of disk, and one principal's volumes may book half of an \
                 agent's, which leaves {} on {host}",
                format_size_rounded(availability.new_disk),
                format_size_rounded(left)
            ),
            format!(
                "make the volume smaller, or have an admin replace that bound with a disk limit for \
                 role {}",
                state.account(member).role
            ),
        ),
        (VolumeMisfit::TooMuch, None) => (
            format!("{host} has its limit of {} volumes", limits::VOLUMES_PER_AGENT),
            "remove volumes, or add an agent".into(),
        ),
    }
}

/// "volume NAME pins it to HOST", if one does.
pub(super) fn describe_pin(state: &State, availability: &Availability) -> Option<String> {
    let (agent, name) = availability.pinned.as_ref()?;
    Some(format!("volume {name} pins it to {}", state.agent(*agent).info.hostname))
}

pub(crate) fn describe_volume_wait(
    state: &State,
    owner: &Owner,
    availability: &Availability,
) -> (String, String) {
    let Some((name, wait)) = &availability.wait else { return Default::default() };
    let host = |name: &VolumeName| {
        let placement = state.volumes().named(owner, name).and_then(|it| it.placement.as_ref());
        placement.map_or("", |it| it.hostname.as_str())
    };
    match wait {
        VolumeWait::Unknown => (
            format!("there is no volume {name}"),
            format!("create it with `allot volume create {name} --size SIZE`"),
        ),
        VolumeWait::AgentGone => (
            format!("volume {name} is on {}, which is marked as gone", host(name)),
            "move its directory to another agent, or remove the volume and create it again".into(),
        ),
        VolumeWait::ApartFrom(other) => (
            format!("volume {other} is on {}, and volume {name} is on {}", host(other), host(name)),
            "a task can mount only volumes that are on one agent".into(),
        ),
        VolumeWait::Restore => (
            format!(
                "the master was restored from a backup, and an agent that has not come back may \
                 have volume {name}"
            ),
            "wait for the agents or for --lost-after, or mark those that are dead as gone".into(),
        ),
        VolumeWait::Writer(task) => (
            format!("volume {name} is not shared, and task {task} writes it on {}", host(name)),
            "wait for that task to end, or mount the volume read-only".into(),
        ),
        VolumeWait::OnOffer => (
            format!("volume {name} waits for another task, which is on offer"),
            "wait until that offer is answered".into(),
        ),
    }
}
