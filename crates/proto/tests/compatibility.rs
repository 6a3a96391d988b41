//! Mixed versions: messages as earlier releases encoded them, and as later ones may.
//!
//! Each directory under `messages` holds one release's. `RECORD_FIXTURES` names a new one to write.

// Fields will be added, and these messages must go on without them.
#![allow(clippy::needless_update)]

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use allot_model::agent::Report;
use allot_model::records::Record;
use allot_model::scheduler::{Call, Event};
use allot_proto::v1::{self, agent_report, scheduler_call, scheduler_event};
use allot_proto::{Token, agent_id_of, store};
use prost::Message;
use prost::encoding::{bytes, fixed32, fixed64, uint64};

fn resources() -> Option<v1::Resources> {
    Some(v1::Resources {
        cpu_millis: 1500,
        mem_bytes: 1 << 30,
        disk_bytes: 1 << 33,
        custom_millis: [("seats".into(), 2000)].into(),
        ..Default::default()
    })
}

fn register() -> v1::AgentReport {
    let ports = vec![v1::PortRange { first: 31000, last: 31009 }];
    let info = v1::AgentInfo {
        id: "a1".into(),
        hostname: "node-1".into(),
        resources: resources().map(|it| v1::Resources { ports, ..it }),
        attributes: [("rack".into(), "r1".into())].into(),
        isolation: v1::Isolation::CgroupsV2.into(),
        enforces: Some(v1::Enforcement { cpus: true, mem: true, processes: false }),
        version: "0.1.0".into(),
        ..Default::default()
    };
    let held = v1::HeldTask {
        id: "t1".into(),
        resources: resources(),
        started: true,
        ..Default::default()
    };
    let register = v1::Register {
        info: Some(info),
        instance_id: "i1".into(),
        cluster_id: "c1".into(),
        epoch: 7,
        tasks: vec![held],
        condition: Some(v1::Condition { warnings: vec!["slow".into()], ..Default::default() }),
        ..Default::default()
    };
    v1::AgentReport { report: Some(agent_report::Report::Register(register)) }
}

fn subscribe() -> v1::SchedulerCall {
    let info = v1::FrameworkInfo {
        name: "batch".into(),
        roles: vec!["eng".into()],
        failover_timeout_millis: Some(60_000),
    };
    let claim = Some(v1::subscribe::Claim::Resume("f1".into()));
    let subscribe = v1::Subscribe { info: Some(info), instance_id: "i2".into(), claim };
    v1::SchedulerCall { call: Some(scheduler_call::Call::Subscribe(subscribe)) }
}

fn accept() -> v1::SchedulerCall {
    let command = v1::Command {
        argv: vec!["sleep".into(), "1".into()],
        env: [("A".into(), "b".into())].into(),
        cwd: Some("/srv".into()),
        user: Some("nobody".into()),
        ..Default::default()
    };
    let task = v1::TaskSpec {
        id: "t1".into(),
        name: "nap".into(),
        resources: resources(),
        command: Some(command),
        grace_millis: Some(2000),
        labels: [("team".into(), "x".into())].into(),
        cpu_cap: true,
        time_limit_millis: Some(9000),
        ..Default::default()
    };
    let launches = vec![v1::Launch { task: Some(task), demand_key: "d".into() }];
    let accept = v1::Accept { offer_id: "o7-12".into(), launches };
    v1::SchedulerCall { call: Some(scheduler_call::Call::Accept(accept)) }
}

fn status() -> v1::TaskStatus {
    v1::TaskStatus {
        task_id: "t1".into(),
        sequence: 2,
        state: v1::TaskState::Failed.into(),
        time_unix_micros: 1_700_000_000_000_000,
        reason: v1::Reason::Exited.into(),
        message: "exited with 3".into(),
        exit_code: Some(3),
        mem_peak_bytes: Some(4096),
        cpu_micros: Some(12),
        ..Default::default()
    }
}

/// Fields of every wire type, with numbers that nothing uses.
fn add_unknown_fields(message: &mut Vec<u8>) {
    uint64::encode(9001, &1, message);
    bytes::encode(9002, &b"new".to_vec(), message);
    fixed32::encode(9003, &3, message);
    fixed64::encode(9004, &4, message);
}

/// `W` is a stream's message or a stored record, whose only field is the message that it carries.
fn check<W, M>(name: &str, expected: W)
where
    W: Message + Default + Clone + PartialEq + Debug,
    M: TryFrom<W, Error: Debug>,
{
    let releases = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/messages");
    if let Some(release) = std::env::var_os("RECORD_FIXTURES") {
        let file = releases.join(release).join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        assert!(!file.exists(), "a fixture is never recorded again");
        fs::write(file, expected.encode_to_vec()).unwrap();
    }
    M::try_from(expected.clone()).unwrap();
    let releases: Vec<_> = fs::read_dir(releases).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!releases.is_empty());
    for release in releases {
        let old = fs::read(release.join(name)).unwrap();
        assert_eq!(W::decode(&*old).unwrap(), expected, "{}", release.display());

        let mut rest = &*old;
        let (tag, _) = prost::encoding::decode_key(&mut rest).unwrap();
        assert_eq!(prost::decode_length_delimiter(&mut rest).unwrap(), rest.len());
        let (mut carried, mut newer) = (rest.to_vec(), Vec::new());
        add_unknown_fields(&mut carried);
        bytes::encode(tag, &carried, &mut newer);
        add_unknown_fields(&mut newer);
        assert_eq!(W::decode(&*newer).unwrap(), expected);
    }
}

#[test]
fn earlier_messages_keep_their_meaning_and_unknown_fields_are_passed_over() {
    check::<_, Report>("register.bin", register());
    check::<_, Call>("subscribe.bin", subscribe());
    check::<_, Call>("accept.bin", accept());
    let report = Some(agent_report::Report::Update(status()));
    check::<_, Report>("update-from-agent.bin", v1::AgentReport { report });
    let event = Some(scheduler_event::Event::Update(status()));
    check::<_, Event>("update-to-framework.bin", v1::SchedulerEvent { event });
}

/// The kinds of record that a cluster has only with credentials, or after a restore.
#[test]
fn a_stored_token_still_matches_its_text_and_a_restore_keeps_its_phase() {
    let held: Token =
        "allot.0123456789ab.000102030405060708090a0b0c0d0e0f1011121314151617".parse().unwrap();
    let grant = v1::Grant {
        principal: "etl".into(),
        kind: v1::TokenKind::Framework.into(),
        roles: vec!["eng/etl".into()],
        task_users: vec!["nobody".into()],
        ..Default::default()
    };
    let token = store::record::Record::Token(store::Token {
        id: held.id(),
        hash: held.hash().into(),
        grant: Some(grant),
        created_unix_micros: 1_700_000_000_000_000,
        expires_unix_micros: Some(1_800_000_000_000_000),
        revoked: true,
        ..Default::default()
    });
    check::<_, Record>("token.bin", store::Record { record: Some(token) });

    let phase = store::restore::Phase::Adopting.into();
    let restore =
        store::record::Record::Restore(store::Restore { epoch: 9, phase, ..Default::default() });
    check::<_, Record>("restore.bin", store::Record { record: Some(restore) });
}

/// With another id, a master with credentials would refuse every agent that it has.
#[test]
fn an_agents_key_gives_the_same_id_in_every_release() {
    assert_eq!(agent_id_of(&[b'k'; 32]), "5e318f8cf9cbe249a30812b8ca132d69");
}
