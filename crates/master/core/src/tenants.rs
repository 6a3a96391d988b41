//! Who counts as one tenant, where something other than resources is rationed: earmarks, places on
//! an agent, and the pace of revocation.
//!
//! A tenant is a role with all the sub-roles and frameworks that its users can add by themselves,
//! so that adding them earns nothing.

use allot_model::RoleSettings;

use crate::Core;
use crate::accounts::Level;
use crate::table::{AccountKey, FrameworkKey};

/// Each user's default role lies directly beneath this one.
const USERS: &str = "users";

impl Core {
    /// The nearest role at or above the member that an operator has configured, that the
    /// framework's token names, that is a user's default role, or that is at the top.
    pub(crate) fn tenant_of(&self, framework: FrameworkKey, member: AccountKey) -> AccountKey {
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
}
