//! What a task can reach of the host and of other principals' tasks, under root and under an
//! ordinary user. These run on cgroup v1 and on v2.

mod caches;
mod devices;
mod images;
mod mounts;
mod uncontained;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use allot_model::{File, HealthCheck, Outcome, Probe, Reason, Source, TaskSpec};
use allot_tests::{DEADLINE, Signal, is_alive, wait_for, wait_until};
use nix::libc;
use nix::unistd::Pid;

use crate::executor_link::install;
use crate::rig::{Rig, proc_file, script};

const ORDINARY: u32 = 65534;

/// Runs the test with an agent of root's, and with one of an ordinary user's. Tasks are `nobody`
/// under both. The agent has a mount namespace of its own, in which `setup` has run.
fn for_both_users(setup: &str, flags: &[&str], test: impl Fn(&mut Rig)) {
    for user in [0, ORDINARY] {
        let mut rig = Rig::new(&[&["--containment", "required"], flags].concat());
        fs::create_dir(&rig.data_dir).unwrap();
        std::os::unix::fs::chown(&rig.data_dir, Some(user), Some(user)).unwrap();
        let text =
            format!("{setup}\nexec setpriv --reuid {user} --regid {user} --clear-groups \"$@\"");
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &text, "sh", &install(&rig.site, "allot-agent")]);
        command.args(rig.command().get_args()).current_dir(rig.site.scratch());
        assert!(rig.start_with(command).info.containment.contained);
        println!("the agent's user is {user}");
        test(&mut rig);
    }
}

fn run_as(rig: &mut Rig, principal: &str, id: &str, text: &str) -> String {
    rig.principal = Some(principal.parse().unwrap());
    let (end, output) = rig.run(script(id, text));
    assert_eq!(end.state.outcome(), Some(Outcome::Finished), "{end:?}\n{output}");
    output
}

/// Starts a task that runs `text`, and then stays until [`release`]. Gives its process's id on the host.
fn hold_as(rig: &mut Rig, principal: &str, mut task: TaskSpec) -> u32 {
    rig.principal = Some(principal.parse().unwrap());
    task.command.argv[2] += "\necho $$; until [ -e gate ]; do sleep 0.05; done";
    let output = rig.run_until_output(task);
    rig.site.host_pid(&output)
}

fn sandbox(rig: &Rig, id: &str) -> PathBuf {
    rig.data_dir.join("sandboxes").join(id)
}

fn release(rig: &mut Rig, id: &str) {
    fs::write(sandbox(rig, id).join("gate"), "").unwrap();
    assert_eq!(rig.end_of(id).exit_code, Some(0));
}

/// A script that prints the name of each attempt that succeeds.
fn attempts(list: &[(&str, String)]) -> String {
    list.iter()
        .map(|(name, text)| format!("if ({text}) >/dev/null 2>&1; then echo {name}; fi\n"))
        .collect()
}

