//! Roles: their settings, their accounts, their reservations, and which of them count as tenants.
//!
//! A *tenant* is a role together with all the sub-roles and frameworks that its users can add by
//! themselves. Earmarks, task slots on an agent and the rate of revocation are rationed by tenant,
//! so that adding sub-roles or frameworks gains nothing.

pub(super) mod accounts;
pub(super) mod reservations;

use allot_model::records::{Record, RecordKey};
use allot_model::{RoleName, RoleSettings};

use self::accounts::{Account, Level};
use super::State;
use super::changes::StateChange;
use super::timers::Timer;
use crate::table::{AccountKey, FrameworkKey};

/// Each user's default role lies directly beneath this one.
const USERS: &str = "users";

impl State {
    /// The nearest role at or above the member that is one of these: configured by an operator,
    /// named by the framework's token, a user's default role, or a top-level role.
    pub fn tenant_of(&self, framework: FrameworkKey, member: AccountKey) -> AccountKey {
        let grant = self.frameworks.rows[framework].grant.as_ref();
        let is_tenant = |&key: &AccountKey| {
            let account = &self.accounts[key];
            let Some(parent) = account.parent.filter(|_| account.level == Level::Role) else {
                return false;
            };
            parent == self.accounts.root
                || self.accounts[parent].role.as_str() == USERS
                || account.settings != RoleSettings::default()
                || grant.is_some_and(|it| it.roles.contains(&account.role))
        };
        self.accounts.chain(member).find(is_tenant).unwrap_or(member)
    }

    pub fn open_role(&mut self, role: &RoleName) -> AccountKey {
        self.accounts.open_role(role)
    }

    /// Removes the account, unless it is still in use.
    pub fn close_account(&mut self, account: AccountKey) {
        self.accounts.close(account);
    }

    /// Frees the keys of closed accounts for reuse. The allocator calls this once it has read all
    /// changes, and no longer refers to them.
    pub fn release_closed_accounts(&mut self) {
        while let Some(account) = self.accounts.release_closed() {
            if self.demands.floor_suspended.remove(&account) {
                self.timers.cancel(Timer::Floor(account));
            }
        }
    }

    /// Sets the role's settings in the sums only, so that the caller can check their effect. The
    /// caller then either puts the old settings back, or calls [`Self::commit_role_settings`].
    pub fn try_role_settings(&mut self, role: AccountKey, settings: RoleSettings) {
        self.accounts.configure(role, settings);
    }

    pub fn commit_role_settings(&mut self, key: AccountKey, old: &RoleSettings) {
        let Account { role, settings, .. } = &self.accounts[key];
        if *settings == RoleSettings::default() {
            self.gate.delete(RecordKey::Role(role.clone()));
        } else {
            self.gate.put(Record::Role(role.clone(), settings.clone()));
        }
        self.enforce_settings(key, old);
    }

    /// Whether the unused guarantees of all roles could be met from what is free.
    pub(super) fn are_guarantees_covered(&self) -> bool {
        self.accounts[self.accounts.root].children_unmet.fits_within(&self.totals.spare)
    }

    /// Rescinds the offers and claims that the new settings might not have allowed.
    fn enforce_settings(&mut self, key: AccountKey, old: &RoleSettings) {
        let account = &self.accounts[key];
        let is_reweighted = account.settings.weight != old.weight && !account.children.is_empty();
        let is_short = (!account.settings.guarantee.fits_within(&old.guarantee)
            || account.settings.revocable != old.revocable)
            && !self.are_guarantees_covered();
        let is_over_limit = |&above: &AccountKey| {
            let mut due = self.accounts[above].consumed();
            due += &self.accounts[above].children_uncovered();
            self.accounts[above].settings.limit.exceeded_by(&due).is_some()
        };
        let over_limit = self.accounts.chain(key).filter(is_over_limit).last();
        let scope = if is_reweighted || is_short { Some(self.accounts.root) } else { over_limit };
        if let Some(scope) = scope {
            self.rescind_where(
                |state, member, _| state.accounts.is_within(member, scope),
                "a role's settings changed",
            );
        }
        if self.accounts[key].settings.limit != old.limit {
            self.review_defaults(key);
        }
        self.record(StateChange::Account(key));
        self.all_quotas_changed();
    }
}
