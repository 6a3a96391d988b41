//! The supervisor's loop: waits for the agent, signals and pipes, and decides when to exit.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::connection::Connection;
use super::log;
use super::tasks::{ORPHAN_REAPED, Tasks};
use super::upgrade;
use crate::formats::{Handover, Hello, Request};
use crate::host::process;
use crate::sandbox::data_dir::DataDir;

const LISTENER: u64 = 0;
const AGENT: u64 = 1;
const SIGNALS: u64 = 2;
const _: () = assert!(SIGNALS < ORPHAN_REAPED);
/// A burst of launches is interrupted after this many, so that their notices are not delayed.
const LAUNCHES_PER_TURN: usize = 4;

pub(super) struct Server {
    epoll: Rc<Epoll>,
    listener: UnixListener,
    signals: SignalFd,
    agent: Option<Connection>,
    tasks: Tasks,
    embedded: bool,
    stopping: bool,
    dir: DataDir,
    lock: File,
    /// A pending upgrade: the agent's `Hello`, and the executable to switch to.
    upgrade: Option<(Hello, File)>,
}

impl Server {
    pub fn new(dir: DataDir, lock: File) -> io::Result<Self> {
        let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        let epoll = Rc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let caught = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];
        let caught = SigSet::from_iter(caught);
        caught.thread_set_mask()?;
        let signals =
            SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        listener.set_nonblocking(true)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        epoll.add(&signals, EpollEvent::new(EpollFlags::EPOLLIN, SIGNALS))?;
        let tasks = Tasks::new(dir.clone(), epoll.clone())?;
        Ok(Self {
            epoll,
            listener,
            signals,
            agent: None,
            tasks,
            embedded: false,
            stopping: false,
            dir,
            lock,
            upgrade: None,
        })
    }

    /// Continues after an upgrade, with the state that the previous executable handed over.
    pub fn resume(dir: DataDir, handover: Handover) -> io::Result<Self> {
        let Handover { snapshot, hello, greeted, agent, lock } = handover;
        let mut server = Self::new(dir, process::inherit(lock)?.into())?;
        server.agent =
            Some(Connection::new(process::inherit(agent)?.into(), &server.epoll, AGENT)?);
        server.embedded = hello.embedded;
        server.tasks.disk_reserve = hello.disk_reserve;
        server.tasks.restore(snapshot)?;
        if greeted {
            server.tasks.resume_with_agent(hello.cgroups)
        } else {
            server.tasks.agent_connected(hello.cgroups)
        }
        log("upgraded to the agent's program");
        Ok(server)
    }

    /// Does not return if the upgrade succeeds. It is put off while any task is starting.
    fn try_upgrade(&mut self, greeted: bool) {
        let Some((hello, program)) = self.upgrade.as_ref().filter(|_| !self.stopping) else {
            return;
        };
        let Some(agent) = self.agent.as_ref().and_then(Connection::socket_if_idle) else { return };
        self.tasks.drop_spares();
        let Some((snapshot, mut kept)) = self.tasks.to_snapshot() else { return };
        kept.extend([agent, self.lock.as_fd()]);
        let agent = agent.as_raw_fd();
        let lock = self.lock.as_raw_fd();
        let handover = Handover { snapshot, hello: hello.clone(), greeted, agent, lock };
        let error = handover.execute(program, &self.dir, &kept);
        log(format_args!("cannot upgrade to the agent's program, so continuing without: {error}"));
        self.upgrade = None;
    }

    pub fn run(mut self) -> io::Result<()> {
        let mut buffer = vec![0; 64 * 1024];
        let mut events = [EpollEvent::empty(); 128];
        let mut deadline = Some(Instant::now());
        // The agent that started this process has connected already.
        self.accept();
        while self.has_work() {
            let count = match self.epoll.wait(&mut events, self.timeout(deadline)) {
                Err(Errno::EINTR) => 0,
                result => result?,
            };
            for event in &events[..count] {
                match event.data() {
                    LISTENER => self.accept(),
                    AGENT => self.with_agent(|agent, _, _| agent.receive(&mut buffer)),
                    SIGNALS => self.take_signals(),
                    ORPHAN_REAPED => self.tasks.on_orphan_reaped(),
                    token => self.tasks.on_ready(token, &mut buffer),
                }
            }
            self.serve();
            deadline = self.tasks.advance_stop(&mut buffer);
            self.with_agent(|agent, tasks, epoll| {
                agent.send(std::iter::empty(), epoll)?;
                agent.send(tasks.take_notices(!agent.is_backed_up()), epoll)
            });
            self.try_upgrade(true);
            if self.stopping && self.agent.is_none() {
                // Losing an embedded agent just now has started to stop the tasks.
                deadline = self.tasks.advance_stop(&mut buffer);
            }
        }
        self.with_agent(|agent, _, _| agent.send_exiting());
        self.tasks.close(self.embedded);
        Ok(())
    }

    /// If the exit log could not be written, the supervisor stays, or those ends would be lost.
    fn has_work(&self) -> bool {
        let is_needed = self.agent.is_some() || self.tasks.has_unsaved_ends();
        !self.tasks.is_empty() || (is_needed && !self.stopping)
    }

    fn timeout(&self, deadline: Option<Instant>) -> EpollTimeout {
        if self.agent.as_ref().is_some_and(Connection::has_request) {
            return EpollTimeout::ZERO;
        }
        deadline.map_or(EpollTimeout::NONE, |deadline| {
            let micros = deadline.saturating_duration_since(Instant::now()).as_micros();
            u16::try_from(micros.div_ceil(1000)).unwrap_or(u16::MAX).into()
        })
    }

    /// The store's lock admits one agent at a time, so a new connection replaces the old one.
    fn accept(&mut self) {
        let Ok((stream, _)) = self.listener.accept() else { return };
        self.drop_agent();
        self.agent = Connection::new(stream, &self.epoll, AGENT).inspect_err(|e| log(e)).ok();
    }

    fn with_agent(
        &mut self,
        act: impl FnOnce(&mut Connection, &mut Tasks, &Epoll) -> io::Result<()>,
    ) {
        if self
            .agent
            .as_mut()
            .is_some_and(|agent| act(agent, &mut self.tasks, &self.epoll).is_err())
        {
            self.drop_agent();
        }
    }

    fn drop_agent(&mut self) {
        let Some(agent) = self.agent.take() else { return };
        agent.close(&self.epoll);
        self.upgrade = None;
        self.tasks.agent_disconnected();
        if self.embedded {
            self.stopping = true;
            self.tasks.stop_all(false);
        }
    }

    fn take_signals(&mut self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if [libc::SIGTERM, libc::SIGINT].contains(&(signal.ssi_signo as i32)) {
                log(format_args!(
                    "stopping every task on a signal from process {}",
                    signal.ssi_pid
                ));
                self.stopping = true;
                self.tasks.stop_all(true);
            }
            // Reap inside the loop, so that a SIGTERM that arrives with these exits is seen next.
            self.tasks.reap();
        }
    }

    fn serve(&mut self) {
        let mut launches = 0;
        while launches < LAUNCHES_PER_TURN
            && let Some(agent) = self.agent.as_mut().filter(|agent| agent.has_request())
        {
            match agent.take_request() {
                Ok(Some(Request::Hello(hello))) => {
                    self.upgrade = upgrade::newer_program(&hello).map(|it| (hello.clone(), it));
                    self.try_upgrade(false);
                    self.embedded = hello.embedded;
                    self.tasks.disk_reserve = hello.disk_reserve;
                    self.tasks.agent_connected(hello.cgroups);
                }
                Ok(Some(Request::Launch(launch))) if self.stopping => {
                    self.tasks.return_launch(launch);
                }
                Ok(Some(Request::Launch(launch))) => {
                    launches += 1;
                    self.tasks.launch(&launch);
                }
                Ok(Some(Request::Kill(id))) => self.tasks.kill(&id),
                Ok(Some(Request::KillWithin(kill))) => self.tasks.kill_within(&kill),
                Ok(Some(Request::Forget(id))) => self.tasks.forget(&id),
                Ok(Some(Request::Recover(recover))) => self.tasks.recover(recover),
                Ok(Some(Request::KillForDisk(kill_for_disk))) => {
                    self.tasks.kill_for_disk(kill_for_disk)
                }
                Ok(Some(Request::ReaderPosition(read))) => self.tasks.on_read(&read),
                Ok(Some(Request::MasterConnected(it))) => self.tasks.set_master_connected(it),
                Ok(Some(Request::Call(call))) => self.tasks.on_call(call),
                Ok(None) => log("ignoring a request from a newer release"),
                Err(error) => {
                    log(format_args!("cannot read the agent's request: {error}"));
                    self.drop_agent();
                }
            }
        }
    }
}
