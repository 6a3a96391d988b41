//! Shutting out a principal or a machine.
//!
//! Each is a single input, so it is stored whole or not at all, even if the leader changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::{
    AgentId, Invalid, JoinedAgent, Principal, Refusal, RefusalKind, TokenId, TokenRecord, limits,
};

use super::maintenance::mark_gone;
use crate::io::{AgentsShutOut, PrincipalShutOut};
use crate::reads::agent_named;
use crate::state::State;

/// This also removes the principal's jobs, which are stored as notes of one of its frameworks.
pub(super) fn shut_out_principal(
    state: &mut State,
    principal: Principal,
    tokens: Vec<TokenRecord>,
    longest_grace: Duration,
) -> Result<PrincipalShutOut, Refusal> {
    let usage = state.principals().usage.get(&principal).copied();
    if tokens.is_empty() && usage.is_none() {
        let message =
            format!("no token or framework belongs to {principal}; see 'allot token list'");
        return Err(Refusal::new(RefusalKind::NotFound, message));
    }
    let unrevoked = tokens.into_iter().filter(|it| !it.revoked);
    let revoked_tokens = unrevoked.map(|token| revoke_token(state, token)).collect();

    let mut owned: Vec<_> = state.frameworks().by_id.values().copied().collect();
    owned.retain(|&key| state.framework(key).record.principal.as_ref() == Some(&principal));
    let mut frameworks = Vec::new();
    for framework in owned {
        let row = state.framework(framework);
        let name = Some(row.record.info.name.clone()).filter(|_| !row.record.removed);
        // The tasks of a framework that was removed earlier may be in a grace period of hours.
        for id in row.tasks.iter().cloned().collect::<Vec<_>>() {
            if longest_grace < state.task(&id).grace() {
                state.set_kill_grace(&id, longest_grace);
            }
        }
        if let Some(name) = name {
            frameworks.push(name);
            state.tear_down_for_operator(framework);
        }
    }
    frameworks.sort();

    let joined = state.agents().credentials.all().filter(|(token, agent)| {
        !token.revoked && agent.join_token.as_ref().is_some_and(|(_, it)| *it == principal)
    });
    let joined_agents = joined.count() as u64;
    state.shut_out(principal);
    let live_tasks = usage.unwrap_or_default().live_tasks;
    Ok(PrincipalShutOut { revoked_tokens, frameworks, live_tasks, joined_agents })
}

/// With a join token and an empty data directory, a machine could come back under a new id. So
/// the join tokens that it may hold are revoked too.
pub(super) fn shut_out_agents(
    state: &mut State,
    names: &[String],
    reason: String,
    join_tokens: Vec<TokenRecord>,
    keep_join_tokens: bool,
) -> Result<AgentsShutOut, Refusal> {
    if names.is_empty() {
        return Err(Invalid::new("no agent is named; give at least one hostname or id").into());
    }
    Invalid::unless_within("agents", names.len(), limits::TASKS_PER_CALL)?;
    Invalid::unless_within("bytes in the reason", reason.len(), limits::MESSAGE_BYTES)?;
    let mut done = AgentsShutOut { agents: agents_named(state, names)?, ..Default::default() };
    let (mut exposed, safe): (Vec<_>, Vec<_>) = join_tokens.into_iter().partition(|token| {
        !keep_join_tokens && done.agents.iter().any(|agent| may_hold(state, agent, token))
    });
    done.valid_tokens = safe.into_iter().map(|it| it.id).collect();

    for agent in &done.agents {
        if state.agents().credentials.of(&agent.id).is_none() {
            state.store_blank_credential(agent.clone())?;
        }
        let row = state.agents().with_id(&agent.id);
        done.lost_tasks += row.map_or(0, |it| it.live_tasks().count() as u64);
        mark_gone(state, &agent.id, reason.clone());
    }

    let known = state.agents().by_id.keys();
    let dependent = known.filter(|id| state.agents().credentials.of(id).is_none()).count();
    if dependent != 0 && !exposed.is_empty() {
        done.agents_needing_join_token = dependent as u64;
        done.valid_tokens.extend(exposed.drain(..).map(|it| it.id));
    }
    done.revoked_tokens = exposed.into_iter().map(|token| revoke_token(state, token)).collect();
    Ok(done)
}

/// Whether the agent may hold the join token. Tokens are rotated, so it may hold any token of the
/// same principal. A token made after the agent was shut out does not count, or repeating the
/// command would revoke the replacement.
fn may_hold(state: &State, agent: &JoinedAgent, token: &TokenRecord) -> bool {
    let revoked_at = state.agents().credentials.of(&agent.id).and_then(|it| it.expires_at);
    let is_older = revoked_at.is_none_or(|at| token.created_at <= at);
    match &agent.join_token {
        Some((id, principal)) => {
            *id == token.id || (is_older && *principal == token.grant.principal)
        }
        None => is_older,
    }
}

/// Finds agents by id or hostname, including forgotten ones that still have a credential. A machine
/// gets a new id with each data directory, so a hostname stands for all of its ids. That is an
/// error if several of them are connected.
fn agents_named(state: &State, names: &[String]) -> Result<Vec<JoinedAgent>, Refusal> {
    let mut matches: BTreeMap<&str, BTreeSet<&AgentId>> =
        names.iter().map(|name| (name.as_str(), BTreeSet::new())).collect();
    let known = state.agents().iter().map(|(_, it)| (&it.info.id, &it.info.hostname));
    let joined = state.agents().credentials.all().map(|(_, it)| (&it.id, &it.hostname));
    for (id, hostname) in known.chain(joined) {
        for name in [id.as_str(), hostname.as_str()] {
            if let Some(ids) = matches.get_mut(name) {
                ids.insert(id);
            }
        }
    }
    let row = |id: &AgentId| state.agents().with_id(id);
    let mut agents = BTreeMap::new();
    for (name, mut ids) in matches {
        // An id takes precedence over another agent's hostname that happens to be the same.
        if ids.iter().any(|id| id.as_str() == name) {
            ids.retain(|id| id.as_str() == name);
        }
        let connected = ids.iter().filter(|id| row(id).is_some_and(|it| it.session.is_some()));
        if ids.is_empty() || connected.count() > 1 {
            // Its error says that there is no such agent, or lists the ids to choose from.
            agent_named(state, name)?;
        }
        for id in ids {
            let joined = state.agents().credentials.of(id).and_then(|it| it.agent.clone());
            let known = row(id).map(|it| JoinedAgent {
                id: id.clone(),
                hostname: it.info.hostname.clone(),
                join_token: None,
            });
            agents.extend(joined.or(known).map(|agent| (id, agent)));
        }
    }
    Ok(agents.into_values().collect())
}

fn revoke_token(state: &mut State, token: TokenRecord) -> TokenId {
    let id = token.id.clone();
    state.store_token(Box::new(TokenRecord { revoked: true, ..token }));
    id
}
