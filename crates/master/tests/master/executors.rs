//! What passes through the master between frameworks, agents and operators, and the stored notes.

use allot_proto::v1::{self, agent_order::Order, agent_report::Report};
use allot_proto::v1::{relayed_request::Request, relayed_response::Response};
use allot_proto::v1::{scheduler_call::Call, scheduler_event::Event};
use tonic::Code;

use crate::clients::{Agent, Framework, registration, task};
use crate::fixture::{Fixture, soon};

#[tokio::test]
async fn messages_pass_both_ways_between_a_framework_and_its_executor() {
    let cluster = Fixture::start().await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    let kind = Some(v1::task_spec::Kind::Executor(v1::Executor {}));
    framework.launch(vec![v1::TaskSpec { kind, ..task("e") }]).await;
    agent.assignment().await;
    agent.report("e", 1, v1::TaskState::Running).await;
    framework.update().await;

    let message = |text: &str| v1::ExecutorMessage { executor_id: "e".into(), data: text.into() };
    framework.send(Call::Message(message("down")));
    assert_eq!(agent.next().await, Order::Message(message("down")));
    agent.send(Report::Message(message("up")));
    assert_eq!(framework.news().await, Event::Message(message("up")));
}

#[tokio::test]
async fn usage_is_asked_of_the_named_agent_and_an_answer_of_another_kind_is_an_error() {
    let cluster = Fixture::start().await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let ask = |id: &str| {
        let (mut operator, request) =
            (cluster.operator(), v1::ReadUsageRequest { agent_id: id.into() });
        tokio::spawn(
            async move { soon(operator.read_usage(request)).await.map(|it| it.into_inner()) },
        )
    };
    assert_eq!(ask("b").await.unwrap().unwrap_err().code(), Code::NotFound);

    let usage = v1::ReadUsageResponse { time_unix_micros: 7, tasks: Vec::new() };
    for (response, expected) in [
        (Response::ReadUsage(usage.clone()), Ok(usage)),
        (Response::ReadFile(Default::default()), Err(Code::Internal)),
    ] {
        let asked = ask("a");
        let Order::Request(request) = agent.next().await else { panic!("expected a request") };
        assert!(matches!(request.request, Some(Request::ReadUsage(_))));
        agent.send(Report::Response(v1::RelayedResponse {
            id: request.id,
            response: Some(response),
        }));
        assert_eq!(asked.await.unwrap().map_err(|status| status.code()), expected);
    }
}
