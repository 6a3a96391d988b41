//! The kinds of token that may use each RPC and route. A path without a rule is refused.

use std::sync::Arc;

use allot_model::TokenKind::{self, Admin, Agent, Discovery, Framework, ReadOnly};

use crate::extension::{AccessLevel, Extension};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    /// No token is needed.
    Anyone,
    /// Only the other masters of the group.
    Peers,
    Kinds(&'static [TokenKind]),
}

impl Rule {
    pub(super) fn admits(self, kind: TokenKind) -> bool {
        matches!(self, Self::Kinds(kinds) if kinds.contains(&kind))
    }

    /// For a refusal: who may make the call.
    pub(super) fn needs(self) -> String {
        let Self::Kinds(kinds) = self else { return "only the group's masters may".into() };
        let kinds: Vec<_> = kinds.iter().map(ToString::to_string).collect();
        format!("it needs a token of the kind {}", kinds.join(" or "))
    }
}

impl From<AccessLevel> for Rule {
    fn from(access_level: AccessLevel) -> Self {
        match access_level {
            AccessLevel::Anyone => Self::Anyone,
            AccessLevel::Monitors => MONITORS,
            AccessLevel::Readers | AccessLevel::Pages { .. } => READERS,
            AccessLevel::Discovery => Self::Kinds(&[Admin, ReadOnly, Framework, Discovery]),
            AccessLevel::Owners => OWNERS,
        }
    }
}

pub(super) const MONITORS: Rule = Rule::Kinds(&[Admin, ReadOnly]);
const ANY_TOKEN: Rule = Rule::Kinds(&[Admin, ReadOnly, Framework, Agent, Discovery]);
const ANY_BUT_DISCOVERY: Rule = Rule::Kinds(&[Admin, ReadOnly, Framework, Agent]);
pub(super) const READERS: Rule = Rule::Kinds(&[Admin, ReadOnly, Framework]);
/// The core also checks that a framework token acts only on what its principal owns.
const OWNERS: Rule = Rule::Kinds(&[Admin, Framework]);
const ADMINS: Rule = Rule::Kinds(&[Admin]);

/// The rule for a path of the master or of one of its extensions.
pub(super) fn any_rule_for(path: &str, extensions: &[Arc<dyn Extension>]) -> Option<Rule> {
    rule_for(path)
        .or_else(|| extensions.iter().find_map(|it| it.access_level(path)).map(Rule::from))
}

/// The rule for one of the master's own paths.
pub(super) fn rule_for(path: &str) -> Option<Rule> {
    let (service, method) = path.strip_prefix('/')?.split_once('/').unwrap_or((path, ""));
    Some(match (service, method) {
        ("/health", "") | ("grpc.health.v1.Health", "Check" | "Watch") => Rule::Anyone,
        ("/metrics", "") => MONITORS,
        (
            "grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection",
            "ServerReflectionInfo",
        ) => ANY_BUT_DISCOVERY,
        ("allot.store.Replication", "Greet" | "Append" | "Elect" | "Install" | "CopyArchive") => {
            Rule::Peers
        }
        (
            "allot.store.Replication",
            "ListContent" | "CopyContent" | "HoldContent" | "RemoveContent",
        ) => Rule::Peers,
        ("allot.v1.Content", "CheckContent" | "WriteContent") => OWNERS,
        ("allot.v1.Content", "ReadContent") => Rule::Kinds(&[Agent]),
        ("allot.v1.AgentLink", "Session") | ("allot.v1.Access", "JoinAgent") => {
            Rule::Kinds(&[Agent])
        }
        ("allot.v1.Scheduler", "Session") => OWNERS,
        ("allot.v1.Interactive", "Exec" | "WriteInput" | "Control") => OWNERS,
        ("allot.v1.Secrets", "SetSecret" | "ListSecrets" | "RemoveSecret" | "CheckSecrets") => {
            OWNERS
        }
        // An agent's Mesos port treats a token that has an identity as its principal.
        ("allot.v1.Access", "GetIdentity") => ANY_BUT_DISCOVERY,
        ("allot.v1.Masters", "FindLeader") => ANY_TOKEN,
        (
            "allot.v1.Access",
            "CreateToken"
            | "ListTokens"
            | "EndToken"
            | "ShutOutPrincipal"
            | "ListAgentCredentials"
            | "ShutOutAgents",
        ) => ADMINS,
        ("allot.v1.History", "ListHistory" | "SummarizeHistory" | "GetUsage" | "ListRuns") => {
            READERS
        }
        ("allot.v1.Images", "ResolveImage") => OWNERS,
        ("allot.v1.Images", "ListPulls") => READERS,
        ("allot.v1.Volumes", "ListVolumes") => READERS,
        ("allot.v1.Volumes", "CreateVolume" | "ResizeVolume" | "RemoveVolume") => OWNERS,
        ("allot.v1.Masters", "ListMasters") => READERS,
        ("allot.v1.Masters", "AddMaster" | "RemoveMaster" | "SaveBackup") => ADMINS,
        ("allot.v1.Operator", method) => match method {
            "GetStatus" | "ListAgents" | "ListFrameworks" | "ListOffers" | "ListTasks"
            | "GetTask" | "ListRoles" | "ReadUsage" | "CountRoom" | "Explain" | "WatchEvents"
            | "WatchAgents" | "ReadOutput" => READERS,
            "ReadFile" | "KillTask" | "TeardownFramework" => OWNERS,
            "SetRole" | "RemoveRole" | "Reserve" | "Unreserve" | "SetRevocation"
            | "SetMaintenance" => ADMINS,
            _ => return None,
        },
        _ => return None,
    })
}

/// Whether the call counts toward a principal's watches, and not toward its other streams.
pub(super) fn is_watch(path: &str) -> bool {
    matches!(path, "/allot.v1.Operator/WatchEvents" | "/allot.v1.Operator/WatchAgents")
}

/// Whether the call may revoke the caller's own token, and must be answered even so.
pub(super) fn outlives_its_token(path: &str) -> bool {
    matches!(path, "/allot.v1.Access/EndToken" | "/allot.v1.Access/ShutOutPrincipal")
}

/// Whether the call helps to diagnose a missing leader. These show none of the cluster's state.
pub(super) fn works_without_leader(path: &str) -> bool {
    matches!(path, "/metrics" | "/allot.v1.Masters/ListMasters")
}

/// Whether an agent makes this call before it opens its session.
pub(super) fn is_part_of_joining(path: &str) -> bool {
    matches!(path, "/allot.v1.Masters/FindLeader" | "/allot.v1.Access/JoinAgent")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_or_a_task_that_is_named_like_an_rpc_gets_no_exception() {
        assert!(!is_watch("/discovery/services/Watchdog") && !is_watch("/ui/tasks/WatchAgents"));
        assert!(!outlives_its_token("/ui/tasks/EndToken"));
    }
}
