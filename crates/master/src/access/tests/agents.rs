//! What an agent's own credential opens, and agents that still show a join token.

use allot_proto::agent_id_of;
use allot_proto::v1::agent_link_client::AgentLinkClient;
use allot_proto::v1::{self, TokenKind, agent_report::Report};
use tokio_stream::StreamExt;
use tonic::{Code, Status, Streaming};

use super::{Site, id_of, soon, with};

/// Each agent's key is its hostname.
async fn join(site: &Site, token: &str, name: &str) -> Result<String, Status> {
    let request =
        v1::JoinAgentRequest { key: name.into(), hostname: name.into(), ..Default::default() };
    Ok(site.access().join_agent(with(token, request)).await?.into_inner().credential)
}

async fn register(
    site: &Site,
    token: &str,
    name: &str,
) -> Result<Streaming<v1::AgentOrder>, Status> {
    let info = v1::AgentInfo {
        id: agent_id_of(name.as_bytes()),
        hostname: name.into(),
        resources: Some(v1::Resources { cpu_millis: 1000, ..Default::default() }),
        isolation: v1::Isolation::None.into(),
        ..Default::default()
    };
    let register = v1::Register {
        key: name.into(),
        info: Some(info),
        instance_id: "one".into(),
        ..Default::default()
    };
    let report = v1::AgentReport { report: Some(Report::Register(register)) };
    let reports = tokio_stream::once(report).chain(tokio_stream::pending());
    let mut client = AgentLinkClient::new(site.routes.clone());
    let mut orders = client.session(with(token, reports)).await?.into_inner();
    soon(orders.message()).await.map(|_| orders)
}

async fn shut_out(site: &Site, name: &str) -> v1::ShutOutAgentsResponse {
    let request = v1::ShutOutAgentsRequest { agents: vec![name.into()], ..Default::default() };
    site.access().shut_out_agents(with(&site.admin, request)).await.unwrap().into_inner()
}

#[tokio::test]
async fn a_credential_serves_one_agent_and_adds_no_other() {
    let site = Site::secured().await;
    let token = site.token("agents", TokenKind::Agent).await;
    let own = join(&site, &token, "n1").await.unwrap();
    assert_eq!(join(&site, &token, "n1").await.unwrap(), own);
    assert_ne!(join(&site, &token, "n2").await.unwrap(), own);
    site.end(&token, None).await.unwrap();

    for other in ["n2", "n3"] {
        assert_eq!(join(&site, &own, other).await.unwrap_err().code(), Code::PermissionDenied);
        let refusal = register(&site, &own, other).await.unwrap_err();
        assert!(refusal.message().contains("belongs to another agent"), "{refusal}");
    }
    assert_eq!(join(&site, &token, "n3").await.unwrap_err().code(), Code::Unauthenticated);
    let orders = register(&site, &own, "n1").await.unwrap();

    shut_out(&site, "n1").await;
    soon(orders.filter_map(Result::err).next()).await.unwrap();
    assert_eq!(register(&site, &own, "n1").await.unwrap_err().code(), Code::Unauthenticated);
    let newer = site.token("agents", TokenKind::Agent).await;
    for token in [&own, &newer] {
        assert!(join(&site, token, "n1").await.unwrap_err().message().contains("as gone"));
    }
}

#[tokio::test]
async fn a_join_token_is_not_revoked_under_agents_that_have_nothing_else() {
    let site = Site::secured().await;
    let token = site.token("agents", TokenKind::Agent).await;
    let _sessions = (
        register(&site, &token, "old1").await.unwrap(),
        register(&site, &token, "old2").await.unwrap(),
    );

    let done = shut_out(&site, "old1").await;
    assert_eq!((done.agents_needing_join_token, done.valid_token_ids), (1, vec![id_of(&token)]));
    assert!(register(&site, &token, "old1").await.unwrap_err().message().contains("as gone"));

    join(&site, &token, "old2").await.unwrap();
    let done = shut_out(&site, "old1").await;
    assert_eq!((done.agents_needing_join_token, done.revoked_token_ids), (0, vec![id_of(&token)]));
}

#[tokio::test]
async fn an_agent_of_another_cluster_gets_no_credential() {
    let site = Site::secured().await;
    let token = site.token("agents", TokenKind::Agent).await;
    let request =
        v1::JoinAgentRequest { key: vec![1], hostname: "n1".into(), cluster_id: "other".into() };
    let refusal = site.access().join_agent(with(&token, request)).await.unwrap_err();
    assert!(refusal.message().contains("belongs to cluster other"), "{refusal}");
}
