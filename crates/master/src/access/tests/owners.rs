//! What one principal can and cannot do beside another, and for how long.

use allot_proto::v1::agent_link_client::AgentLinkClient;
use allot_proto::v1::launch_result::Verdict;
use allot_proto::v1::operator_client::OperatorClient;
use allot_proto::v1::scheduler_client::SchedulerClient;
use allot_proto::v1::{self, TokenKind, scheduler_call::Call, scheduler_event::Event};
use allot_proto::v1::{agent_order::Order, agent_report::Report};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, Streaming};

use super::{Site, id_of, soon, with};

struct Framework {
    calls: mpsc::UnboundedSender<v1::SchedulerCall>,
    events: Streaming<v1::SchedulerEvent>,
}

fn cpus(count: u64) -> Option<v1::Resources> {
    Some(v1::Resources { cpu_millis: count * 1000, ..Default::default() })
}

impl Framework {
    async fn subscribe(
        site: &Site,
        token: &str,
        name: &str,
        roles: &[&str],
    ) -> Result<Self, Status> {
        let (calls, queued) = mpsc::unbounded_channel();
        let mut client = SchedulerClient::new(site.routes.clone());
        let events =
            client.session(with(token, UnboundedReceiverStream::new(queued))).await?.into_inner();
        let roles = roles.iter().map(ToString::to_string).collect();
        let info = Some(v1::FrameworkInfo { name: name.into(), roles, ..Default::default() });
        let mut framework = Self { calls, events };
        framework.send(Call::Subscribe(v1::Subscribe {
            info,
            instance_id: "one".into(),
            claim: None,
        }));
        framework.next().await.map(|_| framework)
    }

    fn send(&self, call: Call) {
        self.calls.send(v1::SchedulerCall { call: Some(call) }).unwrap();
    }

    async fn next(&mut self) -> Result<Event, Status> {
        loop {
            match soon(self.events.message()).await?.unwrap().event.unwrap() {
                Event::Heartbeat(_) => {}
                event => return Ok(event),
            }
        }
    }

    /// A task for each id and user, on one offer.
    async fn launch(&mut self, tasks: &[(&str, &str)]) -> Vec<Verdict> {
        let count = tasks.len() as u64;
        self.send(Call::Declare(v1::Demand {
            key: "k".into(),
            shape: cpus(1),
            count,
            ..Default::default()
        }));
        let Ok(Event::Offer(offer)) = self.next().await else { panic!("expected an offer") };
        let launch = |&(id, user): &(&str, &str)| {
            let command = Some(v1::Command {
                argv: vec!["true".into()],
                user: Some(user.to_string()).filter(|it| !it.is_empty()),
                ..Default::default()
            });
            let task =
                v1::TaskSpec { id: id.into(), resources: cpus(1), command, ..Default::default() };
            v1::Launch { task: Some(task), demand_key: "k".into() }
        };
        self.send(Call::Accept(v1::Accept {
            offer_id: offer.id,
            launches: tasks.iter().map(launch).collect(),
        }));
        loop {
            if let Event::Launched(it) = self.next().await.unwrap() {
                return it.results.iter().map(v1::LaunchResult::verdict).collect();
            }
        }
    }
}

async fn agent(site: &Site) -> (mpsc::UnboundedSender<v1::AgentReport>, Streaming<v1::AgentOrder>) {
    let key = b"the agent's own key, of 32 bytes".to_vec();
    let info = v1::AgentInfo {
        id: hex::encode(&allot_proto::hash_of(&key)[..16]),
        hostname: "n1".into(),
        resources: cpus(8),
        isolation: v1::Isolation::None.into(),
        ..Default::default()
    };
    let register =
        v1::Register { key, info: Some(info), instance_id: "one".into(), ..Default::default() };
    let (reports, queued) = mpsc::unbounded_channel();
    reports.send(v1::AgentReport { report: Some(Report::Register(register)) }).unwrap();
    let request =
        with(&site.token("agents", TokenKind::Agent).await, UnboundedReceiverStream::new(queued));
    let mut orders =
        AgentLinkClient::new(site.routes.clone()).session(request).await.unwrap().into_inner();
    soon(orders.message()).await.unwrap();
    (reports, orders)
}

fn code<T>(answer: Result<T, Status>) -> Code {
    answer.err().map_or(Code::Ok, |it| it.code())
}

