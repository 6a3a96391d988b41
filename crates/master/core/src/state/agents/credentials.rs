//! The credential that each agent has received in exchange for a join token.
//!
//! A credential stays valid while its agent is away, and is revoked when the agent is marked as
//! gone. The shell makes and checks the secrets.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::records::{Record, RecordKey};
use allot_model::{
    AgentId, Grant, JoinedAgent, Refusal, RefusalKind, TokenId, TokenKind, TokenRecord,
};

use crate::state::State;

#[derive(Default)]
pub(crate) struct Credentials {
    pub by_id: BTreeMap<TokenId, TokenRecord>,
}

impl Credentials {
    /// Ignores every other kind of token.
    pub fn recover(&mut self, token: TokenRecord) {
        if token.agent.is_some() {
            self.by_id.insert(token.id.clone(), token);
        }
    }

    pub fn of(&self, agent: &AgentId) -> Option<&TokenRecord> {
        let ids = [JoinedAgent::credential_id(agent), agent.as_str()];
        let mut found = ids.into_iter().filter_map(|id| self.by_id.get(id));
        found.find(|token| token.agent.as_ref().is_some_and(|it| it.id == *agent))
    }

    pub fn all(&self) -> impl Iterator<Item = (&TokenRecord, &JoinedAgent)> {
        self.by_id.values().filter_map(|token| Some((token, token.agent.as_ref()?)))
    }
}

impl State {
    /// Drops revoked credentials first, and then the oldest of agents that have been forgotten.
    pub fn evict_credentials(&mut self, limit: usize) -> Result<(), Refusal> {
        if self.agents.credentials.by_id.len() < limit {
            return Ok(());
        }
        let all = self.agents.credentials.all();
        let mut unused: Vec<_> = all
            .filter(|(_, agent)| !self.agents.by_id.contains_key(&agent.id))
            .map(|(token, _)| (!token.revoked, token.created_at, token.id.clone()))
            .collect();
        if unused.is_empty() {
            let message = format!("the cluster has its limit of {limit} agents with credentials");
            return Err(Refusal::new(RefusalKind::Busy, message));
        }
        unused.sort();
        for (.., id) in unused.into_iter().take(limit / 100) {
            self.agents.credentials.by_id.remove(&id);
            self.gate.delete(RecordKey::Token(id));
        }
        Ok(())
    }

    /// The credential's expiry then records when it was revoked.
    pub fn revoke_credential(&mut self, agent: &AgentId) {
        if let Some(token) = self.agents.credentials.of(agent).filter(|it| !it.revoked).cloned() {
            let expires_at = Some(self.wall_now());
            self.store_credential(TokenRecord { revoked: true, expires_at, ..token });
        }
    }

    /// Gives an agent that has no credential one that no token matches, so that the agent can still
    /// be named once it is gone.
    pub fn store_blank_credential(&mut self, agent: JoinedAgent) -> Result<(), Refusal> {
        self.store_credential(TokenRecord {
            id: agent.id.as_str().parse()?,
            hash: [0; 32],
            grant: Arc::new(Grant::new("agent".parse()?, TokenKind::Agent)),
            created_at: self.wall_now(),
            expires_at: None,
            revoked: false,
            agent: Some(agent),
            ended_sessions: Default::default(),
        });
        Ok(())
    }

    pub fn store_credential(&mut self, token: TokenRecord) {
        self.gate.put(Record::Token(Box::new(token.clone())));
        self.agents.credentials.by_id.insert(token.id.clone(), token);
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{Epoch, Time};

    use super::*;
    use crate::settings::Settings;

    #[test]
    fn at_the_limit_revoked_credentials_go_first_and_then_the_oldest() {
        let mut state =
            State::empty(Settings::default(), "c".parse().unwrap(), Epoch(1), Time::default());
        let id = |number: u64| format!("a{number}").parse::<AgentId>().unwrap();
        for number in 0..200 {
            state.now = Time::from_micros(1000 - number);
            let hostname = "n".parse().unwrap();
            let agent = JoinedAgent { id: id(number), hostname, join_token: None };
            state.store_blank_credential(agent).unwrap();
        }
        state.revoke_credential(&id(7));
        let dropped = |state: &State| {
            Vec::from_iter((0..200).filter(|&it| state.agents.credentials.of(&id(it)).is_none()))
        };
        state.evict_credentials(201).unwrap();
        assert!(dropped(&state).is_empty());
        state.evict_credentials(200).unwrap();
        assert_eq!(dropped(&state), [7, 199]);
    }
}
