//! Shutting out a principal or a machine.
//!
//! Each is one input, so it is stored whole or not at all, and no change of leader can split it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::records::Record;
use allot_model::{
    AgentId, FrameworkName, Invalid, JoinedAgent, Principal, Refusal, RefusalKind, TokenId,
    TokenRecord, limits,
};

use crate::Core;

/// What shutting out a principal has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PrincipalShutOut {
    pub revoked_tokens: Vec<TokenId>,
    pub frameworks: Vec<FrameworkName>,
    /// All are being killed.
    pub live_tasks: u64,
    /// Those that joined with its tokens. They stay.
    pub joined_agents: u64,
}

/// What shutting out agents has ended, and which join tokens it has left.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AgentsShutOut {
    pub agents: Vec<JoinedAgent>,
    pub lost_tasks: u64,
    pub revoked_tokens: Vec<TokenId>,
    pub valid_tokens: Vec<TokenId>,
    /// If not zero, join tokens were left valid for these.
    pub agents_needing_join_token: u64,
}

impl Core {
    /// A principal's jobs are the notes of one of its frameworks, and go with that.
    pub(crate) fn shut_out_principal(
        &mut self,
        principal: Principal,
        tokens: Vec<TokenRecord>,
        longest_grace: Duration,
    ) -> Result<PrincipalShutOut, Refusal> {
        let usage = self.principals.usage.get(&principal).copied();
        if tokens.is_empty() && usage.is_none() {
            let message =
                format!("no token or framework belongs to {principal}; see 'allot token list'");
            return Err(Refusal::new(RefusalKind::NotFound, message));
        }
        let unrevoked = tokens.into_iter().filter(|it| !it.revoked);
        let revoked_tokens = unrevoked.map(|token| self.revoke_token(token)).collect();

        let mut owned: Vec<_> = self.frameworks.by_id.values().copied().collect();
        owned
            .retain(|&key| self.frameworks.rows[key].record.principal.as_ref() == Some(&principal));
        let mut frameworks = Vec::new();
        for framework in owned {
            let row = &self.frameworks.rows[framework];
            let name = Some(row.record.info.name.clone()).filter(|_| !row.record.removed);
            // The tasks of one that was removed earlier may be in a grace period of hours.
            for id in row.tasks.iter().cloned().collect::<Vec<_>>() {
                if longest_grace < self.tasks.rows[&id].grace() {
                    self.set_kill_grace(&id, longest_grace);
                }
            }
            if let Some(name) = name {
                frameworks.push(name);
                self.tear_down_for_operator(framework);
            }
        }
        frameworks.sort();

        let joined = self.agents.credentials.all().filter(|(token, agent)| {
            !token.revoked && agent.join_token.as_ref().is_some_and(|(_, it)| *it == principal)
        });
        let joined_agents = joined.count() as u64;
        self.principals.shut_out.insert(principal);
        let live_tasks = usage.unwrap_or_default().live_tasks;
        Ok(PrincipalShutOut { revoked_tokens, frameworks, live_tasks, joined_agents })
    }

    /// With a join token and an empty data directory, a machine could come back under a new id. So
    /// the join tokens that it may hold are revoked too.
    pub(crate) fn shut_out_agents(
        &mut self,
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
        let mut done = AgentsShutOut { agents: self.agents_named(names)?, ..Default::default() };
        let (mut exposed, safe): (Vec<_>, Vec<_>) = join_tokens.into_iter().partition(|token| {
            !keep_join_tokens && done.agents.iter().any(|agent| self.may_hold(agent, token))
        });
        done.valid_tokens = safe.into_iter().map(|it| it.id).collect();

        for agent in &done.agents {
            if self.agents.credentials.of(&agent.id).is_none() {
                self.store_blank_credential(agent.clone())?;
            }
            let row = self.agents.by_id.get(&agent.id).map(|&key| &self.agents.rows[key]);
            done.lost_tasks += row.map_or(0, |it| it.live_tasks().count() as u64);
            self.mark_gone(&agent.id, reason.clone());
        }

        let known = self.agents.by_id.keys();
        let dependent = known.filter(|id| self.agents.credentials.of(id).is_none()).count();
        if dependent != 0 && !exposed.is_empty() {
            done.agents_needing_join_token = dependent as u64;
            done.valid_tokens.extend(exposed.drain(..).map(|it| it.id));
        }
        done.revoked_tokens = exposed.into_iter().map(|token| self.revoke_token(token)).collect();
        Ok(done)
    }

    /// A token is replaced by another of the same principal, so the agent may hold any of those. It
    /// is not taken to hold one that was made after it was shut out, or a repeat would revoke that.
    fn may_hold(&self, agent: &JoinedAgent, token: &TokenRecord) -> bool {
        let revoked_at = self.agents.credentials.of(&agent.id).and_then(|it| it.expires_at);
        let is_older = revoked_at.is_none_or(|at| token.created_at <= at);
        match &agent.join_token {
            Some((id, principal)) => {
                *id == token.id || (is_older && *principal == token.grant.principal)
            }
            None => is_older,
        }
    }

    /// By id or hostname, whether they are known or have only left a credential. A machine has a
    /// new id for each data directory, so a hostname stands for all, unless several are connected.
    fn agents_named(&self, names: &[String]) -> Result<Vec<JoinedAgent>, Refusal> {
        let mut matches: BTreeMap<&str, BTreeSet<&AgentId>> =
            names.iter().map(|name| (name.as_str(), BTreeSet::new())).collect();
        let known = self.agents.rows.iter().map(|(_, it)| (&it.info.id, &it.info.hostname));
        let joined = self.agents.credentials.all().map(|(_, it)| (&it.id, &it.hostname));
        for (id, hostname) in known.chain(joined) {
            for name in [id.as_str(), hostname.as_str()] {
                if let Some(ids) = matches.get_mut(name) {
                    ids.insert(id);
                }
            }
        }
        let row = |id: &AgentId| self.agents.by_id.get(id).map(|&key| &self.agents.rows[key]);
        let mut agents = BTreeMap::new();
        for (name, mut ids) in matches {
            // An agent that takes another's id as its hostname is not what is meant.
            if ids.iter().any(|id| id.as_str() == name) {
                ids.retain(|id| id.as_str() == name);
            }
            let connected = ids.iter().filter(|id| row(id).is_some_and(|it| it.session.is_some()));
            if ids.is_empty() || connected.count() > 1 {
                // This says that there is none, or lists the ids to choose from.
                self.agent_named(name)?;
            }
            for id in ids {
                let joined = self.agents.credentials.of(id).and_then(|it| it.agent.clone());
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

    fn revoke_token(&mut self, token: TokenRecord) -> TokenId {
        let id = token.id.clone();
        self.gate.put(Record::Token(Box::new(TokenRecord { revoked: true, ..token })));
        id
    }
}
