//! Finds the leading master and connects to it. Agents and the SDK both connect through this.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allot_model::{Refusal, RefusalKind};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::Code;

use crate::channel::Untrusted;
use crate::leader::{KnownMasters, MAX_LEARNED, addresses_in, is_redirection};
use crate::v1::FindLeaderRequest;
use crate::v1::masters_client::MastersClient;
use crate::{Channel, Credentials, LEADER_KEY, MASTERS_KEY, Masters, Route};

/// The time allowed to connect and get the first answer. A single master gets longer, since there
/// is no other to try.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(3);
const SINGLE_MASTER_TIMEOUT: Duration = Duration::from_secs(10);
/// If a master has not answered in this time, the next one is asked in parallel.
const STAGGER: Duration = Duration::from_millis(250);
/// A member is pinged after this much silence. If it stays silent as long again, the connection is
/// closed.
const MEMBER_SILENCE: Duration = Duration::from_secs(2);
/// The list of members is refreshed at a random interval between this and twice this, because all
/// of them may be replaced while one connection lasts.
const REFRESH: Duration = Duration::from_secs(10);

/// Finds the leader among the masters that it was given and those that it learns of.
#[derive(Debug)]
pub struct Dialer {
    given: Masters,
    credentials: Mutex<Credentials>,
    known_masters: Mutex<KnownMasters>,
    members: watch::Sender<Vec<String>>,
}

/// A connection to a master that has said that it leads.
#[derive(Clone, Debug)]
pub struct Leader {
    address: String,
    channel: Channel,
    members: Vec<String>,
    /// The task that refreshes the list of members. It stops when the last clone is dropped.
    refresher: Option<Arc<JoinSet<()>>>,
}

/// Why no leader was found.
#[derive(Debug)]
pub enum FindLeaderError {
    /// No master answered.
    Unreachable {
        /// The error from the last master that was tried.
        cause: String,
    },
    /// Some master answered, so an election may be under way.
    NoLeader {
        /// What they said.
        cause: String,
        /// A connection to a master that answered. It is a member of the group if any member
        /// answered.
        responder: Channel,
    },
    /// Nothing that answered could be verified, or the credentials cannot be read.
    Untrusted {
        /// A complete error message.
        cause: String,
    },
    /// A master refused the token, or the lack of one, and none took it.
    Refused(Refusal),
}

/// Why one master gave no answer, from the least informative to the most.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Unreachable,
    Untrusted,
    Unauthenticated,
    Denied,
    /// This master accepted the token, so it outranks another's refusal.
    Busy,
}

type Greeting = Result<Answer, (Fault, String)>;

struct Answer {
    channel: Channel,
    leads: bool,
    named: Option<String>,
    members: Vec<String>,
}

impl Dialer {
    /// `remembered` is what [`members`](Self::members) held in an earlier run.
    pub fn new(given: Masters, credentials: Credentials, remembered: &[String]) -> Self {
        let known_masters = Mutex::new(KnownMasters::new(&given, remembered));
        let credentials = Mutex::new(credentials);
        Self { given, credentials, known_masters, members: watch::Sender::new(remembered.into()) }
    }

    fn known_masters(&self) -> MutexGuard<'_, KnownMasters> {
        self.known_masters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The addresses that it was given.
    pub fn given(&self) -> &Masters {
        &self.given
    }

