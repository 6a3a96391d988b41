//! Stores the tenant of each ended task that has a sandbox.
//!
//! The tenant is the target of a symbolic link, which takes one system call and no data block. The
//! link is outside the sandbox, so the task cannot change it. Sandboxes from release 0.1 have none.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::sync::Arc;

use crate::sandbox::data_dir::DataDir;

/// Without this, a tenant such as `/etc` would be a link to a real directory.
const PREFIX: &str = "tenant=";

pub(crate) fn write(dir: &DataDir, task: &str, tenant: &str) -> io::Result<()> {
    let link = dir.tenants().join(task);
    let create = || symlink([PREFIX, tenant].concat(), &link);
    match create() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(&link).and_then(|()| create())
        }
        outcome => outcome,
    }
}

pub(crate) fn read(dir: &DataDir, task: &str) -> Option<Arc<str>> {
    let target = fs::read_link(dir.tenants().join(task)).ok()?;
    Some(target.to_str()?.strip_prefix(PREFIX)?.into())
}

/// Removes the links that a crash, or a removal by hand, has left without a sandbox.
pub(crate) fn remove_orphans(dir: &DataDir, has_sandbox: impl Fn(&str) -> bool) {
    for link in fs::read_dir(dir.tenants()).into_iter().flatten().flatten() {
        if !link.file_name().to_str().is_some_and(&has_sandbox) {
            let _ = fs::remove_file(link.path());
        }
    }
}
