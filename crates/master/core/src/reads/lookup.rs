//! Finds an object by what an operator typed: an id, a name or, for reading, a unique prefix.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Bound;

use allot_model::{AgentId, Invalid, Refusal, RefusalKind, TaskId};

use crate::table::{AgentKey, FrameworkKey};
use crate::views::TaskView;
use crate::{Core, SessionId};

/// How many matches an ambiguity names.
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
        let refusal = Refusal::new(RefusalKind::Conflict, message);
        return Err(refusal.with_code(allot_model::ErrorCode::AmbiguousName));
    }
    let none =
        || Refusal::new(RefusalKind::NotFound, format!("no {what} has the id or name {text:?}"));
    distinct.pop_first().ok_or_else(none)
}

impl Core {
    /// By id or name. Among tasks with one name, those that are alive come before the rest.
    pub(crate) fn task_named(&self, text: &str) -> Result<TaskId, Refusal> {
        if let Some((id, _)) = self.tasks.rows.get_key_value(text) {
            return Ok(id.clone());
        }
        let Some(named) = self.tasks.by_name.get(text) else {
            // What is neither a name nor a possible id gets the more useful message.
            text.parse::<TaskId>().map_err(|invalid: Invalid| {
                Refusal::new(RefusalKind::NotFound, invalid.to_string())
            })?;
            return only("task", text, std::iter::empty());
        };
        let mut live = named.iter().filter(|id| self.tasks.rows[*id].agent.is_some()).peekable();
        if live.peek().is_some() {
            only("task", text, live)
        } else {
            only("task", text, named.iter())
        }
        .cloned()
    }

    /// The task with this id, name or unique prefix of either.
    pub fn find_task(&self, text: &str) -> Result<TaskView, Refusal> {
        let id = self.task_named(text).or_else(|refusal| {
            let by_id = with_prefix(&self.tasks.ids, text).map(|(id, _)| id);
            let by_name = with_prefix(&self.tasks.by_name, text).flat_map(|(_, ids)| ids);
            let mut matches = by_id.chain(by_name).peekable();
            match refusal.kind == RefusalKind::NotFound && matches.peek().is_some() {
                true => only("task", text, matches).cloned(),
                false => Err(refusal),
            }
        })?;
        Ok(self.tasks.rows[&id].as_ref().into())
    }

    /// The connection of the agent that has the task's sandbox.
    pub fn session_of_task(&self, id: &TaskId) -> Result<SessionId, Refusal> {
        let not_found = |message: String| Refusal::new(RefusalKind::NotFound, message);
        let task =
            self.tasks.rows.get(id).ok_or_else(|| not_found(format!("no task has the id {id}")))?;
        let host = &task.record.hostname;
        let agent = self.agents.by_id.get(&task.record.agent);
        let agent =
            agent.ok_or_else(|| not_found(format!("agent {host}, which ran {id}, is gone")))?;
        self.agents.rows[*agent].session.ok_or_else(|| {
            Refusal::new(
                RefusalKind::Busy,
                format!("agent {host}, which has {id}, is not connected"),
            )
        })
    }

    /// By id or hostname. Among agents with one hostname, those that are connected come first.
    pub(crate) fn agent_named(&self, text: &str) -> Result<AgentKey, Refusal> {
        if let Some(&agent) = self.agents.by_id.get(text) {
            return Ok(agent);
        }
        let named = || self.agents.rows.iter().filter(|(_, it)| it.info.hostname.as_str() == text);
        let any_connected = named().any(|(_, it)| it.session.is_some());
        let matches = named().filter(|(_, it)| it.session.is_some() == any_connected);
        Ok(self.agents.by_id[only("agent", text, matches.map(|(_, it)| &it.info.id))?])
    }

    pub fn session_of_agent(&self, id: &AgentId) -> Result<SessionId, Refusal> {
        let agent = &self.agents.rows[self.agent_named(id.as_str())?];
        let away = || {
            Refusal::new(
                RefusalKind::Busy,
                format!("agent {} is not connected", agent.info.hostname),
            )
        };
        agent.session.ok_or_else(away)
    }

    pub(crate) fn framework_named(&self, text: &str) -> Result<FrameworkKey, Refusal> {
        let found = self.frameworks.by_id.get(text).or_else(|| self.frameworks.by_name.get(text));
        let id = only(
            "framework",
            text,
            found.map(|&key| &self.frameworks.rows[key].record.id).into_iter(),
        )?;
        Ok(self.frameworks.by_id[id])
    }

    pub(crate) fn find_framework(&self, text: &str) -> Result<FrameworkKey, Refusal> {
        self.framework_named(text).or_else(|_| {
            let by_id = with_prefix(&self.frameworks.by_id, text).map(|(_, key)| key);
            let by_name = with_prefix(&self.frameworks.by_name, text).map(|(_, key)| key);
            let ids = by_id.chain(by_name).map(|&key| &self.frameworks.rows[key].record.id);
            Ok(self.frameworks.by_id[only("framework", text, ids)?])
        })
    }
}
