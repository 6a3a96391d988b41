//! Shuts out a principal or agents. The core does the work, and this module finds their tokens for
//! it.

use std::time::Duration;

use allot_core::{Command, Done};
use allot_model::{Principal, TaskSpec, TokenKind};
use allot_proto::v1;
use tonic::Status;
use tracing::info;

use super::{AccessService, check_an_admin_remains};
use crate::access::{Caller, wall_clock};
use crate::services::{invalid, unexpected_answer};

fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

pub(super) async fn principal(
    service: &AccessService,
    caller: Caller,
    request: v1::ShutOutPrincipalRequest,
) -> Result<v1::ShutOutPrincipalResponse, Status> {
    let principal: Principal = request.principal.parse().map_err(invalid)?;
    let longest_grace = request.grace_millis.map_or(TaskSpec::DEFAULT_GRACE, Duration::from_millis);
    let decide = || {
        let mut tokens = service.token_cache.all();
        let remedy = "first give another principal one that does not expire";
        check_an_admin_remains(&tokens, |it| it.grant.principal == principal, remedy)?;
        tokens.retain(|it| it.grant.principal == principal);
        Ok(Command::ShutOutPrincipal { principal: principal.clone(), tokens, longest_grace })
    };
    let answer = service.store(caller, decide).await?;
    let Done::PrincipalShutOut(done) = answer else { return Err(unexpected_answer(&answer)) };
    let revoked_token_ids = texts(&done.revoked_tokens);
    info!(
        revoked_tokens = revoked_token_ids.join(","),
        frameworks = done.frameworks.len(),
        live_tasks = done.live_tasks,
        "principal {principal} is shut out"
    );
    Ok(v1::ShutOutPrincipalResponse {
        revoked_token_ids,
        framework_names: texts(&done.frameworks),
        live_tasks: done.live_tasks,
        joined_agents: done.joined_agents,
    })
}

pub(super) async fn agents(
    service: &AccessService,
    caller: Caller,
    v1::ShutOutAgentsRequest { agents, reason, keep_join_tokens }: v1::ShutOutAgentsRequest,
) -> Result<v1::ShutOutAgentsResponse, Status> {
    let decide = || {
        let mut join_tokens = service.token_cache.all();
        join_tokens.retain(|it| it.grant.kind == TokenKind::Agent && it.is_valid(wall_clock()));
        Ok(Command::ShutOutAgents { agents, reason, join_tokens, keep_join_tokens })
    };
    let answer = service.store(caller, decide).await?;
    let Done::AgentsShutOut(done) = answer else { return Err(unexpected_answer(&answer)) };
    for agent in &done.agents {
        info!("agent {} ({}) is shut out", agent.hostname, agent.id);
    }
    for id in &done.revoked_tokens {
        info!("token {id} is revoked");
    }
    Ok(v1::ShutOutAgentsResponse {
        revoked_token_ids: texts(&done.revoked_tokens),
        valid_token_ids: texts(&done.valid_tokens),
        lost_tasks: done.lost_tasks,
        agents_needing_join_token: done.agents_needing_join_token,
        agents: done.agents.into_iter().map(Into::into).collect(),
    })
}
