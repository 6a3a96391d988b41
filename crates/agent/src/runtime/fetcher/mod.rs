//! The fetcher: puts a task's files into its sandbox, and then executes the task's command.
//!
//! It is the task's first process, so it has the task's user, cgroup and limits, and a kill reaches
//! it like any other. It inherits a [`FetchRequest`]. In an image, it is a child of the first
//! process instead, which executes the command once the fetcher has exited.

mod request;

pub(crate) use self::request::FetchRequest;
use super::start;
use crate::sandbox::fetch::{FetchResult, fetch_all};

/// The `argv[0]` that makes this program run as the fetcher.
pub(crate) const NAME: &str = "allot-fetch";

/// Whether the fetcher gets this variable from the task's environment. Others, such as
/// `LD_PRELOAD`, are meant only for the command.
pub(crate) fn keeps_variable(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    name.ends_with("_PROXY")
        || name.starts_with("SSL_CERT_")
        || matches!(&*name, "ALLOT_SANDBOX" | "ALLOT_HOST_SANDBOX" | "CURL_CA_BUNDLE" | "TZ")
}

pub(crate) fn main() -> ! {
    let Ok((fetch_request, launch)) = FetchRequest::receive() else {
        eprintln!("only an agent starts {NAME}");
        std::process::exit(1)
    };
    let result = launch.files.as_ref().map_or(FetchResult::Fetched, fetch_all);
    if fetch_request.answer(&result).is_ok() && result == FetchResult::Fetched {
        if launch.options.in_image {
            std::process::exit(0);
        }
        start::become_command(&launch);
    }
    std::process::exit(1)
}
