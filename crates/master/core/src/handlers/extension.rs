//! The calls that an extension of the master makes on a framework's behalf.

use allot_model::{AgentId, Refusal, RefusalKind};

use super::launch::accept_offer;
use super::reservations::{apply_reservation_plan, plan_reservations};
use super::tasks::kill_within;
use crate::extension::{Answer, ExtensionCall, ReservationChange};
use crate::io::SessionId;
use crate::state::State;
use crate::table::FrameworkKey;

pub(crate) fn on_extension_call(state: &mut State, session: SessionId, call: ExtensionCall) {
    let Some(framework) = state.framework_on(session) else { return };
    match call {
        ExtensionCall::Answer(answer) => answer_offer(state, framework, answer),
        ExtensionCall::Kill(task, grace) => kill_within(state, framework, task, grace),
        ExtensionCall::Late(offer) => state.learn_from_late_accept(framework, offer),
        ExtensionCall::Return(offer) => _ = state.return_offer(framework, offer),
    }
}

fn answer_offer(state: &mut State, framework: FrameworkKey, answer: Answer) {
    let Answer { accept, seen, refuse } = answer;
    if accept.launches.is_empty() {
        state.decline(framework, accept.offer, Some(&seen), refuse);
    } else if let Some((offer, left)) = accept_offer(state, framework, accept) {
        let refused = seen.without(&offer.resources.without(&left));
        if !refuse.is_zero() && !refused.is_empty() {
            state.add_filter(&offer, &refused, refuse);
        }
    }
}

/// The launches take effect even if the changes are refused.
pub(super) fn answer_and_reserve(
    state: &mut State,
    session: SessionId,
    Answer { accept, .. }: Answer,
    changes: &[ReservationChange],
) -> Result<AgentId, Refusal> {
    let id = accept.offer;
    let expired = || Refusal::new(RefusalKind::NotFound, format!("offer {id} is no longer valid"));
    let framework = state.framework_on(session).ok_or_else(expired)?;
    let Some(number) = state.offer_of(framework, id) else {
        accept_offer(state, framework, accept);
        return Err(expired());
    };
    let agent = state.agent(state.offer(number).agent).info.id.clone();
    // The tasks may be launched on what is being reserved, so check while that is still on offer.
    let planned = plan_reservations(state, &agent, changes);
    if accept.launches.is_empty() {
        state.return_offer(framework, id);
    } else {
        accept_offer(state, framework, accept);
    }
    apply_reservation_plan(state, &agent, planned?).map(|()| agent)
}
