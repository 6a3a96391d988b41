//! Conversions for grants and stored tokens.

use std::sync::Arc;

use allot_model::{EndedSessions, Grant, Invalid, JoinedAgent, Time, TokenKind, TokenRecord};

use crate::fields::required;
use crate::{store, v1};

const KINDS: [(TokenKind, v1::TokenKind); 5] = [
    (TokenKind::Admin, v1::TokenKind::Admin),
    (TokenKind::ReadOnly, v1::TokenKind::ReadOnly),
    (TokenKind::Agent, v1::TokenKind::Agent),
    (TokenKind::Framework, v1::TokenKind::Framework),
    (TokenKind::Discovery, v1::TokenKind::Discovery),
];

impl From<Grant> for v1::Grant {
    fn from(grant: Grant) -> Self {
        let kind = KINDS.iter().find(|it| it.0 == grant.kind).map(|it| it.1).unwrap_or_default();
        Self {
            principal: grant.principal.to_string(),
            kind: kind.into(),
            roles: grant.roles.iter().map(ToString::to_string).collect(),
            task_users: grant.task_users,
        }
    }
}

impl TryFrom<v1::Grant> for Grant {
    type Error = Invalid;

    fn try_from(message: v1::Grant) -> Result<Self, Invalid> {
        let kind = KINDS.iter().find(|it| it.1 == message.kind());
        let kind = kind.ok_or_else(|| Invalid::new("the token's kind is missing or unknown"))?.0;
        let mut grant = Self::new(message.principal.parse()?, kind);
        grant.roles = message.roles.iter().map(|role| role.parse()).collect::<Result<_, _>>()?;
        grant.task_users = message.task_users;
        grant.checked()
    }
}

impl From<JoinedAgent> for v1::JoinedAgent {
    fn from(JoinedAgent { id, hostname, join_token }: JoinedAgent) -> Self {
        let names = join_token.map(|(id, principal)| (id.to_string(), principal.to_string()));
        let (join_token_id, join_principal) = names.unwrap_or_default();
        Self { id: id.to_string(), hostname: hostname.to_string(), join_token_id, join_principal }
    }
}

impl TryFrom<v1::JoinedAgent> for JoinedAgent {
    type Error = Invalid;

    fn try_from(message: v1::JoinedAgent) -> Result<Self, Invalid> {
        let join_token = match &*message.join_token_id {
            "" => None,
            id => Some((id.parse()?, message.join_principal.parse()?)),
        };
        Ok(Self { id: message.id.parse()?, hostname: message.hostname.parse()?, join_token })
    }
}

impl From<TokenRecord> for store::Token {
    fn from(token: TokenRecord) -> Self {
        Self {
            id: token.id.to_string(),
            hash: token.hash.into(),
            grant: Some(Arc::unwrap_or_clone(token.grant).into()),
            created_unix_micros: token.created_at.as_micros(),
            expires_unix_micros: token.expires_at.map(Time::as_micros),
            revoked: token.revoked,
            agent: token.agent.map(Into::into),
            ended_sessions_unix_micros: token
                .ended_sessions
                .listed
                .into_iter()
                .map(Time::as_micros)
                .collect(),
            sessions_ended_through_unix_micros: token.ended_sessions.all_through.as_micros(),
        }
    }
}

impl TryFrom<store::Token> for TokenRecord {
    type Error = Invalid;

    fn try_from(stored: store::Token) -> Result<Self, Invalid> {
        Ok(Self {
            id: stored.id.parse()?,
            hash: stored
                .hash
                .try_into()
                .map_err(|_| Invalid::new("a token's hash is not 32 bytes"))?,
            grant: Arc::new(required("a token's grant", stored.grant)?),
            created_at: Time::from_micros(stored.created_unix_micros),
            expires_at: stored.expires_unix_micros.map(Time::from_micros),
            revoked: stored.revoked,
            agent: stored.agent.map(TryInto::try_into).transpose()?,
            ended_sessions: EndedSessions {
                listed: stored
                    .ended_sessions_unix_micros
                    .into_iter()
                    .map(Time::from_micros)
                    .collect(),
                all_through: Time::from_micros(stored.sessions_ended_through_unix_micros),
            },
        })
    }
}
