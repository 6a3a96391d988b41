//! What cgroups and a change of user do for a task. These run on cgroup v1 and on v2.

mod executors;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allot_model::{Outcome, Reason};
use allot_tests::{is_alive, wait_until};

use crate::agent;
use crate::rig::{Rig, script, task};

const MIB: u64 = 1 << 20;

/// The cgroups, in every hierarchy, whose path holds this text.
fn cgroups_with(text: &str) -> Vec<PathBuf> {
    let (mut found, mut unseen) = (Vec::new(), vec![PathBuf::from("/sys/fs/cgroup")]);
    while let Some(dir) = unseen.pop() {
        let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
        unseen
            .extend(entries.filter(|e| e.file_type().is_ok_and(|t| t.is_dir())).map(|e| e.path()));
        found.extend(dir.to_string_lossy().contains(text).then_some(dir));
    }
    found
}

fn count(dir: impl AsRef<Path>) -> usize {
    fs::read_dir(dir).unwrap().count()
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_double_forked_child_is_gone_before_its_task_is_reported_finished() {
    let mut rig = Rig::start("cgroups");
    let text = "(setsid env -i /bin/sh -c 'trap \"\" TERM; echo $$ > pid; exec /bin/sleep 600' &); \
                until [ -s pid ]; do sleep 0.01; done; cat pid";
    let (end, child) = rig.run(script("t", text));
    assert_eq!(end.state.outcome(), Some(Outcome::Finished));
    assert!(!is_alive(child.trim().parse().unwrap()));
}

#[test]
#[ignore = "needs root and cgroups"]
fn an_oom_kill_is_reported_with_limit_and_peak_even_if_only_a_child_died() {
    let mut rig = Rig::start("cgroups");
    let hog = "dd if=/dev/zero of=/dev/null bs=256M count=1";
    for (id, text, exit_code) in
        [("own", format!("exec {hog}"), None), ("child", format!("{hog}; true"), Some(0))]
    {
        let (end, _) = rig.run(script(id, &text));
        assert_eq!(
            (end.state.outcome(), end.reason),
            (Some(Outcome::Failed), Some(Reason::OutOfMemory))
        );
        assert_eq!((end.exit_code, end.mem_limit), (exit_code, Some(64 * MIB)));
        assert!(
            end.mem_peak.unwrap() > 60 * MIB && end.message.contains("limit 64MiB, peak"),
            "{end:?}"
        );
    }
    let (end, _) = rig.run(script("look-alike", "kill -9 $$"));
    assert_eq!(end.reason, Some(Reason::Signaled));
    assert!(end.mem_peak.unwrap() < 32 * MIB, "{end:?}");

    let mut tiny = task("tiny", &["true"]);
    tiny.resources = "mem:4KiB".parse().unwrap();
    assert_eq!(rig.run(tiny).0.reason, Some(Reason::OutOfMemory));
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_task_is_in_its_cgroup_beneath_the_agents_before_it_runs() {
    let mut rig = Rig::new(&[]);
    let info = rig.restart_agent().info;
    assert_eq!(info.enforces.to_string(), "cpus,mem,processes");
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let on_v1 = own.contains(":memory:");
    // The kernel has a file of this name in every v1 cgroup.
    for id in (0..20).map(|number| format!("t{number}")).chain(["tasks".into()]) {
        let seen = rig.run(task(&id, &["cat", "/proc/self/cgroup"])).1;
        let expected =
            |line: &str| format!("{}/allot-{}/t-{id}", line.trim_end_matches('/'), info.id);
        let placed = own.lines().filter(|line| seen.lines().any(|seen| seen == expected(line)));
        assert_eq!(placed.count(), if on_v1 { 3 } else { 1 }, "{seen}");
    }

    rig.run_until_output(script("weighed", "echo up; sleep 600"));
    let (file, half) = if on_v1 { ("cpu.shares", "512\n") } else { ("cpu.weight", "50\n") };
    let dirs = cgroups_with(&format!("{}/t-weighed", info.id));
    assert_eq!(dirs.iter().find_map(|dir| fs::read_to_string(dir.join(file)).ok()).unwrap(), half);
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_root_agent_that_cannot_make_cgroups_does_not_start() {
    let rig = Rig::new(&["--cgroup-root", "/allot-missing"]);
    let refusal = rig.site.start(&mut rig.command()).wait().failure().stderr;
    assert!(refusal.contains("allot-missing") && refusal.contains("--isolation none"), "{refusal}");
}

#[test]
#[ignore = "needs root and cgroups"]
fn nothing_leaks_after_thousands_of_tasks_good_and_bad() {
    let mut rig = Rig::new(&[]);
    let id = rig.restart_agent().info.id.to_string();
    rig.run(task("first", &["true"]));
    let pids = [rig.agent().pid(), rig.supervisor().unwrap()];
    let census = |rig: &Rig| {
        let descriptors = pids.map(|pid| count(format!("/proc/{pid}/fd")));
        (descriptors, cgroups_with(&id).len(), rig.site.processes().len())
    };
    let before = census(&rig);

    for round in 0..20 {
        let ids: Vec<_> = (0..100).map(|number| format!("t{round}-{number}")).collect();
        for (number, id) in ids.iter().enumerate() {
            rig.launch(match number % 5 {
                0 => task(id, &["true"]),
                1 => task(id, &["no-such-program"]),
                2 => task(id, &["/etc/passwd"]),
                3 => script(id, "sleep 600 & echo out; exit 1"),
                _ => task(id, &["sleep", "600"]),
            });
        }
        // Once the first has ended, these are at every stage of their launch.
        rig.end_of(&ids[0]);
        ids.iter().skip(4).step_by(5).for_each(|id| rig.kill(id));
        for (number, id) in ids.iter().enumerate().skip(1) {
            let end = rig.end_of(id);
            let expected = [
                Outcome::Finished,
                Outcome::Failed,
                Outcome::Failed,
                Outcome::Failed,
                Outcome::Killed,
            ];
            assert_eq!(end.state.outcome(), Some(expected[number % 5]), "{end:?}");
        }
    }
    wait_until("every count is back", || census(&rig) == before);
    rig.stop_agent();
    assert_eq!((cgroups_with(&id), rig.site.processes()), (vec![], vec![]));
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_task_at_its_process_limit_harms_no_other() {
    let mut rig = Rig::new(&["--max-processes", "20"]);
    rig.restart_agent();
    let text = "(for i in $(seq 200); do sleep 600 & done) 2>/dev/null; echo $?; exec sleep 600";
    assert_ne!(rig.run_until_output(script("greedy", text)), "0\n");
    let held = rig.site.task_processes().len();
    assert!((15..=20).contains(&held), "{held}");
    assert_eq!(rig.run(script("other", "echo fine | cat")).1, "fine\n");
    rig.kill("greedy");
    rig.end_of("greedy");
    assert_eq!(rig.site.task_processes(), [0; 0]);
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_root_agent_runs_tasks_only_as_its_task_users() {
    let mut rig = Rig::new(&["--task-users", "nobody,daemon"]);
    let private = rig.site.root().join("private");
    fs::create_dir(&private).unwrap();
    fs::set_permissions(&private, Permissions::from_mode(0o700)).unwrap();
    rig.data_dir = private.join("agent");
    rig.restart_agent();
    assert!(rig.agent().stderr().contains(&format!("chmod o+x {}", private.display())));

    let mut run_as = |id, user: Option<&str>| {
        let mut task = script(id, "id -un > who; id -G >> who; cat who");
        task.command.user = user.map(String::from);
        rig.run(task)
    };
    assert_eq!(run_as("default", None).1, "nobody\n65534\n");
    assert!(run_as("listed", Some("daemon")).1.starts_with("daemon\n"));
    assert_eq!(run_as("root", Some("root")).0.reason, Some(Reason::LaunchFailed));
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_kill_gives_the_whole_cgroup_its_grace() {
    agent::kills_with_sigterm_then_sigkill("cgroups");
}

#[test]
#[ignore = "needs root and cgroups"]
fn tasks_in_cgroups_outlive_the_agent() {
    agent::outlives_its_agent("cgroups");
}

#[test]
#[ignore = "needs root and cgroups"]
fn the_cgroups_of_a_dead_supervisor_are_emptied() {
    agent::recovers_from_the_supervisors_death("cgroups");
}
