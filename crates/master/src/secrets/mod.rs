//! The only code in the master that sees the values of secrets.
//!
//! A value is encrypted before it reaches the core, so the store, the Raft log and backups hold
//! none. It is decrypted when a launch is written to its agent's connection.

mod delivery;
mod keyring;

pub(crate) use self::delivery::{Delivery, PendingLaunch};
pub(crate) use self::keyring::Keyring;
pub use self::keyring::{SECRETS_KEY_FILE, new_secrets_key, secrets_key_of};
