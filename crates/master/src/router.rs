//! Routes each request by whether this master leads. The leader serves everything; a follower
//! serves health and metrics, and points other callers to the leader.

use std::sync::Arc;

use allot_model::limits::WIRE_BYTES;
use allot_proto::v1::access_server::{self, AccessServer};
use allot_proto::v1::agent_link_server::{self, AgentLinkServer};
use allot_proto::v1::content_server::{self, ContentServer};
use allot_proto::v1::history_server::{self, HistoryServer};
use allot_proto::v1::images_server::{self, ImagesServer};
use allot_proto::v1::interactive_server::{self, InteractiveServer};
use allot_proto::v1::masters_server::{self, MastersServer};
use allot_proto::v1::operator_server::{self, OperatorServer};
use allot_proto::v1::scheduler_server::{self, SchedulerServer};
use allot_proto::v1::secrets_server::{self, SecretsServer};
use allot_proto::v1::volumes_server::{self, VolumesServer};
use allot_proto::{LEADER_KEY, MASTERS_KEY};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use parking_lot::RwLock;
use tonic::Status;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tower::ServiceExt;

use crate::access::{AuthLayer, TokenCache};
use crate::archive::{Archive, History, fetch_tails};
use crate::content::{ContentKeeper, ContentStore};
use crate::credential_files::CredentialFiles;
use crate::engine_handle::EngineHandle;
use crate::extension::{Extension, Leader};
use crate::metrics::{self, Metrics};
use crate::replication::{self, Group, GroupStatus};
use crate::secrets::Delivery;
use crate::services::interactive::{self, InteractiveService};
use crate::services::{
    AccessService, ContentService, HistoryService, ImagesService, MastersService, OperatorService,
    Records, SecretsService, SessionService, VolumesService,
};
use crate::{Config, Error, layers};

/// The size limit for the services whose requests hold only a few names.
const SMALL_REQUEST: usize = 64 * 1024;

/// The services that only the leader has.
const LEADER_SERVICES: &[&str] = &[
    access_server::SERVICE_NAME,
    scheduler_server::SERVICE_NAME,
    secrets_server::SERVICE_NAME,
    volumes_server::SERVICE_NAME,
    agent_link_server::SERVICE_NAME,
    content_server::SERVICE_NAME,
    history_server::SERVICE_NAME,
    images_server::SERVICE_NAME,
    interactive_server::SERVICE_NAME,
    operator_server::SERVICE_NAME,
    masters_server::SERVICE_NAME,
];

#[derive(Clone)]
pub(crate) struct MasterRouter {
    pub(crate) config: Arc<Config>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) delivery: Arc<Delivery>,
    content: Arc<ContentStore>,
    group: Option<Arc<Group>>,
    token_cache: Arc<TokenCache>,
    auth: Arc<AuthLayer>,
    health: HealthReporter,
    /// What every master serves, whether or not it leads.
    common: Router,
    following: Router,
    leading: Arc<RwLock<Option<Router>>>,
}

