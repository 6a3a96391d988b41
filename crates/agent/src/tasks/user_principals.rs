//! On an agent that does not contain tasks: which principal each Unix user serves.
//!
//! A user serves one for good, because sandboxes and other files outlive its tasks.

use std::collections::BTreeMap;

use allot_model::{Outcome, Principal, Reason};
use allot_store::Batch;

use super::launcher::Rejection;

/// Of a key in the store, before the user's name. The value is the principal's.
pub(crate) const KEY_PREFIX: &str = "user/";

#[derive(Default)]
pub(crate) struct UserPrincipals {
    pub known: BTreeMap<String, Principal>,
    unstored: Vec<(String, Principal)>,
}

impl UserPrincipals {
    /// A new claim is stored with the launch that makes it.
    pub fn claim(&mut self, user: &str, principal: &Principal) -> Result<(), Rejection> {
        match self.known.get(user) {
            Some(owner) if owner == principal => {}
            Some(owner) => {
                let why = format!(
                    "this agent does not contain tasks, and its user {user} serves the principal \
                     {owner}; run as another task user, or start the agent with --mix-principals"
                );
                return Err(Rejection::new(Outcome::Dropped, Reason::AgentFault, why));
            }
            None => {
                self.known.insert(user.into(), principal.clone());
                self.unstored.push((user.into(), principal.clone()));
            }
        }
        Ok(())
    }

    pub fn put_changes(&mut self, batch: &mut Batch) {
        for (user, principal) in self.unstored.drain(..) {
            batch.put(format!("{KEY_PREFIX}{user}"), principal.to_string().into_bytes());
        }
    }
}
