//! The `Images` service. The master never contacts a registry: it asks an agent to.

use std::time::Duration;

use allot_core::SessionId;
use allot_model::{
    Constraint, Features, Hostname, Image, ImageKey, ImageSource, Invalid, Refusal, RefusalKind,
    TokenKind, limits,
};
use allot_proto::status_of;
use allot_proto::v1::relayed_request::Request as ToAgent;
use allot_proto::v1::relayed_response::Response as FromAgent;
use allot_proto::v1::{self, images_server::Images};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Code, Request, Response, Status};

use super::{Answer, SecretsService, invalid};
use crate::access::Caller;
use crate::agent_proxy;
use crate::engine_handle::EngineHandle;

/// Agents may be about to connect, as after a failover.
const AGENT_WAIT: Duration = Duration::from_secs(3);
const AGENT_POLL: Duration = Duration::from_millis(250);
/// Less than the SDK waits for an answer.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(20);
/// No further agent is asked once the failures have taken this long.
const RETRY_FOR: Duration = Duration::from_secs(4);
/// How many suitable agents are asked about a name in a registry, since each attempt may count as a pull.
/// An archive may be on any one agent, so for that all are asked.
const REGISTRY_ATTEMPTS: usize = 4;

pub(crate) struct ImagesService {
    pub engine: EngineHandle,
    pub secrets: SecretsService,
}

fn waiting(why: impl Into<String>) -> v1::ResolveImageResponse {
    v1::ResolveImageResponse { digest: String::new(), waiting: why.into() }
}

/// The user whose rights apply to an archive. It must be one that the caller's tasks may have.
fn task_user(caller: &Caller, wanted: Option<String>) -> Result<Option<String>, Status> {
    let Some(grant) = caller.grant() else { return Ok(wanted) };
    match wanted {
        Some(user) if grant.kind != TokenKind::Admin && !grant.task_users.contains(&user) => {
            let why = format!(
                "the token of {} may not run tasks as {user:?}; for a user of the image, use --image-user",
                grant.principal
            );
            Err(status_of(Refusal::new(RefusalKind::Denied, why).about(Some("user"))))
        }
        wanted => Ok(wanted.or(grant.task_users.first().cloned())),
    }
}

impl ImagesService {
    /// Empty if no suitable agent connects in time.
    async fn resolvers(
        &self,
        image: &Image,
        user: &Option<String>,
        constraints: &[Constraint],
    ) -> Result<Vec<(Hostname, SessionId)>, Status> {
        let key = ImageKey::of(image.cache_name());
        let mut needs = Features::default();
        needs.images = true;
        let give_up_at = Instant::now() + AGENT_WAIT;
        loop {
            let user = user.clone();
            let constraints = constraints.to_vec();
            let found = self.engine.read(move |at| {
                Ok(at.core.image_resolvers(key, needs, user.as_deref(), &constraints))
            });
            let found = found.await?;
            if !found.is_empty() || Instant::now() >= give_up_at {
                return Ok(found);
            }
            sleep(AGENT_POLL).await;
        }
    }

    /// `None` if the agent has disconnected.
    async fn ask(
        &self,
        session: SessionId,
        request: v1::RelayedResolve,
    ) -> Result<Option<v1::ResolveImageResponse>, Status> {
        let proxy = self.engine.read(move |at| Ok(at.sessions.proxy(session).cloned())).await?;
        let Some(proxy) = proxy else { return Ok(None) };
        match proxy.ask(ToAgent::ResolveImage(request)).await {
            Ok(Some(FromAgent::ResolveImage(answer))) => Ok(Some(answer)),
            Ok(other) => Err(agent_proxy::failure(other)),
            Err(_) => Ok(None),
        }
    }

