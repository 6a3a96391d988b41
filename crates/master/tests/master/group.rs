//! Groups of masters in this process, with a log so short that catching up takes a snapshot.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use allot_master::{Config, Master};
use allot_proto::v1::masters_client::MastersClient;
use allot_proto::v1::operator_client::OperatorClient;
use allot_proto::v1::{self, MasterState};
use allot_proto::{LEADER_KEY, MASTERS_KEY};
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use crate::fixture::{soon, until};

struct Member {
    config: Config,
    master: Option<Master>,
    dir: TempDir,
}

impl Member {
    fn address(&self) -> String {
        self.config.listen.to_string()
    }

    fn channel(&self) -> Channel {
        Endpoint::try_from(format!("http://{}", self.address())).unwrap().connect_lazy()
    }

    async fn start(&mut self) {
        self.master = Some(Master::start(self.config.clone()).await.unwrap());
    }

    async fn stop(&mut self) {
        soon(self.master.take().unwrap().shutdown()).await;
    }

    fn wipe(&mut self) {
        self.dir = tempfile::tempdir().unwrap();
        self.config.data_dir = self.dir.path().into();
    }

    async fn list(&self) -> Vec<v1::MasterView> {
        let list = MastersClient::new(self.channel()).list_masters(v1::ListMastersRequest {}).await;
        list.unwrap().into_inner().masters
    }
}

/// Loopback is a whole network, so these addresses are nobody else's.
fn members(count: u8) -> Vec<Member> {
    let [.., high, low] = fastrand::u16(256..).to_be_bytes();
    let member = |number: u8| {
        let free = TcpListener::bind(SocketAddr::from(([127, high, low, number], 0))).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let mut config = Config::new(dir.path());
        config.listen = free.local_addr().unwrap();
        (config.election_timeout, config.checkpoint_entries) = (Duration::from_millis(500), 8);
        Member { config, master: None, dir }
    };
    let mut members: Vec<_> = (1..=count).map(member).collect();
    let peers: Vec<_> = members.iter().take(3).map(Member::address).collect();
    members.iter_mut().for_each(|it| it.config.peers.clone_from(&peers));
    members
}

async fn group(count: u8) -> Vec<Member> {
    let mut members = members(count);
    for member in &mut members {
        member.start().await;
    }
    members
}

