//! Tokens and agents' credentials, without their secrets.

use allot_proto::v1 as api;
use serde::Serialize;

use crate::{Timestamp, enum_word, non_empty};

/// What a token allows. It is the answer of `allot token whoami`.
#[derive(Clone, Debug, Serialize)]
pub struct Grant {
    pub principal: String,
    pub kind: String,
    pub roles: Vec<String>,
    pub task_users: Vec<String>,
}

impl From<api::Grant> for Grant {
    fn from(grant: api::Grant) -> Self {
        let kind = enum_word(grant.kind().as_str_name(), "TOKEN_KIND_").replace('_', "-");
        Self { principal: grant.principal, kind, roles: grant.roles, task_users: grant.task_users }
    }
}

/// One row of `allot token list`.
#[derive(Clone, Debug, Serialize)]
pub struct Token {
    pub id: String,
    #[serde(flatten)]
    pub grant: Grant,
    pub state: &'static str,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

impl From<api::TokenView> for Token {
    fn from(view: api::TokenView) -> Self {
        Self {
            id: view.id,
            grant: view.grant.unwrap_or_default().into(),
            state: match (view.revoked, view.expired) {
                (true, _) => "revoked",
                (_, true) => "expired",
                _ => "valid",
            },
            created_at: Timestamp::from_micros(view.created_unix_micros),
            expires_at: view.expires_unix_micros.map(Timestamp::from_micros),
        }
    }
}

/// One row of `allot token list --agents`.
#[derive(Clone, Debug, Serialize)]
pub struct AgentCredential {
    pub id: String,
    pub agent_id: String,
    pub hostname: String,
    pub join_token: Option<String>,
    pub join_principal: Option<String>,
    pub state: &'static str,
    pub created_at: Timestamp,
}

impl From<api::TokenView> for AgentCredential {
    fn from(mut view: api::TokenView) -> Self {
        let agent = view.agent.take().unwrap_or_default();
        let Token { id, state, created_at, .. } = view.into();
        Self {
            id,
            agent_id: agent.id,
            hostname: agent.hostname,
            join_token: non_empty(agent.join_token_id),
            join_principal: non_empty(agent.join_principal),
            state,
            created_at,
        }
    }
}
