//! Decides which of a task's files come through the cache, and under which names.

use allot_model::{File, Principal, Source, TaskSpec};

use crate::formats::{CachedFile, Files, Launch};
use crate::sandbox::content::{name_of_download, name_of_stored};

/// `launch` has the task's user and its whole environment.
pub(super) fn plan(
    task: &TaskSpec,
    owner: Option<&Principal>,
    launch: &Launch,
    disk_bytes: u64,
) -> Option<Files> {
    if task.files.is_empty() {
        return None;
    }
    // Through another proxy, the same address may be another file.
    let variables = launch.env.iter().chain(&launch.secret_env).map(String::as_str);
    let proxies = Vec::from_iter(variables.filter(|it| {
        it.split_once('=').is_some_and(|(name, _)| name.to_ascii_uppercase().ends_with("_PROXY"))
    }));
    let user = launch.user_name.as_str();
    let name_of = |file: &File| match (&file.source, &file.sha256) {
        (Source::Stored(id), _) => Some(name_of_stored(owner, *id)),
        (Source::Url(_), Some(sha256)) => {
            Some(name_of_download(owner, [user, &sha256.to_ascii_lowercase()]))
        }
        (Source::Url(url), None) => {
            Some(name_of_download(owner, [&[user, url.as_str()], &proxies[..]].concat()))
        }
        _ => None,
    };
    let cached = (0..).zip(&task.files).filter_map(|(index, file)| {
        Some(CachedFile { index, name: name_of(file)?, descriptors: Vec::new() })
    });
    let cached = Vec::from_iter(cached);
    Some(Files {
        items: task.files.iter().cloned().map(Into::into).collect(),
        disk_bytes,
        // A Mesos framework expects to find what it has fetched.
        removes_inputs: !cached.is_empty() && task.gateway.is_none(),
        cached,
        ..Files::default()
    })
}
