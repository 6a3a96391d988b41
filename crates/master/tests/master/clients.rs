//! A framework and an agent that do only what a test tells them.

use allot_proto::v1::agent_link_client::AgentLinkClient;
use allot_proto::v1::scheduler_client::SchedulerClient;
use allot_proto::v1::{self, agent_order::Order, agent_report::Report};
use allot_proto::v1::{scheduler_call::Call, scheduler_event::Event};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use crate::fixture::soon;

pub struct Link<Out, In> {
    pub sender: mpsc::UnboundedSender<Out>,
    pub stream: Streaming<In>,
}

pub type Framework = Link<v1::SchedulerCall, v1::SchedulerEvent>;
pub type Agent = Link<v1::AgentReport, v1::AgentOrder>;

impl<Out, In> Link<Out, In> {
    /// Reads on to the error that ends the stream.
    pub async fn error(&mut self) -> Status {
        soon(async {
            loop {
                match self.stream.message().await {
                    Ok(message) => assert!(message.is_some(), "the stream ended without an error"),
                    Err(status) => return status,
                }
            }
        })
        .await
    }
}

pub fn cpus(count: u64) -> Option<v1::Resources> {
    Some(v1::Resources { cpu_millis: count * 1000, mem_bytes: count << 30, ..Default::default() })
}

pub fn task(id: &str) -> v1::TaskSpec {
    let command = v1::Command { argv: vec!["true".into()], ..Default::default() };
    v1::TaskSpec { id: id.into(), resources: cpus(1), command: Some(command), ..Default::default() }
}

pub fn subscribe(name: &str) -> Call {
    let info = v1::FrameworkInfo { name: name.into(), ..Default::default() };
    Call::Subscribe(v1::Subscribe { info: Some(info), instance_id: "one".into(), claim: None })
}

impl Framework {
    pub async fn open(channel: &Channel) -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let mut client = SchedulerClient::new(channel.clone());
        let response = soon(client.session(UnboundedReceiverStream::new(calls))).await;
        Self { sender, stream: response.unwrap().into_inner() }
    }

    pub async fn subscribe(channel: &Channel, name: &str) -> Self {
        let mut framework = Self::open(channel).await;
        framework.send(subscribe(name));
        assert!(matches!(framework.next().await, Event::Subscribed(_)));
        framework
    }

    pub fn send(&self, call: Call) {
        self.sender.send(v1::SchedulerCall { call: Some(call) }).unwrap();
    }

    pub async fn next(&mut self) -> Event {
        soon(self.stream.message()).await.unwrap().unwrap().event.unwrap()
    }

    /// The next event that is not a heartbeat.
    pub async fn news(&mut self) -> Event {
        soon(async {
            loop {
                match self.next().await {
                    Event::Heartbeat(_) => {}
                    event => return event,
                }
            }
        })
        .await
    }

    pub fn declare(&self, count: u64) {
        let demand = v1::Demand { key: "work".into(), shape: cpus(1), count, ..Default::default() };
        self.send(Call::Declare(demand));
    }

    pub async fn offer(&mut self) -> v1::Offer {
        match self.news().await {
            Event::Offer(offer) => offer,
            other => panic!("expected an offer, got {other:?}"),
        }
    }

    pub fn decline(&self, offer: v1::Offer) {
        self.send(Call::Decline(v1::Decline { offer_id: offer.id, refuse_millis: 1000 }));
    }

    pub fn accept(&self, offer: &v1::Offer, tasks: Vec<v1::TaskSpec>) {
        let launch = |task| v1::Launch { task: Some(task), demand_key: "work".into() };
        let launches = tasks.into_iter().map(launch).collect();
        self.send(Call::Accept(v1::Accept { offer_id: offer.id.clone(), launches }));
    }

    pub async fn accepted(&mut self) {
        let Event::Launched(launched) = self.news().await else { panic!("expected Launched") };
        for result in launched.results {
            assert_eq!(result.verdict(), v1::launch_result::Verdict::Accepted, "{result:?}");
        }
    }

    /// Launches the tasks on one offer, which is returned.
    pub async fn launch(&mut self, tasks: Vec<v1::TaskSpec>) -> v1::Offer {
        self.declare(tasks.len() as u64);
        let offer = self.offer().await;
        self.accept(&offer, tasks);
        self.accepted().await;
        offer
    }

    /// Acknowledges the next update, and returns it.
    pub async fn update(&mut self) -> v1::TaskStatus {
        let Event::Update(status) = self.news().await else { panic!("expected an update") };
        let (task_id, sequence) = (status.task_id.clone(), status.sequence);
        self.send(Call::Acknowledge(v1::Acknowledge { task_id, sequence }));
        status
    }
}

pub fn registration(name: &str, cpu_count: u64) -> v1::Register {
    let info = v1::AgentInfo {
        id: name.into(),
        hostname: name.into(),
        resources: cpus(cpu_count),
        attributes: [("rack".into(), "r1".into())].into(),
        isolation: v1::Isolation::None.into(),
        ..Default::default()
    };
    v1::Register { info: Some(info), instance_id: "one".into(), ..Default::default() }
}

impl Agent {
    pub async fn open(channel: &Channel) -> Self {
        let (sender, reports) = mpsc::unbounded_channel();
        let mut client = AgentLinkClient::new(channel.clone());
        let response = soon(client.session(UnboundedReceiverStream::new(reports))).await;
        Self { sender, stream: response.unwrap().into_inner() }
    }

    pub async fn register(channel: &Channel, register: v1::Register) -> Self {
        let mut agent = Self::open(channel).await;
        agent.send(Report::Register(register));
        assert!(matches!(agent.next().await, Order::Registered(_)));
        agent
    }

    pub fn send(&self, report: Report) {
        self.sender.send(v1::AgentReport { report: Some(report) }).unwrap();
    }

    pub async fn next(&mut self) -> Order {
        soon(self.stream.message()).await.unwrap().unwrap().order.unwrap()
    }

    /// Orders arrive in sequence, so this also shows that no other was waiting.
    pub async fn heartbeat(&mut self) {
        self.send(Report::Heartbeat(v1::Heartbeat {}));
        assert_eq!(self.next().await, Order::Heartbeat(v1::Heartbeat {}));
    }

    pub async fn assignment(&mut self) -> v1::TaskSpec {
        match self.next().await {
            Order::Launch(assignment) => assignment.task.unwrap(),
            other => panic!("expected a launch, got {other:?}"),
        }
    }

    /// Sends an update and waits for its acknowledgement.
    pub async fn report(&mut self, task: &str, sequence: u64, state: v1::TaskState) {
        let (task_id, state) = (task.to_string(), state.into());
        let status = v1::TaskStatus { task_id, sequence, state, ..Default::default() };
        self.send(Report::Update(status));
        let acknowledge = v1::Acknowledge { task_id: task.into(), sequence };
        assert_eq!(self.next().await, Order::Acknowledge(acknowledge));
    }
}
