//! What cgroups and a change of user do for a task. These run on cgroup v1 and on v2.

mod executors;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use allot_model::{Outcome, Reason};
use allot_tests::wait_until;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{Rig, script, task};
use crate::{agent, housekeeping};

const MIB: u64 = 1 << 20;

/// The cgroups, in every hierarchy, whose path holds this text.
pub fn cgroups_with(text: &str) -> Vec<PathBuf> {
    let (mut found, mut unseen) = (Vec::new(), vec![PathBuf::from("/sys/fs/cgroup")]);
    while let Some(dir) = unseen.pop() {
        let entries = fs::read_dir(&dir).into_iter().flatten().flatten();
        unseen
            .extend(entries.filter(|e| e.file_type().is_ok_and(|t| t.is_dir())).map(|e| e.path()));
        found.extend(dir.to_string_lossy().contains(text).then_some(dir));
    }
    found
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_double_forked_child_is_gone_before_its_task_is_reported_finished() {
    let mut rig = Rig::start("cgroups");
    let text = "(setsid env -i /bin/sh -c 'trap \"\" TERM; echo $$ > pid; exec /bin/sleep 600' &); \
                until [ -s pid ]; do sleep 0.01; done; cat pid";
    let mut task = script("t", text);
    task.grace = Duration::from_millis(200);
    let (end, child) = rig.run(task);
    assert_eq!(end.state.outcome(), Some(Outcome::Finished));
    assert_eq!(rig.site.find_pid(&child), None);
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
    assert_eq!(end.reason, Some(Reason::Signalled));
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
fn tasks_in_quick_succession_inherit_no_limit_or_count_and_leave_no_cgroup() {
    let mut rig = Rig::start("cgroups");
    // With the shell's own commands only, so that it stays one process.
    let look = "while IFS=: read -r _ name path; do \
                    for file in cpu.shares cpu.weight cpu.cfs_quota_us pids.peak; do \
                        read -r value < /sys/fs/cgroup/$name$path/$file && echo $file=$value; \
                    done 2>/dev/null; \
                done < /proc/self/cgroup; true";
    for round in 1..=6 {
        let mut before =
            script(&format!("succession-before-{round}"), ["true", "true | true"][round % 2]);
        before.cpu_cap = round % 3 == 0;
        before.resources = "cpus:0.5;mem:64MiB".parse().unwrap();
        rig.run(before);
        let mut after = script(&format!("succession-after-{round}"), look);
        after.resources = "cpus:2;mem:64MiB".parse().unwrap();
        let seen = rig.run(after).1;
        let fresh = ["cpu.shares=2048", "cpu.weight=200", "cpu.cfs_quota_us=-1", "pids.peak=1"];
        assert!(seen.contains("cpu.") && seen.lines().all(|it| fresh.contains(&it)), "{seen}");
    }
    wait_until("no cgroup is left", || cgroups_with("t-succession-").is_empty());

    // Nor does a cap that was set from outside pass on, or a killed supervisor leave anything.
    rig.run_until_output(script("succession-throttled", "echo up; exec sleep 600"));
    for dir in cgroups_with("t-succession-throttled") {
        let _ = fs::write(dir.join("cpu.cfs_quota_us"), "5000");
    }
    rig.kill("succession-throttled");
    rig.end_of("succession-throttled");
    let seen = rig.run(script("succession-last", look)).1;
    assert!(!seen.contains("=5000"), "{seen}");
    kill(Pid::from_raw(rig.supervisor().unwrap() as i32), Signal::SIGKILL).unwrap();
    wait_until("no cgroup is left", || cgroups_with("t-succession-").is_empty());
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
fn a_task_reads_nothing_of_the_agents_or_of_another_users_even_uncontained() {
    let mut rig = Rig::new(&["--task-users", "nobody,daemon", "--containment", "off"]);
    rig.restart_agent();
    let data_dir = rig.data_dir.display().to_string();
    let mut run_as = |id, user: &str, text: &str| {
        let mut task = script(id, text);
        task.command.user = Some(user.into());
        rig.run(task).1
    };
    let sandbox = run_as("first", "nobody", "echo hidden > secret; chmod 666 secret; printf $PWD");
    let read = format!("cat {sandbox}/secret 2>/dev/null; true");
    assert_eq!(run_as("same", "nobody", &read), "hidden\n");
    assert_eq!(run_as("other", "daemon", &read), "");
    let open = "\\( -readable -o -writable \\) ! -type d ! -user daemon";
    let found = run_as("all", "daemon", &format!("find {data_dir} {open} 2>/dev/null; true"));
    // Executors run as task users. The agent checks who connects, and asks for a secret.
    assert_eq!(found, format!("{data_dir}/executors/socket\n"));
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
fn overhead_widens_the_limits_and_is_held_with_the_task() {
    let mut rig = Rig::start("cgroups");
    let text = format!("dd if=/dev/zero of=/dev/null bs=80M count=1 2>/dev/null; {}", rig.gate());
    rig.launch_with_overhead(script("t", &text), "cpus:0.25;mem:64MiB");
    rig.next_update("t");
    let register = rig.restart_agent();
    assert_eq!(register.tasks[0].resources, "cpus:0.75;mem:128MiB".parse().unwrap());
    let dirs = cgroups_with(&format!("{}/t-t", register.info.id));
    let read = |file| dirs.iter().find_map(|dir| fs::read_to_string(dir.join(file)).ok());
    assert!(
        read("cpu.weight").map_or(read("cpu.shares") == Some("768\n".into()), |it| it == "75\n")
    );
    rig.open_gate();
    let end = rig.end_of("t");
    assert_eq!((end.state.outcome(), end.mem_limit), (Some(Outcome::Finished), Some(128 * MIB)));
}

#[test]
#[ignore = "needs root and cgroups"]
fn two_busy_tasks_share_one_core_by_their_cpus() {
    let mut rig = Rig::start("cgroups");
    let (allowed, mut one) = (sched_getaffinity(Pid::from_raw(0)).unwrap(), CpuSet::new());
    one.set((0..CpuSet::count()).find(|&cpu| allowed.is_set(cpu).unwrap()).unwrap()).unwrap();
    for (id, resources) in [("small", "cpus:0.25"), ("large", "cpus:0.75")] {
        let mut busy = script(id, "echo $$; while :; do :; done");
        busy.resources = resources.parse().unwrap();
        let pid = rig.run_until_pid(busy) as i32;
        sched_setaffinity(Pid::from_raw(pid), &one).unwrap();
    }
    let mut read = || ["small", "large"].map(|id| rig.usage(id).cpu_micros.unwrap_or(0) as f64);
    let (before, mut used) = (read(), [0.0; 2]);
    wait_until("they have used three seconds", || {
        let now = read();
        used = [now[0] - before[0], now[1] - before[1]];
        used[0] + used[1] > 3e6
    });
    assert!((2.4..3.8).contains(&(used[1] / used[0])), "{used:?}");
}

#[test]
#[ignore = "needs root and cgroups"]
fn only_a_task_that_asks_for_a_cap_is_throttled() {
    let mut rig = Rig::start("cgroups");
    for (id, cpu_cap) in [("free", false), ("capped", true)] {
        let mut busy = script(id, "echo up; while :; do :; done");
        (busy.resources, busy.cpu_cap) = ("cpus:0.05".parse().unwrap(), cpu_cap);
        rig.run_until_output(busy);
    }
    wait_until("the cap bites", || rig.usage("capped").throttled_micros > Some(500_000));
    assert_eq!(rig.usage("free").throttled_micros, Some(0));
    rig.kill("capped");
    let end = rig.end_of("capped");
    assert!(end.throttled_time > Some(Duration::from_millis(500)), "{end:?}");
    assert!(end.cpu_time > Some(Duration::ZERO), "{end:?}");
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_fork_bomb_harms_no_other_task() {
    let mut rig = Rig::new(&["--max-processes", "30"]);
    rig.restart_agent();
    rig.run_until_output(script("bystander", &format!("echo up; {}", rig.gate())));
    // The depth keeps the machine safe should the limit not hold.
    let bomb = "b() { [ $1 = 0 ] || { (b $(($1 - 1))) & (b $(($1 - 1))) & }; exec sleep 600; }; \
                (b 8) & exec sleep 600";
    rig.launch(script("bomb", bomb));
    wait_until("it hits its limit", || rig.output("bomb").contains("fork"));
    assert!(rig.usage("bomb").processes.unwrap() <= 30);
    assert_eq!(rig.run(script("newcomer", "echo fine | cat")).1, "fine\n");
    rig.open_gate();
    assert_eq!(rig.end_of("bystander").state.outcome(), Some(Outcome::Finished));
    rig.kill("bomb");
    rig.end_of("bomb");
    assert_eq!(rig.site.task_processes(), [0; 0]);
}

#[test]
#[ignore = "needs root and cgroups"]
fn usage_is_read_from_cgroups() {
    housekeeping::reports_usage("cgroups");
}
