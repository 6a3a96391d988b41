//! What a task or an executor is given if it asks for no memory, or for no disk or cpus under a role's
//! limit on those. An agent bounds only what a task has, so without this it would be free to take any
//! amount.

use allot_model::scheduler::Launch;
use allot_model::units::MIB;
use allot_model::{Quantities, ResourceName, Resources, TaskKind};

use crate::Core;
use crate::agents::Agent;
use crate::offers::Offer;
use crate::table::AccountKey;

const DEFAULT_DISK: u64 = 1024 * MIB;
const DEFAULT_CPU_MILLIS: u64 = 1;

/// Rather than start with less than this, a task is dropped.
const LEAST: u64 = 32 * MIB;

/// What a launch is to be given, or the resource of which its offer has too little left.
pub(super) type Sizing = Result<Resources, ResourceName>;

/// A task in an executor lives within the executor's limit.
fn lacks(launch: &Launch, name: &ResourceName) -> bool {
    launch.task.resources.amounts().get(name) == 0 && launch.task.executor().is_none()
}

impl Core {
    /// What a task of this shape is to be offered of the resources that it leaves out.
    pub(crate) fn defaults_for(&self, member: AccountKey, shape: &Resources) -> Quantities {
        let limit = |name: &ResourceName| {
            let all =
                self.accounts.chain(member).flat_map(|it| self.accounts[it].settings.limit.iter());
            all.filter(|(limited, _)| *limited == name).map(|(_, limit)| limit.max(1)).min()
        };
        let mut defaults = Quantities::default();
        if shape.amounts().mem_bytes() == 0 {
            let limit = limit(&ResourceName::Mem).unwrap_or(u64::MAX);
            defaults.set(&ResourceName::Mem, limit.min(self.settings.default_mem));
        }
        for (name, usual) in
            [(ResourceName::Cpus, DEFAULT_CPU_MILLIS), (ResourceName::Disk, DEFAULT_DISK)]
        {
            if self.accounts.limited != 0
                && shape.amounts().get(&name) == 0
                && let Some(limit) = limit(&name)
            {
                defaults.set(&name, limit.min(usual));
            }
        }
        defaults
    }

    /// As much of `defaults` as one task can have on the agent.
    pub(crate) fn defaults_on(&self, defaults: &Quantities, agent: &Agent) -> Quantities {
        defaults.least(&agent.info.resources.amounts().beyond(&self.added_overhead(agent)))
    }

    /// The resources of each launch, with the defaults filled in.
    pub(super) fn size_launches(&self, offer: &Offer, launches: &[Launch]) -> Vec<Sizing> {
        let mut sizes: Vec<_> = launches.iter().map(|it| Ok(it.task.resources.clone())).collect();
        let defaults = self.defaults_for(offer.member, &Resources::default());
        for (name, usual) in self.defaults_on(&defaults, &self.agents.rows[offer.agent]).iter() {
            if launches.iter().any(|it| lacks(it, name)) {
                let spare = self.spare_in(offer, launches, name);
                share_out(launches, &mut sizes, name, usual, spare);
            }
        }
        sizes
    }

    /// What is left of the offer after all that the launches ask for, and their overhead.
    fn spare_in(&self, offer: &Offer, launches: &[Launch], name: &ResourceName) -> u64 {
        let overhead = self.added_overhead(&self.agents.rows[offer.agent]).get(name);
        launches.iter().fold(offer.resources.amounts().get(name), |left, Launch { task, .. }| {
            let has_overhead = task.executor().is_none() && !task.policy().overcommits_overhead;
            let left = left.saturating_sub(task.resources.amounts().get(name));
            left.saturating_sub(if has_overhead { overhead } else { 0 })
        })
    }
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
        // An executor's tasks add their own.
        let usual = if is_executor { (usual / 2).max(least) } else { usual };
        let own =
            (spare / (lacking.len() - served) as u64 / MIB * MIB).clamp(least, usual).min(spare);
        let mut given = own;
        // A framework may fill an offer with tasks, and count nothing for their executor. They
        // share one limit, so the executor's part can come out of theirs.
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
