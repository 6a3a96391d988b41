//! What the core tracks about principals: the grants of new sessions, the tokens, frameworks and
//! tasks that each principal has, and which principals are shut out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_model::records::{OWN_FRAMEWORKS, Record, RecordKey};
use allot_model::{Grant, Principal, RoleName, TokenId, TokenKind, TokenRecord};

use super::State;
use crate::io::SessionId;
use crate::table::FrameworkKey;

/// The principal of the tokens from `allot init`, which are not stored.
const FIRST_ADMIN: &str = "admin";

#[derive(Default)]
pub(crate) struct Principals {
    /// The stored tokens that can run work and are not revoked. Only remedies depend on them.
    tokens: BTreeMap<Principal, BTreeMap<TokenId, TokenRecord>>,
    /// The grants of the sessions that have yet to subscribe.
    pub grants: BTreeMap<SessionId, Arc<Grant>>,
    /// A principal with no frameworks and no tasks has no entry.
    pub usage: BTreeMap<Principal, PrincipalUsage>,
    /// Principals that were shut out in this leader term, and have had no new token since. Their
    /// calls that were admitted earlier may still arrive, and must start nothing.
    pub shut_out: BTreeSet<Principal>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PrincipalUsage {
    pub frameworks: u64,
    pub live_tasks: u64,
}

impl Principals {
    pub(super) fn note_token(&mut self, token: &TokenRecord) {
        let Grant { principal, kind, .. } = &*token.grant;
        if !matches!(kind, TokenKind::Framework | TokenKind::Admin) {
            return;
        }
        if token.revoked {
            self.forget_token(&token.id);
        } else {
            let own = self.tokens.entry(principal.clone()).or_default();
            own.insert(token.id.clone(), token.clone());
        }
    }

    fn forget_token(&mut self, id: &TokenId) {
        self.tokens.retain(|_, own| {
            own.remove(id);
            !own.is_empty()
        });
    }

    pub fn change(
        &mut self,
        principal: Option<&Principal>,
        change: impl FnOnce(&mut PrincipalUsage),
    ) {
        let Some(principal) = principal else { return };
        let usage = self.usage.entry(principal.clone()).or_default();
        change(usage);
        if *usage == PrincipalUsage::default() {
            self.usage.remove(principal);
        }
    }

    pub fn of(&self, principal: &Principal) -> PrincipalUsage {
        self.usage.get(principal).copied().unwrap_or_default()
    }
}

impl State {
    pub fn authenticate(&mut self, session: SessionId, grant: Arc<Grant>) {
        self.principals.grants.insert(session, grant);
    }

    pub fn take_grant(&mut self, session: SessionId) -> Option<Arc<Grant>> {
        self.principals.grants.remove(&session)
    }

    /// Storing a valid token lets a principal that was shut out back in.
    pub fn store_token(&mut self, token: Box<TokenRecord>) {
        if !token.revoked {
            self.principals.shut_out.remove(&token.grant.principal);
        }
        self.principals.note_token(&token);
        self.gate.put(Record::Token(token));
    }

    /// Unlike a new token, this lets nobody back in.
    pub fn store_ended_sessions(&mut self, token: Box<TokenRecord>) {
        self.gate.put(Record::Token(token));
    }

    pub fn delete_token(&mut self, id: TokenId) {
        self.principals.forget_token(&id);
        self.gate.delete(RecordKey::Token(id));
    }

    /// Whether the framework's owner could ask for this role and user. The job scheduler has an
    /// admin's grant, so for a job one of its owner's valid tokens must allow both.
    pub fn owner_may_use(
        &self,
        framework: FrameworkKey,
        role: &RoleName,
        user: Option<&String>,
    ) -> bool {
        let allows = |grant: &Grant| {
            grant.kind == TokenKind::Admin
                || (grant.allows_role(role) && user.is_none_or(|it| grant.task_users.contains(it)))
        };
        let row = &self.frameworks.rows[framework];
        let is_for_jobs = row.record.info.name.as_str().starts_with(OWN_FRAMEWORKS);
        if let Some(grant) = row.grant.as_ref().filter(|_| !is_for_jobs) {
            return allows(grant);
        }
        let Some(owner) = &row.record.principal else { return true };
        let mut tokens = self.principals.tokens.get(owner).into_iter().flat_map(|it| it.values());
        owner.as_str() == FIRST_ADMIN
            || tokens.any(|it| it.is_valid(self.wall_now()) && allows(&it.grant))
    }

    pub fn shut_out(&mut self, principal: Principal) {
        self.principals.shut_out.insert(principal);
    }

    /// A framework belongs to the first principal that subscribes as it. Returns whether that is
    /// new.
    pub(super) fn give_owner(
        &mut self,
        framework: FrameworkKey,
        principal: Option<Principal>,
    ) -> bool {
        let row = &mut self.frameworks.rows[framework];
        let is_new = row.record.principal.is_none() && principal.is_some();
        if is_new {
            self.principals.change(principal.as_ref(), |it| {
                it.frameworks += 1;
                it.live_tasks += row.live_tasks;
            });
            row.record.principal = principal;
        }
        is_new
    }

    pub(super) fn count_live_task(&mut self, framework: FrameworkKey, added: bool) {
        let count = |count: &mut u64| *count = if added { *count + 1 } else { *count - 1 };
        let row = &mut self.frameworks.rows[framework];
        count(&mut row.live_tasks);
        count(&mut self.tasks.live);
        self.principals.change(row.record.principal.as_ref(), |it| count(&mut it.live_tasks));
    }

    /// The reason, if the framework's principal may have no more live tasks.
    pub fn task_limit_reached(&self, framework: FrameworkKey) -> Option<String> {
        let owner = &self.frameworks.rows[framework].record.principal;
        let most = self.settings.max_live_tasks;
        let principal = owner.as_ref().filter(|it| self.principals.of(it).live_tasks >= most)?;
        Some(format!("{principal} has its limit of {most} live tasks"))
    }
}
