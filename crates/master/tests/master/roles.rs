//! Roles, reservations and explanations over gRPC, and across a restart.

use allot_proto::v1::{self, cause::Kind};
use tonic::Code;

use crate::clients::{Agent, Framework, cpus, registration};
use crate::fixture::{Fixture, soon, until};

fn weight(role: &str, weight_millis: u64) -> v1::SetRoleRequest {
    v1::SetRoleRequest {
        role: role.into(),
        weight_millis: Some(weight_millis),
        ..Default::default()
    }
}

fn reserve(role: &str, count: u64) -> v1::ReserveRequest {
    v1::ReserveRequest { agent: "a".into(), role: role.into(), resources: cpus(count) }
}

/// Every role, read one to a page.
async fn roles(cluster: &Fixture) -> Vec<v1::RoleView> {
    let (mut roles, mut token) = (Vec::new(), String::new());
    for _ in 0..100 {
        let request = v1::ListRolesRequest { page: Some(v1::Page { size: 1, token }) };
        let page = soon(cluster.operator().list_roles(request)).await.unwrap().into_inner();
        roles.extend(page.roles);
        token = page.next_page_token;
        if token.is_empty() {
            return roles;
        }
    }
    panic!("the listing does not end");
}

#[tokio::test]
async fn roles_and_reservations_survive_a_restart_and_so_does_their_removal() {
    let cluster = Fixture::start().await;
    let _agent = Agent::register(&cluster.channel, registration("a", 4)).await;
    let mut operator = cluster.operator();
    let limit = Some(v1::Limit { amounts: [("cpus".into(), 3000), ("gpus".into(), 0)].into() });
    let (guarantee, revocable) = (cpus(1), Some(false));
    let request = v1::SetRoleRequest { guarantee, limit, revocable, ..weight("eng", 2500) };
    let set = soon(operator.set_role(request.clone())).await.unwrap().into_inner().settings;
    let v1::SetRoleRequest { guarantee, limit, .. } = request;
    assert_eq!(
        set,
        Some(v1::RoleSettings { weight_millis: 2500, guarantee, limit, revocable: false })
    );
    soon(operator.reserve(reserve("eng/web", 2))).await.unwrap();

    let cluster = cluster.stop().await.start().await;
    let [eng, web] = roles(&cluster).await.try_into().unwrap();
    assert_eq!((eng.name.as_str(), eng.settings), ("eng", set));
    let [reservation] = web.reservations.try_into().unwrap();
    assert_eq!((&*reservation.role, &*reservation.hostname), ("eng/web", "a"));
    assert_eq!((reservation.resources, reservation.dynamic), (cpus(2), true));

    let mut operator = cluster.operator();
    soon(operator.remove_role(v1::RemoveRoleRequest { role: "eng".into() })).await.unwrap();
    let request = v1::UnreserveRequest { agent: "a".into(), role: "eng/web".into() };
    assert_eq!(soon(operator.unreserve(request)).await.unwrap().into_inner().agent_id, "a");
    let cluster = cluster.stop().await.start().await;
    assert_eq!(roles(&cluster).await, []);
}

#[tokio::test]
async fn a_change_to_a_role_is_answered_only_once_it_is_durable() {
    let cluster = Fixture::start().await;
    cluster.disk.set(|disk| disk.stalled = true);
    let mut operator = cluster.operator();
    let call = tokio::spawn(async move { operator.set_role(weight("eng", 2000)).await });
    until(async || roles(&cluster).await.len() == 1).await;
    let (backlog, was_answered) = (cluster.status().await.uncommitted_changes, call.is_finished());
    cluster.disk.set(|disk| disk.stalled = false);
    assert_eq!((backlog, was_answered), (2, false), "the role, and its event");
    soon(call).await.unwrap().unwrap();
}

#[tokio::test]
async fn bad_settings_and_reservations_are_refused_and_leave_nothing() {
    let cluster = Fixture::start().await;
    let _agent = Agent::register(&cluster.channel, registration("a", 4)).await;
    let mut operator = cluster.operator();
    for request in [weight("eng", 0), weight("eng", u64::MAX), weight("", 1), weight("a//b", 1)] {
        let error = soon(operator.set_role(request)).await.unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument, "{error}");
    }
    for (request, code) in [
        (reserve("eng", 0), Code::InvalidArgument),
        (reserve("eng", 5), Code::InvalidArgument),
        (reserve("/", 1), Code::InvalidArgument),
        (v1::ReserveRequest { agent: "b".into(), ..reserve("eng", 1) }, Code::NotFound),
    ] {
        assert_eq!(soon(operator.reserve(request)).await.unwrap_err().code(), code);
    }
    let unknown = operator.remove_role(v1::RemoveRoleRequest { role: "eng".into() });
    assert_eq!(soon(unknown).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(roles(&cluster).await, []);
}

#[tokio::test]
async fn explain_names_a_reservation_and_the_offer_comes_when_it_goes() {
    let cluster = Fixture::start().await;
    let _agent = Agent::register(&cluster.channel, registration("a", 1)).await;
    let mut operator = cluster.operator();
    soon(operator.reserve(reserve("db", 1))).await.unwrap();
    let mut framework = Framework::subscribe(&cluster.channel, "f").await;
    framework.declare(1);
    until(async || cluster.status().await.waiting_tasks == 1).await;

    let found = soon(operator.explain(v1::ExplainRequest { framework: "f".into() })).await;
    let [demand] = found.unwrap().into_inner().demands.try_into().unwrap();
    assert_eq!((demand.place_in_line, demand.line_length), (1, 1));
    let [cause] = demand.causes.try_into().unwrap();
    assert_eq!((cause.kind(), cause.agents), (Kind::Reserved, 1));
    assert!(cause.detail.contains("db") && cause.shortfall > 0, "{cause:?}");

    let request = v1::UnreserveRequest { agent: "a".into(), role: "db".into() };
    soon(operator.unreserve(request)).await.unwrap();
    assert_eq!(framework.offer().await.resources, cpus(1));
}
