//! One attempt of a health check. An error is the reason for the failure, as text.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::command::TaskCommand;
use crate::formats::HealthRecord;
use crate::host::condition::one_line;

/// How much of a response is read in search of its final status line.
const RESPONSE_BYTES: u64 = 16 * 1024;

pub(super) enum Probe {
    Command(Arc<TaskCommand>),
    /// A TCP or HTTP check, with the address or name under which discovery lists the task.
    Port(String),
}

pub(super) async fn once(health: &HealthRecord, probe: &Probe) -> Result<(), String> {
    let limit = Duration::from_millis(health.timeout_millis);
    let port = health.port as u16;
    match probe {
        Probe::Command(command) => within(limit, command.clone().run()).await,
        Probe::Port(published) => {
            let asked = within(limit, ask(published, port, health.http_path.as_deref())).await;
            asked.map_err(|why| format!("port {port}: {why}"))
        }
    }
}

pub(super) async fn within(
    limit: Duration,
    work: impl Future<Output = io::Result<()>>,
) -> Result<(), String> {
    match tokio::time::timeout(limit, work).await {
        Ok(outcome) => outcome.map_err(|error| one_line(&error.to_string())),
        Err(_) => Err(format!("no answer within {limit:?}")),
    }
}

/// Tries loopback, and then the published address. Also returns the host to name in a request.
async fn connect(published: &str, port: u16) -> io::Result<(TcpStream, String)> {
    let refusal = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(stream) => return Ok((stream, "localhost".into())),
        Err(error) => error,
    };
    if let Ok(stream) = TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await {
        return Ok((stream, "localhost".into()));
    }
    let host = published.trim_matches(['[', ']']);
    let addresses = tokio::net::lookup_host((host, port)).await.into_iter().flatten();
    // Only local addresses: whatever answers on another machine is not this task.
    for address in addresses.filter(|&address| is_local(address)).collect::<Vec<_>>() {
        if let Ok(stream) = TcpStream::connect(address).await {
            return Ok((
                stream,
                if host.contains(':') { format!("[{host}]") } else { host.into() },
            ));
        }
    }
    Err(refusal)
}

fn is_local(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_ok()
}

async fn ask(published: &str, port: u16, http_path: Option<&str>) -> io::Result<()> {
    let (mut stream, host) = connect(published, port).await?;
    let Some(path) = http_path else { return Ok(()) };
    let headers = format!("Host: {host}:{port}\r\nUser-Agent: allot\r\nConnection: close\r\n");
    stream.write_all(format!("GET {path} HTTP/1.1\r\n{headers}\r\n").as_bytes()).await?;
    let mut lines = BufReader::new(stream.take(RESPONSE_BYTES)).split(b'\n');
    loop {
        let line = lines.next_segment().await?.unwrap_or_default();
        let line = String::from_utf8_lossy(&line);
        let code = line.strip_prefix("HTTP/").and_then(|it| it.split_whitespace().nth(1));
        match code.and_then(|code| code.parse().ok()) {
            // An interim response, such as 103 Early Hints, ends at an empty line.
            Some(100 | 102..=199u16) => {
                while lines.next_segment().await?.is_some_and(|it| !it.trim_ascii().is_empty()) {}
            }
            Some(200..=399) => return Ok(()),
            Some(code) => return Err(io::Error::other(format!("it answered with status {code}"))),
            None => return Err(io::Error::other("its answer is not HTTP")),
        }
    }
}