#[tokio::test]
async fn a_framework_keeps_to_its_roles_users_and_number_of_tasks_and_frameworks() {
    let site =
        Site::new(true, |it| (it.settings.max_live_tasks, it.settings.max_frameworks) = (2, 2))
            .await;
    let (_reports, mut orders) = agent(&site).await;
    let names = |names: [&str; 2]| names.map(String::from).to_vec();
    let (roles, task_users) = (names(["eng", "ops"]), names(["web", "batch"]));
    let kind = TokenKind::Framework.into();
    let token = site.grant(v1::Grant { principal: "ann".into(), kind, roles, task_users }).await;

    for role in ["engine", "default", "users/ann"] {
        assert_eq!(
            code(Framework::subscribe(&site, &token, "f", &["ops", role]).await),
            Code::PermissionDenied
        );
    }
    let _nested = Framework::subscribe(&site, &token, "nested", &["eng/web"]).await.unwrap();
    let mut framework = Framework::subscribe(&site, &token, "f", &[]).await.unwrap();
    let third = Framework::subscribe(&site, &token, "third", &[]).await.err().unwrap();
    assert!(third.message().contains("limit of 2 frameworks"), "{third}");

    let verdicts =
        framework.launch(&[("t0", "root"), ("t1", ""), ("t2", "batch"), ("t3", "")]).await;
    assert_eq!(
        verdicts,
        [Verdict::Invalid, Verdict::Accepted, Verdict::Accepted, Verdict::Dropped]
    );
    let explained = site.engine.read(|at| at.core.explain(at.now, "f")).await.unwrap();
    assert_eq!(explained.demands[0].summary, "ann has its limit of 2 live tasks");
    for user in ["web", "batch"] {
        let Some(Order::Launch(it)) = soon(orders.message()).await.unwrap().unwrap().order else {
            panic!("no launch")
        };
        assert_eq!(
            (&*it.task.unwrap().command.unwrap().user.unwrap(), &*it.origin.unwrap().role),
            (user, "eng")
        );
    }
}

#[tokio::test]
async fn one_principal_cannot_read_kill_or_take_over_what_is_anothers_and_an_admins_actions_are_logged()
 {
    let site = Site::secured().await;
    let _link = agent(&site).await;
    let (ann, bob) = (
        site.token("ann", TokenKind::Framework).await,
        site.token("bob", TokenKind::Framework).await,
    );
    let mut framework = Framework::subscribe(&site, &ann, "etl", &[]).await.unwrap();
    assert_eq!(
        framework.launch(&[("t1", ""), ("t2", "nobody")]).await,
        [Verdict::Accepted, Verdict::Invalid]
    );

    let mut operator = OperatorClient::new(site.routes.clone());
    let (kill, teardown) = (
        v1::KillTaskRequest { task: "t1".into() },
        v1::TeardownFrameworkRequest { framework: "etl".into() },
    );
    let codes = [
        code(
            operator
                .read_output(with(
                    &bob,
                    v1::ReadOutputRequest { task_id: "t1".into(), ..Default::default() },
                ))
                .await,
        ),
        code(
            operator
                .read_file(with(
                    &bob,
                    v1::ReadFileRequest { task_id: "t1".into(), ..Default::default() },
                ))
                .await,
        ),
        code(operator.kill_task(with(&bob, kill.clone())).await),
        code(operator.teardown_framework(with(&bob, teardown.clone())).await),
        code(Framework::subscribe(&site, &bob, "etl", &[]).await),
    ];
    assert_eq!(codes, [Code::PermissionDenied; 5]);
    let mut own = Framework::subscribe(&site, &bob, "bobs", &[]).await.unwrap();
    own.send(Call::Kill(v1::TaskRef { task_id: "t1".into(), ..Default::default() }));
    own.next().await.unwrap();
    let task = operator
        .get_task(with(&bob, v1::GetTaskRequest { task: "t1".into() }))
        .await
        .unwrap()
        .into_inner();
    assert_eq!((task.status.unwrap().state(), &*task.role), (v1::TaskState::Staging, "users/ann"));

    let second = site.token("ann", TokenKind::Framework).await;
    operator.kill_task(with(&second, kill)).await.unwrap();
    operator.teardown_framework(with(&site.admin, teardown)).await.unwrap();
    let events = site.engine.read(|at| at.core.events_after("")).await.unwrap().events;
    let deeds: Vec<_> =
        events.iter().filter(|it| it.principal.is_some()).map(|it| &*it.message).collect();
    let created = format!("admin created the framework token {} of ann", id_of(&second));
    assert_eq!(deeds[3..], [&created, "ann killed task t1", "admin tore down framework etl"]);
}

#[tokio::test]
async fn the_end_of_a_token_ends_its_streams_and_the_last_admins_is_kept() {
    let site = Site::secured().await;
    for (expires_in, word) in [(None, "revoked"), (Some(50), "expired")] {
        let token = site.token("ann", TokenKind::Framework).await;
        let mut framework = Framework::subscribe(&site, &token, "etl", &[]).await.unwrap();
        let mut operator = OperatorClient::new(site.routes.clone());
        let watch = operator.watch_agents(with(&token, v1::WatchAgentsRequest::default())).await;
        site.end(&token, expires_in).await.unwrap();
        // Its session ends although it does not read.
        soon(async {
            while site.engine.read(|at| Ok(at.core.status().connected_frameworks)).await.unwrap()
                != 0
            {
                tokio::task::yield_now().await;
            }
        })
        .await;
        let watched =
            soon(watch.unwrap().into_inner().filter_map(Result::err).next()).await.unwrap();
        for end in [framework.next().await.unwrap_err(), watched] {
            assert!(end.code() == Code::Unauthenticated && end.message().contains(word), "{end}");
        }
    }
    assert_eq!(code(site.end(&site.admin, None).await), Code::FailedPrecondition);
    let guest = site.token("guest", TokenKind::Admin).await;
    site.end(&guest, Some(3_600_000)).await.unwrap();
    assert_eq!(code(site.end(&site.admin, None).await), Code::FailedPrecondition);
    site.token("heir", TokenKind::Admin).await;
    site.end(&site.admin, None).await.unwrap();
    assert_eq!(code(site.end(&site.admin, None).await), Code::Unauthenticated);
}

