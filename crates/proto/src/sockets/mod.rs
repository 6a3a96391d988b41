//! Finds out which local user has the other end of a TCP connection. It asks the kernel, so the
//! peer cannot lie.

mod diag;
mod table;

use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, io};

use tokio::net::TcpStream;
use tokio::sync::Semaphore;

/// ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT, as the kernel numbers them.
const CONNECTED: [u8; 4] = [1, 4, 5, 8];

/// Set once the kernel has shown that it cannot look up a single socket.
static LACKS_DIAG: AtomicBool = AtomicBool::new(false);
/// Limits concurrent searches of `/proc/net/tcp`, which is long on a busy machine.
static SEARCHES: Semaphore = Semaphore::const_new(2);

/// The id that stands for every user whom this process's user namespace does not map.
static UNMAPPED: LazyLock<Option<u32>> = LazyLock::new(|| {
    let maps_everyone = match fs::read_to_string("/proc/self/uid_map") {
        Ok(map) => map.split_whitespace().eq(["0", "0", "4294967295"]),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    (!maps_everyone).then(|| overflow.and_then(|it| it.trim().parse().ok()).unwrap_or(65534))
});

/// The other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerSocket {
    /// A process of this machine has it open.
    Open(OpenSocket),
    /// It is on this machine, and no process has it: it is closed, or not yet accepted.
    Unowned,
    /// This machine has no such socket.
    Absent,
}

/// A socket that a process has open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenSocket {
    /// The user who opened it.
    pub uid: u32,
    /// As in the links under `/proc/PID/fd`.
    pub inode: u64,
}

impl OpenSocket {
    /// Whether `uid` may stand for any user outside this process's user namespace.
    pub fn is_ambiguous(&self) -> bool {
        *UNMAPPED == Some(self.uid)
    }
}

/// The addresses of one socket. An IPv4 address is never in its IPv6 form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Ends {
    own: (IpAddr, u16),
    other: (IpAddr, u16),
}

impl Ends {
    fn new(own: SocketAddr, other: SocketAddr) -> Self {
        let plain = |it: SocketAddr| (it.ip().to_canonical(), it.port());
        Self { own: plain(own), other: plain(other) }
    }

    fn reversed(self) -> Self {
        Self { own: self.other, other: self.own }
    }
}

/// Whether the addresses alone show that the connection stays within this machine.
pub fn is_local(stream: &TcpStream) -> io::Result<bool> {
    let Ends { own, other } = Ends::new(stream.local_addr()?, stream.peer_addr()?);
    Ok(other.0.is_loopback() || other.0 == own.0)
}

impl PeerSocket {
    /// Fails if the connection has been reset.
    pub async fn of(stream: &TcpStream) -> io::Result<Self> {
        let near = Ends::new(stream.local_addr()?, stream.peer_addr()?);
        let found = match look_up_directly(stream, near)? {
            Some(found) => found,
            None => {
                let turn = SEARCHES.acquire().await;
                let search = move || (table::find(near.reversed()), turn).0;
                tokio::task::spawn_blocking(search).await??
            }
        };
        // After a reset, what was sent can still be read, and the addresses are free for a
        // connection of another user's.
        stream.peer_addr()?;
        Ok(found)
    }

    /// The socket, if a process has it open.
    pub fn open(self) -> Option<OpenSocket> {
        match self {
            Self::Open(socket) => Some(socket),
            Self::Unowned | Self::Absent => None,
        }
    }

    /// The kernel lists a socket that no process has open with inode 0 and uid 0, whoever opened
    /// it.
    fn listed(state: u8, uid: u32, inode: u64) -> Self {
        if inode != 0 && CONNECTED.contains(&state) {
            Self::Open(OpenSocket { uid, inode })
        } else {
            Self::Unowned
        }
    }
}

/// `None` if the kernel cannot be asked this way.
fn look_up_directly(stream: &TcpStream, near: Ends) -> io::Result<Option<PeerSocket>> {
    if LACKS_DIAG.load(Relaxed) {
        return Ok(None);
    }
    let Ok(found) = diag::find(near.reversed()) else { return Ok(None) };
    // A kernel without its module `tcp_diag` calls every socket absent, even our own.
    if found == PeerSocket::Absent && diag::find(near)? == PeerSocket::Absent {
        stream.peer_addr()?;
        LACKS_DIAG.store(true, Relaxed);
        return Ok(None);
    }
    Ok(Some(found))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;

    use tokio::net::TcpListener;

    use super::*;

    /// Both ways of asking must agree.
    async fn far_end(stream: &TcpStream) -> PeerSocket {
        let far = Ends::new(stream.peer_addr().unwrap(), stream.local_addr().unwrap());
        let found = PeerSocket::of(stream).await.unwrap();
        assert_eq!(table::find(far).unwrap(), found);
        found
    }

    fn open(stream: &TcpStream) -> PeerSocket {
        let file = fs::metadata(format!("/proc/self/fd/{}", stream.as_raw_fd())).unwrap();
        PeerSocket::Open(OpenSocket { uid: nix::unistd::geteuid().as_raw(), inode: file.ino() })
    }

    #[tokio::test]
    async fn a_socket_has_an_owner_only_from_its_accept_to_its_close() {
        let mut pairs = vec![("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "127.0.0.2")];
        if TcpListener::bind("[::1]:0").await.is_ok() {
            let mapped = "[::ffff:127.0.0.1]";
            pairs.extend([("[::1]", "[::1]"), (mapped, "127.0.0.1"), ("127.0.0.1", mapped)]);
        }
        for (bound, dialled) in pairs {
            let listener = TcpListener::bind(format!("{bound}:0")).await.unwrap();
            let port = listener.local_addr().unwrap().port();
            let client = TcpStream::connect(format!("{dialled}:{port}")).await.unwrap();
            assert_eq!(far_end(&client).await, PeerSocket::Unowned, "{bound}");
            let (served, _) = listener.accept().await.unwrap();
            assert!(is_local(&client).unwrap() && is_local(&served).unwrap());
            assert_eq!(far_end(&client).await, open(&served), "{bound}");
            assert_eq!(far_end(&served).await, open(&client), "{bound}");
            drop(client);
            assert_eq!(far_end(&served).await, PeerSocket::Unowned, "{bound}");
        }
    }

    #[tokio::test]
    async fn a_listener_does_not_pass_for_a_connection_to_its_port() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let ends = Ends::new(listener.local_addr().unwrap(), "127.0.0.1:1".parse().unwrap());
        assert_eq!(diag::find(ends).unwrap(), PeerSocket::Absent);
        assert_eq!(table::find(ends).unwrap(), PeerSocket::Absent);
    }
}
