//! Works out which agents, devices and ports a demand stays away from, because its tasks have
//! failed there or because its framework has listed them.
//!
//! There are two degrees. What is *avoided* is used only if the task fits nowhere else. What is
//! *excluded* is not used at all, so the demand waits. Nothing is excluded unless the demand could
//! run elsewhere, and then only for a short time, or for as long as its tasks succeed elsewhere.

use std::time::Duration;

use allot_model::{AgentId, Resources, Time};
use foldhash::HashMap;

use crate::fit;
use crate::state::{
    AgentAvoidance, Avoidance, Degree, DemandEntry, FailureHistory, State, Suspect, Timer,
};
use crate::table::{AgentKey, DemandId};

/// How long a demand waits for other agents without any sign that it would do better there. This is
/// shorter than the default `--revoke-after`, so nothing is revoked for that wait.
const WAIT: Duration = Duration::from_secs(20);

/// A success on a healthy agent counts as such a sign for this long.
const SUCCESS_COUNTS_FOR: Duration = Duration::from_secs(300);

/// Replaces the framework's own list of agents to avoid, and rescinds the demand's offers on them.
pub(crate) fn set_list(state: &mut State, key: DemandId, agents: Vec<AgentId>) {
    state.set_avoid_list(key, agents);
    review(state, key);
    let demand = state.demand(key);
    let is_unwanted = |&number: &u64| {
        let offer = state.offer(number);
        let agent = state.agent(offer.agent);
        offer.slots.contains_key(&key)
            && demand.excludes(agent)
            && demand.spec.avoid.contains(&agent.info.id)
    };
    let offers = state.framework(demand.framework).offers.iter().copied().filter(is_unwanted);
    for number in offers.collect::<Vec<_>>() {
        // This hands an offer back, so it must cost the framework as much as a decline.
        let unused = state.rescind(number, "its demand now avoids the agent");
        state.penalise(&unused);
    }
}

/// Updates what the demand avoids, and drops its claims on what it now excludes.
pub(crate) fn review(state: &mut State, key: DemandId) {
    update(state, key);
    let demand = state.demand(key);
    let excludes = |&agent: &AgentKey| {
        demand.entry(state.agent(agent)).is_some_and(AgentAvoidance::excludes_anything)
    };
    let mut useless = demand.claims.clone();
    useless.retain(|&id| state.claims().get(id).is_some_and(|it| it.parts.iter().any(excludes)));
    useless.into_iter().for_each(|id| state.drop_claim(id));
}

pub(crate) fn update(state: &mut State, key: DemandId) {
    let old = state.take_avoidance(key);
    state.refresh_failures(key);
    let demand = state.demand(key);
    let histories = &state.framework(demand.framework).failures;
    let history = histories.get(&demand.spec.key).filter(|_| demand.spec.avoid_failing);
    if old.is_none() && history.is_none() && demand.spec.avoid.is_empty() {
        return;
    }
    let waiting_since = old.as_ref().map_or(state.now(), |it| it.waiting_since);
    let new = avoidance_of(state, demand, history, waiting_since);
    let is_eased = old.iter().flat_map(|old| &old.entries).any(|(agent, old)| {
        old.excludes_anything()
            && new.entries.get(agent).is_none_or(|new| {
                new.degree < old.degree || new.excluded_parts != old.excluded_parts
            })
    });
    let is_failing =
        history.is_some_and(|it| it.streaks.values().any(|streak| streak.failing_since.is_some()));
    if demand.spec.wait_for_other_agents && (is_failing || !demand.spec.avoid.is_empty()) {
        // Exclusions depend on time and on other agents. A review may visit every agent.
        let pause = Duration::from_millis(state.agents().len().max(1000) as u64);
        state.set_timer(Timer::Avoidance(key), state.now() + pause);
    }
    state.set_avoidance(key, new, is_eased);
}

