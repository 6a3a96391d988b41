//! Loopback ports that belong to one test.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// A port that is bound but not listening, so it refuses connections and the kernel gives it to
/// nobody else. A server that names it and sets `SO_REUSEADDR`, as the master does, may still
/// listen there, and may come and go.
pub struct ReservedPort(TcpSocket);

impl ReservedPort {
    /// Reserves a free port until this is dropped.
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().expect("a socket");
        socket.set_reuseaddr(true).expect("SO_REUSEADDR");
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).expect("a free port");
        Self(socket)
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("a bound socket")
    }
}
