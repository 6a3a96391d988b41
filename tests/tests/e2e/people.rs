//! Adding a person, logging in, and giving a running agent a new task user.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allot_tests::{Cluster, Finished, Process, Secured, Site, binary, wait_until};

/// Runs `allot` with the configuration that `allot login` has installed.
#[track_caller]
fn allot(site: &Site, command: &str) -> Finished {
    site.run("allot", command.split(' '))
}

fn installed(site: &Site) -> PathBuf {
    site.root().join("config/allot/config.toml")
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[track_caller]
fn principal(site: &Site) -> String {
    allot(site, "token whoami --json").json()["principal"].as_str().unwrap().into()
}

#[track_caller]
fn says(finished: &Finished, text: &str) {
    assert!(finished.to_string().contains(text), "no {text:?} in {finished}");
}

/// Runs a shell command in which `$0` is `allot`.
#[track_caller]
fn shell(site: &Site, script: &str) -> Finished {
    site.start(site.command_at("sh".into()).args(["-c", script]).arg(binary("allot"))).wait()
}

#[test]
fn a_person_is_added_logs_in_and_runs_a_task() {
    let mut cluster = Secured::start(1);
    let join_token = cluster.token("agents --kind agent");
    cluster.add_agent(&join_token, &[]);
    says(&allot(&cluster, &format!("login {}", cluster.file("admin.toml"))).success(), "as admin");

    let added = allot(&cluster, "person add alice --role eng").success();
    says(&added, "allot login alice.toml");
    assert!(!added.stderr.contains("will wait"), "{added}");
    let file = cluster.scratch().join("alice.toml");
    assert_eq!(mode(&file), 0o600);
    let bob = allot(&cluster, "person add bob --task-user stranger").success();
    says(&bob, "no connected agent runs tasks as stranger");

    let login = allot(&cluster, "login alice.toml").success();
    says(&login, "as alice (role eng;");
    assert_eq!(login.stderr, "");
    assert_eq!(mode(&installed(&cluster)), 0o600);
    let text = fs::read_to_string(&file).unwrap();
    let secret = text.split("allot.").last().unwrap().split('.').nth(1).unwrap();
    assert!(!format!("{added}{login}").contains(secret));
    assert_eq!(allot(&cluster, "run --quiet -- echo hello").success().stdout, "hello\n");
    says(&allot(&cluster, "person add eve").failure(), "only an admin may add a person");
    assert!(!cluster.scratch().join("eve.toml").exists());

    let earlier = login.stdout.lines().last().unwrap().split(' ').next_back().unwrap();
    assert_eq!(mode(earlier.as_ref()), 0o600);
    allot(&cluster, &format!("login {earlier}")).success();
    assert_eq!(principal(&cluster), "admin");
}

#[test]
fn no_file_is_overwritten_and_no_unwritten_token_stays_valid() {
    let cluster = Secured::start(1);
    allot(&cluster, &format!("login {}", cluster.file("admin.toml"))).success();
    fs::write(cluster.scratch().join("alice.toml"), "a job").unwrap();
    says(&allot(&cluster, "person add alice").failure(), "alice.toml exists");
    assert_eq!(fs::read_to_string(cluster.scratch().join("alice.toml")).unwrap(), "a job");
    says(&allot(&cluster, "person add alice --out missing/a.toml").failure(), "cannot create");
    says(&shell(&cluster, r#""$0" person add alice --out - >/dev/full"#).failure(), "is revoked");

    let tokens = allot(&cluster, "token list --json").json();
    let own = tokens.as_array().unwrap().iter().filter(|it| it["principal"] == "alice");
    assert_eq!(Vec::from_iter(own.map(|it| &it["state"])), ["revoked"]);

    says(&allot(&cluster, "person add alice --out 1.toml").success(), "no agent is connected");
    says(&allot(&cluster, "person add alice --out 2.toml").success(), "already has a token");

    allot(&cluster, "person add bob --role eng --task-user bob").success();
    let again = allot(&cluster, "person add bob --out 3.toml").success();
    says(&again, "added bob (role eng; tasks run as bob)");
    says(&again, "these are the rights of their earlier token");
    let other = allot(&cluster, "person add bob --role ops --out 4.toml").success();
    says(&other, "it has (role eng; tasks run as bob), and the new one has (role ops;");
    says(&allot(&cluster, "person add eve --task-user @staff").failure(), "is a group");

    let open = Cluster::with_master(&[]);
    says(&open.allot(["person", "add", "alice"]).failure(), "has no credentials");
}

#[test]
fn the_file_has_every_master_and_the_ca_that_the_admin_trusts() {
    let cluster = Secured::start(3);
    wait_until("all three are members", || {
        cluster.admin("masters --json").json().as_array().is_some_and(|all| all.len() == 3)
            && cluster.admin("status").status.success()
    });
    let first = &cluster.addresses[0];
    let ca = cluster.file("ca.pem");
    cluster.admin(&format!("--master {first} --ca-file {ca} person add alice")).success();
    let text = fs::read_to_string(cluster.scratch().join("alice.toml")).unwrap();
    assert!(cluster.addresses.iter().all(|it| text.contains(it)), "{text}");
    assert!(text.contains("BEGIN CERTIFICATE"), "{text}");
    allot(&cluster, "login alice.toml").success();
    assert_eq!(principal(&cluster), "alice");
}

#[test]
fn login_takes_a_file_from_a_message_and_installs_nothing_that_is_refused() {
    let cluster = Secured::start(1);
    let text = cluster.admin("person add alice --out -").success().stdout;
    let mailed = format!("\u{feff}```toml\n{text}```\n").replace('\n', "\r\n");
    let file = cluster.scratch().join("mailed.toml");
    fs::write(&file, mailed.replace(" = ", "\u{a0}= ")).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    says(&allot(&cluster, "login mailed.toml").success(), "other users can read your token");
    assert_eq!(principal(&cluster), "alice");

    let again = shell(&cluster, r#"ALLOT_TOKEN_FILE=other "$0" login - <mailed.toml"#).success();
    says(&again, "ALLOT_TOKEN_FILE is set, and overrides this");
    assert!(!again.stdout.contains("earlier"), "{again}");

    let before = fs::read(installed(&cluster)).unwrap();
    cluster.admin("person add bob").success();
    cluster.admin("principal shut-out bob").success();
    says(&allot(&cluster, "login bob.toml").failure(), "nothing was installed");
    says(&allot(&cluster, "login -").failure(), "stdin has no settings");
    fs::write(&file, cluster.token("carol --kind framework")).unwrap();
    says(&allot(&cluster, "login mailed.toml").failure(), "is a token alone");
    let master = format!("master = {:?}\n", cluster.addresses[0]);
    fs::write(&file, &master).unwrap();
    says(&allot(&cluster, "login mailed.toml").failure(), "the file has no token");
    fs::write(&file, format!("{master}token = {:?}", cluster.token("n1 --kind agent").trim()))
        .unwrap();
    says(&allot(&cluster, "login mailed.toml").failure(), "an agent's token");
    assert_eq!(fs::read(installed(&cluster)).unwrap(), before);

    let elsewhere = cluster.scratch().join("linked.toml");
    fs::rename(installed(&cluster), &elsewhere).unwrap();
    std::os::unix::fs::symlink(&elsewhere, installed(&cluster)).unwrap();
    allot(&cluster, &format!("login {}", cluster.file("admin.toml"))).success();
    assert!(installed(&cluster).is_symlink());
    assert_eq!(principal(&cluster), "admin");
}

/// Starts an agent in a mount namespace in which `/etc/passwd` and `/etc/group` are the site's.
fn agent_with_own_accounts(cluster: &Secured, config: &Path) -> Process {
    let script = r#"mount --bind "$0/passwd" /etc/passwd && mount --bind "$0/group" /etc/group && exec "$@""#;
    let mut command = cluster.command_at("unshare".into());
    command.args(["--mount", "--propagation", "private", "sh", "-c", script]).arg(cluster.root());
    command.arg(binary("allot-agent")).arg("--config").arg(config);
    command.arg("--data-dir").arg(cluster.root().join("agent"));
    command.args(["--master", &cluster.addresses[0], "--resources", "cpus:4;mem:4GiB"]);
    let agent = cluster.start(command.env("ALLOT_TOKEN", cluster.token("agents --kind agent")));
    agent.wait_for_output("registered with the master");
    agent
}

#[test]
#[ignore = "needs root, to run tasks as other users"]
fn task_users_come_and_go_without_a_restart() {
    let cluster = Secured::start(1);
    // In place, because the agent sees each through a bind mount.
    let extend = |name: &str, lines: &str| {
        let own = fs::read_to_string(Path::new("/etc").join(name)).unwrap();
        fs::write(cluster.root().join(name), own + lines).unwrap();
    };
    let config = cluster.root().join("agent.toml");
    let configure = |users: &str| {
        // A contained task would not see the file that releases it.
        let text = format!("isolation = 'none'\ncontainment = 'off'\ntask-users = '{users}'\n");
        fs::write(&config, text).unwrap();
    };
    extend("passwd", "e2e-cy:x:41003:41003::/:/bin/sh\n");
    extend("group", "e2e-people:x:41000:\n");
    configure("nobody,e2e-bo,@e2e-people");
    let agent = agent_with_own_accounts(&cluster, &config);
    says(&cluster.admin("agents").success(), "there is no user \"e2e-bo\"");

    says(&cluster.admin("person add al --task-user e2e-al").success(), "will wait");
    allot(&cluster, "login al.toml").success();
    let script = "id -u; until [ -e \"$0\" ]; do sleep 0.1; done; echo spared";
    let release = cluster.scratch().join("release");
    let mut run = cluster.command("allot");
    let held = cluster.start(run.args(["run", "--", "sh", "-c", script]).arg(&release));
    held.wait_for_output("user \"e2e-al\" is not permitted");

    let accounts = "e2e-al:x:41001:41001::/:/bin/sh\ne2e-bo:x:41002:41002::/:/bin/sh\n";
    extend("passwd", &format!("{accounts}e2e-cy:x:41003:41003::/:/bin/sh\n"));
    extend("group", "e2e-people:x:41000:e2e-al,root\n");
    wait_until("the waiting task starts", || held.stdout().contains("41001"));
    let uid_of = |user| cluster.admin(&format!("run --quiet --user {user} -- id -u")).success();
    assert_eq!(uid_of("e2e-bo").stdout, "41002\n");

    configure("nobody,e2e-cy");
    assert_eq!(uid_of("e2e-cy").stdout, "41003\n");
    for user in ["e2e-al", "root"] {
        let run = cluster.spawn(&cluster.admin_token(), &format!("run --user {user} -- true"));
        run.wait_for_output(&format!("user \"{user}\" is not permitted"));
    }
    fs::write(&release, "").unwrap();
    says(&held.wait().success(), "spared");
    assert_eq!(agent.stderr().matches("registered with the master").count(), 1);
    assert!(!agent.stderr().contains("may now run as root"), "{}", agent.stderr());
}
