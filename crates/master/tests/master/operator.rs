//! The operator's calls: pages, commands, and reads that are relayed to an agent.

use allot_proto::v1::{self, agent_order::Order, agent_report::Report, relayed_response::Response};
use tokio::task::JoinHandle;
use tonic::{Code, Status};

use crate::clients::{Agent, Framework, registration, task};
use crate::fixture::{Fixture, soon, until};

/// A cluster with the task `t` on its agent.
async fn with_a_task() -> (Fixture, Agent, Framework) {
    let cluster = Fixture::start().await;
    let mut agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    framework.launch(vec![task("t")]).await;
    agent.assignment().await;
    (cluster, agent, framework)
}

fn read(cluster: &Fixture, task: &str) -> JoinHandle<Result<v1::ReadOutputResponse, Status>> {
    let request = v1::ReadOutputRequest { task_id: task.into(), ..Default::default() };
    let mut operator = cluster.operator();
    tokio::spawn(async move { Ok(soon(operator.read_output(request)).await?.into_inner()) })
}

async fn relayed_id(agent: &mut Agent) -> u64 {
    let Order::Request(request) = agent.next().await else { panic!("expected a request") };
    request.id
}

fn answer(agent: &Agent, id: u64, response: Response) {
    agent.send(Report::Response(v1::RelayedResponse { id, response: Some(response) }));
}

fn output(text: &str) -> v1::ReadOutputResponse {
    let stdout = Some(v1::OutputChunk { offset: 0, data: text.into() });
    v1::ReadOutputResponse { stdout, ..Default::default() }
}

#[tokio::test]
async fn only_the_agent_that_was_asked_answers_a_read_and_in_any_order() {
    let (cluster, mut agent, _framework) = with_a_task().await;
    let mut other = Agent::register(&cluster.channel, registration("b", 1)).await;
    let first = read(&cluster, "t");
    let first_id = relayed_id(&mut agent).await;
    let second = read(&cluster, "t");
    let second_id = relayed_id(&mut agent).await;

    answer(&other, first_id, Response::ReadOutput(output("from the wrong agent")));
    other.heartbeat().await;
    let gone = v1::RelayedError { code: Code::NotFound.into(), message: "removed".into() };
    answer(&agent, second_id, Response::Error(gone));
    let error = second.await.unwrap().unwrap_err();
    assert_eq!((error.code(), error.message()), (Code::NotFound, "removed"));
    answer(&agent, first_id, Response::ReadOutput(output("hello")));
    assert_eq!(first.await.unwrap().unwrap(), output("hello"));
}

#[tokio::test]
async fn a_read_fails_when_there_is_nobody_to_answer() {
    let (cluster, mut agent, _framework) = with_a_task().await;
    let code = async |task| read(&cluster, task).await.unwrap().unwrap_err().code();
    assert_eq!(code("../t").await, Code::InvalidArgument);
    assert_eq!(code("unknown").await, Code::NotFound);

    let waiting = read(&cluster, "t");
    relayed_id(&mut agent).await;
    drop(agent);
    let error = waiting.await.unwrap().unwrap_err();
    assert!(error.message().contains("has disconnected"), "{error}");
    assert_eq!((error.code(), code("t").await), (Code::Unavailable, Code::Unavailable));
}

#[tokio::test]
async fn a_kill_returns_and_reaches_the_agent_only_once_it_is_durable() {
    let (cluster, mut agent, _framework) = with_a_task().await;
    let before = cluster.disk.batches();
    cluster.disk.set(|disk| disk.stalled = true);
    let (mut operator, request) = (cluster.operator(), v1::KillTaskRequest { task: "t".into() });
    let kill = tokio::spawn(async move { operator.kill_task(request).await });
    until(async || cluster.disk.batches() > before).await;
    agent.heartbeat().await;
    assert!(!kill.is_finished());

    cluster.disk.set(|disk| disk.stalled = false);
    assert_eq!(soon(kill).await.unwrap().unwrap().get_ref().task_id, "t");
    assert!(matches!(agent.next().await, Order::Kill(_)));
}

#[tokio::test]
async fn large_tasks_are_listed_in_pages_that_a_default_client_accepts() {
    let cluster = Fixture::start().await;
    let wide = cluster.stopped.endpoint().connect().await.unwrap();
    let _agent = Agent::register(&wide, registration("a", 100)).await;
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    let ids: Vec<_> = (100..200).map(|number| format!("t{number}")).collect();
    let large = |id: &String| {
        let mut spec = task(id);
        spec.command.as_mut().unwrap().argv.push("x".repeat(90 * 1024));
        spec
    };
    framework.launch(ids.iter().map(large).collect()).await;

    let (mut listed, mut token) = (Vec::new(), String::new());
    for _ in 0..ids.len() {
        let page = Some(v1::Page { size: 0, token });
        let request = v1::ListTasksRequest { page, ..Default::default() };
        let response = soon(cluster.operator().list_tasks(request)).await.unwrap().into_inner();
        listed.extend(response.tasks.into_iter().map(|task| task.id));
        token = response.next_page_token;
        if token.is_empty() {
            break;
        }
    }
    assert_eq!(listed, ids);
}
