//! Opens the connection on which a request is sent: directly or through a proxy, with or without
//! TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use rustls::pki_types::CertificateDer;

use super::proxy::{Protocol, Proxy};
use super::tls;
use super::url::{Endpoint, Login, Scheme, Url};

/// The timeout for connecting, and for each read and write.
const IO_TIMEOUT: Duration = Duration::from_secs(60);
/// The shorter timeout for connecting while there are further addresses or servers to try.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit on a response's status line and headers.
pub(super) const HEAD_BYTES: usize = 300 << 10;
pub(super) const USER_AGENT: &str = concat!("allot/", env!("CARGO_PKG_VERSION"));

pub(super) trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

/// Whether the request is sent to the proxy itself, instead of through a tunnel.
pub(super) fn is_forwarded(url: &Url, proxy: &Proxy) -> bool {
    url.scheme == Scheme::Http && matches!(proxy.protocol, Protocol::Http | Protocol::Https)
}

pub(super) fn open(
    url: &Url,
    proxy: Option<&Proxy>,
    authorities: &[CertificateDer<'static>],
    has_fallback: bool,
) -> io::Result<Box<dyn Stream>> {
    let stream = match proxy {
        None => dial(&url.endpoint, has_fallback)?,
        Some(proxy) => through(proxy, url, authorities)
            .map_err(|error| io::Error::other(format!("the proxy {}: {error}", proxy.endpoint)))?,
    };
    match url.scheme {
        Scheme::Http => Ok(stream),
        Scheme::Https => tls::secure(stream, &url.endpoint.host, authorities),
    }
}

fn through(
    proxy: &Proxy,
    url: &Url,
    authorities: &[CertificateDer<'static>],
) -> io::Result<Box<dyn Stream>> {
    let mut stream = dial(&proxy.endpoint, false)?;
    if proxy.protocol == Protocol::Https {
        stream = tls::secure(stream, &proxy.endpoint.host, authorities)?;
    }
    let login = proxy.login.as_ref();
    match proxy.protocol {
        _ if is_forwarded(url, proxy) => {}
        Protocol::Http | Protocol::Https => tunnel(&mut *stream, &url.endpoint, login)?,
        Protocol::Socks5h => socks(&mut *stream, &url.endpoint, login)?,
        Protocol::Socks5 => {
            let mut target = url.endpoint.clone();
            // Prefer IPv4, which a proxy is more likely to support.
            if let Some(address) = resolve(&target)?.into_iter().min_by_key(SocketAddr::is_ipv6) {
                target.host = address.ip().to_string();
            }
            socks(&mut *stream, &target, login)?;
        }
    }
    Ok(stream)
}

fn resolve(Endpoint { host, port }: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    // RFC 6761 reserves these names for loopback.
    if host.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost")) {
        return Ok(vec![(Ipv4Addr::LOCALHOST, *port).into(), (Ipv6Addr::LOCALHOST, *port).into()]);
    }
    let found = (host.as_str(), *port).to_socket_addrs();
    found.map(Vec::from_iter).map_err(|it| io::Error::other(format!("cannot find {host}: {it}")))
}

fn dial(endpoint: &Endpoint, has_fallback: bool) -> io::Result<Box<dyn Stream>> {
    let addresses = resolve(endpoint)?;
    let mut first_error = None;
    for (index, address) in addresses.iter().enumerate() {
        let is_last = index + 1 == addresses.len() && !has_fallback;
        let limit = if is_last { IO_TIMEOUT } else { FALLBACK_TIMEOUT };
        match TcpStream::connect_timeout(address, limit) {
            Ok(stream) => {
                stream.set_read_timeout(Some(IO_TIMEOUT))?;
                stream.set_write_timeout(Some(IO_TIMEOUT))?;
                stream.set_nodelay(true)?;
                return Ok(Box::new(Timed(stream)));
            }
            Err(error) => drop(first_error.get_or_insert(error)),
        }
    }
    let error = first_error.unwrap_or_else(|| ErrorKind::AddrNotAvailable.into());
    Err(io::Error::new(ErrorKind::NotConnected, format!("cannot connect to {endpoint}: {error}")))
}

/// Turns a socket's timeout into `TimedOut`. TLS would retry on the original `WouldBlock`.
struct Timed(TcpStream);

impl Timed {
    fn attempt<T>(
        &mut self,
        mut call: impl FnMut(&mut TcpStream) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match call(&mut self.0) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let why = format!("the server was silent for {IO_TIMEOUT:?}");
                    return Err(io::Error::new(ErrorKind::TimedOut, why));
                }
                result => return result,
            }
        }
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.attempt(|stream| stream.read(buffer))
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn receive<const N: usize>(stream: &mut dyn Stream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
        _ => error,
    })?;
    Ok(bytes)
}

fn tunnel(stream: &mut dyn Stream, target: &Endpoint, login: Option<&Login>) -> io::Result<()> {
    let login = login.map(|it| format!("Proxy-Authorization: {}\r\n", it.basic()));
    let headers =
        format!("Host: {target}\r\nUser-Agent: {USER_AGENT}\r\n{}", login.unwrap_or_default());
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n{headers}\r\n").as_bytes())?;
    stream.flush()?;
    // A byte at a time, since what follows the head belongs to TLS.
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < HEAD_BYTES {
        head.extend(receive::<1>(stream)?);
    }
    let head = String::from_utf8_lossy(&head);
    let status =
        head.strip_prefix("HTTP/").and_then(|it| it.split_whitespace().nth(1)?.parse().ok());
    match status {
        Some(200..=299u16) => Ok(()),
        Some(status) => Err(io::Error::other(format!("it refused a tunnel with status {status}"))),
        None => Err(io::Error::other("its answer is not HTTP")),
    }
}

/// RFC 1928, with the login of RFC 1929.
fn socks(stream: &mut dyn Stream, target: &Endpoint, login: Option<&Login>) -> io::Result<()> {
    let counted = |bytes: &[u8]| match u8::try_from(bytes.len()) {
        Ok(length) => Ok([&[length], bytes].concat()),
        Err(_) => Err(io::Error::other("SOCKS takes no name or password over 255 bytes")),
    };
    stream.write_all(if login.is_some() { &[5, 2, 0, 2] } else { &[5, 1, 0] })?;
    match (receive(stream)?, login) {
        ([5, 0], _) => {}
        ([5, 2], Some(Login { user, password })) => {
            stream.write_all(&[vec![1], counted(user)?, counted(password)?].concat())?;
            if receive::<2>(stream)?[1] != 0 {
                return Err(io::Error::other("it refused the user and password"));
            }
        }
        ([5, _], _) => return Err(io::Error::other("it needs an unsupported kind of login")),
        _ => return Err(io::Error::other("its answer is not SOCKS5")),
    }
    let (kind, address) = match target.ip() {
        Some(IpAddr::V4(ip)) => (1, ip.octets().to_vec()),
        Some(IpAddr::V6(ip)) => (4, ip.octets().to_vec()),
        None => (3, counted(target.host.as_bytes())?),
    };
    stream.write_all(&[&[5, 1, 0, kind], &address[..], &target.port.to_be_bytes()].concat())?;
    let address_bytes = match receive(stream)? {
        [5, 0, _, 1] => 4,
        [5, 0, _, 4] => 16,
        [5, 0, _, 3] => usize::from(receive::<1>(stream)?[0]),
        [_, code, ..] => {
            return Err(io::Error::other(format!("it cannot reach {target} (SOCKS error {code})")));
        }
    };
    // The address and port that the proxy has bound.
    stream.read_exact(&mut vec![0; address_bytes + 2])
}
