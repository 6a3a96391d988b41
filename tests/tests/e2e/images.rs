//! Getting images: registries and archives, logins, pinning, the cache, and tasks that wait.

mod database;
mod real_tools;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::LazyLock;

use allot_tests::images::{Access, Compression, Image, Layer, Registry, Trouble};
use allot_tests::{Cluster, Finished, Process, Secured, Signal, Site, wait_until};

use crate::files::servers::Certificate;

static BASE: LazyLock<Image> =
    LazyLock::new(|| Image::new().layer(Layer::new().programs(["sh", "cat", "sleep"])));

/// An image that prints `text`. Its second layer holds that.
fn printing(text: &str) -> Image {
    let layer = Layer::new().file("text", text).into_tar();
    BASE.clone().tar_layer(&layer, Compression::Gzip).set("Cmd", ["cat", "/text"])
}

fn start(cluster: &Cluster, image: &str) -> Process {
    cluster.spawn(["run", "--cpus", "0.1", "--mem", "64MiB", "--image", image])
}

#[track_caller]
fn output(cluster: &Cluster, image: &str) -> String {
    start(cluster, image).wait().success().stdout
}

#[track_caller]
fn assert_fails(run: Finished, cause: &str) {
    let stderr = run.failure().stderr;
    assert!(stderr.contains(cause), "expected {cause:?} in: {stderr}");
}

