//! The metadata by which masters lead their callers to the leader. `masters.proto` has the rule.

/// On the refusal of a master that does not lead: the leader's address, or empty.
pub const LEADER_KEY: &str = "allot-leader";

/// On every answer of a member of a group: all members' addresses, with commas between.
pub const MASTERS_KEY: &str = "allot-masters";
