//! A whole master with its auth layer, called without a socket.

mod agents;
mod any_message;
mod owners;
mod secrets;
mod table;

use std::sync::Arc;
use std::time::Duration;

use allot_proto::Token;
use allot_proto::v1::access_client::AccessClient;
use allot_proto::v1::{self, TokenKind};
use allot_store::Store;
use axum::Router;
use axum::body::Body;
use axum::http::{self, header};
use tonic::{Code, Request, Status};
use tower::ServiceExt;

use super::TokenCache;
use crate::content::ContentStore;
use crate::credential_files::CredentialFiles;
use crate::engine_handle::EngineHandle;
use crate::leader_term::LeaderTerm;
use crate::router::MasterRouter;
use crate::secrets::Delivery;
use crate::services::Records;
use crate::{Config, FORMAT};

struct Site {
    routes: Router,
    engine: EngineHandle,
    store: Arc<Store>,
    admin: String,
    peer: String,
    _reign: LeaderTerm,
    _dir: tempfile::TempDir,
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it should have happened")
}

fn with<T>(token: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

fn id_of(token: &str) -> String {
    token.parse::<Token>().unwrap().id()
}

/// As gRPC frames them.
fn framed(messages: &[Vec<u8>]) -> Vec<u8> {
    let frame = |it: &Vec<u8>| [&[0][..], &(it.len() as u32).to_be_bytes(), it].concat();
    messages.iter().flat_map(frame).collect()
}

impl Site {
    async fn new(is_secured: bool, change: impl FnOnce(&mut Config)) -> Self {
        let (dir, admin, peer) =
            (tempfile::tempdir().unwrap(), Token::generate(), Token::generate());
        let mut config = Config::new(dir.path());
        config.settings.agent_timeout = Duration::from_secs(300);
        change(&mut config);
        let admins = vec![(admin.id().parse().unwrap(), admin.hash())];
        let credentials =
            Some(CredentialFiles { peer: peer.clone(), admins }).filter(|_| is_secured);
        let token_cache = Arc::new(TokenCache::new(credentials.as_ref()));
        token_cache.reset(&[]);
        let store = Arc::new(Store::open(&dir, FORMAT).unwrap());
        let delivery = Delivery::new(&config, credentials.as_ref(), None).unwrap();
        let content = ContentStore::open(dir.path(), config.keep_content).unwrap();
        let router = MasterRouter::new(
            Arc::new(config),
            credentials.as_ref(),
            token_cache.clone(),
            delivery.clone(),
            None,
            content,
            None,
        )
        .await
        .unwrap();
        let sink = token_cache.wrap_sink(store.clone());
        let (leader_term, engine) = LeaderTerm::start(
            &router.config,
            router.metrics.clone(),
            delivery,
            None,
            Vec::new(),
            sink,
        )
        .unwrap();
        router.lead(engine.clone(), "here".into(), Records::Local(Arc::downgrade(&store))).await;
        let (admin, peer) = (admin.reveal(), peer.reveal());
        Self { routes: router.routes(), engine, store, admin, peer, _reign: leader_term, _dir: dir }
    }

    async fn secured() -> Self {
        Self::new(true, |_| {}).await
    }

    fn access(&self) -> AccessClient<Router> {
        AccessClient::new(self.routes.clone())
    }

    async fn grant(&self, grant: v1::Grant) -> String {
        let request = v1::CreateTokenRequest { grant: Some(grant), expires_in_millis: None };
        self.access().create_token(with(&self.admin, request)).await.unwrap().into_inner().token
    }

    async fn token(&self, principal: &str, kind: TokenKind) -> String {
        self.grant(v1::Grant {
            principal: principal.into(),
            kind: kind.into(),
            ..Default::default()
        })
        .await
    }

    async fn end(&self, token: &str, expires_in_millis: Option<u64>) -> Result<(), Status> {
        let request = v1::EndTokenRequest { id: id_of(token), expires_in_millis };
        self.access().end_token(with(&self.admin, request)).await.map(drop)
    }

    /// Sends `body` to an RPC, or gets a page.
    async fn send(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: Vec<u8>,
    ) -> http::Response<Body> {
        let mut request = match path.contains('.') {
            true => http::Request::post(path).header(header::CONTENT_TYPE, "application/grpc"),
            false => http::Request::get(path),
        };
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        soon(self.routes.clone().oneshot(request.body(Body::from(body)).unwrap())).await.unwrap()
    }

    /// What the head of the answer says, with a page's status as gRPC would put it.
    async fn code(&self, path: &str, headers: &[(&str, &str)]) -> Code {
        let response = self.send(path, headers, framed(&[Vec::new()])).await;
        match response.status().as_u16() {
            401 => Code::Unauthenticated,
            403 => Code::PermissionDenied,
            404 => Code::Unimplemented,
            429 => Code::ResourceExhausted,
            _ => Status::from_header_map(response.headers()).map_or(Code::Ok, |it| it.code()),
        }
    }
}

/// The API's protobuf descriptors.
fn descriptors() -> Vec<prost_types::FileDescriptorProto> {
    <prost_types::FileDescriptorSet as prost::Message>::decode(allot_proto::API_DESCRIPTORS)
        .unwrap()
        .file
}

/// Each RPC of the master's, by its path. The executor's service is the agent's.
fn methods() -> Vec<(String, prost_types::MethodDescriptorProto)> {
    // The agent serves the one, and an extension the other.
    let elsewhere = ["allot/v1/executor.proto", "allot/v1/jobs.proto"];
    let services = descriptors().into_iter().filter(|it| !elsewhere.contains(&it.name()));
    let methods = services.flat_map(|file| file.service).flat_map(|service| {
        let name = service.name().to_string();
        service.method.into_iter().map(move |it| (format!("/allot.v1.{name}/{}", it.name()), it))
    });
    methods.collect()
}
