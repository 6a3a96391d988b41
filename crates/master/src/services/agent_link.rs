//! The `AgentLink` service: an agent's stream.

use std::sync::Arc;

use allot_core::{Input, SessionId};
use allot_model::{AgentId, Invalid};
use allot_proto::v1::{self, agent_link_server::AgentLink, agent_report::Report};
use tonic::{Request, Response, Status, Streaming};

use super::session::{Protocol, Session, SessionService};
use crate::access::Caller;
use crate::agent_proxy::AgentProxy;
use crate::send_queue::{SendQueue, SendStream};
use crate::sessions::{OpenSession, ToAgent};

#[tonic::async_trait]
impl AgentLink for SessionService {
    type SessionStream = SendStream<ToAgent>;

    async fn session(
        &self,
        request: Request<Streaming<v1::AgentReport>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let (send_queue, orders) = SendQueue::new();
        let proxy = AgentProxy::new(send_queue.clone());
        let open_session = (OpenSession::Agent(proxy.clone()), send_queue);
        let caller = Caller::of(&request)?;
        let agent = Agent {
            proxy,
            needs_key: caller.grant().is_some(),
            only_id: caller.token().and_then(|it| it.agent).map(|it| it.id),
            wants_receipts: self.engine.wants_receipts(),
        };
        Session::spawn(agent, self, open_session, request)?;
        Ok(Response::new(orders))
    }
}

struct Agent {
    proxy: Arc<AgentProxy>,
    needs_key: bool,
    /// The agent that the caller must be, if it used an agent's own credential.
    only_id: Option<AgentId>,
    wants_receipts: bool,
}

/// Agents may share a join token, so only the key stops one from impersonating another.
fn check_key(register: &v1::Register, only_id: Option<&AgentId>) -> Result<(), Invalid> {
    if register.key.is_empty() {
        return Err(Invalid::new("the agent has no key"));
    }
    match &register.info {
        Some(info) if only_id.is_some_and(|id| id.as_str() != info.id) => {
            Err(Invalid::new("the credential belongs to another agent"))
        }
        Some(info) if info.id == allot_proto::agent_id_of(&register.key) => Ok(()),
        _ => Err(Invalid::new("the agent's key does not match its id")),
    }
}

impl Protocol for Agent {
    type In = v1::AgentReport;
    type Out = ToAgent;
    const NOUN: &'static str = "agent";
    const FIRST_MESSAGE: &'static str = "Register";

    fn decode(&self, session: SessionId, mut message: Self::In) -> Result<Option<Input>, Invalid> {
        if let Some(Report::Register(register)) = &mut message.report {
            if self.needs_key {
                check_key(register, self.only_id.as_ref())?;
            }
            if !self.wants_receipts {
                register.tasks.iter_mut().for_each(|task| task.receipt.clear());
            }
        }
        match message.report {
            Some(Report::Response(response)) => {
                self.proxy.answer(response);
                Ok(None)
            }
            // Ignore an unknown kind of report from a newer agent, and keep its connection.
            None => Ok(None),
            Some(_) => Ok(Some(Input::Agent(session, message.try_into()?))),
        }
    }
}
