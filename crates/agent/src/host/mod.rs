//! The machine: its resources, users, processes and mounts, and the agent's condition.

pub(crate) mod cdi;
pub(crate) mod clock;
pub(crate) mod condition;
pub(crate) mod detect;
pub(crate) mod device_nodes;
pub(crate) mod devices;
pub(crate) mod mounts;
pub(crate) mod overhead;
pub(crate) mod overrides;
pub(crate) mod process;
pub(crate) mod procfs;
pub(crate) mod users;

pub(crate) fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
