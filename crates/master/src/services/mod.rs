//! The gRPC services. They validate requests and convert them to model types for the core.

mod access;
mod agent_link;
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

use allot_model::Invalid;
use tonic::{Response, Status};

pub(crate) use access::AccessService;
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

/// The status for an answer from the core that does not belong to the command. It is a bug.
fn unexpected_answer(answer: &allot_core::Done) -> Status {
    Status::internal(format!("the core answered the command with {answer:?}"))
}
