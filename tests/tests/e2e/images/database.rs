//! Debian's Redis as a service, from a private registry, with a volume and a secret password.

use std::fs;
use std::net::TcpStream;

use allot_tests::images::{Image, Layer, unpacked};
use allot_tests::{ReservedPort, Secured, binary, wait_until};
use serde_json::Value;

use super::real_tools::DockerRegistry;
use crate::secrets::assert_nowhere_in;
use crate::terminal::Window;

const PASSWORD: &str = "correct-horse-battery";

/// Like the entrypoint of Docker's own Redis image, it starts as root, takes the data and drops
/// its rights.
const ENTRYPOINT: &str = r#"#!/bin/sh -e
busybox chown -R redis /data
exec busybox start-stop-daemon -S -c redis -x /usr/bin/redis-server -- - <<END
bind 127.0.0.1
port $ALLOT_PORT0
requirepass $REDISCLI_AUTH
dir /data
appendonly yes
END
"#;

fn redis_image(version: &str) -> Image {
    let configured = Layer::new()
        .symlink("bin/sh", "busybox")
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\nredis:x:999:999::/data:/bin/sh\n")
        .file("etc/group", "root:x:0:\nredis:x:999:\n")
        .directory("tmp", 0o1777)
        .executable("entrypoint", ENTRYPOINT);
    Image::new()
        .layer(Layer::new().tree(&unpacked("redis")))
        .layer(configured)
        .layer(Layer::new().file("version", version))
        .set("Entrypoint", ["/entrypoint"])
}

#[test]
#[ignore = "needs root, user namespaces, python3, Redis, skopeo and docker-registry"]
fn redis_keeps_its_data_and_its_password_and_a_web_service_finds_it() {
    let mut cluster = Secured::start(1);
    let ports = [ReservedPort::reserve(), ReservedPort::reserve()];
    let [first, second] = [0, 1].map(|index| ports[index].address().port());
    let resources = format!("cpus:4;mem:4GiB;disk:10GiB;ports:[{first},{second}]");
    let flags = ["--resources", &resources, "--attributes", "address:127.0.0.1"];
    cluster.add_agent(&cluster.token("agents --kind agent"), &flags);
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    let write = |name: &str, text: &str| fs::write(cluster.scratch().join(name), text).unwrap();

    let registry = DockerRegistry::start(&cluster);
    let image = format!("{}/redis:7", registry.address());
    let push = |cluster: &Secured, version: &str| {
        let archive = redis_image(version).write_archive(&cluster.root().join("redis.tar"));
        registry.copy(cluster, &format!("{archive} docker://{image}"));
    };
    push(&cluster, "one");
    write("login", "ci:secret\n");
    write("password", &format!("{PASSWORD}\n"));
    let redis = format!(
        "name = 'redis'\nkind = 'service'\nimage = '{image}'\nimage_login = 'login'\nports = 1\n\
         secrets = ['password=REDISCLI_AUTH']\nvolumes = ['data:/data']\nmin_healthy = '10ms'\n\
         [health]\ncommand = 'redis-cli -e -p $ALLOT_PORT0 ping'\ninterval = '100ms'\n"
    );
    write("redis.toml", &redis);
    write("visits.py", include_str!("visits.py"));
    let web = "name = 'web'\nkind = 'service'\ncommand = ['/usr/bin/python3', 'visits.py']\n\
               files = ['visits.py']\nsecrets = ['password']\nports = 1\nmin_healthy = '10ms'\n";
    write("web.toml", web);
    for command in [
        "secret set login login",
        "secret set password password",
        "volume create data --size 100MiB",
        "job run --wait redis.toml",
        "job run --wait web.toml",
    ] {
        cluster.allot(&alice, command).success();
    }

    let instance = |cluster: &Secured, job: &str| -> Value {
        cluster.allot(&alice, &format!("job endpoints {job} --json")).json()[0].clone()
    };
    let web = format!("127.0.0.1:{}", instance(&cluster, "web")["ports"][0]);
    wait_until("the web service listens", || TcpStream::connect(&web).is_ok());
    let visit = || crate::discovery::get(&web, "/").unwrap();
    assert_eq!(visit(), "+OK\r\n:1\r\n");

    let mut tasks = vec![instance(&cluster, "redis")["task_id"].clone()];
    cluster.allot(&alice, "job restart redis --wait").success();
    tasks.push(instance(&cluster, "redis")["task_id"].clone());
    assert_eq!(visit(), "+OK\r\n:2\r\n");

    // The file is the same, and its tag now names other bytes.
    push(&cluster, "two");
    cluster.allot(&alice, "job run --wait redis.toml").success();
    tasks.push(instance(&cluster, "redis")["task_id"].clone());
    assert!(tasks[0] != tasks[1] && tasks[1] != tasks[2], "{tasks:?}");
    assert_eq!(visit(), "+OK\r\n:3\r\n");

    cluster.agents[0].daemon.spawn();
    cluster.agents[0].daemon.process().wait_for_output("registered with the master");
    wait_until("it is listed again", || instance(&cluster, "redis")["task_id"] == tasks[2]);
    assert_eq!(visit(), "+OK\r\n:4\r\n");

    let variables = [("ALLOT_MASTER", &*cluster.addresses[0]), ("ALLOT_TOKEN", &*alice)];
    let args = ["exec", "-t", "redis", "0", "--", "sh"];
    let mut window =
        Window::open_at(&cluster, binary("allot").to_str().unwrap(), &args, &variables);
    window.type_and_expect("busybox cat /version\r", "two");
    window.type_and_expect("redis-cli -p $ALLOT_PORT0 incr visits\r", "(integer) 5");
    window.type_and_expect("exit 7\r", "exit 7");
    assert_eq!(window.close(), Some(7));

    for (command, refusal) in [
        ("exec redis 0 -- sh", "does not belong to bob"),
        ("run --volume data:/data -- true", "there is no volume data"),
        (&format!("run --image {image}"), "login"),
    ] {
        let refused = cluster.allot(&bob, command).failure();
        assert!(refused.stderr.contains(refusal), "{refused}");
    }

    cluster.admin("backup save backup").success();
    cluster.allot(&alice, "job logs redis").success();
    let agent = cluster.agents[0].daemon.data_dir();
    let others = [cluster.scratch().join("backup"), cluster.root().join("logs")];
    for place in [cluster.masters[0].data_dir(), agent, &others[0], &others[1]] {
        assert!(place.exists());
        assert_nowhere_in(place, PASSWORD);
        assert_nowhere_in(place, "ci:secret");
    }

    cluster.admin("agent drain agent-0 --no-wait").success();
    wait_until("it says why it stays", || {
        cluster.allot(&alice, "explain redis").stdout.contains("volume data pins it to agent-0")
    });
    cluster.allot(&alice, "job remove redis --wait").success();
}
