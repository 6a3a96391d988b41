//! The Allot agent: runs tasks in sandboxes and cgroups.
