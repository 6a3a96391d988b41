//! `POST /api/v1/scheduler`: checks each call, and hands it to its framework's session.

mod accept;
mod agents;
mod constraints;
mod demand;
mod inverse;
mod offers;
mod operations;
mod profile;
mod session;
mod subscribe;
mod tasks;
mod updates;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};

use allot_core::views::FrameworkState;
use allot_master::extension::{Caller, Leader};
use allot_model::{FrameworkName, Principal};
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::agents::AgentWatch;
use crate::http::{self, Failure, required};
use crate::wire::scheduler::{Call, CallType};

const STREAM_ID: &str = "mesos-stream-id";

/// A call, its size in bytes, and the channel for its answer.
type QueuedCall = (Box<Call>, usize, oneshot::Sender<Result<(), Failure>>);

/// The frameworks that have subscribed while this master leads.
pub struct Schedulers {
    leader: Leader,
    streams: Mutex<HashMap<String, Stream>>,
    /// Recent framework ids that came from another cluster. If the core lacks one, it was removed.
    imported_ids: Mutex<VecDeque<FrameworkName>>,
    agents: OnceLock<AgentWatch>,
}

#[derive(Clone)]
struct Stream {
    framework: FrameworkName,
    principal: Option<Principal>,
    calls: mpsc::Sender<QueuedCall>,
}

impl Schedulers {
    pub fn new(leader: Leader) -> Arc<Self> {
        let (streams, imported_ids, agents) = Default::default();
        Arc::new(Self { leader, streams, imported_ids, agents })
    }

    pub async fn serve(
        self: &Arc<Self>,
        caller: Caller,
        head: Parts,
        body: Body,
    ) -> Result<Response, Failure> {
        let (call, bytes) = http::read_call::<Box<Call>>(&head, body).await?;
        caller.pace(bytes).await;
        if call.r#type == CallType::Subscribe {
            return self.subscribe(caller, &head.headers, call).await;
        }
        let framework = required("framework_id", call.framework_id.clone())?.value;
        let stream_id = head.headers.get(STREAM_ID).map(|it| it.to_str().unwrap_or_default());
        let stream = stream_id.and_then(|id| self.streams.lock().get(id).cloned());
        if let Some(stream) = stream.filter(|it| it.framework.as_str() == framework) {
            if caller.grant().is_some_and(|it| !it.may_manage(stream.principal.as_ref())) {
                return Err(Failure(
                    StatusCode::FORBIDDEN,
                    "the framework belongs to another principal".into(),
                ));
            }
            let (reply, replied) = oneshot::channel();
            let _ = stream.calls.send((call, bytes, reply)).await;
            if let Ok(outcome) = replied.await {
                return outcome.map(|()| StatusCode::ACCEPTED.into_response());
            }
        }
        let found =
            self.leader.read(move |core, _| Ok(core.framework_with_name(&framework))).await?;
        Err(match (found.map(|it| it.state), stream_id) {
            (None, _) => Failure::bad_request("no framework has this id; subscribe first"),
            (Some(FrameworkState::Connected), None) => {
                Failure::bad_request("the header Mesos-Stream-Id is missing")
            }
            (Some(FrameworkState::Connected), Some(_)) => Failure::bad_request(
                "the Mesos-Stream-Id is stale; send the one from the framework's latest SUBSCRIBE",
            ),
            (Some(_), _) => {
                Failure(StatusCode::FORBIDDEN, "the framework is not subscribed".into())
            }
        })
    }
}
