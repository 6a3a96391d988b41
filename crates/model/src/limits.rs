//! The bounds on what clients and agents may send.

use std::time::Duration;

/// Bytes in an id or a name.
pub const NAME_BYTES: usize = 253;
/// Levels in a role's name: `eng/web` has two.
pub const ROLE_DEPTH: usize = 8;
/// Roles of one framework.
pub const ROLES_PER_FRAMEWORK: usize = 1024;
/// Any one amount of a resource, in bytes or thousandths.
pub const AMOUNT: u64 = 1 << 60;
/// Custom resources in one bundle.
pub const CUSTOM_RESOURCES: usize = 64;
/// Devices in one bundle.
pub const DEVICES: usize = 256;
/// Separate port ranges in a task, a demand or an agent's description.
pub const PORT_RANGES: usize = 1024;
/// Ports that one task or demand may ask for by count.
pub const PORTS_BY_COUNT: u64 = 1024;
/// Attributes of one agent.
pub const ATTRIBUTES: usize = 64;
/// Bytes in one task's name, command, environment and labels together.
pub const TASK_BYTES: usize = 96 * 1024;
/// Bytes in a status's message. Longer ones are cut.
pub const MESSAGE_BYTES: usize = 2048;
/// The longest grace period.
pub const GRACE: Duration = Duration::from_secs(24 * 3600);
/// The longest that tasks outlive their framework's connection, and the longest decline filter.
pub const TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// Tasks that one demand may ask for.
pub const DEMAND_COUNT: u64 = 1_000_000_000;
/// Demands of one framework.
pub const DEMANDS_PER_FRAMEWORK: usize = 1000;
/// Launches in one accept, and tasks in one reconcile request or answer.
pub const TASKS_PER_CALL: usize = 1000;
/// Tasks on one agent.
pub const TASKS_PER_AGENT: usize = 10_000;
/// Bytes in one gRPC message.
pub const WIRE_BYTES: usize = 16 * 1024 * 1024;
/// Constraints on one demand.
pub const CONSTRAINTS: usize = 16;
/// Agents that one demand or task names to avoid.
pub const AVOIDED_AGENTS: usize = 16;
/// Task users that one agent reports.
pub const AGENT_USERS: usize = 10_000;
/// Values in one constraint's set.
pub const CONSTRAINT_VALUES: usize = 256;
/// Reservations on one agent.
pub const RESERVATIONS: usize = 64;
/// Bytes in an image's reference.
pub const IMAGE_REFERENCE_BYTES: usize = 768;
/// Files of one task.
pub const FILES: usize = 64;
/// Volumes and paths of the host that one task mounts.
pub const MOUNTS: usize = 64;
/// Volumes of one principal.
pub const VOLUMES_PER_OWNER: usize = 1000;
/// Volumes on one agent.
pub const VOLUMES_PER_AGENT: usize = 10_000;
/// Secrets of one task.
pub const TASK_SECRETS: usize = 64;
/// Bytes in the values of one task's secrets together.
pub const TASK_SECRET_BYTES: usize = 256 * 1024;
/// Bytes in the value of one secret.
pub const SECRET_BYTES: usize = 64 * 1024;
/// Secrets of one owner.
pub const SECRETS: usize = 1000;
/// Bytes in all the secrets of one owner, as they are stored.
pub const ALL_SECRETS_BYTES: usize = 4 * 1024 * 1024;
/// Bytes that travel with one task: the content of its files, or the data for its executor.
pub const PAYLOAD_BYTES: usize = 256 * 1024;
/// Bytes in one item of stored content, and in all the stored content of one task.
pub const CONTENT_BYTES: u64 = 1 << 30;
/// Bytes in one part of an upload.
pub const CONTENT_PART_BYTES: usize = 2 * 1024 * 1024;
/// Items of stored content of one principal.
pub const CONTENT_ITEMS: usize = 10_000;
/// Files, directories and links in a directory that is sent.
pub const CONTENT_ENTRIES: usize = 500_000;
/// Levels of directories in it.
pub const CONTENT_DEPTH: usize = 100;
/// Bytes in one message between a framework and its executor.
pub const EXECUTOR_MESSAGE_BYTES: usize = 64 * 1024;
/// Bytes of input in one call.
pub const INPUT_BYTES: usize = 256 * 1024;
/// Bytes of data in one status.
pub const STATUS_DATA_BYTES: usize = 256 * 1024;
/// Unacknowledged updates with data that one task may have, on its agent and again on the master.
pub const QUEUED_STATUSES: usize = 256;
/// Bytes of data in those updates together.
pub const QUEUED_STATUS_BYTES: usize = 1024 * 1024;
/// Notes of one framework.
pub const NOTES: usize = 4096;
/// Bytes in the values of all the notes of one framework.
pub const ALL_NOTES_BYTES: usize = 12 * 1024 * 1024;
/// Bytes in one note.
pub const NOTE_BYTES: usize = 512 * 1024;
/// Warnings in one report of an agent's condition.
pub const WARNINGS: usize = 16;
/// Roles of one token, and also its task users.
pub const TOKEN_NAMES: usize = 32;
/// Signed-out dashboard sessions that one token lists.
pub const ENDED_SESSIONS: usize = 256;