/// Asks each running member in turn until one serves, as a client does.
async fn served<T>(
    members: &[Member],
    call: impl AsyncFn(Channel) -> Result<T, Status>,
) -> Result<T, Status> {
    soon(async {
        for member in members.iter().filter(|it| it.master.is_some()).cycle() {
            match call(member.channel()).await {
                Err(status) if status.code() == Code::Unavailable => {}
                answer => return answer,
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        unreachable!("no member runs")
    })
    .await
}

async fn add_roles(members: &[Member], numbers: std::ops::Range<usize>) {
    for number in numbers {
        let request = v1::SetRoleRequest {
            role: format!("r{number}"),
            revocable: Some(false),
            ..Default::default()
        };
        served(members, async |it| OperatorClient::new(it).set_role(request.clone()).await)
            .await
            .unwrap();
    }
}

async fn roles(members: &[Member]) -> usize {
    let list = async |it| OperatorClient::new(it).list_roles(v1::ListRolesRequest::default()).await;
    served(members, list).await.unwrap().into_inner().roles.len()
}

async fn status(members: &[Member]) -> v1::ClusterStatus {
    let get = async |it| OperatorClient::new(it).get_status(v1::GetStatusRequest {}).await;
    served(members, get).await.unwrap().into_inner()
}

async fn change(members: &[Member], adds: bool, address: String) -> Result<(), Status> {
    let change = async |channel| {
        let (mut client, address) = (MastersClient::new(channel), address.clone());
        match adds {
            true => client.add_master(v1::AddMasterRequest { address }).await.map(drop),
            false => client.remove_master(v1::RemoveMasterRequest { address }).await.map(drop),
        }
    };
    served(members, change).await
}

async fn until_level(member: &Member, count: usize) {
    until(async || {
        let list = member.list().await;
        list.len() == count && list.iter().all(|it| it.lag == Some(0) && it.problem.is_empty())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_follower_names_the_leader_and_each_new_leader_has_everything_under_a_higher_epoch() {
    let mut members = group(3).await;
    let first = status(&members).await;
    let mut epoch = first.epoch;
    for round in 0..3 {
        add_roles(&members, 20 * round..20 * (round + 1)).await;
        until_level(&members[0], 3).await;
        let leader = status(&members).await.leader;
        let at = members.iter().position(|it| it.address() == leader).unwrap();
        let mut follower = OperatorClient::new(members[(at + 1) % 3].channel());
        until(async || {
            let Err(refusal) = follower.get_status(v1::GetStatusRequest {}).await else {
                return true;
            };
            let value = |key| refusal.metadata().get(key).unwrap().to_str().unwrap();
            assert_eq!(value(MASTERS_KEY).split(',').count(), 3);
            members.iter().any(|it| it.address() == value(LEADER_KEY))
        })
        .await;
        members[at].stop().await;
        let now = status(&members).await;
        assert!(now.epoch > epoch && now.cluster_id == first.cluster_id, "{now:?}");
        assert_eq!(roles(&members).await, 20 * (round + 1));
        epoch = now.epoch;
        members[at].start().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_member_that_lags_behind_the_compacted_log_catches_up_and_can_carry_the_cluster_alone() {
    let mut members = group(3).await;
    add_roles(&members, 0..10).await;
    until_level(&members[0], 3).await;
    members[2].stop().await;
    let remove = async |it| {
        OperatorClient::new(it).remove_role(v1::RemoveRoleRequest { role: "r0".into() }).await
    };
    served(&members, remove).await.unwrap();
    add_roles(&members, 10..50).await;

    let refusal = change(&members, false, members[0].address()).await.unwrap_err();
    assert!(refusal.message().contains("no majority"), "{refusal}");
    members[2].start().await;
    add_roles(&members, 50..60).await;
    for (gone, left) in [(0, 3), (1, 2)] {
        until_level(&members[2], left).await;
        change(&members, false, members[gone].address()).await.unwrap();
        members[gone].stop().await;
    }
    assert_eq!(roles(&members).await, 59);
    members[2].stop().await;
    members[2].config.peers.clear();
    members[2].start().await;
    assert_eq!(roles(&members).await, 59);
    let refusal = change(&members, false, members[2].address()).await.unwrap_err();
    assert!(refusal.message().contains("only member"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_member_that_lost_its_disk_is_kept_out_until_it_is_removed_and_added() {
    let mut members = group(3).await;
    add_roles(&members, 0..20).await;
    until_level(&members[0], 3).await;
    members[1].stop().await;
    members[1].wipe();
    members[1].start().await;
    add_roles(&members, 20..30).await;
    assert_eq!(members[0].list().await[1].state(), MasterState::Replaced);

    let address = members[1].address();
    let refusal = change(&members, true, address.clone()).await.unwrap_err();
    assert!(refusal.message().contains("'allot masters remove' it"), "{refusal}");
    change(&members, false, address.clone()).await.unwrap();
    change(&members, true, address.clone()).await.unwrap();
    change(&members, true, address).await.unwrap();
    members[0].stop().await;
    add_roles(&members, 30..31).await;
    assert_eq!(roles(&members).await, 31);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_single_master_grows_into_a_group_with_its_state() {
    let mut members = members(3);
    let peers = std::mem::take(&mut members[1].config.peers);
    members[1].start().await;
    add_roles(&members, 0..5).await;
    let before = status(&members).await;
    let refusal = change(&members, true, members[0].address()).await.unwrap_err();
    assert!(refusal.message().contains("restart it with --peers"), "{refusal}");
    members[1].stop().await;
    members[1].config.peers = peers;
    for member in &mut members {
        member.start().await;
    }
    status(&members).await;
    until_level(&members[1], 3).await;
    members[1].stop().await;
    assert_eq!((status(&members).await.cluster_id, roles(&members).await), (before.cluster_id, 5));
}
