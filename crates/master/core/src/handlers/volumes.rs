//! Checks the commands on volumes, and the volumes that demands and launches name.

use allot_model::scheduler::{Event, Launch, Verdict};
use allot_model::units::format_size_rounded;
use allot_model::{
    Demand, Grant, Invalid, Refusal, RefusalKind, Volume, VolumeName, VolumeUse, limits,
};

use super::access::listed;
use crate::fit::{self, VolumeMisfit};
use crate::io::{Done, VolumeAction, VolumeCommand};
use crate::reads::{describe_volume_misfit, describe_volume_wait, volume_view};
use crate::state::{Allotment, Offer, State, VolumeWait, disk};
use crate::table::{AgentKey, FrameworkKey};
use crate::views::VolumeState;

fn conflict<T>(message: String) -> Result<T, Refusal> {
    Err(Refusal::new(RefusalKind::Conflict, message))
}

pub(super) fn check_volume_owner(grant: &Grant, command: &VolumeCommand) -> Result<(), Refusal> {
    if grant.may_manage(command.owner.as_ref()) {
        return Ok(());
    }
    let message = format!("the token of {} is only for its own volumes", grant.principal);
    Err(Refusal::new(RefusalKind::Denied, message))
}

pub(super) fn change_volume(state: &mut State, command: VolumeCommand) -> Result<Done, Refusal> {
    let VolumeCommand { owner, name, action } = command;
    // Until the agents have registered, a restored master may lack volumes and their tasks.
    state.check_not_reconciling()?;
    let id = match (action, state.volumes().named(&owner, &name).cloned()) {
        (VolumeAction::Create { size, shared, .. }, Some(old)) => {
            check_repeat(&old, size, shared)?;
            old.id
        }
        (VolumeAction::Create { size, shared, group }, None) => {
            Volume::check_size(size)?;
            let count = state.volumes().of(&owner).count() + 1;
            Invalid::unless_within("volumes of one principal", count, limits::VOLUMES_PER_OWNER)?;
            state.create_volume((owner, name), size, shared, group)
        }
        (VolumeAction::Resize(size), Some(volume)) => {
            Volume::check_size(size)?;
            let used = state.volumes().rows[&volume.id].used.unwrap_or(0);
            if size < volume.size.min(used) {
                let used = format_size_rounded(used);
                return conflict(format!("volume {name} holds {used}; delete files from it first"));
            }
            if let Some(agent) = state.agent_of(&volume).filter(|_| size > volume.size) {
                make_room(state, agent, &volume, size - volume.size)?;
            }
            state.resize_volume(&volume.id, size);
            volume.id
        }
        (VolumeAction::Remove, Some(volume)) => return remove(state, &volume),
        (VolumeAction::Resize(_) | VolumeAction::Remove, None) => {
            let message = format!("there is no volume {name}; see `allot volume list`");
            return Err(Refusal::new(RefusalKind::NotFound, message));
        }
    };
    Ok(Done::Volume(Box::new(volume_view(state, &id))))
}

fn check_repeat(old: &Volume, size: u64, shared: bool) -> Result<(), Refusal> {
    let name = &old.name;
    let message = if old.shared != shared {
        let is = if old.shared { "is shared" } else { "is not shared" };
        format!("volume {name} exists, and {is}; choose another name")
    } else if old.size != size {
        let size = format_size_rounded(old.size);
        format!("volume {name} exists, with a size of {size}; `allot volume resize` changes that")
    } else {
        return Ok(());
    };
    Err(Refusal::new(RefusalKind::Taken, message))
}

/// Frees disk on the agent for a volume that is to grow, if a new volume could have it too.
fn make_room(state: &mut State, key: AgentKey, volume: &Volume, more: u64) -> Result<(), Refusal> {
    let agent = state.agent(key);
    let role = agent.volumes[&volume.id].role;
    let refuse = |why: String| {
        conflict(format!(
            "volume {} cannot grow by {}: {why}",
            volume.name,
            format_size_rounded(more)
        ))
    };
    let host = &agent.info.hostname;
    if agent.session.is_none() {
        return refuse(format!("its agent {host} is not connected"));
    }
    let usable = fit::usable_after(state, role, agent, &Default::default(), true);
    let free = usable.pool.amounts().disk_bytes();
    if free < more {
        return refuse(format!("{host} has only {} of disk free", format_size_rounded(free)));
    }
    if let Some(left) =
        fit::volume_disk_left(state, &volume.owner, role, agent).filter(|it| *it < more)
    {
        return refuse(format!(
            "one principal's volumes may book half of an agent's disk, which leaves {} on {host}; \
             an admin can replace that bound with a disk limit for role {}",
            format_size_rounded(left),
            state.account(role).role
        ));
    }
    if usable.blocking(&fit::quota_of(state, role), &Allotment::from(disk(more))).is_some() {
        let role = &state.account(role).role;
        return refuse(format!("role {role} is at its limit of disk, or the rest is guaranteed"));
    }
    if agent.spare.disk_bytes() < more {
        state.withdraw_from_offer(key, "a volume on its agent has grown");
    }
    Ok(())
}

