//! Records which principal each Unix user has run tasks for. Without containment, a user stays with
//! its first principal for ever, because sandboxes and other files outlive tasks.

use std::collections::BTreeMap;

use allot_model::Principal;
use allot_store::Batch;

use crate::tasks::Rejection;

/// The store's key is this prefix and the user's name. The value is the principal's name.
pub(crate) const KEY_PREFIX: &str = "user/";

/// Recorded for a user that has run tasks for more than one principal.
const SEVERAL: &str = "several-principals";

#[derive(Default)]
pub(crate) struct UserPrincipals {
    pub known: BTreeMap<String, Principal>,
    unstored: Vec<(String, Principal)>,
}

impl UserPrincipals {
    /// Records that `user` runs a task for `principal`, and fails if it is `exclusive` to another.
    /// The claim is recorded even with containment, in case a later run of the agent has none.
    pub fn claim(
        &mut self,
        user: &str,
        principal: &Principal,
        exclusive: bool,
    ) -> Result<(), Rejection> {
        match self.known.get(user) {
            Some(owner) if owner == principal => {}
            Some(owner) if !exclusive => {
                if owner.as_str() != SEVERAL {
                    SEVERAL.parse().into_iter().for_each(|several| self.set(user, several));
                }
            }
            Some(owner) => {
                let why = format!(
                    "this agent does not contain tasks, and its user {user} serves the principal \
                     {owner}; run as another task user, or start the agent with --mix-principals"
                );
                return Err(Rejection::agent_fault(why));
            }
            None => self.set(user, principal.clone()),
        }
        Ok(())
    }

    fn set(&mut self, user: &str, principal: Principal) {
        self.known.insert(user.into(), principal.clone());
        self.unstored.push((user.into(), principal));
    }

    pub fn put_changes(&mut self, batch: &mut Batch) {
        for (user, principal) in self.unstored.drain(..) {
            batch.put(format!("{KEY_PREFIX}{user}"), principal.to_string().into_bytes());
        }
    }
}
