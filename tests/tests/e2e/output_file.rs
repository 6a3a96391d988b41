//! `--output`: the copy of a task's output in a file.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use allot_model::{Outcome, Reason, TaskSpec};
use allot_tests::{Cluster, Signal, wait_until};
use nix::unistd::Pid;

use crate::rig::{Rig, proc_file, script};
use crate::run::{run, sorted};

pub fn writing(path: &Path, id: &str, text: &str) -> TaskSpec {
    let mut task = script(id, text);
    task.output = Some(path.display().to_string());
    task
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[test]
fn runs_and_jobs_write_both_streams_as_their_user_and_still_have_logs() {
    let cluster = Cluster::start();
    let here = cluster.scratch();
    let flags = ["-n", "2", "--name", "sweep", "--output", "logs/{name}-{index}.out"];
    let ran = run(&cluster, &flags, "id -u; echo err$ALLOT_TASK_INDEX >&2").success();
    for index in 0..2 {
        let path = here.join(format!("logs/sweep-{index}.out"));
        let [user, of_directory] =
            [&path, &here.join("logs")].map(|it| it.metadata().unwrap().uid());
        assert_eq!(sorted(read(&path).lines()), [user.to_string(), format!("err{index}")]);
        assert_eq!(user, of_directory);
        assert!(ran.stdout.contains(&format!("[{index}] {user}\n")), "{ran}");
    }

    let job =
        "name = 'etl'\nkind = 'batch'\ncommand = 'echo hello'\noutput = '../{name}-{run}.out'";
    fs::create_dir(here.join("jobs")).unwrap();
    fs::write(here.join("jobs/etl.toml"), job).unwrap();
    cluster.allot(["job", "run", "--wait", "jobs/etl.toml"]).success();
    assert_eq!(read(&here.join("etl-1.out")), "hello\n");
    assert_eq!(cluster.allot(["job", "logs", "etl"]).success().stdout, "hello\n");
}

fn is_complete_however_the_task_ends(isolation: &str) {
    let mut rig = Rig::start(isolation);
    let path = rig.site.scratch().join("out");
    let (end, output) = rig.run(writing(&path, "first", "seq 20000; sleep 600 & exit 3"));
    assert_eq!(end.exit_code, Some(3), "{end:?}");
    let earlier = read(&path);
    assert!(earlier.lines().count() == 20000 && output.starts_with("1\n2\n"));

    let text = "trap 'echo last words; exit' TERM; echo up; sleep 600 & wait";
    rig.run_until_output(writing(&path, "second", text));
    rig.restart_agent();
    rig.kill("second");
    assert_eq!(rig.end_of("second").state.outcome(), Some(Outcome::Killed));
    let both = read(&path);
    let later = both.strip_prefix(&earlier).expect("the earlier output is kept");
    assert!(later.starts_with("\n==> task second starts at 2"), "{later}");
    assert!(later.contains(" <==\nup\n") && later.contains("last words\n"), "{later}");
    rig.stop_agent();
    rig.wait_until_no_process_is_left();
}

#[test]
fn the_file_is_complete_however_a_task_ends_and_keeps_earlier_attempts() {
    is_complete_however_the_task_ends("none");
}

#[test]
#[ignore = "needs root and cgroups"]
fn the_file_is_complete_in_a_cgroup() {
    is_complete_however_the_task_ends("cgroups");
}

#[test]
fn a_task_whose_file_cannot_be_opened_never_runs() {
    let mut rig = Rig::start("none");
    let here = rig.site.scratch();
    fs::create_dir(here.join("closed")).unwrap();
    fs::set_permissions(here.join("closed"), Permissions::from_mode(0o555)).unwrap();
    for (id, path, cause) in [
        ("file", here.join("closed/out"), "permission denied"),
        ("directory", here.join("closed/logs/out"), "permission denied"),
        ("device", "/dev/null".into(), "it is not a plain file"),
    ] {
        let (end, output) = rig.run(writing(&path, id, "echo ran"));
        assert_eq!((end.reason, end.exit_code), (Some(Reason::LaunchFailed), Some(126)), "{end:?}");
        assert!(end.message.contains("cannot write the output to"), "{end:?}");
        assert!(end.message.contains(cause) && !output.contains("ran\n"), "{end:?}");
    }
}

#[test]
fn a_failed_write_fails_the_task_once_its_command_has_ended() {
    let mut rig = Rig::start("none");
    let path = rig.site.scratch().join("out");
    // A file that is one hole, and nearly as long as its file system allows.
    let file = File::create(&path).unwrap();
    let grow =
        |size: u64, bit: u32| size + (u64::from(file.set_len(size + (1 << bit)).is_ok()) << bit);
    file.set_len((0..63).rev().fold(0, grow) - 200).unwrap();
    file.set_permissions(Permissions::from_mode(0o666)).unwrap();

    let (end, output) = rig.run(writing(&path, "t", "seq 1000; echo done"));
    let expected = (Some(Outcome::Failed), Some(Reason::OutputFailed));
    assert_eq!((end.state.outcome(), end.reason), expected, "{end:?}");
    assert!(end.message.contains("is incomplete"), "{end:?}");
    assert!(output.contains("done\n") && output.contains("this task will fail"), "{output}");
}

#[test]
fn a_writer_that_is_stuck_holds_up_only_its_own_task() {
    let mut rig = Rig::start("none");
    let path = rig.site.scratch().join("out");
    let text = format!("echo up; {}; seq 50000", rig.gate());
    rig.run_until_output(writing(&path, "stuck", &text));
    let is_writer = |pid: &u32| proc_file(*pid, "cmdline").starts_with("allot-output\0");
    let writer = rig.site.processes().into_iter().find(is_writer).unwrap();
    let send = |signal| nix::sys::signal::kill(Pid::from_raw(writer as i32), signal).unwrap();
    send(Signal::SIGSTOP);
    wait_until("the writer stands still", || proc_file(writer, "stat").contains(") T "));
    rig.open_gate();

    let other = rig.site.scratch().join("other");
    assert_eq!(rig.run(writing(&other, "other", "echo hi")).0.exit_code, Some(0));
    assert_eq!((&*read(&other), &*rig.output("stuck")), ("hi\n", "up\n"));
    send(Signal::SIGCONT);
    assert_eq!(rig.end_of("stuck").state.outcome(), Some(Outcome::Finished));
    assert_eq!(read(&path).lines().count(), 50001);
}
