//! Whose sandbox an ended task's is, and what a reader is told once it is gone.

use std::fs::File;
use std::time::{Duration, SystemTime};

use allot_model::Outcome;
use allot_proto::v1::{self, relayed_request, relayed_response};
use allot_tests::{wait_for, wait_until};

use crate::rig::{Rig, script};

/// Reads the file `f` of task `t`.
fn read(rig: &mut Rig, tenant: &str) -> Result<Vec<u8>, String> {
    let read = v1::ReadFileRequest {
        task_id: "t".into(),
        path: "f".into(),
        offset: 0,
        tenant: tenant.into(),
    };
    match rig.ask(relayed_request::Request::ReadFile(read)) {
        relayed_response::Response::ReadFile(file) => Ok(file.data),
        relayed_response::Response::Error(error) => Err(error.message),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_sandbox_keeps_its_tenant_and_its_removal_is_explained() {
    let mut rig = Rig::start("none");
    rig.principal = Some("ann".parse().unwrap());
    rig.run(script("t", "echo result > f"));
    let link = rig.data_dir.join("tenants/t");
    wait_until("its tenant is stored", || link.is_symlink());
    rig.stop_agent();
    rig.restart_agent();

    rig.principal = Some("bob".parse().unwrap());
    rig.launch(script("t", "echo other > f"));
    assert_eq!(rig.end_of("t").state.outcome(), Some(Outcome::Dropped));
    assert_eq!(read(&mut rig, "ann").unwrap(), b"result\n");
    assert!(read(&mut rig, "bob").unwrap_err().contains("with the same id"));

    rig.stop_agent();
    let long_ago = SystemTime::now() - Duration::from_secs(91 * 24 * 3600);
    File::open(rig.data_dir.join("sandboxes/t")).unwrap().set_modified(long_ago).unwrap();
    rig.restart_agent();
    let why = wait_for("its files are gone", || read(&mut rig, "ann").err());
    assert!(why.ends_with("because they were older than 90 days"), "{why}");
}
