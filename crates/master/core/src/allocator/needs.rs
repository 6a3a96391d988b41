//! What one task takes from an agent, with the executor overhead and who pays for that.

use allot_model::units::MIB;
use allot_model::{OverheadPolicy, Quantities, ResourceName, Resources};

use crate::Core;
use crate::accounting::Slice;
use crate::agents::Agent;
use crate::demands::DemandEntry;
use crate::table::FrameworkKey;

/// An open offer has this much at least, unless it is for an executor's tasks.
const OPEN_OFFER_MEM: u64 = 32 * MIB;

impl Core {
    /// What a launch on the agent takes beyond its task, unless that is in an executor.
    pub(crate) fn added_overhead(&self, agent: &Agent) -> Quantities {
        match self.settings.protections.visible_overhead {
            true => self.settings.overhead_policy.added(&agent.info.overhead),
            false => Quantities::default(),
        }
    }

    /// Whether the framework's offers leave no space for executor overhead.
    pub(crate) fn overcommits(&self, framework: FrameworkKey) -> bool {
        let gateway = self.frameworks.rows[framework].record.info.gateway.as_ref();
        gateway.is_some_and(|it| it.overcommits_overhead)
    }

    /// Under the `minimum` policy the overhead must fit within the task.
    pub(crate) fn is_below_overhead(&self, shape: &Resources, agent: &Agent) -> bool {
        self.settings.overhead_policy == OverheadPolicy::Minimum
            && !agent.info.overhead.fits_within(shape.amounts())
    }

    /// The least that is of use to the demand on the agent.
    pub(crate) fn needs(&self, demand: &DemandEntry, agent: &Agent) -> Slice {
        let mut slice = Slice::from(demand.spec.shape.clone());
        if demand.spec.in_executors
            || (demand.open && agent.executors.contains_key(&demand.framework))
        {
            return slice;
        }
        if demand.needs_some_mem {
            slice.resources = slice.resources.with_amount(&ResourceName::Mem, OPEN_OFFER_MEM);
        } else if !demand.defaults.is_empty() {
            slice.resources += &self.defaults_on(&demand.defaults, agent).into();
        }
        if !agent.info.overhead.is_empty()
            && self.settings.protections.visible_overhead
            && !self.overcommits(demand.framework)
        {
            slice.resources += &self.added_overhead(agent).into();
            if self.settings.overhead_policy == OverheadPolicy::Uncharged {
                slice.uncharged = agent.info.overhead.clone();
            }
        }
        slice
    }
}
