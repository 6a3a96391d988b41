//! The `Scheduler` service: a framework's stream.

use allot_core::{Input, SessionId};
use allot_model::Invalid;
use allot_model::scheduler::{Call, Event};
use allot_proto::v1::{self, scheduler_server::Scheduler};
use tonic::{Request, Response, Status, Streaming};

use super::session::{Protocol, Session, SessionService};
use crate::access::Caller;
use crate::send_queue::{SendQueue, SendStream};
use crate::sessions::OpenSession;

#[tonic::async_trait]
impl Scheduler for SessionService {
    type SessionStream = SendStream<Event>;

    async fn session(
        &self,
        request: Request<Streaming<v1::SchedulerCall>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let (send_queue, events) = SendQueue::new();
        let open_session = (OpenSession::Framework(send_queue.clone()), send_queue);
        let caller = Caller::of(&request)?;
        let default_role = caller.grant().and_then(|it| it.roles.first().cloned());
        Session::spawn(
            Framework { default_role, is_internal: caller.is_internal },
            self,
            open_session,
            request,
        )?;
        Ok(Response::new(events))
    }
}

struct Framework {
    /// The first role of the caller's token.
    default_role: Option<allot_model::RoleName>,
    is_internal: bool,
}

/// Reserves the names `allot.*`. The master's own frameworks have them, and act on their stored
/// notes with an admin's rights.
pub(crate) fn check_name(call: &Call) -> Result<(), Invalid> {
    match call {
        Call::Subscribe(it)
            if it.info.name.as_str().starts_with(allot_model::records::OWN_FRAMEWORKS) =>
        {
            let why = "names that start with \"allot.\" are the master's own";
            Err(Invalid::value("framework name", it.info.name.as_str(), why))
        }
        _ => Ok(()),
    }
}

impl Protocol for Framework {
    type In = v1::SchedulerCall;
    type Out = Event;
    const NOUN: &'static str = "framework";
    const FIRST_MESSAGE: &'static str = "Subscribe";

    fn decode(&self, session: SessionId, mut call: Self::In) -> Result<Option<Input>, Invalid> {
        if let Some(v1::scheduler_call::Call::Subscribe(subscribe)) = &mut call.call
            && let Some(info) = subscribe.info.as_mut().filter(|it| it.roles.is_empty())
        {
            info.roles.extend(self.default_role.as_ref().map(ToString::to_string));
        }
        let call = call.try_into()?;
        if !self.is_internal {
            check_name(&call)?;
        }
        Ok(Some(Input::Scheduler(session, call)))
    }
}
