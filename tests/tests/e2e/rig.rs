//! A real `allot-agent` whose master is the test, which so decides the order of every message.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command as OsCommand;
use std::sync::mpsc;
use std::time::Duration;

use allot_model::agent::{Assignment, Condition, Order, Origin, Register, Report};
use allot_model::{
    Command, Epoch, FrameworkName, Principal, Resources, TaskSpec, TaskState, TaskStatus,
};
use allot_proto::v1::agent_link_server::{AgentLink, AgentLinkServer};
use allot_proto::v1::{self, agent_order, agent_report, relayed_request, relayed_response};
use allot_tests::{DEADLINE, Process, Signal, Site, wait_for, wait_until};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

type Sent = Result<v1::AgentOrder, Status>;

struct Session {
    orders: UnboundedSender<Sent>,
    reports: mpsc::Receiver<agent_report::Report>,
}

struct Master(mpsc::Sender<Session>);

#[tonic::async_trait]
impl AgentLink for Master {
    type SessionStream = UnboundedReceiverStream<Sent>;

    async fn session(
        &self,
        request: Request<Streaming<v1::AgentReport>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let ((orders, orders_out), (reports_in, reports)) = (unbounded_channel(), mpsc::channel());
        let mut stream = request.into_inner();
        tokio::spawn(async move {
            while let Ok(Some(v1::AgentReport { report: Some(report) })) = stream.message().await {
                if !matches!(report, agent_report::Report::Heartbeat(_)) {
                    let _ = reports_in.send(report);
                }
            }
        });
        let _ = self.0.send(Session { orders, reports });
        Ok(Response::new(orders_out.into()))
    }
}

/// A task that runs a shell script.
pub fn script(id: &str, text: &str) -> TaskSpec {
    task(id, &["sh", "-c", text])
}

pub fn task(id: &str, argv: &[&str]) -> TaskSpec {
    let resources: Resources = "cpus:0.5;mem:64MiB".parse().unwrap();
    TaskSpec::new(id.parse().unwrap(), resources, Command::new(argv.iter().copied()))
}

pub struct Rig {
    pub data_dir: PathBuf,
    pub flags: Vec<OsString>,
    /// Of the tasks that are launched from now on.
    pub framework: FrameworkName,
    pub principal: Option<Principal>,
    agent: Option<Process>,
    session: Option<Session>,
    sessions: mpsc::Receiver<Session>,
    /// Received on this connection and not yet asked for.
    updates: Vec<TaskStatus>,
    /// The last one reported.
    pub condition: Condition,
    _runtime: tokio::runtime::Runtime,
    pub site: Site,
}

