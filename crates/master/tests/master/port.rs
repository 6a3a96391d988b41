//! The port: where it may be, and what it serves besides Allot's own API.

use allot_master::{Error, Master};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::fixture::{Fixture, config, soon};

async fn http(cluster: &Fixture, path: &str, headers: &str) -> String {
    let mut stream = tokio::net::TcpStream::connect(cluster.master.address()).await.unwrap();
    let request =
        format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    soon(stream.read_to_string(&mut response)).await.unwrap();
    response
}

#[tokio::test]
async fn http_has_health_and_metrics_and_nothing_else() {
    let cluster = Fixture::start().await;
    let health = http(&cluster, "/health", "").await;
    assert!(health.starts_with("HTTP/1.1 200") && health.ends_with("ok\n"), "{health}");
    let metrics = http(&cluster, "/metrics", "").await;
    assert!(metrics.contains("content-type: text/plain; version=0.0.4"), "{metrics}");
    let unknown = http(&cluster, "/nothing", "").await;
    assert!(unknown.starts_with("HTTP/1.1 404"), "{unknown}");
    let grpc = http(&cluster, "/allot.v9.Next/Call", "Content-Type: application/grpc\r\n").await;
    assert!(grpc.contains("grpc-status: 12"), "{grpc}");
}

#[tokio::test]
async fn grpc_health_is_serving_and_a_watcher_does_not_hold_up_a_shutdown() {
    let cluster = Fixture::start().await;
    let mut client = HealthClient::new(cluster.channel.clone());
    for service in ["", "allot.v1.Scheduler", "allot.v1.AgentLink", "allot.v1.Operator"] {
        let response = client.check(HealthCheckRequest { service: service.into() }).await;
        assert_eq!(response.unwrap().get_ref().status(), ServingStatus::Serving);
    }
    let _watch = client.watch(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(cluster.stop().await.start().await.status().await.epoch, 2);
}

#[tokio::test]
async fn both_versions_of_reflection_list_the_services() {
    let cluster = Fixture::start().await;
    macro_rules! services {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::{
                ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
                server_reflection_request::MessageRequest,
                server_reflection_response::MessageResponse,
            };
            let message_request = Some(MessageRequest::ListServices(String::new()));
            let request = ServerReflectionRequest { host: String::new(), message_request };
            let mut client = ServerReflectionClient::new(cluster.channel.clone());
            let responses = client.server_reflection_info(tokio_stream::once(request)).await;
            let response = soon(responses.unwrap().get_mut().message()).await.unwrap().unwrap();
            let Some(MessageResponse::ListServicesResponse(list)) = response.message_response
            else {
                panic!("expected a list of services");
            };
            list.service.into_iter().map(|service| service.name).collect::<Vec<_>>()
        }};
    }
    for names in [services!(v1), services!(v1alpha)] {
        for wanted in ["allot.v1.Scheduler", "allot.v1.Operator", "grpc.health.v1.Health"] {
            assert!(names.iter().any(|name| name == wanted), "{names:?}");
        }
    }
}

#[tokio::test]
async fn an_address_other_than_loopback_is_refused_before_anything_is_opened() {
    // The data directory cannot be made, so even without the guard no address would be bound.
    let file = tempfile::NamedTempFile::new().unwrap();
    for address in ["0.0.0.0:0", "[::]:0", "192.0.2.1:0"] {
        let mut config = config(file.path());
        config.listen = address.parse().unwrap();
        let error = Master::start(config.clone()).await.unwrap_err();
        assert!(matches!(error, Error::NotLoopback(_)), "{error}");
        assert!(error.to_string().contains("--insecure"));
        config.insecure = true;
        assert!(matches!(Master::start(config).await, Err(Error::Store(_))));
    }
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let (cluster, dir) = (Fixture::start().await, tempfile::tempdir().unwrap());
    let mut config = config(dir.path());
    config.listen = cluster.master.address();
    let error = Master::start(config).await.unwrap_err().to_string();
    assert!(
        error.starts_with(&format!("cannot listen on {}", cluster.master.address())),
        "{error}"
    );
}