    /// The credentials that it sends to masters.
    pub fn credentials(&self) -> Credentials {
        self.credentials.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Uses these for the connections that it makes from now on.
    pub fn set_credentials(&self, credentials: Credentials) {
        *self.credentials.lock().unwrap_or_else(PoisonError::into_inner) = credentials;
    }

    /// Whether there may be another master to turn to.
    pub fn is_group(&self) -> bool {
        self.known_masters().is_group()
    }

    /// The group's members, as reported by the leader that was last [adopted](Self::adopt).
    pub fn members(&self) -> watch::Receiver<Vec<String>> {
        self.members.subscribe()
    }

    /// Asks each master at most once, until one says that it leads.
    pub async fn dial(&self) -> Result<Leader, FindLeaderError> {
        self.dial_with(&self.credentials()).await
    }

    /// As [`dial`](Self::dial), with other credentials for this once.
    pub async fn dial_with(&self, credentials: &Credentials) -> Result<Leader, FindLeaderError> {
        let mut asked = Vec::new();
        let mut answers = JoinSet::new();
        let mut failures = Vec::new();
        let mut responder = None;
        let mut named = None;
        let most = self.given.addresses().len() + 2 * MAX_LEARNED;
        loop {
            let next = self.known_masters().order().into_iter().find(|it| !asked.contains(it));
            let next = next.filter(|_| asked.len() < most);
            if let Some(address) = next.clone() {
                asked.push(address.clone());
                let is_group = self.is_group();
                let credentials = credentials.clone();
                answers
                    .spawn(async move { (greet(&address, &credentials, is_group).await, address) });
            }
            let joined = tokio::select! {
                joined = answers.join_next() => joined,
                () = sleep(STAGGER), if next.is_some() => continue,
            };
            match joined {
                None => break,
                Some(Ok((Ok(Answer { leads: true, channel, members, .. }), address))) => {
                    return Ok(Leader { address, channel, members, refresher: None });
                }
                Some(Ok((Ok(answer), _))) => {
                    self.known_masters().learn(&answer.members, answer.named.as_ref());
                    named = answer.named.or(named);
                    if responder.is_none() || !answer.members.is_empty() {
                        responder = Some(answer.channel);
                    }
                }
                Some(Ok((Err(cause), address))) => failures.push((address, cause)),
                Some(Err(error)) => {
                    failures.push((String::new(), (Fault::Unreachable, error.to_string())))
                }
            }
        }
        // A follower may not know a token yet, so it is the leader's refusal that counts.
        let is_refusal = |(address, (fault, _)): &(String, (Fault, String))| {
            *fault > Fault::Untrusted && Some(address) == named.as_ref()
        };
        let Some(responder) = responder.filter(|_| !failures.iter().any(is_refusal)) else {
            let worst = failures.into_iter().map(|it| it.1).max_by(|a, b| a.0.cmp(&b.0));
            let (fault, cause) = worst.unwrap_or((Fault::Unreachable, String::new()));
            return Err(match fault {
                Fault::Unreachable => FindLeaderError::Unreachable { cause },
                Fault::Untrusted => FindLeaderError::Untrusted { cause },
                Fault::Unauthenticated => {
                    FindLeaderError::Refused(Refusal::new(RefusalKind::Unauthenticated, cause))
                }
                Fault::Denied => FindLeaderError::Refused(Refusal::new(RefusalKind::Denied, cause)),
                Fault::Busy => FindLeaderError::Refused(Refusal::new(RefusalKind::Busy, cause)),
            });
        };
        let cause = match failures.iter().find(|(address, _)| Some(address) == named.as_ref()) {
            Some((address, (_, cause))) => {
                format!("{address} is reported to be the leader, but: {cause}")
            }
            None => format!("{} of {} answer", asked.len() - failures.len(), asked.len()),
        };
        Err(FindLeaderError::NoLeader { cause, responder })
    }

    /// Takes the list of members from this leader, and keeps refreshing it for as long as `leader`
    /// is kept.
    pub fn adopt(self: &Arc<Self>, leader: &mut Leader) {
        self.set_members(&leader.address, leader.members.clone());
        if leader.members.is_empty() {
            return;
        }
        let dialer = self.clone();
        let address = leader.address.clone();
        let channel = leader.channel.clone();
        let mut refresher = JoinSet::new();
        refresher.spawn(async move {
            loop {
                sleep(REFRESH.mul_f64(1.0 + fastrand::f64())).await;
                match within(MEMBER_TIMEOUT, ask(channel.clone())).await {
                    Ok(answer) if answer.leads => dialer.set_members(&address, answer.members),
                    Ok(answer) => {
                        dialer.known_masters().learn(&answer.members, answer.named.as_ref())
                    }
                    Err(_) => {}
                }
            }
        });
        leader.refresher = Some(Arc::new(refresher));
    }

    fn set_members(&self, leader: &str, members: Vec<String>) {
        self.known_masters().set_members(leader, &members);
        self.members.send_if_modified(|old| std::mem::replace(old, members) != *old);
    }

    /// Moves this master to the end of the order in which masters are asked. A former leader may go
    /// on claiming to lead.
    pub fn pass_over(&self, leader: &Leader) {
        self.known_masters().pass_over(&leader.address);
    }
}

impl Leader {
    /// Its `host:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// For calls to it.
    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    /// Asks the master again whether it leads.
    pub async fn still_leads(&self) -> bool {
        within(MEMBER_TIMEOUT, ask(self.channel())).await.is_ok_and(|answer| answer.leads)
    }
}

async fn greet(address: &str, credentials: &Credentials, is_group: bool) -> Greeting {
    if !is_group {
        let answer = within(SINGLE_MASTER_TIMEOUT, async {
            ask(connect(address, credentials, false).await?).await
        });
        let answer = answer.await?;
        // Keep-alive pings can be set only when connecting. So if the master turns out to lead a
        // group, it is dialled again with the pings for a group.
        if !answer.leads || answer.members.is_empty() {
            return Ok(answer);
        }
    }
    within(MEMBER_TIMEOUT, async { ask(connect(address, credentials, true).await?).await }).await
}

async fn connect(
    address: &str,
    credentials: &Credentials,
    is_member: bool,
) -> Result<Channel, (Fault, String)> {
    let route =
        Route::new(address, credentials).map_err(|why| (Fault::Untrusted, why.to_string()))?;
    let route = if is_member { route.pinging(MEMBER_SILENCE) } else { route };
    route.connect().await.map_err(|error| classify(&error))
}

fn classify(error: &(dyn std::error::Error + 'static)) -> (Fault, String) {
    let is_untrusted =
        std::iter::successors(Some(error), |it| it.source()).any(|it| it.is::<Untrusted>());
    (if is_untrusted { Fault::Untrusted } else { Fault::Unreachable }, root_cause(error))
}

async fn ask(channel: Channel) -> Greeting {
    let answer = MastersClient::new(channel.clone()).find_leader(FindLeaderRequest {}).await;
    let (leads, metadata) = match &answer {
        Ok(response) => (true, response.metadata()),
        Err(status) if is_redirection(status) => (false, status.metadata()),
        // The server lacks the Masters service. Assume that it leads; the caller's own call will
        // show.
        Err(status) if status.code() == Code::Unimplemented => (true, status.metadata()),
        Err(status) => {
            let fault = match status.code() {
                Code::Unauthenticated => Fault::Unauthenticated,
                Code::PermissionDenied => Fault::Denied,
                Code::ResourceExhausted => Fault::Busy,
                _ => Fault::Unreachable,
            };
            let source = std::error::Error::source(status);
            return Err(source.map_or_else(|| (fault, status.message().into()), classify));
        }
    };
    let named = addresses_in(metadata, LEADER_KEY).pop();
    Ok(Answer { channel, leads, named, members: addresses_in(metadata, MASTERS_KEY) })
}

async fn within(limit: Duration, answer: impl Future<Output = Greeting>) -> Greeting {
    let silence = |_| Err((Fault::Unreachable, format!("no answer in {} s", limit.as_secs())));
    timeout(limit, answer).await.unwrap_or_else(silence)
}

/// The innermost error. The outer layers of a transport error say only "transport error".
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    match chain.last().unwrap_or(error).to_string() {
        // rustls reports any master that dies with this text and a link to its manual. h2 keeps
        // only the text, so there is no error type to match on.
        cause if cause.contains("close_notify") => "it closed the connection".into(),
        cause => cause,
    }
}
