//! What a task takes beyond what it asks for: default resources, and executor overhead.
//!
//! An agent limits only the resources that a task has. So a task that asks for no memory gets a
//! default amount, or it could take any amount. The same holds for cpus and disk in a role that has
//! a limit on them.

use allot_model::units::MIB;
use allot_model::{OverheadPolicy, Quantities, ResourceName, Resources};

use crate::state::{Agent, State};
use crate::table::{AccountKey, FrameworkKey};

const DEFAULT_DISK: u64 = 1024 * MIB;

const DEFAULT_CPU_MILLIS: u64 = 1;

impl State {
    /// The default amounts of the resources that a task of this shape leaves out.
    pub fn defaults_for(&self, member: AccountKey, shape: &Resources) -> Quantities {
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
    pub fn defaults_on(&self, defaults: &Quantities, agent: &Agent) -> Quantities {
        defaults.least(&agent.info.resources.amounts().beyond(&self.added_overhead(agent)))
    }

    /// What a launch on the agent takes beyond its task, unless that is in an executor.
    pub fn added_overhead(&self, agent: &Agent) -> Quantities {
        if self.protections().visible_overhead {
            self.settings.overhead_policy.added(&agent.info.overhead)
        } else {
            Quantities::default()
        }
    }

    /// Whether the framework overcommits executor overhead: its tasks incur the overhead, but
    /// nothing is set aside for it in offers or on agents. Only a gateway's framework can do so.
    pub fn overcommits(&self, framework: FrameworkKey) -> bool {
        let gateway = self.frameworks.rows[framework].record.info.gateway.as_ref();
        gateway.is_some_and(|it| it.overcommits_overhead)
    }

    /// Under the `minimum` policy the overhead must fit within the task.
    pub fn is_below_overhead(&self, shape: &Resources, agent: &Agent) -> bool {
        self.settings.overhead_policy == OverheadPolicy::Minimum
            && !agent.info.overhead.fits_within(shape.amounts())
    }
}
