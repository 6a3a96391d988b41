//! What a service manager, a log collector and a package need of the programs.

mod shutdown;

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use allot_tests::{Cluster, DEADLINE, Process, ReservedPort, Signal, Site};
use serde_json::Value;

/// A daemon, and systemd's end of its `NOTIFY_SOCKET`.
struct Service {
    process: Process,
    socket: UnixDatagram,
}

impl Service {
    /// Returns as soon as the daemon says that it is ready.
    fn start(site: &Site, command: &mut Command) -> Self {
        let path = site.root().join("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let service = Self { process: site.start(command.env("NOTIFY_SOCKET", path)), socket };
        service.hears("READY=1\n");
        service
    }

    fn hears(&self, expected: &str) {
        let mut buffer = [0; 64];
        let count = self.socket.recv(&mut buffer).unwrap();
        assert_eq!(String::from_utf8_lossy(&buffer[..count]), expected);
    }

    /// Gives its log.
    fn stop(self) -> String {
        self.process.signal(Signal::SIGTERM);
        self.hears("STOPPING=1\n");
        self.process.wait().success().stderr
    }
}

fn json_lines(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn a_master_that_is_ready_answers_and_logs_only_json_if_asked() {
    let (site, port) = (Site::new(), ReservedPort::reserve());
    let address = port.address().to_string();
    let flags = ["--data-dir", "master", "--listen", &address, "--log-format", "json"];
    let master = Service::start(&site, site.command("allot-master").args(flags));
    site.run("allot", ["status", "--master", &address]).success();

    let lines = json_lines(&master.stop());
    let line = lines.iter().find(|line| line["message"] == "stopping on SIGTERM").unwrap();
    assert_eq!(line["level"], "INFO");
    assert!(line["timestamp"].as_str().unwrap().ends_with('Z'));
}

#[test]
fn a_daemon_that_cannot_start_is_never_ready_and_says_why_in_json() {
    let site = Site::new();
    fs::write(site.scratch().join("file"), "").unwrap();
    let path = site.root().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_nonblocking(true).unwrap();
    for program in ["allot-master", "allot-agent"] {
        let mut command = site.command(program);
        command.args(["--data-dir", "file/data", "--log-format=json"]);
        let log = site.start(command.env("NOTIFY_SOCKET", &path)).wait().failure().stderr;
        let last = json_lines(&log).pop().unwrap();
        assert_eq!(last["level"], "ERROR");
        assert!(last["message"].as_str().unwrap().contains("os error"), "{last}");
        assert!(socket.recv(&mut [0; 64]).is_err());
    }
}

#[test]
fn an_agent_is_ready_without_a_master_and_keeps_the_socket_to_itself() {
    let mut cluster = Cluster::with_master(&[]);
    cluster.kill_master();
    let mut command = cluster.command("allot-agent");
    command.args(["--data-dir=agent", "--isolation=none", "--health-command", "env > health"]);
    let agent = Service::start(&cluster, &mut command);
    cluster.restart_master();

    let task = cluster.allot(["run", "--cpus", "0.1", "--", "env"]).success().stdout;
    assert!(task.contains("ALLOT_TASK_ID=") && !task.contains("NOTIFY_SOCKET"), "{task}");
    let health = fs::read_to_string(cluster.scratch().join("health")).unwrap();
    assert!(health.contains("PATH=") && !health.contains("NOTIFY_SOCKET"));
    let read = |pid, name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
    let mut processes = cluster.processes().into_iter();
    let supervisor = processes.find(|&pid| read(pid, "cmdline").starts_with("allot-supervisor"));
    assert!(!read(supervisor.unwrap(), "environ").contains("NOTIFY_SOCKET"));
    agent.stop();
}

#[test]
fn bash_completes_the_commands_and_flags_of_each_program() {
    let site = Site::new();
    for (program, typed, expected) in [
        ("allot", "expl", "explain"),
        ("allot-master", "--offer-l", "--offer-lease"),
        ("allot-agent", "--task-u", "--task-users"),
    ] {
        let script = site.run("allot", ["completions", "bash", program]).success().stdout;
        fs::write(site.scratch().join("script"), script).unwrap();
        let press_tab = r#". ./script; COMP_WORDS=("$0" "$1") COMP_CWORD=1
            $(complete -p "$0" | sed 's/.*-F \([^ ]*\).*/\1/') "$0" "$1" "$0"; echo "${COMPREPLY[@]}""#;
        let mut bash = Command::new("bash");
        bash.current_dir(site.scratch()).args(["-c", press_tab, program, typed]);
        assert_eq!(site.start(&mut bash).wait().success().stdout.trim(), expected);
    }
    assert!(site.run("allot", ["completions", "csh"]).failure().stderr.contains("zsh"));
}

#[test]
fn each_program_and_command_has_a_man_page() {
    let site = Site::new();
    site.run("allot", ["man-pages", "man"]).success();
    for (page, text) in [
        ("allot.1", "explain"),
        ("allot-role-set.1", "weight"),
        ("allot-agent.1", "cordon"),
        ("allot-agent.8", r"task\-users"),
        ("allot-master.8", r"offer\-lease"),
    ] {
        let section = page.rsplit('.').next().unwrap();
        let path = site.scratch().join(format!("man/man{section}/{page}"));
        assert!(fs::read_to_string(path).expect(page).contains(text), "{page} lacks {text}");
    }
}
