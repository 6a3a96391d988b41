//! Which principal each Unix user has served. An agent that does not contain tasks keeps it to that
//! one for good, because sandboxes and other files outlive tasks.

use std::collections::BTreeMap;

use allot_model::Principal;
use allot_store::Batch;

use crate::tasks::Rejection;

/// Of a key in the store, before the user's name. The value is the principal's.
pub(crate) const KEY_PREFIX: &str = "user/";

/// Stands for the principal of a user that has served more than one.
const SEVERAL: &str = "several-principals";

#[derive(Default)]
pub(crate) struct UserPrincipals {
    pub known: BTreeMap<String, Principal>,
    unstored: Vec<(String, Principal)>,
}

impl UserPrincipals {
    /// A new claim is stored with the launch that makes it. One that is not `exclusive` is kept too,
    /// for a later agent that cannot contain.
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
