//! What the masters do with content: whose it is, how long it stays, and what it survives.

use std::fs;
use std::path::Path;

use allot_proto::v1::content_client::ContentClient;
use allot_proto::v1::{ReadContentRequest, WriteContentRequest};
use allot_sdk::{Content, Credentials, ErrorCode, Event, Framework, Operator, Reason, Task};
use allot_tests::{Cluster, Daemon, Group, Secured, Site, wait_until, within_deadline};
use tonic::Code;

use super::{SIZE, fetches, files_in, put};
use crate::backup::restore;
use crate::group::{ALL, QUICK, others};

/// Each item as `OWNER/SHA256-SIZE`.
fn stored(master: &Daemon) -> Vec<String> {
    let mut items = files_in(&master.data_dir().join("state/content"));
    items.retain(|item| !item.starts_with("+drafts/"));
    items
}

/// Writes a cron job that next runs in months, and that succeeds only if it has its file.
fn rare_job(site: &Site, name: &str) -> String {
    put(&site.scratch().join(name), name.repeat(SIZE / name.len()));
    let text = format!(
        "name = '{name}'\nkind = 'cron'\nschedule = '@yearly'\nfiles = ['{name}']\n\
         command = 'grep -q {name} {name}'"
    );
    put(&site.scratch().join(format!("{name}.toml")), text);
    format!("{name}.toml")
}

#[test]
fn content_outlives_its_leader_and_reaches_lagging_and_new_members() {
    let mut group = Group::start(&QUICK);
    let leader = group.leader_among(&ALL);
    let [lagging, _] = others(leader);
    group.masters[lagging].daemon.kill();
    group.allot(["job", "run", &rare_job(&group, "rare")]).success();
    let items = stored(&group.masters[leader].daemon);
    assert_eq!(items.len(), 1);

    group.masters[leader].daemon.kill();
    group.restart_master(lagging);
    group.add_agent(&[]);
    group.allot(["job", "restart", "--wait", "rare"]).success();

    group.restart_master(leader);
    group.wait_for_members(&ALL);
    let newcomer = group.start_newcomer(&QUICK);
    group.allot(["masters", "add", &group.masters[newcomer].address]).success();
    let has_all = |index: usize| stored(&group.masters[index].daemon) == items;
    wait_until("every member has the content", || (0..4).all(has_all));
}

#[test]
fn content_expires_unless_a_job_or_a_waiting_run_needs_it() {
    let mut cluster = Cluster::start();
    let gate = cluster.scratch().join("gate");
    let script = r#"until [ -e "$0" ]; do sleep 0.05; done"#;
    let blocker = ["run", "--cpus", "4", "--", "sh", "-c", script, gate.to_str().unwrap()];
    let _blocker = cluster.spawn(blocker);
    cluster.wait_until("the agent is full", || cluster.tasks_in("running").len() == 1);
    put(&cluster.scratch().join("data"), vec![b'a'; SIZE]);
    let waiting = cluster.spawn("run --name w --file data -- head -c3 data".split(' '));
    let is_connected = || cluster.list(["frameworks"]).iter().any(|it| it["name"] == "w");
    cluster.wait_until("the run waits", is_connected);
    cluster.allot(["job", "run", &rare_job(&cluster, "rare")]).success();
    let needed = stored(&cluster.master);
    cluster.allot(["job", "run", &rare_job(&cluster, "gone")]).success();
    cluster.allot(["job", "remove", "gone"]).success();
    assert_eq!((needed.len(), stored(&cluster.master).len()), (2, 3));

    cluster.master.flags.extend(["--keep-content".into(), "1s".into()]);
    cluster.restart_master();
    cluster.wait_until("the newest content expires", || stored(&cluster.master).len() < 3);
    assert_eq!(stored(&cluster.master), needed);
    fs::write(gate, "").unwrap();
    assert_eq!(waiting.wait().success().stdout, "aaa");
    cluster.allot(["job", "restart", "--wait", "rare"]).success();
}

#[test]
fn a_plan_uploads_nothing_and_a_restored_job_has_its_files() {
    let mut cluster = Cluster::with_master(&["--agent-timeout", "4s"]);
    cluster.add_agent(&[]);
    let job = rare_job(&cluster, "rare");
    cluster.allot(["job", "plan", &job]).success();
    assert!(stored(&cluster.master).is_empty());
    cluster.allot(["job", "run", &job]).success();
    assert!(cluster.allot(["job", "plan", &job]).success().stdout.contains("is unchanged"));

    cluster.allot(["backup", "save", "backup"]).success();
    restore(&mut cluster, Path::new("backup"));
    let is_back = || cluster.allot(["job", "status", "rare"]).code() == Some(0);
    cluster.wait_until("the job is back", is_back);
    cluster.allot(["job", "restart", "--wait", "rare"]).success();
}