fn remove(state: &mut State, volume: &Volume) -> Result<Done, Refusal> {
    let name = &volume.name;
    let users = state.volumes().users_of(volume);
    let agent = state.agent_of(volume);
    // The agent waits for a task that is being killed, or is an orphan, before it deletes the data.
    let stays = |id: &&_| {
        state.tasks().get(id).is_some_and(|it| it.agent == agent && it.progress.kill.is_none())
    };
    let tasks = users.zip(agent).into_iter().flat_map(|(users, agent)| users.tasks_on(agent));
    let tasks: Vec<_> = tasks.filter(stays).take(3).collect();
    if !tasks.is_empty() {
        return conflict(format!("volume {name} is in use by {}; stop that first", listed(&tasks)));
    }
    let demands = users.map(|it| it.demands.clone()).unwrap_or_default();
    let is_away =
        volume.placement.is_some() && agent.is_none_or(|it| state.agent(it).session.is_none());
    if let Some(&demand) = demands.first().filter(|_| !is_away) {
        let framework = &state.framework(state.demand(demand).framework).record.info.name;
        return conflict(format!("a task of {framework} waits for volume {name}; stop that first"));
    }
    for demand in demands {
        let framework = state.demand(demand).framework;
        let key = state.demand(demand).spec.key.clone();
        state.withdraw_demand(demand);
        let message = Volume::describe_absence(name);
        state.tell_when_durable(framework, Event::DemandRefused { key, message });
    }
    let mut view = volume_view(state, &volume.id);
    state.remove_volume(&volume.id);
    view.volume.is_removed = true;
    if view.state != VolumeState::AgentAway && agent.is_some() {
        view.state = VolumeState::Removing;
    }
    Ok(Done::Volume(Box::new(view)))
}

/// Whether waiting could never help a task with these volumes.
fn is_hopeless(wait: &Option<(VolumeName, VolumeWait)>) -> bool {
    matches!(wait, Some((_, VolumeWait::Unknown | VolumeWait::ApartFrom(_))))
}

/// Refuses a demand whose tasks could never start, and puts its volumes in their usual form.
pub(super) fn check_demand_volumes(
    state: &State,
    framework: FrameworkKey,
    spec: &mut Demand,
) -> Result<(), Invalid> {
    if spec.volumes.is_empty() {
        return Ok(());
    }
    spec.volumes = VolumeUse::distinct(std::mem::take(&mut spec.volumes));
    spec.needs.mounts = true;
    // Once a task has failed, its volumes are placed, and it has no other agent to go to.
    spec.avoid.clear();
    spec.avoid_failing = false;
    let owner = &state.framework(framework).record.principal;
    let availability = state.availability(owner, &spec.volumes);
    if is_hopeless(&availability.wait) {
        let (detail, remedy) = describe_volume_wait(state, owner, &availability);
        return Err(Invalid::new(format!("{detail}; {remedy}")));
    }
    Ok(())
}

/// Returns the disk that the launch needs for the volumes that it places.
pub(super) fn check_launch_volumes(
    state: &State,
    offer: &Offer,
    launch: &Launch,
    volumes: &[VolumeUse],
) -> Result<u64, Verdict> {
    if volumes.is_empty() {
        return Ok(0);
    }
    let framework = state.framework(offer.framework);
    let owner = &framework.record.principal;
    let agent = state.agent(offer.agent);
    let mut availability = state.availability(owner, volumes);
    // The first launch wins, and the task that is on offer is dropped if it comes too.
    availability.wait.take_if(|(_, wait)| *wait == VolumeWait::OnOffer);
    let Err(misfit) = fit::check_volumes(state, owner, offer.member, &availability, agent) else {
        return Ok(availability.new_disk);
    };
    let (detail, remedy) =
        describe_volume_misfit(state, owner, offer.member, &availability, agent, misfit);
    let demand = launch.demand.as_ref().and_then(|key| framework.demands.get(key));
    let is_declared = demand.is_some_and(|&it| state.demand(it).volumes.is_some());
    Err(if is_hopeless(&availability.wait) {
        Verdict::Invalid(format!("{detail}; {remedy}"))
    } else if misfit == VolumeMisfit::Elsewhere && !is_declared {
        Verdict::Invalid(format!("{detail}; name it in the demand's `volumes` too"))
    } else {
        Verdict::Dropped(detail)
    })
}
