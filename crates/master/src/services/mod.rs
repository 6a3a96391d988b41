//! The gRPC services. Messages become model values here, and nothing unchecked goes further.

mod agent_link;
mod operator;
mod scheduler;
mod session;
mod views;

pub(crate) use agent_link::AgentLinkService;
pub(crate) use operator::OperatorService;
pub(crate) use scheduler::SchedulerService;
