//! Allot's gRPC API and stored records, with their conversions to and from the model. The crate
//! also has the connection code that masters, agents and the SDK share: dialling, TLS and tokens.
//!
//! A model value becomes a message through `From`. A message becomes a model value through
//! `TryFrom`, which checks that it is well formed. Tasks and demands are validated later, by the
//! master, so that one bad task is refused alone and does not end the whole stream.

mod access;
mod agent;
mod backoff;
mod channel;
mod codec;
pub mod connections;
mod constraint;
mod container;
mod content;
mod credentials;
mod dial;
pub mod discovery;
mod features;
mod fields;
mod images;
mod leader;
mod masters;
mod plain;
mod records;
mod refusal;
mod resources;
mod revocation;
mod roles;
mod scheduler_calls;
mod scheduler_events;
mod secrets;
mod sockets;
mod task;
mod token;
mod trust;
mod users;
mod volumes;

pub use backoff::Backoff;
pub use channel::{Bearer, Channel, Route, host_of};
pub use container::{read_stdin, write_stdin};
pub use credentials::{
    Credentials, MASTER_USER_VARIABLE, Pipes, TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, check_private,
    read_public, read_secret,
};
pub use dial::{Dialer, FindLeaderError, Leader, root_cause};
pub use fields::millis;
pub use leader::{LEADER_KEY, MASTERS_KEY, cut_short, is_cut_short, is_redirection};
pub use masters::Masters;
pub use refusal::{add_error_code, error_code, refusal_of, status_of};
pub use resources::write_features;
pub use sockets::{OpenSocket, PeerSocket, is_local};
pub use task::write_reason;
pub use token::{Hash, Token, agent_id_of, hash_of, new_agent_key};
pub use trust::{certificate_fault, certificates_in, crypto_provider, pin_of};
pub use users::{LocalUsers, UserIds};

/// The public API, generated from `proto/allot/v1`.
#[allow(clippy::large_enum_variant, clippy::doc_overindented_list_items)]
pub mod v1 {
    tonic::include_proto!("allot.v1");
}

/// The records on disk and their replication, generated from `proto/allot/store`.
#[allow(clippy::large_enum_variant)]
pub mod store {
    tonic::include_proto!("allot.store");
}

/// The encoded descriptors of the public API, for gRPC reflection.
pub const API_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/api.bin"));
