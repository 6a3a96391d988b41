//! The one line that sums up why a demand waits.

use super::obstacles::Diagnosis;
use super::volumes::describe_pin;
use crate::views::{Cause, CauseKind, Explanation};

impl Diagnosis<'_> {
    /// `examined` is how many agents the explanation's causes cover.
    pub(super) fn headline(&self, why: &Explanation, examined: u64) -> String {
        let Self { state, demand, .. } = *self;
        if let Some(limit) = state.task_limit_reached(demand.framework).filter(|_| !why.blocked) {
            return limit;
        }
        let pin = demand.volumes.as_ref().and_then(|it| describe_pin(state, &it.availability));
        let waits = demand.volumes.as_ref().is_some_and(|it| it.availability.wait.is_some());
        if let Some(cause) = why.causes.first().filter(|_| why.earmarks.is_empty()) {
            match pin {
                _ if waits && cause.kind == CauseKind::Volume => return cause.detail.clone(),
                Some(pin) if pin != cause.detail => return format!("{pin}; {}", cause.detail),
                _ => {}
            }
        }
        let all = state.agents().len() as u64;
        match (why.causes.first(), why.earmarks.last()) {
            _ if demand.unserved() == 0 => "all of it is on offer to the framework".into(),
            _ if state.agents().connected == 0 => "no agent is connected".into(),
            (_, Some(earmark)) => format!(
                "{} is earmarked for it, and has collected {:#} of {:#}",
                earmark.hostname, earmark.gathered, demand.spec.shape
            ),
            _ if why.suitable_agents == 0 && examined < all => format!(
                "too much is waiting to examine it all; `allot explain {}` says why this waits",
                why.job.as_deref().unwrap_or(why.framework_name.as_str())
            ),
            (None, _) => "an offer is on its way".into(),
            (Some(cause), _) if cause.kind >= CauseKind::Limit => cause.detail.clone(),
            (Some(cause), _) if cause.kind.is_closed() => {
                format!("no agent that suits it takes tasks: {}", cause.detail)
            }
            (Some(cause), _) if why.suitable_agents == 0 => {
                format!("fits no agent: {}", cause.detail)
            }
            (Some(cause), _) => on_agents(cause, examined, all),
        }
    }
}

fn on_agents(cause: &Cause, examined: u64, all: u64) -> String {
    let agents = match cause.agents {
        some if examined < all => format!("at least {some} of {all} agents"),
        _ if all == 1 => "the only agent".into(),
        some if some == all => format!("all {all} agents"),
        some => format!("{some} of {all} agents"),
    };
    match cause.kind {
        CauseKind::Busy if cause.agents == 1 => format!("{agents} is {}", cause.detail),
        CauseKind::Busy => format!("{agents} are {}", cause.detail),
        _ => format!("on {agents}, {}", cause.detail),
    }
}
