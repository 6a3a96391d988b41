//! The SUBSCRIBE call: identifies the framework, and starts its session.
//!
//! A framework's Mesos id is its name in Allot.

use std::sync::Arc;

use allot_master::extension::Caller;
use allot_model::{ClusterId, FrameworkName, Refusal, RefusalKind};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use tokio::sync::mpsc;
use tracing::info;

use super::agents::AgentWatch;
use super::profile::Profile;
use super::session::{Session, error_event};
use super::{STREAM_ID, Schedulers, Stream};
use crate::http::{self, Failure, field};
use crate::records::EventStream;
use crate::translate::task::slug;
use crate::wire::scheduler::{Call, Subscribe};

const IMPORTED_IDS: usize = 10_000;
const WAITING_CALLS: usize = 16;

/// The suffix of each id that this cluster assigns. It identifies the id of a removed framework.
fn mark(cluster: &ClusterId) -> String {
    format!("-{cluster:.8}")
}

impl Schedulers {
    pub(super) async fn subscribe(
        self: &Arc<Self>,
        caller: Caller,
        headers: &HeaderMap,
        call: Box<Call>,
    ) -> Result<Response, Failure> {
        let subscribe = field!(call.subscribe)?;
        let info = &subscribe.framework_info;
        if call.framework_id.is_some() && call.framework_id != info.id {
            return Err(Failure::bad_request(
                "framework_id differs from subscribe.framework_info.id",
            ));
        }
        if let Some((grant, named)) = caller.grant().zip(info.principal.as_ref())
            && grant.principal.as_str() != named
        {
            let why = format!(
                "framework_info.principal differs from the token's, which is {}",
                grant.principal
            );
            return Err(Failure::bad_request(why));
        }
        http::require_accepts_json(headers)?;
        if headers.contains_key(STREAM_ID) {
            return Err(Failure::bad_request("SUBSCRIBE must not carry a Mesos-Stream-Id"));
        }
        let stream_id = uuid::Uuid::new_v4().to_string();
        let response = match self.start_session(caller, subscribe, stream_id.clone()).await {
            Ok(response) => response,
            Err(refusal) => {
                let Some(error) = error_event(&refusal) else { return Err(refusal.into()) };
                info!("a Mesos framework is refused: {}", refusal.message.escape_debug());
                let (records, response) = EventStream::open();
                records.end_with(&error);
                response
            }
        };
        Ok(([(STREAM_ID, stream_id)], response).into_response())
    }

    async fn start_session(
        self: &Arc<Self>,
        caller: Caller,
        call: Subscribe,
        stream_id: String,
    ) -> Result<Response, Refusal> {
        let cluster = self.leader.read(|core, _| Ok(core.status().cluster)).await?;
        let framework = self.identify(&call, &cluster).await?;
        let profile = Profile::read(framework.clone(), call, caller.grant().map(|it| &**it))?;
        let principal = caller.grant().map(|it| it.principal.clone());
        let agent_updates =
            self.agents.get_or_init(|| AgentWatch::start(self.leader.clone())).follow();
        let (records, response) = EventStream::open();
        let session =
            Session::open(self.leader.clone(), caller, profile, records, agent_updates).await?;
        if !framework.as_str().ends_with(&mark(&cluster)) {
            let mut ids = self.imported_ids.lock();
            ids.retain(|it| *it != framework);
            ids.push_front(framework.clone());
            ids.truncate(IMPORTED_IDS);
        }
        info!(
            principal = principal.as_ref().map(|it| it.as_str()),
            "Mesos framework {framework} connected"
        );
        let (calls, waiting) = mpsc::channel(WAITING_CALLS);
        let stream = Stream { framework: framework.clone(), principal, calls };
        self.streams.lock().insert(stream_id.clone(), stream);
        let all = self.clone();
        tokio::spawn(async move {
            let why = session.run(waiting).await;
            all.streams.lock().remove(&stream_id);
            info!("Mesos framework {framework} disconnected: {why}");
        });
        Ok(response)
    }

    async fn identify(
        &self,
        call: &Subscribe,
        cluster: &ClusterId,
    ) -> Result<FrameworkName, Refusal> {
        let info = &call.framework_info;
        let Some(id) = info.id.as_ref().filter(|it| !it.value.is_empty()) else {
            let random = uuid::Uuid::new_v4().simple().to_string();
            return Ok(format!("{}-{random:.12}{}", slug(&info.name), mark(cluster)).parse()?);
        };
        let (id, name): (FrameworkName, _) = (id.value.parse()?, id.value.clone());
        let is_known =
            id.as_str().ends_with(&mark(cluster)) || self.imported_ids.lock().contains(&id);
        match self.leader.read(move |core, _| Ok(core.framework_with_name(&name))).await? {
            None if is_known => {
                Err(Refusal::new(RefusalKind::NotFound, format!("{id} was removed")))
            }
            // A known id may lack its gateway data, if a restored master has adopted the framework.
            Some(it) if it.info.gateway.is_none() && !is_known => Err(Refusal::new(
                RefusalKind::Taken,
                format!("{id} is the name of a framework of Allot's own API"),
            )),
            _ => Ok(id),
        }
    }
}
