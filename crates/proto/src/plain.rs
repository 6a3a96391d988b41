//! A connection to a master without TLS. No certificate says who answers, so a master on this
//! machine must be run by a user whom the client trusts. Nothing is sent until that is known.

use std::error::Error;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use allot_model::Invalid;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use nix::unistd::{User, geteuid};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Uri;
use tower::ServiceExt;

use crate::channel::Untrusted;
use crate::masters::CONNECT_TIMEOUT;
use crate::{LocalUsers, MASTER_USER_VARIABLE, OpenSocket, PeerSocket, UserIds, is_local};

/// The user as whom `deploy/allot-master.service` runs a master. Only root can create it.
const SERVICE_USER: &str = "allot";
/// How long a master on this machine may take to accept the connection, for example after it was
/// paused.
pub(crate) const ACCEPT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the master's socket may take to appear in the kernel's table. With address translation
/// it never does.
const ABSENCE_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

type Failure = Box<dyn Error + Send + Sync>;

/// The users whose master is trusted, besides this process's own, root and [`SERVICE_USER`].
#[derive(Clone, Debug, Default)]
pub(crate) struct MasterUsers {
    named: LocalUsers,
    /// The uid of the last master that was trusted. Clones share it.
    last_seen: Arc<Mutex<Option<u32>>>,
}

#[derive(Clone)]
pub(crate) struct Plain {
    address: String,
    users: MasterUsers,
    trusted: UserIds,
}

impl MasterUsers {
    pub fn new(named: LocalUsers) -> Self {
        Self { named, last_seen: Arc::default() }
    }

    pub fn look_up(&self) -> Result<UserIds, Invalid> {
        Ok(self.named.look_up("--master-user")?.and_own())
    }

    pub fn for_tasks(&self) -> Option<String> {
        if self.named.is_everyone() {
            return Some("*".into());
        }
        let uid = *self.last_seen.lock().unwrap_or_else(PoisonError::into_inner);
        uid.filter(|it| *it != geteuid().as_raw()).map(|it| it.to_string())
    }
}

impl Plain {
    pub fn new(address: String, users: &MasterUsers) -> Result<Self, Invalid> {
        Ok(Self { address, users: users.clone(), trusted: users.look_up()? })
    }

    pub async fn connect(self, uri: Uri) -> Result<TokioIo<TcpStream>, Failure> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let stream = connector.oneshot(uri).await?;
        if !self.trusted.is_everyone()
            && let Some(socket) = once_accepted(stream.inner()).await?
        {
            self.check(socket)?;
            *self.users.last_seen.lock().unwrap_or_else(PoisonError::into_inner) = Some(socket.uid);
        }
        Ok(stream)
    }

    fn check(&self, socket: OpenSocket) -> Result<(), Untrusted> {
        // A user namespace makes all users outside it look alike, the one who was named included.
        if self.trusted.has(socket.uid) || (socket.is_ambiguous() && !self.users.named.is_empty()) {
            return Ok(());
        }
        let user = User::from_uid(socket.uid.into()).ok().flatten();
        let name = user.map_or_else(|| socket.uid.to_string(), |it| it.name);
        let (who, entry) = if socket.is_ambiguous() {
            ("a user outside this user namespace".into(), "'*'")
        } else if name == SERVICE_USER {
            return Ok(());
        } else {
            (format!("user {name}"), &*name)
        };
        Err(Untrusted(format!(
            "{} is served by {who}, and without a token only a master of your own user, root or \
             {SERVICE_USER} is trusted; if it is the one that you want, give --master-user {entry} \
             or set {MASTER_USER_VARIABLE}={entry}",
            self.address
        )))
    }
}

/// Waits for the master to accept the connection, and returns its socket, or `None` if it is on
/// another machine. The socket has no owner until it is accepted. Checking the listener's owner is
/// not enough, since another user may take over the port meanwhile.
async fn once_accepted(stream: &TcpStream) -> Result<Option<OpenSocket>, Failure> {
    let began = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        match PeerSocket::of(stream).await? {
            PeerSocket::Open(socket) => return Ok(Some(socket)),
            PeerSocket::Absent if !is_local(stream)? => return Ok(None),
            PeerSocket::Absent if began.elapsed() > ABSENCE_TIMEOUT => {
                let why = format!(
                    "cannot tell which user serves it; to trust any, set {MASTER_USER_VARIABLE}='*'"
                );
                return Err(why.into());
            }
            PeerSocket::Absent | PeerSocket::Unowned => {}
        }
        if let Ok(waiting) = timeout(pause, stream.peek(&mut [0])).await {
            if waiting? == 0 {
                return Err("it closed the connection".into());
            }
            sleep(pause).await;
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