async fn connect(cluster: &Secured, name: &str) -> (Operator, Framework) {
    let token = cluster.token(&format!("{name} --kind framework")).parse().unwrap();
    let credentials = Credentials::none().with_token(token);
    let operator = Operator::connect_with(&cluster.addresses[0], credentials.clone()).await;
    let builder = Framework::builder(name).credentials(credentials);
    (operator.unwrap(), builder.connect(&cluster.addresses[0]).await.unwrap())
}

/// Runs a task that reads the content, and gives its exit code and the reason for its end.
async fn read(framework: &mut Framework, content: &Content) -> (Option<i32>, Option<Reason>) {
    framework.submit(Task::command(["test", "-s", "data"]).file(content.file("data")));
    loop {
        let event = within_deadline("an event", framework.wait_for_event()).await.unwrap();
        if let Event::TaskEnded { status, .. } = event {
            return (status.exit_code, status.reason);
        }
    }
}

#[tokio::test]
async fn principals_share_no_content_and_each_has_its_own_quota() {
    let mut cluster = Secured::start(1);
    cluster.masters[0].flags.extend(["--content-quota".into(), "3MiB".into()]);
    cluster.restart_master(0);
    cluster.add_agent(&cluster.token("agents --kind agent"), &["--mix-principals"]);
    let [first, second] = ["a", "b"].map(|name| {
        put(&cluster.scratch().join(name), name.repeat(SIZE));
        Content::read(cluster.scratch().join(name)).unwrap()
    });
    let (alice, mut of_alice) = connect(&cluster, "alice").await;
    let (bob, mut of_bob) = connect(&cluster, "bob").await;

    alice.upload(&first).await.unwrap();
    assert_eq!(read(&mut of_alice, &first).await.0, Some(0));
    let refused = alice.upload(&second).await.unwrap_err();
    assert_eq!(refused.code(), ErrorCode::LimitExceeded);
    assert!(refused.to_string().contains("3MiB, the master's --content-quota"), "{refused}");

    // Both the master and the agent have these bytes, but not as Bob's.
    assert_eq!(read(&mut of_bob, &first).await.1, Some(Reason::FetchFailed));
    bob.upload(&first).await.unwrap();
    assert_eq!(read(&mut of_bob, &first).await.0, Some(0));
    assert_eq!(fetches(&cluster.agents[0]), 2);
    let items = ["alice", "bob"].map(|owner| format!("{owner}/{}-{SIZE}", first.id()));
    assert_eq!(stored(&cluster.masters[0]), items);
}

#[tokio::test]
async fn an_upload_is_verified_and_nobody_reads_content_without_a_task() {
    let cluster = Cluster::with_master(&[]);
    let path = cluster.scratch().join("data");
    put(&path, "abcdef");
    let content = Content::read(&path).unwrap();
    let mut client = ContentClient::connect(format!("http://{}", cluster.address())).await.unwrap();
    let id = Some(content.id().into());
    let mut write = async |offset, data: &str| {
        let content = id.clone();
        let part = WriteContentRequest { owner: String::new(), content, offset, data: data.into() };
        let answer = client.write_content(part).await.map_err(|status| status.code())?.into_inner();
        Ok::<_, Code>((answer.offset, answer.is_stored))
    };
    assert_eq!(write(0, "abcxyz").await, Err(Code::InvalidArgument));

    put(&path, "ABCDEF");
    let operator = Operator::connect(&cluster.address()).await.unwrap();
    let refused = operator.upload(&content).await.unwrap_err().to_string();
    assert!(refused.contains("data changed while it was being sent"), "{refused}");
    assert!(stored(&cluster.master).is_empty());

    for offset in [0, 0, 5] {
        assert_eq!(write(offset, "abc").await, Ok((3, false)));
    }
    assert_eq!(write(3, "def").await, Ok((6, true)));
    let request = ReadContentRequest { task_id: "t".into(), content: id, offset: 0 };
    let refused = client.read_content(request).await.map(drop).unwrap_err();
    assert_eq!(refused.code(), Code::PermissionDenied);
}
