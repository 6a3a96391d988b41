//! Hands each request that the master relays to the part of the agent that answers it.

use allot_proto::v1::{self, relayed_request};
use tonic::Code;

use super::{Driver, Parts};
use crate::daemon::link;
use crate::runtime::supervisor::wire::{Read, Request};
use crate::sandbox::reads;

impl Driver {
    pub(super) fn on_request(&mut self, v1::RelayedRequest { id, request }: v1::RelayedRequest) {
        let Some(session) = &self.session else { return };
        let in_executor = request.as_ref().and_then(|it| self.parts.ledger.redirect(it));
        let begun = match request {
            _ if in_executor.is_some() => {
                Err((Code::InvalidArgument, in_executor.unwrap_or_default()))
            }
            Some(relayed_request::Request::ReadUsage(_)) => {
                let Parts { ledger, housekeeper, .. } = &self.parts;
                self.meter.begin(id, ledger, &housekeeper.sizes(), session.answers.clone())
            }
            Some(relayed_request::Request::ReadOutput(read)) => {
                let progress = self.parts.ledger.has_ended(&read.task_id);
                if read.backpressure && progress == Some(false) {
                    self.parts.ledger.request(Request::Read(Read {
                        id: read.task_id.clone(),
                        stdout: read.stdout_offset,
                        stderr: read.stderr_offset,
                    }));
                }
                self.reads.begin(id, read, progress, session.answers.clone())
            }
            Some(relayed_request::Request::ReadFile(read)) => {
                self.browser.begin(id, read, session.answers.clone())
            }
            _ => Err((
                Code::Unimplemented,
                "the agent is too old for this request; upgrade it".into(),
            )),
        };
        if let Err((code, message)) = begun {
            let _ = session.reports.send(link::report_of(reads::refusal(id, code, message)));
        }
    }
}
