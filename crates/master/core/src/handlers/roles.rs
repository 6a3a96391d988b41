//! Changes to a role's weight, guarantee and limit. Each is checked, stored, and in force at once.

use allot_model::{
    ErrorCode, Invalid, Refusal, RefusalKind, RoleName, RoleSettings, RoleUpdate, limits,
};

use crate::state::{Account, State};
use crate::table::AccountKey;

/// With this many roles, no new role can be given settings.
const ROLES: usize = 100_000;

pub(super) fn set_role(
    state: &mut State,
    role: &RoleName,
    update: &RoleUpdate,
) -> Result<RoleSettings, Refusal> {
    if !state.accounts().roles.contains_key(role) {
        Invalid::unless_within("roles", state.accounts().roles.len() + 1, ROLES)?;
    }
    let account = state.open_role(role);
    let old = state.account(account).settings.clone();
    let new = update.applied_to(&old);
    let checked = try_settings(state, account, &old, &new, update.force);
    if checked.is_err() {
        state.try_role_settings(account, old);
    } else if new != old {
        state.commit_role_settings(account, &old);
    }
    state.close_account(account);
    checked.map(|()| new)
}

pub(super) fn remove_role(state: &mut State, role: &RoleName) -> Result<RoleSettings, Refusal> {
    if !state.accounts().roles.contains_key(role) {
        return Err(Refusal::new(RefusalKind::NotFound, format!("there is no role {role}")));
    }
    let defaults = RoleSettings::default();
    let mut update = RoleUpdate::default();
    update.weight = Some(defaults.weight);
    update.guarantee = Some(defaults.guarantee);
    update.limit = Some(defaults.limit);
    update.revocable = Some(defaults.revocable);
    set_role(state, role, &update)
}

/// Applies the settings so that the sums show their effect. The caller undoes that on an error.
fn try_settings(
    state: &mut State,
    key: AccountKey,
    old: &RoleSettings,
    new: &RoleSettings,
    force: bool,
) -> Result<(), Refusal> {
    if new.guarantee.port_count() != 0 {
        return Err(Invalid::new("ports cannot be guaranteed; reserve them on an agent").into());
    }
    let before = state.account(state.root()).children_guaranteed.clone();
    let fits = before.checked_add(&new.guarantee).is_some_and(|sum| {
        sum.iter().all(|(_, amount)| amount <= 2 * limits::AMOUNT) && sum.iter().count() <= 256
    });
    if !fits {
        return Err(Invalid::new(
            "the sum of all guarantees would be larger than any cluster can be",
        )
        .into());
    }
    state.try_role_settings(key, new.clone());
    state.chain(key).try_for_each(|above| check_guarantees(state, above))?;
    if force {
        return Ok(());
    }
    let unless_forced = |problem: String| {
        let message = format!("{problem}; force the change to apply it anyway");
        Err(Refusal::new(RefusalKind::Conflict, message).with_code(ErrorCode::NeedsForce))
    };
    let guaranteed = &state.account(state.root()).children_guaranteed;
    let is_beyond =
        |&(name, amount): &_| amount > state.totals().total.get(name).max(before.get(name));
    if let Some((name, amount)) = guaranteed.iter().find(is_beyond) {
        let amount = name.format_rounded(amount);
        let total = name.format_rounded(state.totals().total.get(name));
        return unless_forced(format!(
            "guarantees would add up to {name}:{amount}, and the cluster has only {total}"
        ));
    }
    let account = state.account(key);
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

fn check_guarantees(state: &State, key: AccountKey) -> Result<(), Invalid> {
    let account = state.account(key);
    let Account { role, settings, .. } = account;
    if let Some((name, limit)) = settings.limit.exceeded_by(&account.guaranteed) {
        return Err(Invalid::new(format!(
            "role {role}, with its sub-roles, would be guaranteed {name}:{}, which is above its \
             limit of {}; lower the guarantee or raise the limit",
            name.format_rounded(account.guaranteed.get(name)),
            name.format_rounded(limit)
        )));
    }
    match settings.guarantee.iter().find(|&(name, own)| account.children_guaranteed.get(name) > own)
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
