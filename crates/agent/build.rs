//! Generates `src/formats.rs`'s types from `proto/allot/agent`, with protox in place of `protoc`.

use protox::prost_reflect::prost_types::field_descriptor_proto::{Label, Type};

const FILES: [&str; 2] = ["allot/agent/store.proto", "allot/agent/upgrade.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto/allot/agent");
    let mut descriptors = protox::compile(FILES, ["proto"])?;
    // prost wraps every nested message in an `Option`. Do that only for fields marked `optional`,
    // which protobuf represents as members of a oneof. The others read as their default if absent.
    let files = descriptors.file.iter_mut().filter(|file| file.package() == "allot.agent");
    for field in files.flat_map(|file| &mut file.message_type).flat_map(|it| &mut it.field) {
        if field.r#type() == Type::Message
            && field.label() == Label::Optional
            && field.oneof_index.is_none()
        {
            field.set_label(Label::Required);
        }
    }
    prost_build::Config::new()
        .extern_path(".allot.v1", "::allot_proto::v1")
        .boxed(".allot.agent.RequestFrame.request.launch")
        .boxed(".allot.agent.NoticeFrame.notice.returned")
        .boxed(".allot.agent.StoredTask.health")
        .boxed(".allot.agent.StoredTask.gateway")
        .skip_debug([".allot.agent.Launch", ".allot.agent.SecretFile"])
        .boxed(".allot.agent.StoredTask.setting")
        .compile_fds(descriptors)?;
    Ok(())
}