    /// Asks one agent after another, until one finds the image or finds it wrong.
    async fn ask_in_turn(
        &self,
        agents: &[(Hostname, SessionId)],
        image: &Image,
        request: v1::RelayedResolve,
        mut attempts: usize,
    ) -> Result<v1::ResolveImageResponse, Status> {
        let began = Instant::now();
        let mut failure: Option<(&Hostname, Status)> = None;
        for (host, session) in agents {
            let asked = timeout_at(began + RESOLVE_TIMEOUT, self.ask(*session, request.clone()));
            match asked.await {
                Ok(Ok(Some(answer))) => return Ok(answer),
                Ok(Ok(None)) | Err(_) => attempts -= 1,
                Ok(Err(status)) if status.code() == Code::InvalidArgument => {
                    failure = Some((host, status));
                    break;
                }
                Ok(Err(status)) => {
                    // This agent's platform or CAs do not suit, and a later one's may.
                    attempts -= usize::from(status.code() != Code::FailedPrecondition);
                    failure = failure.or(Some((host, status)));
                }
            }
            if attempts == 0 || began.elapsed() > RETRY_FOR {
                break;
            }
        }
        let Some((host, status)) = failure else {
            return Ok(waiting("the agent that was asked has not answered"));
        };
        let is_wrong = matches!(status.code(), Code::InvalidArgument | Code::FailedPrecondition);
        let kind = if is_wrong { RefusalKind::Invalid } else { RefusalKind::Busy };
        let why = format!("agent {host} cannot pull {}: {}", image.reference, status.message());
        // A registry's words end up in a header, so they must be short.
        let why = why[..why.floor_char_boundary(limits::MESSAGE_BYTES)].to_string();
        Err(status_of(Refusal::new(kind, why).about(Some("image"))))
    }
}

#[tonic::async_trait]
impl Images for ImagesService {
    async fn resolve_image(
        &self,
        request: Request<v1::ResolveImageRequest>,
    ) -> Answer<v1::ResolveImageResponse> {
        let caller = Caller::of(&request)?;
        let v1::ResolveImageRequest { image, user, constraints } = request.into_inner();
        let image = Image::try_from(image.unwrap_or_default()).map_err(invalid)?;
        let source = image.source().map_err(|why| invalid(why.about("image")))?;
        Invalid::unless_within("constraints", constraints.len(), limits::CONSTRAINTS)
            .map_err(invalid)?;
        let constraints = constraints.into_iter().map(TryInto::try_into);
        let constraints: Vec<_> = constraints.collect::<Result<_, _>>().map_err(invalid)?;
        let user = task_user(&caller, user)?;
        let owner = caller.grant().map(|it| it.principal.clone());
        let login = match &image.login {
            Some(name) => Some(self.secrets.login(owner.clone(), name.clone()).await?),
            None => None,
        };

        let agents = self.resolvers(&image, &user, &constraints).await?;
        if agents.is_empty() {
            return Ok(Response::new(waiting(
                "no connected agent runs images and suits the task's user and constraints; see \
                 `allot agents`",
            )));
        }
        let is_in_registry = matches!(source, ImageSource::Registry { .. });
        let attempts = if is_in_registry { REGISTRY_ATTEMPTS } else { usize::MAX };
        let request = v1::RelayedResolve {
            image: Some(image.clone().into()),
            user,
            principal: owner.map(|it| it.to_string()).unwrap_or_default(),
            login: login.map(|value| value.bytes().to_vec()),
        };
        self.ask_in_turn(&agents, &image, request, attempts).await.map(Response::new)
    }

    async fn list_pulls(
        &self,
        request: Request<v1::ListPullsRequest>,
    ) -> Answer<v1::ListPullsResponse> {
        let v1::ListPullsRequest { framework, task_prefix } = request.into_inner();
        let pulls =
            self.engine.read(move |at| at.core.list_pulls(&framework, &task_prefix)).await?;
        let view = |it: allot_core::views::PullView| v1::PullView {
            hostname: it.hostname.to_string(),
            progress: it.progress,
            tasks: it.tasks,
        };
        Ok(Response::new(v1::ListPullsResponse { pulls: pulls.into_iter().map(view).collect() }))
    }
}
