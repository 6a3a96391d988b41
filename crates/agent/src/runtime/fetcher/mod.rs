//! The fetcher: puts a task's files into its sandbox, and then becomes its command.
//!
//! It is the task's own first process, so it has the task's user, cgroup and limits, and a kill
//! reaches it like any other. Its stdin is a [`Brief`].

mod brief;

pub(crate) use self::brief::Brief;
use super::start;
use crate::sandbox::fetch::{Verdict, fetch_all};

/// The `argv[0]` that asks for the fetcher.
pub(crate) const NAME: &str = "allot-fetch";

/// Whether the fetcher sees this `NAME=VALUE` of the task's. Others, such as `LD_PRELOAD`, are
/// meant for the command.
pub(crate) fn heeds(variable: &str) -> bool {
    let name = variable.split('=').next().unwrap_or_default().to_ascii_uppercase();
    name.ends_with("_PROXY")
        || name.starts_with("SSL_CERT_")
        || matches!(&*name, "ALLOT_SANDBOX" | "CURL_CA_BUNDLE" | "TZ")
}

pub(crate) fn main() -> ! {
    let Ok((brief, launch)) = Brief::receive() else {
        eprintln!("only an agent starts {NAME}");
        std::process::exit(1)
    };
    let verdict = launch.files.as_ref().map_or(Verdict::Fetched, fetch_all);
    if brief.answer(&verdict).is_ok() && verdict == Verdict::Fetched {
        start::become_command(&launch);
    }
    std::process::exit(1)
}