#[tokio::test]
async fn a_principal_that_floods_or_hoards_streams_is_refused_while_another_is_served() {
    let site = Site::new(true, |it| it.max_streams = 3).await;
    let (ann, bob) = (
        site.token("ann", TokenKind::Framework).await,
        site.token("bob", TokenKind::Framework).await,
    );
    let status = async |site: &Site, token: &str| {
        OperatorClient::new(site.routes.clone())
            .get_status(with(token, v1::GetStatusRequest {}))
            .await
    };
    let mut held = Vec::new();
    for name in ["a", "b", "c"] {
        held.push(Framework::subscribe(&site, &ann, name, &[]).await.unwrap());
    }
    assert_eq!(
        [code(status(&site, &ann).await), code(status(&site, &bob).await)],
        [Code::ResourceExhausted, Code::Ok]
    );
    let (mut operator, mut watches) = (OperatorClient::new(site.routes.clone()), Vec::new());
    for token in [&bob; 17].into_iter().chain([&site.admin]) {
        watches.push(operator.watch_agents(with(token, v1::WatchAgentsRequest::default())).await);
    }
    assert_eq!(
        Vec::from_iter(watches.into_iter().map(code))[15..],
        [Code::Ok, Code::ResourceExhausted, Code::Ok]
    );
    held.pop();
    assert_eq!(code(status(&site, &ann).await), Code::Ok);

    // A call a second, so one message of 4 MiB spends the budget of minutes.
    let site = Site::new(true, |it| it.max_call_rate = 10).await;
    let ann = site.token("ann", TokenKind::Framework).await;
    let framework = Framework::subscribe(&site, &ann, "a", &[]).await.unwrap();
    framework.send(Call::Declare(v1::Demand { key: "k".repeat(4 << 20), ..Default::default() }));
    let refusal = soon(async {
        loop {
            if let Err(refusal) = status(&site, &ann).await {
                return refusal;
            }
        }
    });
    assert!(refusal.await.message().contains("ann is above its limit of 1 calls a second"));
    assert_eq!(code(status(&site, &site.admin).await), Code::Ok);
}

/// The agent may still have the files of an earlier task with this id, whoever's that was.
#[tokio::test]
async fn a_task_that_its_agent_refuses_opens_no_sandbox() {
    let site = Site::secured().await;
    let (reports, _orders) = agent(&site).await;
    let bob = site.token("bob", TokenKind::Framework).await;
    let mut framework = Framework::subscribe(&site, &bob, "etl", &[]).await.unwrap();
    assert_eq!(framework.launch(&[("reused", "")]).await, [Verdict::Accepted]);
    let read = async || {
        let request = v1::ReadFileRequest { task_id: "reused".into(), ..Default::default() };
        OperatorClient::new(site.routes.clone()).read_file(with(&bob, request)).await.unwrap_err()
    };
    assert_eq!(read().await.message(), "task reused has not started yet");

    let (task_id, state) = ("reused".into(), v1::TaskState::Dropped.into());
    let status =
        v1::TaskStatus { task_id, sequence: 1, state, output_bytes: Some(0), ..Default::default() };
    reports.send(v1::AgentReport { report: Some(Report::Update(status)) }).unwrap();
    assert!(matches!(framework.next().await, Ok(Event::Update(_))));
    assert_eq!(read().await.message(), "task reused never started");
}

#[tokio::test]
async fn a_subscription_that_was_let_in_before_a_shut_out_starts_nothing() {
    let site = Site::secured().await;
    let token = site.token("ann", TokenKind::Framework).await;
    // With no tokens named, hers stays valid, as it seems to a call that has passed authentication.
    let framework = Framework::subscribe(&site, &token, "a", &[]).await.unwrap();
    let command = allot_core::Command::ShutOutPrincipal {
        principal: "ann".parse().unwrap(),
        tokens: Vec::new(),
        longest_grace: Default::default(),
    };
    site.engine.command(command, 0).await.unwrap();
    drop(framework);
    let late = Framework::subscribe(&site, &token, "b", &[]).await.err().unwrap();
    assert!(late.message().contains("has shut ann out"), "{late}");
}
