//! Finding a service: from inside a task, and from a client while the service is replaced.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use allot_tests::{Cluster, DEADLINE, Group, ReservedPort, Secured, Site, wait_until};
use serde_json::Value;

const WEB: &str = "name = 'web'\nkind = 'service'\nports = 1\nmin_healthy = '10ms'\n\
                   command = 'exec sleep 600'";

fn file(site: &Site, text: &str) -> String {
    let path = site.root().join("job.toml");
    std::fs::write(&path, text).unwrap();
    path.display().to_string()
}

#[test]
fn a_tasks_token_reads_only_discovery_and_only_while_the_task_lives() {
    let mut cluster = Secured::start(1);
    let agents = cluster.token("agents --kind agent");
    cluster.add_agent(&agents, &["--attributes", "address:10.1.2.3"]);
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    cluster.allot(&alice, &format!("job run --wait {}", file(&cluster, WEB))).success();
    let script = cluster.scratch().join("show");
    std::fs::write(&script, "env | grep ^ALLOT_DISCOVERY_; echo shown; exec sleep 600").unwrap();
    let run = cluster.spawn(&bob, "run --name asker --ports 2 --file show -- sh show");
    run.wait_for_output("shown");
    run.wait_for_output(" is at 10.1.2.3:31001-31002");
    let printed = run.stdout();
    let variables: Vec<_> = printed.lines().filter_map(|line| line.split_once('=')).collect();
    let as_task = |cluster: &Secured, variables: &[(&str, &str)]| {
        let mut allot = cluster.command("allot");
        allot.envs(variables.iter().copied()).args(["job", "endpoints", "web"]);
        Site::start(cluster, &mut allot).wait()
    };
    assert_eq!(as_task(&cluster, &variables).success().stdout, "10.1.2.3:31000\n");

    let value = |name| variables.iter().find(|it| it.0 == name).unwrap().1;
    let token = value("ALLOT_DISCOVERY_TOKEN");
    let pem = std::fs::read(cluster.file("ca.pem")).unwrap();
    let ca =
        ureq::tls::RootCerts::new_with_certs(&[ureq::tls::Certificate::from_pem(&pem).unwrap()]);
    let tls = ureq::tls::TlsConfig::builder().root_certs(ca);
    let tls = tls.unversioned_rustls_crypto_provider(allot_proto::crypto_provider()).build();
    let http =
        ureq::Agent::config_builder().tls_config(tls).proxy(None).http_status_as_error(false);
    let http = http.build().new_agent();
    let base = value("ALLOT_DISCOVERY_URL").strip_suffix("/discovery").unwrap();
    let status = |path: &str, token: &str| {
        let request = http.get(format!("{base}{path}"));
        request.header("authorization", format!("Bearer {token}")).call().unwrap().status()
    };
    assert_eq!(status("/discovery/services/web", token), 200);
    assert_eq!(status("/discovery/services/web", &token[..token.len() - 3]), 401);
    for path in ["/metrics", "/ui/", "/allot.v1.Jobs/GetJob", "/allot.v1.Access/GetIdentity"] {
        assert_eq!(status(path, token), 403, "{path}");
    }
    // Masters that the task has chosen itself never get the token.
    let other = Cluster::with_master(&[]);
    let address = other.address();
    let chosen = as_task(&cluster, &[&variables[..], &[("ALLOT_MASTER", &address)]].concat());
    assert!(chosen.failure().stderr.contains("there is no job named"));

    cluster.restart_master(0);
    wait_until("the new master takes it", || {
        as_task(&cluster, &variables).stdout.contains(":31000")
    });
    cluster.allot(&bob, "kill asker.0").success();
    run.wait();
    assert!(as_task(&cluster, &variables).failure().stderr.contains("is no longer valid"));
}

/// Under root the task runs as `nobody`, whom this master does not otherwise serve.
#[test]
fn a_task_finds_a_service_on_a_master_without_credentials() {
    let cluster = Cluster::with_agent(&["--attributes", "address:10.1.2.3"]);
    cluster.allot(["job", "run", "--wait", &file(&cluster, WEB)]).success();
    let allot = cluster.public_copy("allot");
    let run = cluster.allot(["run", "--", allot.to_str().unwrap(), "job", "endpoints", "web"]);
    assert_eq!(run.success().stdout, "10.1.2.3:31000\n");
}

pub(crate) fn get(address: &str, path: &str) -> Option<String> {
    let mut stream = TcpStream::connect(address).ok()?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    head.contains(" 200 ").then(|| body.into())
}

#[test]
fn a_client_that_refreshes_within_the_shutdown_delay_loses_no_connection() {
    const DELAY: Duration = Duration::from_secs(1);
    let mut group = Group::start(&[]);
    let ports: Vec<_> = (0..3).map(|_| ReservedPort::reserve()).collect();
    for port in &ports {
        group.add_agent(&[
            "--resources",
            &format!("cpus:2;mem:2GiB;ports:[{}]", port.address().port()),
        ]);
    }
    // The only HTTP server that every machine with this workspace has.
    let server = group.public_copy("allot-master");
    let job = format!(
        "name = 'web'\nkind = 'service'\ncount = 2\nports = 1\nmin_healthy = '100ms'\n\
         shutdown_delay = '{DELAY:?}'\n\
         command = 'exec {} --data-dir data --listen 127.0.0.1:$ALLOT_PORT0'\n\
         [health]\nhttp = '/health'\ninterval = '100ms'\ntimeout = '1min'",
        server.display()
    );
    group.allot(["job", "run", "--wait", &file(&group, &job)]).success();

    let masters: Vec<_> = group.masters.iter().map(|it| it.address.clone()).collect();
    let is_over = AtomicBool::new(false);
    let [answered, lost] = [0, 0].map(AtomicU64::new);
    let client = || {
        let began = Instant::now();
        while !is_over.load(Ordering::Relaxed) && began.elapsed() < 3 * DEADLINE {
            let asked = Instant::now();
            let list = masters.iter().find_map(|it| get(it, "/discovery/services/web"));
            let list: Vec<Value> =
                list.map(|it| serde_json::from_str(&it).unwrap()).unwrap_or_default();
            while asked.elapsed() < DELAY / 2 {
                for instance in &list {
                    match get(&format!("127.0.0.1:{}", instance["ports"][0]), "/health") {
                        Some(_) => _ = answered.fetch_add(1, Ordering::Relaxed),
                        None if asked.elapsed() < DELAY => _ = lost.fetch_add(1, Ordering::Relaxed),
                        // This thread was stalled, so it has not refreshed in time.
                        None => {}
                    }
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(client);
        let before = group.list("job endpoints web");
        let leader = group.leader_among(&[0, 1, 2]);
        group.allot(["job", "restart", "web"]).success();
        wait_until("an instance is unlisted", || {
            !group.list("job endpoints web").contains(&before[0])
        });
        group.masters[leader].daemon.kill();
        wait_until("both are replaced", || group.json("job status web")["state"] == "running");
        let after = group.list("job endpoints web");
        assert!(after.len() == 2 && after.iter().all(|it| !before.contains(it)), "{after:?}");
        group.allot(["agent", "drain", after[0]["hostname"].as_str().unwrap()]).success();
        group.allot(["job", "stop", "web", "--wait"]).success();
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!(lost.into_inner(), 0);
    assert!(answered.into_inner() > 10);
}
