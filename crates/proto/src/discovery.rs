//! The variables with which a task looks up services, and the credentials that they make.
//!
//! They have names of their own, so they affect no other client or daemon that the task runs.

use allot_model::Invalid;
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{Credentials, MASTER_USER_VARIABLE, Masters, certificates_in};

/// The start of each variable's name.
pub const PREFIX: &str = "ALLOT_DISCOVERY_";
/// The masters, as `host:port,host:port`.
pub const MASTERS: &str = "ALLOT_DISCOVERY_MASTERS";
/// The base of the HTTP routes, on the master that led at the launch.
pub const URL: &str = "ALLOT_DISCOVERY_URL";
/// The task's token.
pub const TOKEN: &str = "ALLOT_DISCOVERY_TOKEN";
/// The masters' CAs in PEM, encoded in base64. Unset if they do not use TLS.
pub const CA: &str = "ALLOT_DISCOVERY_CA";

/// The masters of the task that this process belongs to, and its credentials. `None` outside a task.
pub fn from_env() -> Result<Option<(Masters, Credentials)>, Invalid> {
    let variable = |name| std::env::var(name).ok().filter(|it| !it.is_empty());
    let Some((masters, token)) = variable(MASTERS).zip(variable(TOKEN)) else { return Ok(None) };
    let credentials = Credentials::of_task(&token)?;
    let credentials = match variable(CA) {
        Some(text) => {
            let pem = BASE64_STANDARD.decode(text).unwrap_or_default();
            credentials.with_authorities(certificates_in(&pem, CA.as_ref())?)
        }
        // In an image's user namespace, root's master is trusted only if some user is named.
        None => credentials
            .with_master_users(variable(MASTER_USER_VARIABLE).as_deref().unwrap_or("0").parse()?),
    };
    Ok(Some((masters.parse()?, credentials)))
}
