//! Divides what is left of an offer among the launches that leave out a resource with a default.

use allot_model::scheduler::Launch;
use allot_model::units::MIB;
use allot_model::{ResourceName, Resources, TaskKind};

use crate::state::{Offer, State};

/// A launch is dropped if less than this is left for its default.
const LEAST: u64 = 32 * MIB;

/// What a launch is to be given, or the resource of which its offer has too little left.
pub(super) type Sizing = Result<Resources, ResourceName>;

/// A task in an executor needs no default, because the executor's limit covers it.
fn lacks(launch: &Launch, name: &ResourceName) -> bool {
    launch.task.resources.amounts().get(name) == 0 && launch.task.executor().is_none()
}

/// The resources of each launch, with the defaults filled in.
pub(super) fn size_launches(state: &State, offer: &Offer, launches: &[Launch]) -> Vec<Sizing> {
    let mut sizes: Vec<_> = launches.iter().map(|it| Ok(it.task.resources.clone())).collect();
    let defaults = state.defaults_for(offer.member, &Resources::default());
    for (name, usual) in state.defaults_on(&defaults, state.agent(offer.agent)).iter() {
        if launches.iter().any(|it| lacks(it, name)) {
            let spare = spare_in(state, offer, launches, name);
            share_out(launches, &mut sizes, name, usual, spare);
        }
    }
    sizes
}

/// What is left of the offer after all that the launches ask for, and their overhead.
fn spare_in(state: &State, offer: &Offer, launches: &[Launch], name: &ResourceName) -> u64 {
    let overhead = state.added_overhead(state.agent(offer.agent)).get(name);
    launches.iter().fold(offer.resources.amounts().get(name), |left, Launch { task, .. }| {
        let has_overhead = task.executor().is_none() && !task.policy().overcommits_overhead;
        let left = left.saturating_sub(task.resources.amounts().get(name));
        left.saturating_sub(if has_overhead { overhead } else { 0 })
    })
}

/// Divides `spare` among the launches that ask for none of a resource, up to `usual` for each.
fn share_out(
    launches: &[Launch],
    sizes: &mut [Sizing],
    name: &ResourceName,
    usual: u64,
    mut spare: u64,
) {
    let least = LEAST.min(usual);
    let lacking: Vec<_> = (0..launches.len()).filter(|&at| lacks(&launches[at], name)).collect();
    for (served, &at) in lacking.iter().enumerate() {
        let task = &launches[at].task;
        let is_executor = task.kind == TaskKind::Executor;
        // An executor gets half, because its tasks add their own resources to its limit.
        let usual = if is_executor { (usual / 2).max(least) } else { usual };
        let own =
            (spare / (lacking.len() - served) as u64 / MIB * MIB).clamp(least, usual).min(spare);
        let mut given = own;
        // A framework may fill an offer with tasks and leave nothing for their executor. They share
        // one limit, so the executor's default can be taken from its tasks.
        let others = launches.iter().zip(sizes.iter_mut()).take_while(|_| is_executor);
        for (_, size) in others.filter(|(it, _)| it.task.executor() == Some(&task.id)) {
            if let Ok(size) = size {
                let has = size.amounts().get(name);
                let part = has.min(usual - given);
                *size = std::mem::take(size).with_amount(name, has - part);
                given += part;
            }
        }
        if given < least {
            sizes[at] = Err(name.clone());
        } else if let Ok(size) = &mut sizes[at] {
            *size = std::mem::take(size).with_amount(name, given);
            spare -= own;
        }
    }
}
