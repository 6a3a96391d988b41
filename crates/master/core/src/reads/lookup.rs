//! Finds an object by what an operator typed: an id, a name or, when only reading, a unique prefix.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Bound;

use allot_model::scheduler::Finding;
use allot_model::{AgentId, ErrorCode, Invalid, Refusal, RefusalKind, TaskId};

use super::Cluster;
use crate::io::SessionId;
use crate::state::State;
use crate::table::{AgentKey, FrameworkKey};
use crate::views::TaskView;

/// The most matches that an error about an ambiguous name lists.
const SHOWN: usize = 5;

fn with_prefix<'a, K: Borrow<str> + Ord, V>(
    map: &'a BTreeMap<K, V>,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a K, &'a V)> {
    (map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded)))
        .take_while(move |(key, _)| !prefix.is_empty() && (*key).borrow().starts_with(prefix))
}

fn only<T: Ord + Display>(
    what: &str,
    text: &str,
    matches: impl Iterator<Item = T>,
) -> Result<T, Refusal> {
    let mut distinct = BTreeSet::new();
    for found in matches {
        distinct.insert(found);
        if distinct.len() > SHOWN {
            break;
        }
    }
    let text: String = text.chars().take(80).collect();
    if distinct.len() > 1 {
        let more = if distinct.len() > SHOWN { ", and more" } else { "" };
        let ids: Vec<_> = distinct.iter().take(SHOWN).map(T::to_string).collect();
        let message =
            format!("{text:?} matches several {what}s; use an id: {}{more}", ids.join(", "));
        return Err(
            Refusal::new(RefusalKind::Conflict, message).with_code(ErrorCode::AmbiguousName)
        );
    }
    let none =
        || Refusal::new(RefusalKind::NotFound, format!("no {what} has the id or name {text:?}"));
    distinct.pop_first().ok_or_else(none)
}

/// By id or name. Among tasks with one name, those that are alive come before the rest.
pub(crate) fn task_named(state: &State, text: &str) -> Result<TaskId, Refusal> {
    if let Some((id, _)) = state.tasks().rows.get_key_value(text) {
        return Ok(id.clone());
    }
    let Some(named) = state.tasks().by_name.get(text) else {
        // If the text cannot even be an id, say why.
        text.parse::<TaskId>()
            .map_err(|invalid: Invalid| Refusal::new(RefusalKind::NotFound, invalid.to_string()))?;
        return only("task", text, std::iter::empty());
    };
    let mut live = named.iter().filter(|id| state.task(id).agent.is_some()).peekable();
    if live.peek().is_some() { only("task", text, live) } else { only("task", text, named.iter()) }
        .cloned()
}

impl Cluster {
    /// The task with this id or name, or with a unique prefix of either.
    pub fn find_task(&self, text: &str) -> Result<TaskView, Refusal> {
        let state = &self.state;
        let id = task_named(state, text).or_else(|refusal| {
            let by_id = with_prefix(&state.tasks().ids, text).map(|(id, _)| id);
            let by_name = with_prefix(&state.tasks().by_name, text).flat_map(|(_, ids)| ids);
            let mut matches = by_id.chain(by_name).peekable();
            if refusal.kind != RefusalKind::NotFound || matches.peek().is_none() {
                return Err(refusal);
            }
            only("task", text, matches).cloned()
        })?;
        Ok(super::images::view_with_progress(state, state.task(&id)))
    }

    pub fn task_with_id(&self, id: &TaskId) -> Option<TaskView> {
        self.state.tasks().get(id).map(Into::into)
    }

    /// `None` if the agent is gone, and `Some(None)` if it is not connected.
    pub fn connection_of(&self, agent: &AgentId) -> Option<Option<SessionId>> {
        self.state.agents().with_id(agent).map(|it| it.session)
    }

    /// The connection of the agent that has the task's sandbox.
    pub fn session_of_task(&self, id: &TaskId) -> Result<SessionId, Refusal> {
        let state = &self.state;
        let not_found = |message: String| Refusal::new(RefusalKind::NotFound, message);
        let task =
            state.tasks().get(id).ok_or_else(|| not_found(format!("no task has the id {id}")))?;
        let host = &task.record.hostname;
        let agent = state.agents().by_id.get(&task.record.agent);
        let agent =
            agent.ok_or_else(|| not_found(format!("agent {host}, which ran {id}, is gone")))?;
        state.agent(*agent).session.ok_or_else(|| {
            Refusal::new(
                RefusalKind::Busy,
                format!("agent {host}, which has {id}, is not connected"),
            )
        })
    }
}

/// By id or hostname. Among agents with one hostname, those that are connected come first.
pub(crate) fn agent_named(state: &State, text: &str) -> Result<AgentKey, Refusal> {
    if let Some(&agent) = state.agents().by_id.get(text) {
        return Ok(agent);
    }
    let named = || state.agents().iter().filter(|(_, it)| it.info.hostname.as_str() == text);
    let any_connected = named().any(|(_, it)| it.session.is_some());
    let matches = named().filter(|(_, it)| it.session.is_some() == any_connected);
    Ok(state.agents().by_id[only("agent", text, matches.map(|(_, it)| &it.info.id))?])
}

impl Cluster {
    pub fn session_of_agent(&self, id: &AgentId) -> Result<SessionId, Refusal> {
        let agent = self.state.agent(agent_named(&self.state, id.as_str())?);
        let away = || {
            Refusal::new(
                RefusalKind::Busy,
                format!("agent {} is not connected", agent.info.hostname),
            )
        };
        agent.session.ok_or_else(away)
    }
}

pub(crate) fn framework_named(state: &State, text: &str) -> Result<FrameworkKey, Refusal> {
    let found = state.frameworks().by_id.get(text).or_else(|| state.frameworks().by_name.get(text));
    let id =
        only("framework", text, found.map(|&key| &state.framework(key).record.id).into_iter())?;
    Ok(state.frameworks().by_id[id])
}

pub(super) fn find_framework(state: &State, text: &str) -> Result<FrameworkKey, Refusal> {
    framework_named(state, text).or_else(|_| {
        let by_id = with_prefix(&state.frameworks().by_id, text).map(|(_, key)| key);
        let by_name = with_prefix(&state.frameworks().by_name, text).map(|(_, key)| key);
        let ids = by_id.chain(by_name).map(|&key| &state.framework(key).record.id);
        Ok(state.frameworks().by_id[only("framework", text, ids)?])
    })
}

/// Every launch is stored before it is sent, so a restarted master can answer this without waiting
/// for its agents.
pub(crate) fn fate_of_unknown_task(state: &State, agent: Option<&AgentId>) -> Finding {
    // After a restore it may yet turn up, on an agent that the backup lacks.
    let unknown = if state.is_adopting() { Finding::Unreachable } else { Finding::Unknown };
    let Some(id) = agent else { return unknown };
    match state.agents().with_id(id) {
        None if state.is_gone(id) => Finding::GoneByOperator,
        None => unknown,
        Some(agent) if agent.awaited => unknown,
        Some(agent) if agent.session.is_some() => Finding::Gone,
        Some(_) => Finding::Unreachable,
    }
}
