//! Tokens: who a caller is, and what it may do.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::words::words;
use crate::{AgentId, Hostname, Invalid, Principal, RoleName, Time, TokenId, limits};

/// What a token is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenKind {
    /// May make every call except those of agents.
    Admin,
    /// Listings, events, metrics and tasks' output.
    ReadOnly,
    /// A join token, which an agent trades for a credential of its own, or such a credential.
    Agent,
    /// Runs frameworks, reads listings, and acts on its principal's own tasks.
    Framework,
    /// Only looks up the endpoints of services. Every task gets such a token.
    Discovery,
}

words!(TokenKind, "kind of token" {
    Admin => "admin",
    ReadOnly => "read-only",
    Agent => "agent",
    Framework => "framework",
    Discovery => "discovery",
});

/// What a token allows, and to whom.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// Owns what is started with the token.
    pub principal: Principal,
    /// What the token is for.
    pub kind: TokenKind,
    /// For a framework: its roles, with their sub-roles. The first is its default.
    pub roles: Vec<RoleName>,
    /// For a framework: the users as whom its tasks may run. The first is its default. With none,
    /// they run only as each agent's default user.
    pub task_users: Vec<String>,
}

impl Grant {
    /// A grant with no roles or task users.
    pub fn new(principal: Principal, kind: TokenKind) -> Self {
        Self { principal, kind, roles: Vec::new(), task_users: Vec::new() }
    }

    /// Checks the grant. A framework's grant that names no role gets `users/PRINCIPAL`.
    #[doc(hidden)]
    pub fn checked(mut self) -> Result<Self, Invalid> {
        Invalid::unless_within("roles of a token", self.roles.len(), limits::TOKEN_NAMES)?;
        Invalid::unless_within(
            "task users of a token",
            self.task_users.len(),
            limits::TOKEN_NAMES,
        )?;
        for user in &self.task_users {
            crate::ids::check_name(user).map_err(|why| Invalid::value("task user", user, why))?;
        }
        if self.kind != TokenKind::Framework
            && !(self.roles.is_empty() && self.task_users.is_empty())
        {
            return Err(Invalid::new(
                "only a framework's token is limited to roles and task users",
            ));
        }
        if self.kind == TokenKind::Framework && self.roles.is_empty() {
            self.roles.push(self.default_role()?);
        }
        Ok(self)
    }

    /// The role of a task that names none: the grant's first role, or else `users/PRINCIPAL`. Fails
    /// if the principal's name is too long for that.
    pub fn default_role(&self) -> Result<RoleName, Invalid> {
        self.roles.first().cloned().map_or_else(|| format!("users/{}", self.principal).parse(), Ok)
    }

    /// Whether it may run a framework in this role.
    pub fn allows_role(&self, role: &RoleName) -> bool {
        self.kind == TokenKind::Admin || self.roles.iter().any(|own| role.is_within(own))
    }

    /// Whether the caller may act on something that `owner` owns. Anything started before the
    /// cluster had credentials has no owner, and only admins may act on it.
    #[doc(hidden)]
    pub fn may_manage(&self, owner: Option<&Principal>) -> bool {
        self.kind == TokenKind::Admin || owner == Some(&self.principal)
    }
}

/// A token as the master stores it, without its secret.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TokenRecord {
    pub id: TokenId,
    /// SHA-256 of the secret.
    pub hash: [u8; 32],
    pub grant: Arc<Grant>,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    pub revoked: bool,
    /// Set if this is one agent's own credential.
    pub agent: Option<JoinedAgent>,
    pub ended_sessions: EndedSessions,
}

/// The dashboard sessions of one token that were signed out. Each is known by its expiry time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EndedSessions {
    /// At most [`limits::ENDED_SESSIONS`].
    pub listed: BTreeSet<Time>,
    /// Every session that expires at or before this time counts as ended too.
    pub all_through: Time,
}

impl EndedSessions {
    /// Whether the session that expires at `until` has ended.
    pub fn contains(&self, until: Time) -> bool {
        until <= self.all_through || self.listed.contains(&until)
    }

    /// Ends a session, and drops those that have expired. Past the limit it drops the oldest, and
    /// ends every session that is no newer than that.
    pub fn insert(&mut self, until: Time, now: Time) {
        self.listed.insert(until);
        self.listed.retain(|&it| it > now);
        if self.listed.len() > limits::ENDED_SESSIONS {
            self.all_through = self.all_through.max(self.listed.pop_first().unwrap_or_default());
        }
    }
}

/// The agent that a credential belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct JoinedAgent {
    pub id: AgentId,
    pub hostname: Hostname,
    /// The join token that the agent used, and that token's principal. After a restore from an
    /// older backup it may be unknown.
    pub join_token: Option<(TokenId, Principal)>,
}

impl JoinedAgent {
    /// The id of an agent's credential, which is the first 12 characters of the agent's id.
    pub fn credential_id(agent: &AgentId) -> &str {
        agent.as_str().get(..12).unwrap_or(agent.as_str())
    }
}

impl TokenRecord {
    /// Whether it is neither revoked nor expired.
    pub fn is_valid(&self, now: Time) -> bool {
        !self.revoked && !self.has_expired(now)
    }

    /// Whether its expiry time has passed.
    pub fn has_expired(&self, now: Time) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ended_session_stays_ended_past_the_limit_and_is_dropped_once_it_expires() {
        let at = Time::from_micros;
        let mut ended = EndedSessions::default();
        let most = limits::ENDED_SESSIONS as u64;
        (1..=most).for_each(|n| ended.insert(at(10 * n), at(0)));
        assert_eq!([9, 10, 11].map(|it| ended.contains(at(it))), [false, true, false]);
        ended.insert(at(10 * most + 10), at(0));
        assert_eq!(ended.listed.len(), limits::ENDED_SESSIONS);
        assert_eq!([9, 10, 11, 20].map(|it| ended.contains(at(it))), [true, true, false, true]);
        ended.insert(at(20 * most), at(15 * most));
        assert_eq!(ended.listed, [at(20 * most)].into());
    }
}