fn avoidance_of(
    state: &State,
    demand: &DemandEntry,
    history: Option<&FailureHistory>,
    since: Time,
) -> Avoidance {
    let mut entries = HashMap::<AgentId, AgentAvoidance>::default();
    let listed = &demand.spec.avoid;
    for (at, agent) in listed.iter().enumerate().rev() {
        let avoidance_order = (false, listed.len() - at, Time::default());
        entries.insert(
            agent.clone(),
            AgentAvoidance {
                degree: Degree::Avoided,
                avoidance_order,
                ..AgentAvoidance::default()
            },
        );
    }
    if let Some(history) = history {
        add_streaks(&mut entries, history);
    }
    let is_failing = |agent: &AgentId| history.is_some_and(|it| it.is_failing(agent));
    if demand.spec.wait_for_other_agents {
        if let Some(history) = history {
            exclude_failing(state, demand, history, &mut entries);
        }
        if !listed.is_empty()
            && state.now() < since + WAIT
            && could_run_on_any(state, demand, |it| !listed.contains(it) && !is_failing(it))
        {
            let own = entries.iter_mut().filter(|(agent, _)| listed.contains(agent));
            own.for_each(|(_, entry)| entry.degree = Degree::Excluded);
        }
    }
    let avoided = entries.iter().filter(|(_, it)| it.degree == Degree::Avoided);
    let mut fallbacks: Vec<_> = avoided.map(|(agent, it)| (it.avoidance_order, agent)).collect();
    fallbacks.sort_unstable();
    let fallbacks = fallbacks.into_iter().map(|(_, agent)| agent.clone()).collect();
    Avoidance { entries, fallbacks, waiting_since: since }
}

fn exclude_failing(
    state: &State,
    demand: &DemandEntry,
    history: &FailureHistory,
    entries: &mut HashMap<AgentId, AgentAvoidance>,
) {
    let Some(live) = &history.live else { return };
    let success = history.last_success.as_ref();
    let success = success.filter(|(_, at)| state.now() < *at + SUCCESS_COUNTS_FOR);
    let live = live.keys().filter_map(|&agent| Some(&state.agents().get(agent)?.info.id));
    let mut working = success.map(|(agent, _)| agent).into_iter().chain(live).peekable();
    let works_anywhere = working.peek().is_some();
    let works_on_healthy_agent = working.any(|agent| !history.is_failing(agent));
    let has_healthy_agent = could_run_on_any(state, demand, |agent| !history.is_failing(agent));

    for ((id, part), streak) in &history.streaks {
        let (Some(since), Some(entry)) = (streak.failing_since, entries.get_mut(id)) else {
            continue;
        };
        let works = if *part == Suspect::Agent { works_on_healthy_agent } else { works_anywhere };
        if !works && since + WAIT <= state.now() {
            continue;
        }
        // A demand that lists the agent has already failed there, so it is not used as a probe.
        if streak.next_probe_at <= state.now() && !demand.spec.avoid.contains(id) {
            entry.is_probe_due = true;
        } else if *part != Suspect::Agent {
            entry.excluded_parts += &part.resources();
        } else if has_healthy_agent {
            entry.degree = Degree::Excluded;
        }
    }
    for (id, entry) in entries.iter_mut().filter(|(_, it)| !it.excluded_parts.is_empty()) {
        let is_rest_enough = state.agents().with_id(id).is_some_and(|agent| {
            let rest =
                fit::capacity_for(state, demand.member, agent).without(&entry.excluded_parts);
            demand.spec.shape.fits_within(&rest)
        });
        if !is_rest_enough {
            entry.excluded_parts = Resources::default();
        }
    }
}

fn add_streaks(entries: &mut HashMap<AgentId, AgentAvoidance>, history: &FailureHistory) {
    // One failure is enough to avoid an agent, unless the tasks also fail on healthy agents.
    let least = history.threshold() - 2;
    for ((agent, part), streak) in &history.streaks {
        if *part != Suspect::Agent {
            let parts = &mut entries.entry(agent.clone()).or_default().avoided_parts;
            parts.push((streak.failures, streak.last_at, part.resources()));
        } else if streak.failures >= least {
            let entry = entries.entry(agent.clone()).or_default();
            entry.degree = Degree::Avoided;
            entry.avoidance_order =
                (streak.failing_since.is_some(), entry.avoidance_order.1, streak.last_at);
        }
    }
    for entry in entries.values_mut() {
        entry.avoided_parts.sort_by_key(|&(failures, last_at, _)| (failures, last_at));
    }
}

/// Whether one of the chosen agents could hold a task of the demand if it were empty.
fn could_run_on_any(
    state: &State,
    demand: &DemandEntry,
    is_chosen: impl Fn(&AgentId) -> bool,
) -> bool {
    state.agents().iter().any(|(_, agent)| {
        agent.is_open() && is_chosen(&agent.info.id) && fit::could_ever_fit(state, demand, agent)
    })
}
