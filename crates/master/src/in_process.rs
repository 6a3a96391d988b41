//! Connections from clients inside the master's process. They use in-memory pipes, and no port.

use allot_proto::Pipes;
use axum::Router;
use axum::extract::Request;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::DuplexStream;
use tokio::runtime::Handle;
use tower::ServiceExt;

use crate::access::Caller;

const PIPE_BYTES: usize = 64 * 1024;

pub(crate) struct InProcessConnector {
    pub services: Router,
    pub caller: Caller,
    pub runtime: Handle,
}

impl std::fmt::Debug for InProcessConnector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CallersPipes").field(&self.caller.grant()).finish()
    }
}

impl Pipes for InProcessConnector {
    fn open(&self) -> DuplexStream {
        let (near, far) = tokio::io::duplex(PIPE_BYTES);
        let caller = self.caller.clone();
        let service = self.services.clone().map_request(move |mut request: Request<_>| {
            request.extensions_mut().insert(caller.clone());
            request
        });
        self.runtime.spawn(async move {
            let server = auto::Builder::new(TokioExecutor::new());
            server.serve_connection(TokioIo::new(far), TowerToHyperService::new(service)).await
        });
        near
    }
}
