//! Certificates: renewing them, bringing one's own, and what is said when one is wrong.

use std::fs;
use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use allot_tests::{Cluster, Secured};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::{fails_with, wait_for_a_task};

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority(name: &str, above: Option<&Authority>) -> Authority {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    match above {
        Some(above) => Authority::signed_by(params, key, above).unwrap(),
        None => Authority::self_signed(params, key).unwrap(),
    }
}

/// Gives the master a certificate for loopback, with `issuer` after it.
fn install(cluster: &Secured, issuer: &Authority, until: SystemTime) {
    let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.not_after = until.into();
    let key = KeyPair::generate().unwrap();
    let chain = params.signed_by(&key, issuer).unwrap().pem() + &issuer.pem();
    cluster.put(&cluster.file("127.0.0.1/key.pem"), &key.serialize_pem());
    cluster.put(
        &cluster.file("127.0.0.1/cert.pem"),
        &format!("\u{feff}{}", chain.replace('\n', "\r\n")),
    );
}

#[test]
fn a_certificate_is_renewed_while_a_task_runs_and_a_bad_one_is_not_taken() {
    let mut cluster = Secured::start(1);
    let agents = cluster.token("agents --kind agent");
    cluster.add_agent(&agents, &[]);
    let run = cluster.spawn(&cluster.admin_token(), "run -- sleep 600");
    wait_for_a_task(&cluster);
    let (master, tasks) = (cluster.masters[0].process(), cluster.task_processes());

    cluster.put(&cluster.file("127.0.0.1/cert.pem"), "-----BEGIN CERTIFICATE-----\nMIIB");
    master.wait_for_output("keeping the old certificate");
    cluster.admin("status").success();

    cluster.init("--renew --days 3").success();
    master.wait_for_output("now serving the new certificate");
    // In 3d00h if it is read in the second in which it was made, and else in 2d23h.
    master.wait_for_output("cert.pem expires in ");
    cluster.admin("run -- true").success();
    assert!(run.is_running());
    assert_eq!(cluster.task_processes(), tasks);
    assert_eq!(cluster.agents[0].daemon.log().matches("registered with the master").count(), 1);
}

#[test]
fn an_operators_own_ca_works_through_an_intermediate_and_is_verified_in_full() {
    let (mut cluster, root) = (Secured::define(1), authority("root", None));
    let intermediate = authority("intermediate", Some(&root));
    let (now, year) = (SystemTime::now(), Duration::from_secs(365 * 24 * 3600));
    fs::write(cluster.scratch().join("root.pem"), root.pem()).unwrap();
    cluster.init(&format!("--masters {} --ca root.pem", cluster.addresses[0])).success();
    cluster.masters[0].spawn();
    fails_with(cluster.masters[0].wait(), "cert.pem");
    install(&cluster, &intermediate, now + year);
    cluster.restart_master(0);
    let agents = cluster.token("agents --kind agent");
    cluster.add_agent(&agents, &[]);
    assert_eq!(cluster.admin("run -- echo own").success().stdout, "own\n");
    fails_with(cluster.init("--renew"), "a CA of your own");

    install(&cluster, &intermediate, now - year);
    cluster.masters[0].process().wait_for_output("cannot be used: cert.pem expired at");
    cluster.admin("status").success();
    cluster.restart_master(0);
    fails_with(cluster.admin("status"), "expired at");
    cluster.agents[0].daemon.process().wait_for_output("expired at");

    // The pinned CA is in the chain, and has signed nothing in it.
    let stranger = authority("root", None);
    cluster.put(&cluster.file("127.0.0.1/ca.pem"), &(root.pem() + &stranger.pem()));
    install(&cluster, &stranger, now + year);
    cluster.masters[0].process().wait_for_output("now serving the new certificate");
    fails_with(cluster.admin("status"), "wrong CA");
    fs::write(cluster.scratch().join("stranger.pem"), stranger.pem()).unwrap();
    let reader =
        cluster.admin("--ca-file stranger.pem token create reader --kind read-only").success();
    cluster.allot(reader.stdout.trim(), "status").success();
}

#[test]
fn each_mistake_about_tls_is_named() {
    let (cluster, other, plain) =
        (Secured::start(1), Secured::define(1), Cluster::with_master(&[]));
    other.init("--masters 127.0.0.1").success();
    let (token, foreign) = (cluster.admin_token(), other.admin_token());
    let unpinned = token.rsplit_once('.').unwrap().0;
    let by_name = format!("--master {}", cluster.addresses[0].replace("127.0.0.1", "localhost"));
    for (token, flags, message) in [
        (&*foreign, String::new(), "wrong CA"),
        (&token, format!("--ca-file {}", other.file("ca.pem")), "wrong CA"),
        (&token, format!("--ca-file {}", other.file("masters.list")), "is not certificates in PEM"),
        (&token, by_name, "another host name"),
        (&token, format!("--master {}", plain.address()), "does not speak TLS"),
        ("", String::new(), "speaks only TLS"),
        ("", format!("--ca-file {}", cluster.file("ca.pem")), "needs a token"),
        (unpinned, String::new(), "pins no CA"),
    ] {
        for command in ["status", "run --role r -- true"] {
            let finished = cluster.allot(token, format!("{flags} {command}").trim());
            assert!(!finished.stderr.contains("no leader"), "{finished}");
            fails_with(finished, message);
        }
    }
    cluster.allot(unpinned, &format!("--ca-file {} status", cluster.file("ca.pem"))).success();
}

#[test]
fn connections_that_never_shake_hands_keep_nobody_out() {
    let cluster = Secured::start(1);
    let _idle: Vec<_> =
        (0..520).map(|_| TcpStream::connect(&cluster.addresses[0]).unwrap()).collect();
    cluster.admin("status").success();
}
