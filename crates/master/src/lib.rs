//! The Allot master. The core (`allot-core`) makes every decision and does no I/O; this crate gives
//! it a clock, a disk and a port.
//!
//! ```text
//! services ─queues──▶ engine (one thread, owns the core) ──send queues──▶ streams
//!                        │ changes            ▲ how many are durable
//!                        ▼                    │
//!                     writer (one thread, owns the store) ──pages──▶ archive (one thread)
//! ```
//!
//! The engine never waits for the disk or for a client. In a group of masters, the writer commits
//! through Raft, and only the leader runs an engine.
//!
//! A request passes `server` (TCP and TLS), `layers` (tracing and load shedding), `router` (leader
//! or follower) and `access` (tokens and limits) on its way to `services`.

#![warn(missing_docs)]

mod access;
mod agent_proxy;
mod archive;
pub mod backup;
mod body;
mod config;
mod content;
mod credential_files;
mod engine;
mod engine_handle;
mod error;
pub mod extension;
mod fair_queue;
mod in_process;
mod layers;
mod leader_term;
mod leadership;
mod master;
mod metrics;
mod pauses;
mod replication;
mod router;
mod secrets;
mod send_queue;
mod server;
mod services;
mod sessions;
mod storage;
mod tls;

pub use allot_core::{PlacementPolicy, Settings};
pub use config::Config;
pub use credential_files::{ADMIN_HASHES_FILE, PEER_TOKEN_FILE, admin_line};
pub use error::Error;
pub use master::Master;
pub use secrets::{SECRETS_KEY_FILE, new_secrets_key, secrets_key_of};
pub use storage::FORMAT;
pub use tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};
