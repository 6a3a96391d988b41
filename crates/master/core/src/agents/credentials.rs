//! The credential that each agent has traded a join token for.
//!
//! A credential outlives its agent's absence, and is revoked when the agent is marked as gone. The
//! shell makes and checks the secrets.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_model::records::{Record, RecordKey};
use allot_model::{
    AgentId, ClusterId, Grant, JoinedAgent, Refusal, RefusalKind, TokenId, TokenKind, TokenRecord,
};

use crate::Core;
use crate::views::ClusterEvent;

/// At this many, a hundredth is dropped to make room.
const CREDENTIALS: usize = 100_000;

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

impl Core {
    /// A credential that names no join token comes from an agent that has shown its own.
    pub(crate) fn join_agent(
        &mut self,
        mut credential: TokenRecord,
        cluster: Option<ClusterId>,
    ) -> Result<(), Refusal> {
        let refuse = |kind, message: &str| Err(Refusal::new(kind, message));
        let Some(agent) = &mut credential.agent else {
            return refuse(RefusalKind::Invalid, "the credential names no agent");
        };
        self.check_cluster(cluster.as_ref())?;
        if self.is_gone(&agent.id) {
            return Err(super::maintenance::gone(&agent.id));
        }
        let stored = self.agents.credentials.by_id.get(&credential.id);
        match stored.and_then(|token| Some((token, token.agent.as_ref()?))) {
            Some((_, holder)) if holder.id != agent.id => {
                let why = "this agent's id is too like another's; give it an empty data directory";
                return refuse(RefusalKind::Taken, why);
            }
            Some((stored, holder)) => {
                credential.created_at = stored.created_at;
                if agent.join_token.is_none() {
                    agent.join_token.clone_from(&holder.join_token);
                    credential.hash = stored.hash;
                }
                if credential == *stored {
                    return Ok(());
                }
            }
            // After a restore, it has joined since the backup was saved.
            None if agent.join_token.is_none() && !self.is_adopting() => {
                let why =
                    "this cluster has no record of the agent's credential; give it a join token";
                return refuse(RefusalKind::Unauthenticated, why);
            }
            None => {
                self.evict_credentials(CREDENTIALS)?;
                let how = agent.join_token.as_ref().map(|(id, _)| format!(" with token {id}"));
                let message =
                    format!("agent {} has joined{}", agent.hostname, how.unwrap_or_default());
                let event = ClusterEvent::new("agent", "joined", message);
                let hostname = Some(agent.hostname.clone());
                self.event_log.add(self.now, ClusterEvent { hostname, ..event });
            }
        }
        self.store_credential(credential);
        Ok(())
    }

    /// Drops revoked credentials first, and then the oldest of agents that have been forgotten.
    fn evict_credentials(&mut self, limit: usize) -> Result<(), Refusal> {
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

    /// Its expiry then says when it was revoked.
    pub(super) fn revoke_credential(&mut self, agent: &AgentId) {
        if let Some(token) = self.agents.credentials.of(agent).filter(|it| !it.revoked).cloned() {
            let expires_at = Some(self.wall_now());
            self.store_credential(TokenRecord { revoked: true, expires_at, ..token });
        }
    }

    /// Gives an agent that has no credential one that no token matches, so that the agent can still
    /// be named once it is gone.
    pub(crate) fn store_blank_credential(&mut self, agent: JoinedAgent) -> Result<(), Refusal> {
        self.store_credential(TokenRecord {
            id: agent.id.as_str().parse()?,
            hash: [0; 32],
            grant: Arc::new(Grant::new("agent".parse()?, TokenKind::Agent)),
            created_at: self.wall_now(),
            expires_at: None,
            revoked: false,
            agent: Some(agent),
        });
        Ok(())
    }

    fn store_credential(&mut self, token: TokenRecord) {
        self.gate.put(Record::Token(Box::new(token.clone())));
        self.agents.credentials.by_id.insert(token.id.clone(), token);
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{Epoch, Time};

    use super::*;
    use crate::Settings;

    #[test]
    fn at_the_limit_revoked_credentials_go_first_and_then_the_oldest() {
        let mut core =
            Core::empty(Settings::default(), "c".parse().unwrap(), Epoch(1), Time::default());
        let id = |number: u64| format!("a{number}").parse::<AgentId>().unwrap();
        for number in 0..200 {
            core.now = Time::from_micros(1000 - number);
            let hostname = "n".parse().unwrap();
            let agent = JoinedAgent { id: id(number), hostname, join_token: None };
            core.store_blank_credential(agent).unwrap();
        }
        core.revoke_credential(&id(7));
        let dropped = |core: &Core| {
            Vec::from_iter((0..200).filter(|&it| core.agents.credentials.of(&id(it)).is_none()))
        };
        core.evict_credentials(201).unwrap();
        assert!(dropped(&core).is_empty());
        core.evict_credentials(200).unwrap();
        assert_eq!(dropped(&core), [7, 199]);
    }
}