/// Succeeds unless the call is refused with this error.
fn system_call(call: &str, errno: i32) -> String {
    format!("perl -e '($a, $b, $c) = qw(user name text); syscall({call}); exit($! == {errno})'")
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_task_reaches_nothing_of_another_principals_as_the_same_user() {
    // Second ways to the data directory and to the host's processes, as a chroot has.
    let setup = "mount -t tmpfs none /mnt; mkdir /mnt/site /mnt/proc; mount --bind .. /mnt/site; mount -t proc proc /mnt/proc";
    for_both_users(setup, &[], |rig| {
        let text = "for dir in . /tmp /var/tmp /dev/shm; do echo hidden > $dir/of-alice; done; ipcmk -M 4096 >/dev/null";
        let mut victim = script("victim", text);
        victim.command.env.insert("PASSWORD".into(), "swordfish".into());
        let pid = hold_as(rig, "alice", victim);
        let (inner, data) = (rig.output("victim").trim().to_owned(), rig.data_dir.display());
        let processes = [
            ("environment", "cat /proc/[0-9]*/environ | grep -a 'PASSWORD=sword[f]ish'".into()),
            ("signal", format!("kill -0 {pid} || kill -0 {inner} && [ $$ != {inner} ]")),
            ("stdout", format!("[ $$ != {inner} ] && test -w /proc/{inner}/fd/1")),
            ("segment", "[ $(wc -l < /proc/sysvipc/shm) -gt 1 ]".into()),
        ];
        let files = [
            ("sandbox", format!("cat {data}/sandboxes/victim/of-alice || cat ../victim/of-alice")),
            ("output", format!("cat {data}/stdout/victim")),
            ("state", format!("ls {data}/state || ls {data}/supervisor || ls {data}/scratch")),
            ("socket", format!("mv {data}/executors/socket {data}/executors/taken")),
            ("alias", "cat /mnt/site/agent/sandboxes/victim/of-alice".into()),
            ("other-proc", format!("cat /mnt/proc/{pid}/environ")),
            ("init", "ls /proc/1/root/ || ls /proc/1/fd/0".into()),
            ("temp", "cat /tmp/of-alice || cat /var/tmp/of-alice || cat /dev/shm/of-alice".into()),
            ("uncover", format!("unshare -Urm sh -c 'umount -l {data} || umount -l /proc'")),
            (
                "keyring",
                system_call(&format!("{}, $a, $b, $c, 4, -4", libc::SYS_add_key), libc::ENOSYS),
            ),
        ];
        let all = attempts(&[&processes[..], &files].concat());
        assert_eq!(run_as(rig, "bob", "attacker", &all), "");
        // The same attempts work within a principal, which shows that they can.
        assert_eq!(
            run_as(rig, "alice", "sibling", &attempts(&processes)),
            "environment\nsignal\nstdout\nsegment\n"
        );
        run_as(rig, "bob", "killer", "grep -q allot-cell /proc/1/comm && { kill -9 -1 1; true; }");
        release(rig, "victim");
    });
}

#[test]
#[ignore = "needs root, cgroups and user namespaces"]
fn a_task_has_no_privilege_gains_none_and_stays_in_its_cgroup() {
    let setup = "mount -t tmpfs none /mnt; cp $(which id) /mnt/id; chmod 4755 /mnt/id";
    for_both_users(setup, &[], |rig| {
        let text =
            "/mnt/id -u; grep -E '^(CapPrm|CapEff|NoNewPrivs)' /proc/self/status | tr -d '\\t0'";
        assert_eq!(run_as(rig, "alice", "t", text), "65534\nCapPrm:\nCapEff:\nNoNewPrivs:1\n");
    });

    // Root owns the files of its cgroup, as the user of a delegated one does.
    let mut rig = Rig::new(&["--task-users", "root", "--containment", "required"]);
    rig.restart_agent();
    let ways_out = [
        ("privilege", "grep '^CapEff.*[1-9a-f]$' /proc/self/status".into()),
        ("move", "for list in $(find /sys/fs/cgroup -maxdepth 2 -name cgroup.procs); do echo 0 > $list && exit; done; false".into()),
        ("remount", "unshare -Um --keep-caps --cgroup true".into()),
        ("clone3", system_call(&format!("{}, 0, 0", libc::SYS_clone3), libc::ENOSYS)),
        ("control", "unshare -Um --keep-caps --propagation unchanged true".into()),
    ];
    assert_eq!(run_as(&mut rig, "alice", "t", &attempts(&ways_out)), "control\n");
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn the_hosts_files_stay_usable_unless_they_are_hidden_and_later_mounts_appear() {
    let setup = "mount -t tmpfs none /mnt; mkdir /mnt/closed /mnt/late; echo text | tee /mnt/closed/file /mnt/key >/dev/null";
    for_both_users(setup, &["--hide", "/mnt/closed,/mnt/key"], |rig| {
        let text = "echo kept > /mnt/result; ls /mnt/closed; cat /mnt/key 2>/dev/null; true";
        assert_eq!(run_as(rig, "alice", "first", text), "");
        let agent = rig.agent().pid().to_string();
        let replace = "echo text > /mnt/new; mv /mnt/new /mnt/key";
        rig.site
            .start(Command::new("nsenter").args(["-m", "-t", &agent, "sh", "-ec", replace]))
            .wait()
            .success();
        assert_eq!(run_as(rig, "alice", "replaced", text), "");
        let mount = "mount -t tmpfs none /mnt/late; cp /mnt/result /mnt/late/";
        rig.site
            .start(Command::new("nsenter").args(["-m", "-t", &agent, "sh", "-ec", mount]))
            .wait()
            .success();
        assert_eq!(run_as(rig, "alice", "second", "cat /mnt/late/result"), "kept\n");
    });
}

#[test]
#[ignore = "needs root, cgroups and user namespaces"]
fn temporary_files_are_private_are_counted_and_go_with_the_task() {
    for_both_users("", &[], |rig| {
        let look = "find /tmp/ /var/tmp/ /dev/shm/ -name 'left-*'; ls ..";
        let write = "echo 1 > $TMPDIR/left-a; echo 2 > /var/tmp/left-a; echo > /dev/shm/left-b; [ $(cat /tmp/left-a) = 1 ]";
        // The second and the fourth follow a task that left nothing, whose namespace they take.
        for (number, writes) in [false, true, false, false, true].into_iter().enumerate() {
            let id = format!("t{number}");
            let text = format!("{look}; {}", if writes { write } else { "true" });
            assert_eq!(run_as(rig, "alice", &id, &text), format!("{id}\n"));
        }
        let scratch = rig.data_dir.join("scratch");
        wait_until("they are removed", || fs::read_dir(&scratch).unwrap().count() == 0);

        let mut filler = script("filler", "head -c 8M /dev/urandom > /var/tmp/large; sleep 600");
        filler.resources = "cpus:0.5;mem:64MiB;disk:4MiB".parse().unwrap();
        assert_eq!(rig.run(filler).0.reason, Some(Reason::DiskLimit));
    });

    let mut rig = Rig::start("cgroups");
    rig.principal = Some("alice".parse().unwrap());
    let (end, _) = rig.run(script("hog", "head -c 100M /dev/zero > /dev/shm/large"));
    assert_eq!(end.reason, Some(Reason::OutOfMemory));
    run_as(&mut rig, "alice", "on-disk", "head -c 100M /dev/zero > /tmp/large");
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn without_principals_tmp_is_the_hosts_and_process_ids_differ_between_frameworks() {
    for_both_users("", &[], |rig| {
        let shared = rig.site.scratch().join("shared");
        let text = format!("touch $TMPDIR/own && echo $$ >> {}", shared.display());
        for number in 0..4 {
            rig.framework = format!("f{number}").parse().unwrap();
            assert_eq!(rig.run(script(&format!("t{number}"), &text)).0.exit_code, Some(0));
        }
        let pids = fs::read_to_string(shared).unwrap();
        assert!(std::collections::HashSet::<&str>::from_iter(pids.lines()).len() > 2, "{pids}");
    });
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_fetch_and_a_health_check_run_inside_the_task() {
    for_both_users("", &[], |rig| {
        let spaces = "readlink /proc/self/ns/mnt /proc/self/ns/pid /proc/self/ns/ipc; grep -E '^(CapEff|Seccomp)' /proc/self/status";
        let check = format!("[ \"$({spaces})\" = \"$(cat /tmp/spaces)\" ]");
        let mut check =
            HealthCheck::new(Probe::Command(["sh", "-c", &check].map(String::from).into()));
        (check.interval, check.timeout) = (Duration::from_millis(100), DEADLINE);
        let mut checked = script("t", &format!("({spaces}) > /tmp/spaces"));
        checked.health = Some(check.into());
        hold_as(rig, "alice", checked);
        assert!((0..20).any(|_| rig.next_update("t").healthy == Some(true)));

        let mut thief = script("thief", "true");
        let path = sandbox(rig, "t").join("loot");
        fs::write(&path, "hidden").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        thief.files = vec![File::new("loot", Source::AgentPath(path.display().to_string()))];
        rig.principal = Some("bob".parse().unwrap());
        assert_eq!(rig.run(thief).0.reason, Some(Reason::FetchFailed));
    });
}

fn checked(id: &str, text: &str, check: &str) -> TaskSpec {
    let mut check = HealthCheck::new(Probe::Command(["sh", "-c", check].map(String::from).into()));
    (check.interval, check.timeout, check.max_failures) = (Duration::from_millis(100), DEADLINE, 1);
    check.start_period = Duration::ZERO;
    let mut task = script(id, text);
    task.health = Some(check.into());
    task
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn checks_lend_no_rights_to_a_command_that_has_made_its_own_namespaces() {
    let setup = "mount -t tmpfs none /mnt; mkdir -p /mnt/closed/open; chmod 700 /mnt/closed";
    for_both_users(setup, &[], |rig| {
        rig.principal = Some("alice".parse().unwrap());
        // The check stays in the cell's user namespace, where the command has no rights over it.
        let moved = "readlink /proc/self/ns/user > cell; exec unshare -Urm sh -c 'touch moved; until [ -e gate ]; do sleep 0.05; done'";
        let check = "[ -e moved ] || exit 0; readlink /proc/self/ns/user >> seen";
        rig.launch(checked("moved", moved, check));
        let read = |name| fs::read_to_string(sandbox(rig, "moved").join(name)).unwrap_or_default();
        wait_until("it is checked", || read("seen").lines().count() > 2);
        assert_eq!(read("seen").lines().last(), read("cell").lines().last());
        release(rig, "moved");

        // The sandbox's path now leads behind a directory that only root may pass.
        let swap = "mount -t tmpfs none ..; ln -s /mnt/closed/open $ALLOT_SANDBOX; sleep 600";
        let text =
            format!("exec unshare -Urm sh -c '{}'", swap.replace("..", "${ALLOT_SANDBOX%/*}"));
        let (end, _) = rig.run(checked("swapped", &text, "! pwd -P | grep closed"));
        assert!(end.message.contains("cannot start it"), "{end:?}");
    });
}

#[test]
fn checks_end_with_the_command_and_leave_its_last_processes_their_time() {
    let mut rig = Rig::start("none");
    let (end, output) = rig.run(checked("t", "(sleep 1; echo last) & sleep 0.2", "true"));
    assert_eq!((end.state.outcome(), &*output), (Some(Outcome::Finished), "last\n"));
}

#[test]
#[ignore = "needs root, and user namespaces"]
fn a_cell_is_replaced_if_its_init_is_killed_and_leaves_nothing_once_it_is_idle() {
    for_both_users("", &[], |rig| {
        let supervisor = rig.supervisor().unwrap();
        let inits = || -> Vec<u32> {
            let children = proc_file(supervisor, &format!("task/{supervisor}/children"));
            let children = children.split_whitespace().map(|pid| pid.parse().unwrap());
            children.filter(|&pid| proc_file(pid, "comm") == "allot-cell\n").collect()
        };
        let descriptors = || fs::read_dir(format!("/proc/{supervisor}/fd")).unwrap().count();
        run_as(rig, "bob", "first", "true");
        wait_until("the cell has ended", || inits().is_empty());
        let (idle, mounts) = (descriptors(), proc_file(supervisor, "mountinfo"));

        hold_as(rig, "alice", script("held", ""));
        let init = wait_for("it has an init", || inits().pop());
        nix::sys::signal::kill(Pid::from_raw(init as i32), Signal::SIGKILL).unwrap();
        assert_eq!(rig.end_of("held").signal, Some(libc::SIGKILL));
        for number in 0..20 {
            let text = ["true", "touch /tmp/left", "(sleep 0.01 &)"][number % 3];
            run_as(rig, ["alice", "bob"][number % 2], &format!("t{number}"), text);
        }
        wait_until("nothing is left", || inits().is_empty() && descriptors() == idle);
        assert_eq!(proc_file(supervisor, "mountinfo"), mounts);

        run_as(rig, "alice", "last", "true");
        let last = inits();
        rig.stop_agent();
        wait_until("the init ends with the supervisor", || !last.iter().any(|&pid| is_alive(pid)));
        assert_eq!(fs::read_dir(rig.data_dir.join("scratch")).unwrap().count(), 0);
    });
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_adopted_task_keeps_its_files_and_its_cell_ends_after_it() {
    let mut rig = Rig::start("cgroups");
    let pid = hold_as(&mut rig, "alice", script("t", "echo kept > /tmp/file"));
    let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let cell = namespace(&pid.to_string());
    let supervisor = rig.supervisor().unwrap();
    nix::sys::signal::kill(Pid::from_raw(supervisor as i32), Signal::SIGKILL).unwrap();
    wait_until("there is another", || rig.supervisor().is_some_and(|it| it != supervisor));
    run_as(&mut rig, "alice", "next", "true");
    assert_eq!(proc_file(pid, "root/tmp/file"), "kept\n");

    rig.kill("t");
    assert_eq!(rig.end_of("t").state.outcome(), Some(Outcome::Killed));
    wait_until("its files and its cell are gone", || {
        let mut pids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|it| it.file_name().into_string().ok());
        let is_left = pids.any(|pid| namespace(&pid) == cell && pid.parse().is_ok_and(is_alive));
        !is_left && !rig.data_dir.join("scratch/t").exists()
    });
}
