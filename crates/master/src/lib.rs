//! The Allot master: the shell that gives the core a clock, a disk and a port.
//!
//! ```text
//! services ──inbox──▶ engine (one thread, owns the core) ──outboxes──▶ streams
//!                        │ changes            ▲ how many are durable
//!                        ▼                    │
//!                     writer (one thread, owns the store)
//! ```
//!
//! The engine waits for nothing but work: neither for the disk, nor for a peer. In a group, the
//! writer commits through Raft, and only the leader has an engine.

#![warn(missing_docs)]

mod access;
mod agent_proxy;
pub mod backup;
mod body;
mod config;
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
pub use error::Error;
pub use master::Master;
pub use secrets::{ADMIN_HASHES_FILE, PEER_TOKEN_FILE, admin_line};
pub use storage::FORMAT;
pub use tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};
