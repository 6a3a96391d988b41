//! `JoinAgent`: an agent exchanges a join token for a credential of its own.

use allot_core::Command;
use allot_model::{Invalid, JoinedAgent, TokenRecord};
use allot_proto::{Token, agent_id_of, v1};
use tonic::Status;

use crate::access::{Caller, TokenCache, agent_credential_record};
use crate::engine_handle::EngineHandle;
use crate::services::invalid;

/// Returns the new credential once it is stored. `None` if the caller already has its own.
pub(super) async fn join(
    engine: &EngineHandle,
    token_cache: &TokenCache,
    caller: &Caller,
    request: &v1::JoinAgentRequest,
) -> Result<Option<Token>, Status> {
    if request.key.is_empty() {
        return Err(invalid(Invalid::new("the agent has no key")));
    }
    let both = caller.token().zip(token_cache.issue(&request.key));
    let (shown, credential) =
        both.ok_or_else(|| Status::unauthenticated("the call has no token"))?;
    let is_trade = caller.has_join_token();
    let agent = JoinedAgent {
        id: agent_id_of(&request.key).parse().map_err(invalid)?,
        hostname: request.hostname.parse().map_err(invalid)?,
        join_token: is_trade.then(|| (shown.id.clone(), shown.grant.principal.clone())),
    };
    let cluster = Some(&request.cluster_id).filter(|it| !it.is_empty());
    let cluster = cluster.map(|it| it.parse()).transpose().map_err(invalid)?;

    if !is_trade && shown.id.as_str() != credential.id() {
        return Err(Status::permission_denied("the credential belongs to another agent"));
    }
    // The usual case: nothing has changed. Skip the core, as every agent may be connecting at once.
    if shown.agent.is_some_and(|it| it.id == agent.id && it.hostname == agent.hostname) {
        return Ok(None);
    }
    if token_cache.record(&credential.id()).is_some_and(|it| it.agent.is_none()) {
        return Err(Status::already_exists(
            "this agent's credential would have the same id as an existing token; give it an \
             empty data directory",
        ));
    }
    let record = TokenRecord { agent: Some(agent), ..agent_credential_record(&credential) };
    engine.command(Command::JoinAgent { credential: Box::new(record), cluster }, 0).await?;
    Ok(is_trade.then_some(credential))
}
