//! The gRPC services. They validate requests and convert them to model types for the core.

mod access;
mod agent_link;
mod content;
mod events;
mod history;
mod images;
mod input_batch;
pub(crate) mod interactive;
mod maintenance;
mod masters;
mod operator;
mod sandboxes;
mod scheduler;
mod secrets;
mod session;
pub(crate) mod streams;
pub(crate) mod views;
mod volumes;
mod watch;

use allot_model::{Invalid, Principal};
use tonic::{Response, Status};

use crate::access::Caller;

pub(crate) use access::AccessService;
pub(crate) use content::ContentService;
pub(crate) use history::{HistoryService, find_task};
pub(crate) use images::ImagesService;
pub(crate) use masters::{MastersService, Records};
pub(crate) use operator::OperatorService;
pub(crate) use sandboxes::Sandbox;
pub(crate) use scheduler::check_name;
pub(crate) use secrets::SecretsService;
pub(crate) use session::SessionService;
pub(crate) use volumes::VolumesService;

/// Below the 4 MiB that most gRPC clients accept by default.
pub(crate) const PAGE_BYTES: usize = 3 * 1024 * 1024;

pub(crate) type Answer<T> = Result<Response<T>, Status>;

pub(crate) fn invalid(why: Invalid) -> Status {
    allot_proto::status_of(why.into())
}

/// The owner that a request names, if the caller may act for it. `what` is what it owns.
fn owner_in(caller: &Caller, text: &str, what: &str) -> Result<Option<Principal>, Status> {
    let owner = match text {
        "" => return Ok(caller.grant().map(|it| it.principal.clone())),
        "-" => None,
        name => Some(name.parse().map_err(invalid)?),
    };
    match caller.grant() {
        Some(grant) if !grant.may_manage(owner.as_ref()) => Err(Status::permission_denied(
            format!("only an admin may name another principal's {what}"),
        )),
        None if owner.is_some() => Err(Status::failed_precondition(format!(
            "this master has no credentials, so its {what} have no owners; leave out --owner"
        ))),
        _ => Ok(owner),
    }
}

/// The status for an answer from the core that does not belong to the command. It is a bug.
fn unexpected_answer(answer: &allot_core::Done) -> Status {
    Status::internal(format!("the core answered the command with {answer:?}"))
}
