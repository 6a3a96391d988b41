//! A framework's subscription: as a new framework, resuming an old one, or taking one over.

use allot_model::records::FrameworkRecord;
use allot_model::scheduler::{Subscribe, SubscribeMode};
use allot_model::{Refusal, RefusalKind};

use super::access::check_subscriber;
use super::adoption::adopt_framework;
use crate::io::SessionId;
use crate::revocation;
use crate::state::{State, any_instance};
use crate::table::FrameworkKey;

/// The most frameworks at one time, connected or not.
const FRAMEWORKS: usize = 100_000;

fn superseded(record: &FrameworkRecord) -> Refusal {
    let name = &record.info.name;
    Refusal::new(
        RefusalKind::Superseded,
        format!("a newer instance has taken over framework {name}"),
    )
}

pub(super) fn subscribe(
    state: &mut State,
    session: SessionId,
    call: Subscribe,
) -> Result<(), Refusal> {
    state.check_not_reconciling()?;
    let grant = state.take_grant(session);
    grant.iter().try_for_each(|grant| check_subscriber(state, grant, &call))?;
    if let SubscribeMode::Resume(id) = &call.claim
        && state.is_adopting()
    {
        adopt_framework(
            state,
            id,
            call.info.clone(),
            grant.as_ref().map(|it| it.principal.clone()),
        );
    }
    let (framework, changed) = if let Some(framework) = claimed_framework(state, &call)? {
        close_old_session(state, framework, &call);
        (framework, state.update_framework(framework, call))
    } else {
        check_framework_limit(state)?;
        (state.add_framework(call), true)
    };
    state.connect_framework(framework, session, grant, changed);
    confirm_durable_subscriptions(state);
    Ok(())
}

fn claimed_framework(state: &State, call: &Subscribe) -> Result<Option<FrameworkKey>, Refusal> {
    let name = &call.info.name;
    let holder = state.frameworks().by_name.get(name).map(|&key| (key, state.framework(key)));
    let is_same_instance = holder.is_some_and(|(_, row)| row.record.instance == call.instance);
    match (&call.claim, holder) {
        (SubscribeMode::Resume(id), Some((_, row)))
            if row.record.id == *id
                && !is_same_instance
                && row.record.instance != any_instance() =>
        {
            Err(superseded(&row.record))
        }
        (SubscribeMode::Resume(id), _) if holder.is_none_or(|(_, row)| row.record.id != *id) => {
            Err(Refusal::new(
                RefusalKind::NotFound,
                format!(
                    "framework {name} ({id}) was torn down, or stayed away longer than its \
                     failover timeout"
                ),
            ))
        }
        (SubscribeMode::Successor(key), _)
            if holder.is_none_or(|(_, row)| !row.notes.contains_key(key)) =>
        {
            let message = format!("there is no framework named {name} with the note {key}");
            Err(Refusal::new(RefusalKind::NotFound, message))
        }
        (SubscribeMode::Exclusive, Some(_)) if !is_same_instance => Err(Refusal::new(
            RefusalKind::Taken,
            format!("a framework named {name} exists; choose another name, or tear it down"),
        )),
        _ => Ok(holder.map(|(key, _)| key)),
    }
}

pub(super) fn check_framework_limit(state: &State) -> Result<(), Refusal> {
    if state.frameworks().len() >= FRAMEWORKS {
        let message = format!("the cluster has its limit of {FRAMEWORKS} frameworks");
        return Err(Refusal::new(RefusalKind::Busy, message));
    }
    Ok(())
}

fn close_old_session(state: &mut State, framework: FrameworkKey, call: &Subscribe) {
    let row = state.framework(framework);
    let Some(old) = row.session else { return };
    // One instance's connections can arrive out of order, so the old one may be the one in use.
    let refusal = if row.record.instance == call.instance {
        Refusal::new(RefusalKind::Busy, "this instance has connected again")
    } else {
        superseded(&row.record)
    };
    state.close_session(old, refusal);
}

pub(super) fn confirm_durable_subscriptions(state: &mut State) {
    while let Some(framework) = state.next_durable_subscriber() {
        state.confirm_subscription(framework);
        revocation::repeat_notices(state, framework);
    }
}