fn write_job(site: &Site, keys: &str) -> String {
    let path = site.scratch().join("job.toml");
    fs::write(&path, format!("name = 'j'\ncpus = 0.1\nmem = '64MiB'\n{keys}")).unwrap();
    path.display().to_string()
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_wrong_name_platform_digest_or_size_fails_before_any_task_is_made() {
    let cluster = Cluster::with_agent(&["--max-image-size", "16MiB"]);
    let registry = Registry::start();
    let good = registry.push("app:1", &printing("good"));
    let mut foreign = printing("foreign");
    foreign.config["architecture"] = "mips".into();
    let zeros = "0".repeat(64);
    for (image, cause) in [
        (good.replace("app:1", "app:2"), "has no tag \"2\""),
        (good.replace("app:1", "App"), "lower-case"),
        (format!("{good}@sha256:{zeros}"), "has no digest"),
        (registry.push("app:mips", &foreign), "it is for linux/mips"),
        (registry.push_index("app:index", &[&foreign]), "it is for linux/mips"),
        ("oci-archive:/no/such.tar".into(), "cannot open /no/such.tar"),
    ] {
        assert_fails(start(&cluster, &image).wait(), cause);
        let job = write_job(&cluster, &format!("kind = 'batch'\nimage = '{image}'"));
        let refused = cluster.allot(["job", "run", &job]).failure();
        assert!(
            refused.stderr.contains(cause) && refused.stderr.contains("job.toml, line 5"),
            "{}",
            refused.stderr
        );
    }
    assert!(cluster.list(["tasks"]).is_empty() && cluster.list(["job", "list"]).is_empty());
    assert_eq!(
        output(&cluster, &registry.push_index("app:both", &[&foreign, &printing("own")])),
        "own"
    );

    let bomb = Layer::new().file("zeros", vec![0; 16 << 20]).into_tar();
    let bomb = printing("").tar_layer(&bomb, Compression::Gzip);
    assert_fails(start(&cluster, &registry.push("app:bomb", &bomb)).wait(), "--max-image-size");
    let plain = printing("").layer(Layer::new().file("a", ""));
    registry.set_trouble(Some(Trouble::Corrupt(plain.layer_digest(2))));
    assert_fails(start(&cluster, &registry.push("app:bad", &plain)).wait(), "has another digest");
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_pull_gets_through_mirrors_tls_tokens_redirects_rate_limits_and_broken_connections() {
    let certificate = Certificate::expiring_in(4000);
    let secure = Registry::with_tls(Some(certificate.config.clone()));
    let [empty, mirror, blobs] = [(); 3].map(|()| Registry::start());
    let mut cluster = Cluster::with_master(&[]);
    let mirrors = format!("docker.io={},docker.io={}/hub", empty.address(), mirror.address());
    cluster.add_agent(&["--registry-mirrors", &mirrors]);

    let layer = Layer::new().file("text", "from the mirror").into_tar();
    let image = printing("").tar_layer(&layer, Compression::Zstd);
    for registry in [&mirror, &blobs] {
        registry.push("hub/library/app:latest", &image);
    }
    mirror.set_access("hub/library/app", Access::Bearer(None));
    mirror.redirect_blobs(&blobs);
    mirror.set_trouble(Some(Trouble::Status(429, 1)));
    blobs.set_trouble(Some(Trouble::Break(image.layer_digest(0))));
    assert_eq!(output(&cluster, "app"), "from the mirror");
    let log = blobs.log().join("\n");
    assert!(log.contains(" bytes=") && !log.contains("Bearer"), "{log}");

    let private = secure.push("app:1", &printing("over TLS"));
    assert_fails(start(&cluster, &private).wait(), "--registry-ca-file");
    let ca = cluster.root().join("ca.pem");
    fs::write(&ca, &certificate.pem).unwrap();
    cluster.agents[0].daemon.flags.extend(["--registry-ca-file".into(), ca.into()]);
    cluster.restart_agent(0);
    secure.set_trouble(Some(Trouble::Status(503, 1)));
    assert_eq!(output(&cluster, &private), "over TLS");
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_private_image_in_the_cache_serves_only_those_who_can_pull_it() {
    let mut cluster = Secured::start(1);
    cluster.add_agent(&cluster.token("nodes --kind agent"), &[]);
    let [alice, bob] = ["alice", "bob"].map(|it| cluster.token(&format!("{it} --kind framework")));
    for (token, login) in [(&alice, "ci:swordfish\n"), (&bob, "ci:guess\n")] {
        cluster.put(&cluster.file("login"), login);
        let set = format!("secret set hub {}", cluster.file("login"));
        cluster.allot(token, &set).success();
    }
    let run = |token: &str, flags: &str| cluster.allot(token, &format!("run --image {flags}"));
    let registry = Registry::start();
    let image = printing("private");
    let logins = [Access::Basic("ci:swordfish"), Access::Bearer(Some("ci:swordfish"))];
    let mut pinned = String::new();
    for (name, access) in ["basic", "bearer"].into_iter().zip(logins) {
        let tag = registry.push(&format!("{name}:1"), &image);
        registry.set_access(name, access);
        assert_eq!(run(&alice, &format!("{tag} --image-login hub")).success().stdout, "private");
        pinned = format!("{tag}@{}", image.digest());
        assert_fails(run(&bob, &pinned), "needs a login");
        assert_fails(run(&bob, &format!("{pinned} --image-login hub")), "refuses the login");
    }
    assert_eq!(registry.downloads_of(&image.layer_digest(1)), 1);

    // A manifest that only names the private layer does not get it.
    let forged = registry.push("bobs:1", &image);
    registry.remove_blob("bobs", &image.layer_digest(1));
    assert_fails(run(&bob, &forged), "has no blob");

    registry.set_trouble(Some(Trouble::Status(500, usize::MAX)));
    let requests = registry.log().len();
    assert_eq!(run(&alice, &format!("{pinned} --image-login hub")).success().stdout, "private");
    assert_eq!(registry.log().len(), requests);
    for daemon in [&cluster.masters[0], &cluster.agents[0].daemon] {
        // The second is the login in Base64.
        assert!(!["swordfish", "Y2k6c3dvcmRmaXNo"].iter().any(|it| daemon.log().contains(it)));
    }
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn tasks_wait_for_one_pull_which_shows_its_progress_and_survives_restarts() {
    let mut cluster = Cluster::start();
    let registry = Registry::start();
    let image = printing("waited\n");
    let slow = registry.push("slow:1", &image);
    let layer = image.layer_digest(1);
    registry.set_trouble(Some(Trouble::Stall(layer.clone())));
    let run = cluster.spawn(["run", "-n", "5", "--cpus", "0.1", "--image", &slow]);
    let all_wait = |cluster: &Cluster, count| {
        let is_pulling =
            |it: &&serde_json::Value| it["message"].as_str().is_some_and(|it| it.contains(" of "));
        cluster.wait_until("the tasks show the pull", || {
            cluster.tasks_in("staging").iter().filter(is_pulling).count() == count
        });
    };
    all_wait(&cluster, 5);
    wait_until("the run shows the pull", || run.stderr().contains("agent-0 is pulling"));
    // Another image is not held up, and it shares the first layer.
    assert_eq!(output(&cluster, &registry.push("other:1", &printing("other"))), "other");

    let victim = cluster.tasks_in("staging")[0]["id"].as_str().unwrap().to_string();
    let logs = cluster.spawn(["logs", "-f", &victim]);
    cluster.allot(["kill", &victim]).success();
    assert_eq!(logs.wait().success().stdout, "");
    cluster.restart_master();
    all_wait(&cluster, 4);
    assert_eq!(registry.downloads_of(&layer), 1);
    cluster.restart_agent(0);
    all_wait(&cluster, 4);

    // The run is pinned, so it does not notice this.
    registry.push("slow:1", &printing("moved\n"));
    registry.set_trouble(None);
    assert_eq!(run.wait().stdout.matches("waited").count(), 4);
    assert_eq!(cluster.tasks_in("killed").len(), 1);
    assert!(cluster.tasks_in("dropped").is_empty());
    assert_eq!([0, 1].map(|index| registry.downloads_of(&image.layer_digest(index))), [1, 2]);
    let trees = cluster.agents[0].daemon.data_dir().join("images/trees");
    wait_until("the cut-off tree is removed", || fs::read_dir(&trees).unwrap().count() == 3);
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_revision_keeps_its_digest_until_job_run_finds_the_tag_moved() {
    let cluster = Cluster::start();
    let registry = Registry::start();
    let tag = registry.push("app:1", &printing("first"));
    let keys = format!("kind = 'cron'\nschedule = '0 0 1 1 *'\nimage = '{tag}'");
    let job = write_job(&cluster, &keys);
    let run_now = || {
        cluster.allot(["job", "restart", "j", "--wait"]).success();
        cluster.allot(["job", "logs", "j"]).success().stdout
    };
    cluster.allot(["job", "run", &job]).success();
    assert!(cluster.allot(["job", "plan", &job]).success().stdout.contains("is unchanged"));

    let second = printing("second");
    registry.push("app:1", &second);
    assert_eq!(run_now(), "first");
    assert!(cluster.allot(["job", "plan", &job]).success().stdout.contains(&second.digest()));
    cluster.allot(["job", "run", &job]).success();
    assert_eq!(run_now(), "second");

    registry.set_trouble(Some(Trouble::Status(503, usize::MAX)));
    let edited =
        cluster.allot(["job", "run", &write_job(&cluster, &(keys + "\nretries = 1"))]).success();
    assert!(edited.stderr.contains("was not checked"), "{}", edited.stderr);
    assert_eq!(run_now(), "second");
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_run_waits_for_an_agent_and_later_runs_go_where_the_image_is() {
    let mut cluster = Cluster::with_master(&[]);
    let image = printing("here").write_archive(&cluster.root().join("app.tar"));
    let on = |host: &str| format!("hostname={host}");
    let first = cluster.spawn(["run", "--image", &image, "--constraint", &on("agent-1")]);
    let abandoned = start(&cluster, &image);
    wait_until("it says why it waits", || abandoned.stderr().contains("no connected agent"));
    abandoned.signal(Signal::SIGINT);
    assert_eq!(abandoned.wait().code(), Some(130));
    (0..2).for_each(|_| _ = cluster.add_agent(&[]));
    assert_eq!(first.wait().success().stdout, "here");

    let hosts = |cluster: &Cluster| {
        let tasks = cluster.list(["tasks"]);
        Vec::from_iter(tasks.iter().map(|task| task["hostname"].as_str().unwrap().to_string()))
    };
    cluster.allot(["run", "--", "true"]).success();
    output(&cluster, &image);
    assert_eq!(hosts(&cluster), ["agent-1", "agent-0", "agent-1"]);
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn an_archive_is_read_only_where_the_task_could_read_it() {
    let cluster = Cluster::start();
    let image = printing("hidden");
    let closed = cluster.root().join("closed.tar");
    let reference = image.write_archive(&closed);
    fs::set_permissions(&closed, fs::Permissions::from_mode(0o600)).unwrap();
    assert_fails(start(&cluster, &reference).wait(), "Permission denied");

    let inside = cluster.agents[0].daemon.data_dir().join("executors/app.tar");
    let link = cluster.root().join("link.tar");
    std::os::unix::fs::symlink(&inside, &link).unwrap();
    for reference in [image.write_archive(&inside), format!("oci-archive:{}", link.display())] {
        assert_fails(start(&cluster, &reference).wait(), "hidden from tasks");
    }
}

#[tokio::test]
#[ignore = "needs root, and user namespaces"]
async fn a_framework_asks_the_registry_once_for_many_tasks_or_pins_the_tag_itself() {
    use allot_sdk::{Event, Framework, Operator, Outcome, Reason, Task};

    let cluster = Cluster::start();
    let registry = Registry::start();
    let exits_with = |code| printing("").set("Cmd", ["sh", "-c", &format!("exit {code}")]);
    let tag = registry.push("app:1", &exits_with(3));
    let task = Task::command([""; 0]).image(&*tag);
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    let pinned = operator.pin_image(task.clone()).await.unwrap();
    registry.push("app:1", &exits_with(4));

    let mut framework = Framework::builder("f").connect(&cluster.address()).await.unwrap();
    let mut run = async |task: &Task| {
        framework.submit(task.clone());
        loop {
            let event = allot_tests::within_deadline("the task ends", framework.next_event()).await;
            if let Some(Event::TaskEnded { outcome, status, .. }) = event.unwrap() {
                assert_eq!(outcome, Outcome::Failed);
                return (status.reason, status.exit_code);
            }
        }
    };
    assert_eq!(run(&pinned).await.1, Some(3));
    assert_eq!(run(&task).await.1, Some(4));
    let requests = registry.log().len();
    assert_eq!(run(&task).await.1, Some(4));
    assert_eq!(registry.log().len(), requests);
    assert_eq!(run(&task.image(tag + "0")).await.0, Some(Reason::PullFailed));
}