impl Rig {
    /// The agent is not started yet.
    pub fn new(flags: &[&str]) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (arrivals, sessions) = mpsc::channel();
        let server = tonic::transport::Server::builder();
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        runtime.spawn(server.serve_with_incoming(AgentLinkServer::new(Master(arrivals)), incoming));
        let site = Site::new();
        let own = ["--master", &address, "--hostname", "rig"];
        Self {
            data_dir: site.root().join("agent"),
            flags: own.iter().chain(flags).map(OsString::from).collect(),
            framework: "rig".parse().unwrap(),
            principal: None,
            agent: None,
            session: None,
            sessions,
            updates: Vec::new(),
            condition: Condition::default(),
            _runtime: runtime,
            site,
        }
    }

    /// With an agent that has registered.
    pub fn start(isolation: &str) -> Self {
        let mut rig = Self::new(&["--isolation", isolation]);
        rig.restart_agent();
        rig
    }

    pub fn command(&self) -> OsCommand {
        let mut command = self.site.command("allot-agent");
        command.arg("--data-dir").arg(&self.data_dir).args(&self.flags);
        command
    }

    pub fn restart_agent(&mut self) -> Register {
        self.start_with(self.command())
    }

    /// Starts an agent, after a `kill -9` of the last, and registers it.
    pub fn start_with(&mut self, mut command: OsCommand) -> Register {
        self.kill_agent();
        self.agent = Some(self.site.start(&mut command));
        self.register("cluster", 5)
    }

    pub fn kill_agent(&mut self) {
        self.agent = None;
    }

    pub fn stop_agent(&mut self) {
        let agent = self.agent.take().unwrap();
        agent.signal(Signal::SIGTERM);
        agent.wait().success();
    }

    pub fn agent(&self) -> &Process {
        self.agent.as_ref().unwrap()
    }

    /// Ends the present connection, and answers the next as this master.
    pub fn register(&mut self, cluster: &str, epoch: u64) -> Register {
        self.session = None;
        self.updates.clear();
        self.session = Some(wait_for("the agent dials", || {
            assert!(self.agent().is_running(), "the agent exited:\n{}", self.agent().stderr());
            self.sessions.try_recv().ok()
        }));
        let Report::Register(register) = model(self.receive()) else { panic!("no Register") };
        let (cluster, heartbeat_interval) = (cluster.parse().unwrap(), Duration::from_secs(600));
        self.send(Order::Registered { cluster, epoch: Epoch(epoch), heartbeat_interval });
        self.condition = register.condition.clone();
        *register
    }

    pub fn send(&self, order: impl Into<v1::AgentOrder>) {
        let _ = self.session.as_ref().unwrap().orders.send(Ok(order.into()));
    }

    pub fn launch(&self, task: TaskSpec) {
        self.launch_with_overhead(task, "cpus:0");
    }

    pub fn launch_with_overhead(&self, task: TaskSpec, overhead: &str) {
        let (framework, resources) = (self.framework.clone(), task.resources.clone());
        let overhead = overhead.parse::<Resources>().unwrap().amounts().clone();
        let origin = self.principal.clone().map(|principal| {
            Box::new(Origin {
                framework: "id".parse().unwrap(),
                principal: Some(principal),
                failover_timeout: Duration::ZERO,
                role: "default".parse().unwrap(),
                offer: "o5-1".parse().unwrap(),
                demand: None,
                priority: 0,
                overhead: Default::default(),
                overhead_policy: Default::default(),
                launched_at: Default::default(),
            })
        });
        self.send(Order::Launch(Box::new(Assignment {
            volumes: Vec::new(),
            task,
            framework,
            resources,
            overhead,
            origin,
            secrets: Default::default(),
        })));
    }

    pub fn ask(&mut self, request: relayed_request::Request) -> relayed_response::Response {
        let request = v1::RelayedRequest { id: 1, request: Some(request) };
        self.send(v1::AgentOrder { order: Some(agent_order::Order::Request(request)) });
        loop {
            match self.receive() {
                agent_report::Report::Response(answer) => return answer.response.unwrap(),
                report => self.keep(report),
            }
        }
    }

    /// Empty until the agent knows that the task runs.
    pub fn usage(&mut self, id: &str) -> v1::TaskUsage {
        let answer = self.ask(relayed_request::Request::ReadUsage(Default::default()));
        let relayed_response::Response::ReadUsage(read) = answer else { panic!("{answer:?}") };
        read.tasks.into_iter().find(|task| task.task_id == id).unwrap_or_default()
    }

    pub fn kill(&self, id: &str) {
        self.send(Order::Kill(id.parse().unwrap()));
    }

    fn receive(&self) -> agent_report::Report {
        self.session.as_ref().unwrap().reports.recv_timeout(DEADLINE).expect("a report")
    }

    pub fn next_update(&mut self, id: &str) -> TaskStatus {
        loop {
            if let Some(index) = self.updates.iter().position(|s| s.task.as_str() == id) {
                return self.updates.remove(index);
            }
            self.keep(self.receive());
        }
    }

    /// Whether an update of this task came before the last one that was asked for.
    pub fn has_update(&self, id: &str) -> bool {
        self.updates.iter().any(|status| status.task.as_str() == id)
    }

    fn keep(&mut self, report: agent_report::Report) {
        match model(report) {
            Report::Update(status) => self.updates.push(status),
            Report::Condition(condition) => self.condition = condition,
            Report::Images(_) => {}
            report => panic!("unexpected: {report:?}"),
        }
    }

    pub fn wait_for_condition(&mut self, holds: impl Fn(&Condition) -> bool) {
        let begun = std::time::Instant::now();
        while !holds(&self.condition) {
            assert!(begun.elapsed() < DEADLINE, "the condition stays {:?}", self.condition);
            self.keep(self.receive());
        }
    }

    pub fn read_file(
        &mut self,
        id: &str,
        path: &str,
        offset: u64,
    ) -> Result<v1::ReadFileResponse, tonic::Code> {
        let read = v1::ReadFileRequest {
            task_id: id.into(),
            path: path.into(),
            offset,
            ..Default::default()
        };
        let request = Some(relayed_request::Request::ReadFile(read));
        let order = Some(agent_order::Order::Request(v1::RelayedRequest { id: 1, request }));
        self.send(v1::AgentOrder { order });
        loop {
            match self.receive() {
                agent_report::Report::Response(answer) => match answer.response {
                    Some(relayed_response::Response::ReadFile(read)) => return Ok(read),
                    Some(relayed_response::Response::Error(it)) => return Err(it.code.into()),
                    other => panic!("{other:?}"),
                },
                report => self.keep(report),
            }
        }
    }

    /// Waits for a task's end, and acknowledges it.
    pub fn end_of(&mut self, id: &str) -> TaskStatus {
        let mut status = self.next_update(id);
        while status.state == TaskState::Running {
            status = self.next_update(id);
        }
        assert!(status.state.is_ended(), "{status:?}");
        self.send(Order::Acknowledge { task: status.task.clone(), sequence: status.sequence });
        status
    }

    /// Runs a task to its end, and also gives its stdout and stderr.
    pub fn run(&mut self, task: TaskSpec) -> (TaskStatus, String) {
        let id = task.id.to_string();
        self.launch(task);
        (self.end_of(&id), self.output(&id))
    }

    /// Launches a task, and waits for the first thing that it prints.
    pub fn run_until_output(&mut self, task: TaskSpec) -> String {
        let id = task.id.to_string();
        self.launch(task);
        wait_for("the task prints", || Some(self.output(&id)).filter(|text| text.ends_with('\n')))
    }

    /// Launches a task that prints a process's id first, and gives the host's id of that process.
    pub fn run_until_pid(&mut self, task: TaskSpec) -> u32 {
        let output = self.run_until_output(task);
        self.site.host_pid(&output)
    }

    /// Stdout, then stderr. If there is none yet, waits as the agent does.
    pub fn output(&mut self, id: &str) -> String {
        let read = v1::ReadOutputRequest { task_id: id.into(), wait: true, ..Default::default() };
        let answer = self.ask(relayed_request::Request::ReadOutput(read));
        let relayed_response::Response::ReadOutput(read) = answer else { panic!("{answer:?}") };
        let data = read.stdout.into_iter().chain(read.stderr).flat_map(|chunk| chunk.data);
        String::from_utf8(data.collect()).unwrap()
    }

    pub fn supervisor(&self) -> Option<u32> {
        let is_it = |pid: &u32| proc_file(*pid, "cmdline").starts_with("allot-supervisor\0");
        self.site.processes().into_iter().find(is_it)
    }

    /// The part of a script that waits for [`open_gate`](Self::open_gate).
    pub fn gate(&self) -> String {
        format!("until [ -e {}/gate ]; do sleep 0.05; done", self.site.scratch().display())
    }

    pub fn open_gate(&self) {
        std::fs::write(self.site.scratch().join("gate"), "").unwrap();
    }

    pub fn wait_until_no_process_is_left(&self) {
        wait_until("no process is left", || self.site.processes().is_empty());
    }
}

pub fn proc_file(pid: u32, name: &str) -> String {
    let bytes = std::fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn model(report: agent_report::Report) -> Report {
    v1::AgentReport { report: Some(report) }.try_into().unwrap()
}
