//! `allot run -t` and `allot exec -t`, typed into under a real pseudoterminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::Child;

use allot_tests::{Cluster, Signal, Site, binary, wait_for, wait_until};
use nix::unistd::Pid;
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::exec::{finish_box, shell, start_box};

/// A program whose controlling terminal the test holds.
pub(crate) struct Window {
    program: Child,
    master: File,
    slave: OwnedFd,
    /// What has been shown since the last text that was waited for.
    shown: String,
}

impl Window {
    fn open(cluster: &Cluster, args: &[&str]) -> Self {
        Self::open_with(cluster, binary("allot").to_str().unwrap(), args)
    }

    fn open_with(cluster: &Cluster, program: &str, args: &[&str]) -> Self {
        Self::open_at(cluster, program, args, &[("ALLOT_MASTER", &cluster.address())])
    }

    pub(crate) fn open_at(
        site: &Site,
        program: &str,
        args: &[&str],
        variables: &[(&str, &str)],
    ) -> Self {
        use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let slave = ioctl_tiocgptpeer(&master, flags).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        resize(&master, 31, 101);
        let mut command = site.command_at("setsid".into());
        command.args(["--ctty", program]).args(args);
        command.envs(variables.iter().copied()).env("TERM", "vt220");
        let stream = || slave.try_clone().unwrap();
        let program = command.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();
        Self { program, master: master.into(), slave, shown: String::new() }
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, text: &str) {
        let end = wait_for(text, || {
            let mut bytes = Vec::new();
            let _ = self.master.read_to_end(&mut bytes);
            print!("{}", String::from_utf8_lossy(&bytes));
            self.shown += &String::from_utf8_lossy(&bytes);
            self.shown.find(text).map(|start| start + text.len())
        });
        self.shown.drain(..end);
    }

    #[track_caller]
    pub(crate) fn type_and_expect(&mut self, keys: &str, text: &str) {
        wait_until("the terminal is raw", || self.is_raw());
        self.master.write_all(keys.as_bytes()).unwrap();
        self.expect(text);
    }

    fn is_raw(&self) -> bool {
        !tcgetattr(&self.slave).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    fn signal(&self, signal: Signal) {
        nix::sys::signal::kill(Pid::from_raw(self.program.id() as i32), signal).unwrap();
    }

    /// Waits for the exit code, and checks that the terminal is restored.
    #[track_caller]
    pub(crate) fn close(mut self) -> Option<i32> {
        let status = wait_for("the program exits", || self.program.try_wait().unwrap());
        assert!(!self.is_raw());
        status.code()
    }

    /// Uses a shell. The quotes keep the echo of a command from passing for its output.
    fn use_shell(&mut self) {
        self.expect("31 101");
        self.type_and_expect(
            "echo $TERM $(test -c $(tty) && echo has''-a-name)\r",
            "vt220 has-a-name",
        );
        resize(&self.master, 40, 120);
        self.type_and_expect("until stty size | grep 4[0]; do sleep 0.05; done\r", "40 120");
        self.type_and_expect("sh -c 'echo re\"\"ady; exec sleep 600'\r", "ready");
        self.type_and_expect("\x1a", "Stopped");
        self.type_and_expect("kill -9 %1; yes flo''od\r", "flood");
        self.type_and_expect("\x03", "prompt>");
        self.type_and_expect("echo code $?\r", "code 130");
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.program.kill();
        let _ = self.program.wait();
    }
}

fn resize(master: impl std::os::fd::AsFd, ws_row: u16, ws_col: u16) {
    tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

const SHELL: [&str; 4] = ["--", "sh", "-c", "stty size; PS1='prompt>' exec bash --norc"];

#[test]
fn exec_gives_a_shell_with_job_control_and_restores_the_terminal() {
    let cluster = Cluster::start();
    let run = start_box(&cluster, &[]);
    let args = [&["exec", "-t", "box.0"], &SHELL[..]].concat();
    let mut window = Window::open(&cluster, &args);
    window.use_shell();
    window.type_and_expect("exit 9\r", "exit");
    assert_eq!(window.close(), Some(9));

    let mut window = Window::open(&cluster, &args);
    window.type_and_expect("", "prompt>");
    window.signal(Signal::SIGTERM);
    assert_eq!(window.close(), Some(143));

    let mut window = Window::open(&cluster, &args);
    window.type_and_expect("", "prompt>");
    finish_box(&cluster, run);
    window.expect("its task has ended");
    assert_eq!(window.close(), Some(125));
}

#[test]
fn an_interactive_task_outlives_its_agent_and_its_client() {
    let mut cluster = Cluster::start();
    let mut window =
        Window::open(&cluster, &[&["run", "-t", "--name", "shell"], &SHELL[..]].concat());
    window.use_shell();
    cluster.restart_agent(0);
    window.type_and_expect("KEPT=42; echo re''started\r", "restarted");
    window.signal(Signal::SIGHUP);
    assert_eq!(window.close(), Some(129));

    let mut window = Window::open(&cluster, &["attach", "shell"]);
    window.type_and_expect("echo kept $KEPT; exit 9\r", "kept 42");
    assert_eq!(window.close(), Some(9));

    let mut window = Window::open(&cluster, &[&["run", "-t"], &SHELL[..]].concat());
    window.type_and_expect("", "prompt>");
    window.signal(Signal::SIGTERM);
    assert_eq!(window.close(), Some(143));

    let piped = shell(&cluster, "echo 'echo $((6 * 7))' | allot run -t -- bash --norc").wait();
    assert!(piped.success().stdout.contains("42\r\n"));
}

#[test]
fn a_command_in_the_background_is_not_stopped_by_reading_its_terminal() {
    let cluster = Cluster::start();
    let _run = start_box(&cluster, &[]);
    let allot = binary("allot");
    let allot = allot.display();
    let script = format!(
        "{allot} run -- wc -c & wait $!; echo run $?; {allot} exec box.0 -- sleep 0.3 & wait $!; echo exec $?"
    );
    let mut window = Window::open_with(&cluster, "bash", &["-mc", &script]);
    window.master.write_all(b"typed ahead\r").unwrap();
    window.expect("run 0");
    window.expect("exec 0");
}
