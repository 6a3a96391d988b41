//! Changes to a role's weight, guarantee and limit: checked, stored, and in force at once.

use allot_model::records::{Record, RecordKey};
use allot_model::{Invalid, Refusal, RefusalKind, RoleName, RoleSettings, RoleUpdate, limits};

use crate::Core;
use crate::table::AccountKey;

/// Roles at one time, past which no more are given settings.
const ROLES: usize = 100_000;

impl Core {
    pub(crate) fn set_role(
        &mut self,
        role: &RoleName,
        update: &RoleUpdate,
    ) -> Result<RoleSettings, Refusal> {
        if !self.accounts.roles.contains_key(role) {
            Invalid::unless_within("roles", self.accounts.roles.len() + 1, ROLES)?;
        }
        let account = self.accounts.open_role(role);
        let old = self.accounts[account].settings.clone();
        let new = update.applied_to(&old);
        let checked = self.try_settings(account, &old, &new, update.force);
        if checked.is_err() {
            self.accounts.configure(account, old);
        } else if new != old {
            match new == RoleSettings::default() {
                true => self.gate.delete(RecordKey::Role(role.clone())),
                false => self.gate.put(Record::Role(role.clone(), new.clone())),
            }
            self.enforce_settings(account, &old);
        }
        self.close_account(account);
        checked.map(|()| new)
    }

    pub(crate) fn remove_role(&mut self, role: &RoleName) -> Result<RoleSettings, Refusal> {
        if !self.accounts.roles.contains_key(role) {
            return Err(Refusal::new(RefusalKind::NotFound, format!("there is no role {role}")));
        }
        let defaults = RoleSettings::default();
        let mut update = RoleUpdate::default();
        update.weight = Some(defaults.weight);
        update.guarantee = Some(defaults.guarantee);
        update.limit = Some(defaults.limit);
        update.revocable = Some(defaults.revocable);
        self.set_role(role, &update)
    }

    /// Applies the settings so that the sums show their effect. The caller undoes that on an error.
    fn try_settings(
        &mut self,
        key: AccountKey,
        old: &RoleSettings,
        new: &RoleSettings,
        force: bool,
    ) -> Result<(), Refusal> {
        if new.guarantee.port_count() != 0 {
            return Err(Invalid::new("ports cannot be guaranteed; reserve them on an agent").into());
        }
        let before = self.accounts[self.accounts.root].children_guaranteed.clone();
        let fits = before.checked_add(&new.guarantee).is_some_and(|sum| {
            sum.iter().all(|(_, amount)| amount <= 2 * limits::AMOUNT) && sum.iter().count() <= 256
        });
        if !fits {
            return Err(Invalid::new("the guarantees together would be beyond any cluster").into());
        }
        self.accounts.configure(key, new.clone());
        self.accounts.chain(key).try_for_each(|above| self.check_guarantees(above))?;
        if force {
            return Ok(());
        }
        let unless_forced = |problem: String| {
            let refusal =
                Refusal::new(RefusalKind::Conflict, format!("{problem}; it is set only by force"));
            Err(refusal.with_code(allot_model::ErrorCode::NeedsForce))
        };
        let guaranteed = &self.accounts[self.accounts.root].children_guaranteed;
        let is_beyond =
            |&(name, amount): &_| amount > self.totals.total.get(name).max(before.get(name));
        if let Some((name, amount)) = guaranteed.iter().find(is_beyond) {
            let (amount, total) =
                (name.format_rounded(amount), name.format_rounded(self.totals.total.get(name)));
            return unless_forced(format!(
                "guarantees would come to {name}:{amount}, and the cluster has {total}"
            ));
        }
        let account = &self.accounts[key];
        let kept = account.charged();
        match new.limit.exceeded_by(&kept).filter(|_| new.limit != old.limit) {
            None => Ok(()),
            Some((name, limit)) => unless_forced(format!(
                "role {} holds {name}:{}, which is above a limit of {}",
                account.role,
                name.format_rounded(kept.get(name)),
                name.format_rounded(limit)
            )),
        }
    }

    fn check_guarantees(&self, key: AccountKey) -> Result<(), Invalid> {
        let account = &self.accounts[key];
        let (role, settings) = (&account.role, &account.settings);
        if let Some((name, limit)) = settings.limit.exceeded_by(&account.guaranteed) {
            return Err(Invalid::new(format!(
                "role {role}, with its sub-roles, would be guaranteed {name}:{}, which is above its \
                 limit of {}; lower the guarantee or raise the limit",
                name.format_rounded(account.guaranteed.get(name)),
                name.format_rounded(limit)
            )));
        }
        match settings
            .guarantee
            .iter()
            .find(|&(name, own)| account.children_guaranteed.get(name) > own)
        {
            None => Ok(()),
            Some((name, own)) => Err(Invalid::new(format!(
                "the sub-roles of {role} would be guaranteed {name}:{}, which is above their \
                 parent's guarantee of {}; lower theirs or raise the parent's",
                name.format_rounded(account.children_guaranteed.get(name)),
                name.format_rounded(own)
            ))),
        }
    }

    /// Takes back what was promised under the old settings and would not be under the new.
    fn enforce_settings(&mut self, key: AccountKey, old: &RoleSettings) {
        let (account, root) = (&self.accounts[key], self.accounts.root);
        let is_reweighted = account.settings.weight != old.weight && !account.children.is_empty();
        let is_short = (!account.settings.guarantee.fits_within(&old.guarantee)
            || account.settings.revocable != old.revocable)
            && !self.accounts[root].children_unmet.fits_within(&self.totals.spare);
        let is_over_limit = |&above: &AccountKey| {
            let mut due = self.accounts[above].consumed();
            due += &self.accounts[above].children_uncovered();
            self.accounts[above].settings.limit.exceeded_by(&due).is_some()
        };
        let over_limit = self.accounts.chain(key).filter(is_over_limit).last();
        let scope = if is_reweighted || is_short { Some(root) } else { over_limit };
        if let Some(scope) = scope {
            self.rescind_where(
                |core, member, _| core.accounts.is_within(member, scope),
                "a role's settings changed",
            );
        }
        if self.accounts[key].settings.limit != old.limit {
            self.review_defaults(key);
        }
        self.account_changed(key);
        self.all_quotas_changed();
    }
}
