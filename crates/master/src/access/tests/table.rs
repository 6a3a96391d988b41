//! Every RPC and route against every kind of credential.

use allot_proto::v1::TokenKind;
use base64::prelude::{BASE64_STANDARD, Engine};
use tonic::Code;

use super::{Site, methods};

/// Who gets in: `*` anyone, or `A`dmin, `R`ead-only, `F`ramework, a`G`ent, `D`iscovery and `P`eer.
const TABLE: &str = "
    /health *  /grpc.health.v1.Health/Check *  /grpc.health.v1.Health/Watch *  /metrics AR
    /grpc.reflection.v1.ServerReflection/ServerReflectionInfo ARFG
    /grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo ARFG
    /allot.store.Replication/Greet P  /allot.store.Replication/Append P
    /allot.store.Replication/Elect P  /allot.store.Replication/Install P
    /allot.store.Replication/CopyArchive P
    /allot.store.Replication/ListContent P  /allot.store.Replication/CopyContent P
    /allot.store.Replication/HoldContent P  /allot.store.Replication/RemoveContent P
    Content/CheckContent AF  Content/WriteContent AF  Content/ReadContent G
    History/ListHistory ARF  History/SummarizeHistory ARF  History/GetUsage ARF
    History/ListRuns ARF
    AgentLink/Session G  Scheduler/Session AF
    Access/GetIdentity ARFG  Access/CreateToken A  Access/ListTokens A  Access/EndToken A
    Access/JoinAgent G  Access/ListAgentCredentials A
    Access/ShutOutAgents A  Access/ShutOutPrincipal A
    Masters/FindLeader ARFGD  Masters/ListMasters ARF
    Secrets/SetSecret AF  Secrets/ListSecrets AF  Secrets/RemoveSecret AF  Secrets/CheckSecrets AF
    Volumes/ListVolumes ARF  Volumes/CreateVolume AF  Volumes/ResizeVolume AF
    Volumes/RemoveVolume AF
    Masters/AddMaster A  Masters/RemoveMaster A  Masters/SaveBackup A
    Operator/GetStatus ARF  Operator/ListAgents ARF  Operator/ListFrameworks ARF
    Operator/ListOffers ARF  Operator/ListTasks ARF  Operator/GetTask ARF  Operator/ListRoles ARF
    Operator/ReadUsage ARF  Operator/CountRoom ARF  Operator/Explain ARF  Operator/ReadOutput ARF
    Images/ResolveImage AF  Images/ListPulls ARF
    Operator/WatchEvents ARF  Operator/WatchAgents ARF
    Interactive/Exec AF  Interactive/WriteInput AF  Interactive/Control AF
    Operator/ReadFile AF  Operator/KillTask AF  Operator/TeardownFramework AF
    Operator/SetRole A  Operator/RemoveRole A  Operator/Reserve A  Operator/Unreserve A
    Operator/SetRevocation A  Operator/SetMaintenance A";

fn table() -> Vec<(String, &'static str)> {
    let words: Vec<_> = TABLE.split_whitespace().collect();
    let path =
        |name: &str| if name.starts_with('/') { name.into() } else { format!("/allot.v1.{name}") };
    words.chunks(2).map(|row| (path(row[0]), row[1])).collect()
}

#[tokio::test]
async fn each_path_admits_the_kinds_in_the_table_and_nothing_else() {
    let (site, table) = (Site::secured().await, table());
    for (path, _) in methods() {
        assert!(table.iter().any(|row| row.0 == path), "{path} needs a rule, and a row here");
    }
    let [expired, revoked] =
        [site.token("x", TokenKind::Admin).await, site.token("y", TokenKind::Admin).await];
    site.end(&expired, Some(0)).await.unwrap();
    site.end(&revoked, None).await.unwrap();
    let stranger = allot_proto::Token::generate().reveal();
    let wrong_secret = format!("{}{}", &site.admin[..19], &stranger[19..]);
    let connection_limits = [
        ('A', site.admin.clone()),
        ('R', site.token("r", TokenKind::ReadOnly).await),
        ('F', site.token("f", TokenKind::Framework).await),
        ('G', site.token("g", TokenKind::Agent).await),
        ('D', site.token("d", TokenKind::Discovery).await),
        ('P', site.peer.clone()),
    ];
    let invalid = [expired, revoked, stranger, wrong_secret, "nonsense".into()].map(|it| ('-', it));
    for (path, allowed) in table {
        let code = site.code(&path, &[]).await;
        assert_eq!(code == Code::Unauthenticated, allowed != "*", "{path} with no token");
        for (kind, token) in connection_limits.iter().chain(&invalid) {
            let code = site.code(&path, &[("authorization", &format!("Bearer {token}"))]).await;
            let refusal = Some(code)
                .filter(|it| matches!(it, Code::Unauthenticated | Code::PermissionDenied));
            let wanted = match kind {
                _ if allowed == "*" || allowed.contains(*kind) => None,
                '-' | 'P' => Some(Code::Unauthenticated),
                _ => Some(Code::PermissionDenied),
            };
            assert_eq!(refusal, wanted, "{path} with {kind}");
            // A single master has no replication. Whatever else has a rule must exist.
            assert!(code != Code::Unimplemented || path.contains("Replication"), "{path}");
        }
    }
}

#[tokio::test]
async fn a_token_may_be_the_password_of_http_basic_and_only_its_hash_is_stored() {
    let site = Site::secured().await;
    let token = site.token("prometheus", TokenKind::ReadOnly).await;
    let basic = format!("basic {}", BASE64_STANDARD.encode(format!("anyone:{token}")));
    assert_eq!(site.code("/metrics", &[("authorization", &basic)]).await, Code::Ok);

    let stored: Vec<u8> = site.store.entries().unwrap().into_iter().flat_map(|it| it.1).collect();
    let holds = |part: &[u8]| stored.windows(part.len()).any(|it| it == part);
    let secret = token.split('.').nth(2).unwrap();
    assert!(holds(&token.parse::<allot_proto::Token>().unwrap().hash()));
    assert!(!holds(secret.as_bytes()) && !holds(&hex::decode(secret).unwrap()));
}

#[tokio::test]
async fn without_credentials_no_web_page_gets_in_and_no_token_is_made() {
    let site = Site::new(false, |_| {}).await;
    for path in ["/metrics", "/health", "/allot.v1.Operator/GetStatus"] {
        for (host, origin, wanted) in [
            ("localhost:5050", None, Code::Ok),
            ("[::1]:5050", Some("http://[::1]:5050"), Code::Ok),
            ("127.0.0.1:5050", Some("http://evil.example"), Code::PermissionDenied),
            ("127.0.0.1:5050", Some("http://127.0.0.1:8080"), Code::PermissionDenied),
            ("127.0.0.1:5050", Some("null"), Code::PermissionDenied),
            ("rebound.example:5050", None, Code::PermissionDenied),
            ("localhost.example", Some("http://localhost.example"), Code::PermissionDenied),
        ] {
            let headers: Vec<_> =
                [("host", host)].into_iter().chain(origin.map(|it| ("origin", it))).collect();
            assert_eq!(site.code(path, &headers).await, wanted, "{path} {headers:?}");
        }
    }
    assert_eq!(site.code("/allot.v1.Access/CreateToken", &[]).await, Code::FailedPrecondition);
}