impl MasterRouter {
    pub(crate) async fn new(
        config: Arc<Config>,
        credentials: Option<&CredentialFiles>,
        token_cache: Arc<TokenCache>,
        delivery: Arc<Delivery>,
        archive: Option<Arc<Archive>>,
        content: Arc<ContentStore>,
        group: Option<Arc<Group>>,
    ) -> Result<Self, Error> {
        let auth = AuthLayer::new(
            &config,
            credentials,
            token_cache.clone(),
            delivery.keyring.clone(),
            group.clone(),
        );
        let (health, health_service) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(allot_proto::API_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let bug = |error| Error::Internal(format!("the API's descriptors are unreadable: {error}"));
        let mut common = Routes::new(health_service)
            .add_service(reflection().build_v1().map_err(bug)?)
            .add_service(reflection().build_v1alpha().map_err(bug)?);
        if let Some(group) = &group {
            common = common.add_service(replication::service(group.clone()));
        }
        let metrics = Arc::new(Metrics::new(archive, content.clone(), config.extensions.clone()));
        let masters = MastersService::new(group.clone(), String::new(), Records::Elsewhere, None);
        // No engine is behind this handle, so the metrics page has only what needs no core.
        let nobody = EngineHandle::new(Arc::default()).0;
        let following = Router::new()
            .route_service(
                &format!("/{}/ListMasters", masters_server::SERVICE_NAME),
                MastersServer::new(masters),
            )
            .route("/health", axum::routing::get(follower_health))
            .with_state(group.clone())
            .route("/metrics", metrics::route(metrics.clone(), nobody, metrics::CORE_TIMEOUT));
        // Redirect without authentication, because a follower may not know a new token yet.
        let following = auth.protect(following).fallback_service(
            axum::routing::any(redirect_to_leader).with_state((group.clone(), config.clone())),
        );
        let common = auth.protect(common.into_axum_router());
        let leading = Arc::default();
        let router = Self {
            config,
            metrics,
            delivery,
            content,
            group,
            token_cache,
            auth,
            health,
            common,
            following,
            leading,
        };
        router.follow().await;
        Ok(router)
    }

    pub(crate) fn routes(&self) -> Router {
        let router = self.clone();
        let routes = self.common.clone().fallback(move |request| router.clone().dispatch(request));
        layers::wrap(routes, layers::CALLS)
    }

    async fn dispatch(self, request: Request) -> Response {
        let leading = self.leading.read().clone();
        let seeks_leader = leading.is_none() && request.uri().path().ends_with("/FindLeader");
        let mut response = leading.unwrap_or(self.following).oneshot(request).await.into_response();
        // Name the leader even when refusing a token, because this follower may only be behind.
        let leader = || HeaderValue::try_from(status(&self.group).leader.unwrap_or_default());
        if seeks_leader && let Ok(leader) = leader() {
            response.headers_mut().insert(LEADER_KEY, leader);
        }
        let members = status(&self.group).members.join(",");
        if let Some(members) = HeaderValue::try_from(members).ok().filter(|it| !it.is_empty()) {
            response.headers_mut().insert(MASTERS_KEY, members);
        }
        response
    }

    /// Switches to the leader's routes, which reach the core through `engine`.
    pub(crate) async fn lead(&self, engine: EngineHandle, address: String, records: Records) {
        let settings = &self.config.settings;
        let heartbeat_interval = settings.heartbeat_interval();
        let sessions = SessionService { engine: engine.clone(), heartbeat_interval };
        let operator = OperatorService::new(engine.clone(), address.clone(), settings.clone());
        let store = self.content.clone();
        let keeper = ContentKeeper::new(&self.config, store, self.group.clone(), engine.clone());
        let content = ContentServer::new(ContentService::start(engine.clone(), keeper.clone()));
        let leading = Some((engine.clone(), keeper));
        let masters = MastersService::new(self.group.clone(), address.clone(), records, leading);
        let access = AccessService::new(engine.clone(), self.token_cache.clone());
        let secrets = SecretsService::new(engine.clone(), self.delivery.clone());
        self.auth.set_engine(engine.clone());
        let images = ImagesService { engine: engine.clone(), secrets: secrets.clone() };
        let volumes = VolumesServer::new(VolumesService { engine: engine.clone() });
        let scheduler =
            SchedulerServer::new(sessions.clone()).max_decoding_message_size(WIRE_BYTES);
        let interactive = InteractiveServer::new(InteractiveService::new(engine.clone()));
        let history = HistoryServer::new(HistoryService { engine: engine.clone() });
        if let Ok(history) = History::of(&engine) {
            tokio::spawn(fetch_tails(engine.clone(), history));
        }
        let grpc = Routes::new(scheduler)
            .add_service(content.max_decoding_message_size(ContentService::REQUEST_BYTES))
            .add_service(history.max_decoding_message_size(SMALL_REQUEST))
            .add_service(interactive.max_decoding_message_size(interactive::REQUEST_BYTES))
            .add_service(AgentLinkServer::new(sessions).max_decoding_message_size(WIRE_BYTES))
            .add_service(ImagesServer::new(images).max_decoding_message_size(SMALL_REQUEST))
            .add_service(volumes.max_decoding_message_size(SMALL_REQUEST))
            .add_service(OperatorServer::new(operator).max_decoding_message_size(SMALL_REQUEST))
            .add_service(
                SecretsServer::new(secrets)
                    .max_decoding_message_size(SecretsService::REQUEST_BYTES),
            )
            .add_service(AccessServer::new(access).max_decoding_message_size(SMALL_REQUEST))
            .add_service(MastersServer::new(masters).max_decoding_message_size(SMALL_REQUEST))
            .into_axum_router();
        let leader = Leader {
            engine: engine.clone(),
            address: address.into(),
            config: self.config.clone(),
            metrics: self.metrics.clone(),
            services: engine.with_quotas(grpc.clone()),
            auth: self.auth.clone(),
        };
        let extensions = self.config.extensions.iter();
        let extensions = extensions.map(|it| (it.clone(), it.routes(leader.clone()))).collect();
        let metrics_page =
            metrics::route(self.metrics.clone(), engine.clone(), metrics::CORE_TIMEOUT);
        let routes = grpc
            .route("/health", axum::routing::get(leader_health).with_state(engine.clone()))
            .route("/metrics", metrics_page)
            .fallback_service(axum::routing::any(route_to_extension).with_state(extensions));
        self.set_leading(Some(self.auth.protect(engine.with_quotas(routes)))).await;
    }

    pub(crate) async fn follow(&self) {
        self.set_leading(None).await;
    }

    async fn set_leading(&self, routes: Option<Router>) {
        let status =
            if routes.is_some() { ServingStatus::Serving } else { ServingStatus::NotServing };
        *self.leading.write() = routes;
        for &service in LEADER_SERVICES {
            self.health.set_service_status(service, status).await;
        }
    }
}

fn status(group: &Option<Arc<Group>>) -> GroupStatus {
    group.as_ref().map(|it| it.status().borrow().clone()).unwrap_or_default()
}

/// Goes through the core's thread, so that the check times out if the core is stuck.
async fn leader_health(State(engine): State<EngineHandle>) -> (StatusCode, &'static str) {
    match engine.read(|_| Ok(())).await {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
    }
}

async fn follower_health(State(group): State<Option<Arc<Group>>>) -> (StatusCode, String) {
    match status(&group).leader {
        Some(leader) => (StatusCode::OK, format!("ok, following {leader}\n")),
        None => (StatusCode::SERVICE_UNAVAILABLE, "no leader\n".into()),
    }
}

/// Each extension, with its routes for this leader term.
type Extensions = Arc<[(Arc<dyn Extension>, Router)]>;

async fn route_to_extension(State(extensions): State<Extensions>, request: Request) -> Response {
    match extensions.iter().find(|(it, _)| it.access_level(request.uri().path()).is_some()) {
        Some((_, routes)) => routes.clone().oneshot(request).await.into_response(),
        None => not_found(request.headers()),
    }
}

async fn redirect_to_leader(
    State((group, config)): State<(Option<Arc<Group>>, Arc<Config>)>,
    request: Request,
) -> Response {
    let uri = request.uri();
    let leader = status(&group).leader;
    let extension = config.extensions.iter().find(|it| it.access_level(uri.path()).is_some());
    if extension.is_none()
        && !LEADER_SERVICES.contains(&uri.path().split('/').nth(1).unwrap_or_default())
    {
        return not_found(request.headers());
    }
    if let Some((extension, leader)) = extension.zip(leader.as_ref())
        && !layers::is_grpc(request.headers())
        // A new leader that is still loading its state must not redirect callers to itself.
        && status(&group).leading_term.is_none()
    {
        let location = format!("//{leader}{}", extension.path_on_leader(uri));
        return (StatusCode::TEMPORARY_REDIRECT, [(header::LOCATION, location)]).into_response();
    }
    let why = match &leader {
        Some(leader) => format!("this master does not lead; {leader} does"),
        None => "this master does not lead, and knows of no leader; see 'allot masters'".into(),
    };
    let mut response = layers::refuse(request.headers(), Status::unavailable(why));
    if let Ok(leader) = HeaderValue::try_from(leader.unwrap_or_default()) {
        response.headers_mut().insert(LEADER_KEY, leader);
    }
    response
}

fn not_found(headers: &HeaderMap) -> Response {
    layers::refuse(headers, Status::unimplemented(layers::NO_SUCH_PATH))
}
