//! Files and directories that are sent by hash: their way into sandboxes, and out of them again.

mod masters;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use allot_tests::{Agent, Cluster, Finished};
use nix::sys::stat::Mode;

/// Large enough to be stored, and for its upload to be announced.
const SIZE: usize = 2 << 20;
const SENDING: &str = "allot: sending";

fn put(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn put_program(path: &Path, script: &str) {
    put(path, format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

/// The sorted paths of all that is beneath a directory, except directories.
fn files_in(dir: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_in(&entry.path()).iter().map(|rest| format!("{name}/{rest}")));
        } else {
            files.push(name);
        }
    }
    files.sort();
    files
}

fn fetches(agent: &Agent) -> usize {
    agent.daemon.log().matches("of content from the master").count()
}

/// `flags` are split at spaces.
fn run(cluster: &Cluster, flags: &str, command: &[&str]) -> Finished {
    let flags = ["run", "--cpus", "0.1", "--mem", "32MiB"].into_iter().chain(flags.split(' '));
    cluster.allot(flags.chain(["--"]).chain(command.iter().copied()))
}

#[test]
fn a_directory_is_sent_once_and_fetched_once_and_each_task_has_its_own_copy() {
    let mut cluster = Cluster::start();
    let env = cluster.scratch().join("env");
    put(&env.join("lib/data"), vec![0; SIZE]);
    put_program(&env.join("bin/tool"), "echo $(wc -c < env/lib/data) $(ls env/many | wc -l)");
    (0..300).for_each(|number| put(&env.join(format!("many/{number}")), "x"));
    symlink("/bin/sh", env.join("bin/shell")).unwrap();
    symlink("nowhere", env.join("dangling")).unwrap();
    nix::unistd::mkfifo(&env.join("pipe"), Mode::S_IRWXU).unwrap();
    let script = "env/bin/tool; echo more >> env/lib/data; rm -r env/many
        test -L env/dangling; test -L env/bin/shell; test ! -e env/pipe; test ! -e env/.git";
    let command = ["env/bin/shell", "-ec", script];
    let line = format!("{SIZE} 300\n");

    let first = run(&cluster, "-n 8 --file env", &command).success();
    assert_eq!(first.stdout.matches(&line).count(), 8, "{first}");
    assert_eq!(first.stderr.matches(SENDING).count(), 1, "{first}");

    // None of this changes the work.
    put(&env.join(".git/HEAD"), "main");
    put(&env.join("lib/__pycache__/a.pyc"), "code");
    put(&env.join("many/0"), "x");
    cluster.restart_master();
    cluster.restart_agent(0);
    let second = run(&cluster, "--file env", &command).success();
    assert!(second.stdout == line && !second.stderr.contains(SENDING), "{second}");
    assert_eq!(fetches(&cluster.agents[0]), 1);

    put(&env.join("many/new"), "");
    let third = run(&cluster, "--file env", &command).success();
    assert!(third.stdout == format!("{SIZE} 301\n") && third.stderr.contains(SENDING), "{third}");
}

#[test]
fn the_current_directory_is_sent_without_what_it_ignores() {
    let cluster = Cluster::start();
    let here = cluster.scratch();
    put_program(&here.join("train.sh"), "cat src/model; ls");
    put(&here.join("src/model"), "weights\n");
    put(&here.join("results/old"), "");
    put(&here.join(".allotignore"), "results/\n");
    let ran = run(&cluster, "--file .", &["./train.sh"]).success();
    assert_eq!(ran.stdout, "weights\nsrc\ntrain.sh\n");
}

#[test]
fn an_ended_sandbox_keeps_only_what_its_task_changed_or_wrote() {
    let cluster = Cluster::start();
    let here = cluster.scratch();
    for name in ["read", "grown", "rewritten", "moved", "mode", "a/read", "b/c/read"] {
        put(&here.join("in").join(name), "old");
    }
    put(&here.join("large"), vec![0; SIZE]);
    let script = "cat large in/read > /dev/null; cd in
        echo x >> grown; mv moved renamed; chmod +x mode; echo new > a/result
        touch -r rewritten ../time; printf new > rewritten; touch -r ../time rewritten";
    run(&cluster, "--name t --file in --file large", &["sh", "-ec", script]).success();

    cluster.allot(["cp", "t:", "out"]).success();
    let kept = ["in/a/result", "in/grown", "in/mode", "in/renamed", "in/rewritten", "time"];
    assert_eq!(files_in(&here.join("out")), kept);
    assert!(!here.join("out/in/b").exists());
}

#[test]
fn a_damaged_copy_on_an_agent_is_fetched_again() {
    let cluster = Cluster::start();
    put(&cluster.scratch().join("data"), vec![b'a'; SIZE]);
    let first_bytes = || run(&cluster, "--file data", &["head", "-c3", "data"]).success().stdout;
    assert_eq!(first_bytes(), "aaa");

    let cache = cluster.agents[0].daemon.data_dir().join("content");
    let [entry] = &files_in(&cache)[..] else { panic!("{:?}", files_in(&cache)) };
    fs::remove_file(cache.join(entry)).unwrap();
    put(&cache.join(entry), vec![b'b'; SIZE]);
    assert_eq!(first_bytes(), "aaa");
    assert_eq!(fetches(&cluster.agents[0]), 2);
}

#[test]
#[ignore = "needs python3"]
fn a_python_virtual_environment_works_where_it_is_sent() {
    let cluster = Cluster::start();
    let here = cluster.scratch();
    let mut venv = cluster.command_at("/usr/bin/python3".into());
    cluster.start(venv.args(["-m", "venv", "--without-pip", "venv"])).wait().success();
    let lib = fs::read_dir(here.join("venv/lib")).unwrap().next().unwrap().unwrap().path();
    put(&lib.join("site-packages/mine.py"), "");
    put(&here.join("train.py"), "import mine, os; print(mine.__file__.startswith(os.getcwd()))");
    let ran = run(&cluster, "--file venv --file train.py", &["venv/bin/python", "train.py"]);
    assert_eq!(ran.success().stdout, "True\n");
}
