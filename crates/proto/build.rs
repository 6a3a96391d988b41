//! Compiles the definitions with protox, so that no `protoc` is needed.

use std::path::PathBuf;

use prost::Message;

const API: &[&str] = &[
    "allot/v1/access.proto",
    "allot/v1/agent.proto",
    "allot/v1/content.proto",
    "allot/v1/executor.proto",
    "allot/v1/history.proto",
    "allot/v1/images.proto",
    "allot/v1/interactive.proto",
    "allot/v1/jobs.proto",
    "allot/v1/masters.proto",
    "allot/v1/operator.proto",
    "allot/v1/scheduler.proto",
    "allot/v1/secrets.proto",
    "allot/v1/volumes.proto",
];
const STORE: [&str; 5] = [
    "allot/store/archive.proto",
    "allot/store/jobs.proto",
    "allot/store/run.proto",
    "allot/store/master.proto",
    "allot/store/replication.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("api.bin"), protox::compile(API, ["proto"])?.encode_to_vec())?;
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug([".allot.v1.AssignedSecrets", ".allot.v1.SetSecretRequest"])
        .codec_path("crate::codec::Codec")
        .compile_fds(protox::compile(API.iter().chain(&STORE), ["proto"])?)?;
    Ok(())
}
