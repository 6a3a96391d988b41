//! Gives a launch its secrets, and the variables with which its task looks up services.
//!
//! Values go only into `secret_env` and `secret_files`, which are never stored.

use std::collections::BTreeMap;
use std::fmt;

use allot_model::{AssignedSecrets, Outcome, Reason, SecretRef};
use allot_proto::discovery;

use crate::formats::{Launch, SecretFile};
use crate::tasks::Rejection;

/// Where tasks find the masters. Tasks share the agent's network, so they use its addresses.
#[derive(Default)]
pub(crate) struct MasterAddresses {
    /// The master that the agent has registered with, and then those in its configuration.
    pub dialled: Vec<String>,
    /// The members of the group, as its leader reports them.
    pub members: Vec<String>,
}

impl MasterAddresses {
    fn all(&self) -> Vec<&str> {
        let mut all = Vec::new();
        for address in self.dialled.iter().chain(&self.members) {
            if !all.contains(&address.as_str()) {
                all.push(address.as_str());
            }
        }
        all
    }
}

fn failed(why: impl ToString) -> Rejection {
    Rejection::new(Outcome::Failed, Reason::LaunchFailed, why.to_string())
}

/// A variable from here replaces one of the same name in the launch.
pub(super) fn add(
    launch: &mut Launch,
    wanted: &[SecretRef],
    assigned: &AssignedSecrets,
    masters: &MasterAddresses,
) -> Result<(), Rejection> {
    if let Some(why) = &assigned.failure {
        return Err(failed(why));
    }
    let mut hidden = BTreeMap::new();
    let mut files = BTreeMap::new();
    for SecretRef { name, variable, .. } in wanted {
        let value = assigned.values.get(name);
        let value =
            value.ok_or_else(|| failed(format!("the master did not send secret {name}")))?;
        match variable {
            Some(variable) => {
                _ = hidden.insert(&**variable, value.as_variable(name).map_err(failed)?)
            }
            None => _ = files.insert(name, value),
        }
    }
    if !files.is_empty() {
        let why = "this agent does not contain tasks, so it cannot give them secrets as files";
        let containment = launch.containment.as_mut().ok_or_else(|| Rejection::agent_fault(why))?;
        containment.secret_files = (files.into_iter())
            .map(|(name, value)| SecretFile { name: name.to_string(), value: value.bytes().into() })
            .collect();
    }

    let mut plain = Vec::new();
    if let Some((access, leader)) = assigned.discovery.as_ref().zip(masters.dialled.first()) {
        let scheme = if access.ca.is_empty() { "http" } else { "https" };
        plain.push(format!("{}={}", discovery::MASTERS, masters.all().join(",")));
        plain.push(format!("{}={scheme}://{leader}/discovery", discovery::URL));
        hidden.insert(discovery::TOKEN, access.token.as_text().unwrap_or_default());
        // The CA is no secret, but it is too large to store with every health check.
        if !access.ca.is_empty() {
            hidden.insert(discovery::CA, &access.ca);
        }
    }
    // The task's own variables may be a copy of another task's, even in another cluster.
    launch.env.retain(|variable| !variable.starts_with(discovery::PREFIX));
    launch.env.extend(plain);
    launch.env.retain(|variable| !hidden.contains_key(variable.split('=').next().unwrap_or("")));
    launch.secret_env = hidden.iter().map(|(name, value)| format!("{name}={value}")).collect();
    Ok(())
}

/// Leaves out the environment, which holds secrets.
impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("id", &self.id)
            .field("argv", &self.argv)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for SecretFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecretFile").field("name", &self.name).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{DiscoveryAccess, SecretName, SecretValue};

    use super::*;

    #[test]
    fn values_reach_only_the_fields_that_are_never_stored_and_the_login_reaches_none() {
        let name: SecretName = "db".parse().unwrap();
        let assigned = AssignedSecrets {
            values: [(name.clone(), SecretValue::new("hunter2\n"))].into(),
            login: Some(SecretValue::new("ci:swordfish")),
            failure: None,
            discovery: Some(DiscoveryAccess { token: SecretValue::new("t"), ca: String::new() }),
        };
        let masters = MasterAddresses {
            dialled: vec!["b:1".into(), "a:1".into()],
            members: vec!["a:1".into(), "b:1".into(), "c:1".into()],
        };
        let wanted = [SecretRef::variable(name.clone(), "PW"), SecretRef::file(name)];
        let mut launch = Launch {
            env: vec!["ALLOT_DISCOVERY_CA=old".into(), "PW=default".into(), "PWD=/".into()],
            ..Launch::default()
        };
        let refusal = add(&mut launch, &wanted, &assigned, &masters).unwrap_err();
        assert_eq!(refusal.outcome, Outcome::Dropped);

        launch.containment = Some(Default::default());
        add(&mut launch, &wanted, &assigned, &masters).unwrap();
        let plain =
            "PWD=/ ALLOT_DISCOVERY_MASTERS=b:1,a:1,c:1 ALLOT_DISCOVERY_URL=http://b:1/discovery";
        assert_eq!(launch.env.join(" "), plain);
        assert_eq!(launch.secret_env, ["ALLOT_DISCOVERY_TOKEN=t", "PW=hunter2"]);
        assert!(!format!("{launch:?}").contains("hunter2"));
        let file = SecretFile { name: "db".into(), value: "hunter2\n".into() };
        assert_eq!(launch.containment.unwrap().secret_files, [file]);
    }
}
