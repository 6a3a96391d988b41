//! Who is behind a connection that shows no token: a user who is allowed, or a process of an
//! executor. The user alone proves no executor, since other principals' tasks may run as it too.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::Duration;

use allot_proto::{OpenSocket, UserIds};
use nix::unistd::geteuid;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::{Caller, Denial, Gateway, Proof};
use crate::host::procfs::{self, Stat};
use crate::host::users::Users;
use crate::runtime::cgroups::Group;
use crate::runtime::usage::Subject;

/// An executor with more open files than this must show its token.
const MOST_FILES: usize = 16_384;
/// An executor may call before the agent has heard of its start.
const START_PATIENCE: Duration = Duration::from_secs(5);
const START_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Callers {
    allowed: UserIds,
    task_uids: Vec<u32>,
    /// Searches of one executor take turns, so that a flood of them does not hold up the others.
    turns: [Mutex<()>; 64],
    hasher: RandomState,
}

impl Callers {
    pub fn new(allowed: UserIds, task_users: &Users) -> Self {
        let uids = task_users.iter().map(|user| user.credentials.as_ref().map(|it| it.uid));
        Self {
            allowed,
            task_uids: uids.map(|uid| uid.unwrap_or(geteuid().as_raw())).collect(),
            turns: std::array::from_fn(|_| Mutex::new(())),
            hasher: RandomState::new(),
        }
    }
}

impl Gateway {
    /// Why the user of this socket is not served without a token, if it is not.
    pub fn objection_to(&self, socket: Option<OpenSocket>) -> Option<String> {
        let Callers { allowed, task_uids, .. } = &self.0.callers;
        let tenants = if self.has_credentials() { &task_uids[..] } else { &[] };
        allowed.clone().and_own_except(tenants).objection("this agent", socket)
    }

    /// The live executor of these names, if one of its processes has this socket open.
    pub async fn owner_of(
        &self,
        socket: OpenSocket,
        framework: String,
        executor: String,
    ) -> Result<Caller, Denial> {
        let Callers { turns, hasher, .. } = &self.0.callers;
        let turn = &turns[hasher.hash_one((&framework, &executor)) as usize % turns.len()];
        let claim = Caller { framework, executor, proof: Proof::User(socket.uid) };
        let began = Instant::now();
        loop {
            let named = claim.clone();
            let subjects = self.visit(move |desk| desk.ledger.executors_fitting(&named)).await??;
            let is_starting = subjects.iter().any(|it| it.leader.is_none());
            let search = move || subjects.into_iter().find(|it| has_socket(it, socket.inode));
            let turn = turn.lock().await;
            if let Some(Subject { id, .. }) = self.off_loop(search).await? {
                return Ok(Caller { proof: Proof::Process(id), ..claim });
            }
            drop(turn);
            if !is_starting || began.elapsed() > START_PATIENCE {
                return Err(Denial::Impostor);
            }
            sleep(START_PAUSE).await;
        }
    }
}

fn has_socket(subject: &Subject, inode: u64) -> bool {
    let link = format!("socket:[{inode}]");
    let Some(leader) = subject.leader else { return false };
    any_has_open([leader], &link)
        || match &subject.cgroups {
            Some(layout) => {
                let group = Group::of(layout.clone().into(), subject.id.as_str());
                any_has_open(group.processes(), &link)
            }
            None => any_has_open(family(leader), &link),
        }
}

fn any_has_open(pids: impl IntoIterator<Item = i32>, link: &str) -> bool {
    let lists = pids.into_iter().filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
    let mut files = lists.flatten().take(MOST_FILES).flatten();
    files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it == Path::new(link)))
}

/// The leader's process group, and all their descendants.
fn family(leader: i32) -> BTreeSet<i32> {
    let (mut children, mut next) = (HashMap::<i32, Vec<i32>>::new(), vec![leader]);
    for Stat { pid, parent, group, .. } in procfs::all() {
        children.entry(parent).or_default().push(pid);
        next.extend((group == leader).then_some(pid));
    }
    let mut family = BTreeSet::new();
    while let Some(pid) = next.pop() {
        family.insert(pid);
        next.extend(children.remove(&pid).unwrap_or_default());
    }
    family
}
