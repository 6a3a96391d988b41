//! Peers that take a master's connections and do nothing with them.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use allot_model::RefusalKind;
use allot_proto::{Credentials, Dialer, FindLeaderError};
use allot_tests::{Cluster, DEADLINE, Daemon, Process, Secured, Site};

const HALF_A_HEAD: &str = "GET /health HTTP/1.1\r\nHost: localhost\r\n";
const HALF_A_BODY: &str = "POST /api/v1/scheduler HTTP/1.1\r\nHost: localhost\r\n\
                           Content-Type: application/json\r\nContent-Length: 1000\r\n\r\n{";
const HALF_A_PREFACE: &str = "PRI * HTTP/2.0\r\n";
const HALF_A_HANDSHAKE: &str = "\x16\x03\x01";

fn send(address: &str, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

fn flood(address: &str, kinds: &[&str]) -> Vec<TcpStream> {
    kinds.iter().cycle().take(300).map(|text| send(address, text)).collect()
}

/// What the master says before it closes the connection.
fn last_words(mut stream: TcpStream) -> String {
    let mut words = Vec::new();
    if let Err(error) = stream.read_to_end(&mut words) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&words).into()
}

fn restart_with_256_descriptors(site: &Site, master: &mut Daemon) -> Process {
    master.kill();
    let usual = master.command();
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 256; exec \"$@\"", "-"]);
    let process = site.start(limited.arg(usual.get_program()).args(usual.get_args()));
    process.wait_for_output("listening on");
    process
}

#[test]
fn half_sent_requests_keep_nobody_out_and_are_closed_while_an_idle_client_stays() {
    let (mut cluster, site) = (Cluster::with_master(&[]), Site::new());
    let master = restart_with_256_descriptors(&site, &mut cluster.master);
    let address = cluster.address();
    let mut idle = send(&address, "GET /version HTTP/1.1\r\nHost: localhost\r\n\r\n");
    assert_ne!(idle.read(&mut [0; 1024]).unwrap(), 0);

    let stalled = flood(&address, &["", HALF_A_HEAD, HALF_A_BODY, HALF_A_PREFACE]);
    cluster.add_agent(&[]);
    cluster.allot(["run", "--", "true"]).success();
    let long = send(&address, &format!("{HALF_A_HEAD}X: {}", "x".repeat(70_000)));
    assert!(!last_words(long).contains("200 OK"));
    stalled.into_iter().for_each(|stream| drop(last_words(stream)));

    idle.write_all(format!("{HALF_A_HEAD}Connection: close\r\n\r\n").as_bytes()).unwrap();
    assert!(last_words(idle).ends_with("ok\n"));
    assert!(!master.stderr().contains("cannot accept"), "{}", master.stderr());
}

#[tokio::test]
async fn a_principal_and_a_flood_leave_room_for_other_tenants_agents_and_admins() {
    let (mut cluster, site) = (Secured::start(1), Site::new());
    let master = restart_with_256_descriptors(&site, &mut cluster.masters[0]);
    let address = cluster.addresses[0].clone();
    let greedy =
        Credentials::none().with_token(cluster.token("--kind framework greedy").parse().unwrap());
    let dialer = Dialer::new(address.parse().unwrap(), greedy, &[]);
    let mut held = Vec::new();
    for _ in 0..42 {
        held.push(dialer.dial().await.unwrap());
    }
    let Err(FindLeaderError::Refused(refusal)) = dialer.dial().await else {
        panic!("it has no limit")
    };
    assert_eq!(refusal.kind, RefusalKind::Busy);
    assert!(refusal.message.contains("greedy has 42 connections"), "{}", refusal.message);

    let _stalled = flood(&address, &["", HALF_A_HEAD, HALF_A_HANDSHAKE]);
    let agents = cluster.token("--kind agent agents");
    cluster.add_agent(&agents, &[]);
    cluster.allot(&cluster.token("--kind framework other"), "run -- true").success();
    assert!(held[0].still_leads().await);
    assert!(!master.stderr().contains("cannot accept"), "{}", master.stderr());
}
