//! The other end of a connection: whether it is on this machine, and whose socket it is.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use tokio::sync::{OnceCell, Semaphore};

/// The kernel lists its sockets page by page, and may skip one while others come and go.
const TRIES: usize = 3;
/// The list is long on a busy machine.
static SEARCHES: Semaphore = Semaphore::const_new(2);

type End = (IpAddr, u16);

pub struct Peer {
    from: End,
    to: End,
    uid: OnceCell<Option<u32>>,
}

impl Peer {
    pub fn new(from: SocketAddr, to: SocketAddr) -> Self {
        let [from, to] = [from, to].map(|it| (it.ip().to_canonical(), it.port()));
        Self { from, to, uid: OnceCell::new() }
    }

    pub fn is_local(&self) -> bool {
        self.from.0.is_loopback() || self.from.0 == self.to.0
    }

    /// The user who has opened its socket, if it is on this machine and still has it open.
    pub async fn uid(&self) -> Option<u32> {
        let (from, to) = Some((self.from, self.to)).filter(|_| self.is_local())?;
        let search = move || {
            let tables = ["/proc/net/tcp", "/proc/net/tcp6"].repeat(TRIES).into_iter();
            let files = tables.filter_map(|path| File::open(path).ok());
            let mut lines =
                files.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
            lines.find_map(|line| owner(&line, from, to))
        };
        let find = || async {
            let turn = SEARCHES.acquire().await;
            tokio::task::spawn_blocking(move || (search(), turn).0).await.ok().flatten()
        };
        *self.uid.get_or_init(find).await
    }
}

/// Of the socket on this line of the kernel's table, if it has these ends.
fn owner(line: &str, from: End, to: End) -> Option<u32> {
    let mut fields = line.split_whitespace();
    if end(fields.nth(1)?)? != from || end(fields.next()?)? != to {
        return None;
    }
    let (uid, inode) = (fields.nth(4)?, fields.nth(1)?);
    // A socket that has been closed has no inode, and is listed as root's whoever had it.
    uid.parse().ok().filter(|_| inode != "0")
}

/// The address is written as 32-bit words, each in this machine's byte order.
fn end(text: &str) -> Option<End> {
    let (address, port) = text.split_once(':')?;
    let word =
        |at: usize| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let ip = match address.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(
            <[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?,
        ),
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[tokio::test]
    async fn a_socket_has_an_owner_only_while_it_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let to = listener.local_addr().unwrap();
        let client = TcpStream::connect(to).unwrap();
        let (_served, from) = listener.accept().unwrap();
        let own = std::fs::metadata("/proc/self").unwrap().uid();
        assert_eq!(Peer::new(from, to).uid().await, Some(own));
        drop(client);
        assert_eq!(Peer::new(from, to).uid().await, None);
    }
}
