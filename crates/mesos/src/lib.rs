//! A gateway that serves the Mesos v1 HTTP API on Allot's masters and agents.
//!
//! It only translates, and sets options where Mesos behaves differently. `wire` has the messages,
//! `translate` converts them to and from the model, and `master` and `agent` serve them.

#![warn(missing_docs)]

mod agent;
mod http;
mod json;
mod master;
mod records;
mod translate;
mod wire;

pub use agent::AgentApi;
pub use master::MasterApi;

/// The release of Mesos whose API this is. Clients parse it as dotted integers.
const VERSION: &str = "1.11.0";

fn version() -> wire::operator::VersionInfo {
    wire::operator::VersionInfo { version: VERSION.into() }
}

/// Sleeps until `moment`, or for ever if there is none.
async fn until(moment: Option<tokio::time::Instant>) {
    match moment {
        Some(moment) => tokio::time::sleep_until(moment).await,
        None => std::future::pending().await,
    }
}
