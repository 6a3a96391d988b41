//! Web servers and proxies on loopback, which answer with a description of the request.
//!
//! A proxy passes nothing on: it plays the server behind it too.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;

use nix::sys::socket::{setsockopt, sockopt};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

#[derive(Clone, Copy)]
pub enum Protocol {
    Http,
    Https,
    Socks,
}

/// Self-signed, and marked as an authority, as by `openssl req -x509`.
pub struct Certificate {
    pub pem: String,
    pub config: Arc<ServerConfig>,
}

impl Certificate {
    pub fn expiring_in(year: i32) -> Self {
        let names = ["127.0.0.1".to_string(), "a.localhost".to_string()];
        let mut params = rcgen::CertificateParams::new(names).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let key = rcgen::KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap();
        #[allow(deprecated, reason = "ring is the only provider that is built")]
        let config = ServerConfig::builder().with_no_client_auth();
        let key = key.serialize_der().try_into().unwrap();
        let config = config.with_single_cert(vec![certificate.der().clone()], key).unwrap();
        Self { pem: certificate.pem(), config: config.into() }
    }
}

/// Returns the port. The thread ends with the test program.
pub fn serve(name: &'static str, protocol: Protocol, certificate: &Certificate) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let tls = certificate.config.clone();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut session = Session { socket: &socket, tls: &tls, seen: name.into() };
            match protocol {
                Protocol::Http => session.http(&mut &socket),
                Protocol::Https => session.https(&mut &socket),
                Protocol::Socks => session.socks(&mut &socket),
            };
        }
    });
    port
}

/// Each method returns `None` if the client goes away.
struct Session<'a> {
    socket: &'a TcpStream,
    tls: &'a Arc<ServerConfig>,
    seen: String,
}

fn read(stream: &mut dyn Stream, count: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).ok().map(|()| bytes)
}

fn read_counted(stream: &mut dyn Stream) -> Option<String> {
    let count = read(stream, 1)?[0];
    Some(String::from_utf8_lossy(&read(stream, count.into())?).into())
}

impl Session<'_> {
    fn https(&mut self, mut stream: &mut dyn Stream) -> Option<()> {
        let connection = ServerConnection::new(self.tls.clone()).unwrap();
        let mut stream = StreamOwned::new(connection, &mut stream);
        self.http(&mut stream)?;
        stream.conn.send_close_notify();
        stream.flush().ok()
    }

    fn socks(&mut self, stream: &mut dyn Stream) -> Option<()> {
        read(stream, 1)?;
        if read_counted(stream)?.contains('\x02') {
            stream.write_all(&[5, 2]).ok()?;
            read(stream, 1)?;
            self.seen += &format!(" {}:{}", read_counted(stream)?, read_counted(stream)?);
            stream.write_all(&[1, 0]).ok()?;
        } else {
            stream.write_all(&[5, 0]).ok()?;
        }
        let host = match read(stream, 4)?[3] {
            1 => Ipv4Addr::from(<[u8; 4]>::try_from(read(stream, 4)?).unwrap()).to_string(),
            _ => read_counted(stream)?,
        };
        let port = u16::from_be_bytes(read(stream, 2)?.try_into().unwrap());
        self.seen += &format!(" {host}:{port}");
        stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).ok()?;
        self.http(stream)
    }

    fn http(&mut self, stream: &mut dyn Stream) -> Option<()> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.extend(read(stream, 1)?);
        }
        let head = String::from_utf8_lossy(&head);
        let (method, rest) = head.split_once(' ')?;
        let target = rest.split_once(" HTTP/")?.0;
        // The case of the digits in an escape means nothing.
        self.seen += &format!(" {method} {}", target.to_ascii_lowercase());
        for name in ["host", "authorization", "proxy-authorization", "accept-encoding"] {
            let mut headers = head.lines().filter_map(|line| line.split_once(": "));
            if let Some((_, value)) = headers.find(|(found, _)| found.eq_ignore_ascii_case(name)) {
                self.seen += &format!(" {name}={value}");
            }
        }
        if method == "CONNECT" {
            if self.seen.starts_with("strict") {
                return stream.write_all(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n").ok();
            }
            stream.write_all(b"HTTP/1.0 200 Connected\r\n\r\n").ok()?;
            return self.https(stream);
        }
        stream.write_all(self.response(target).as_bytes()).ok()?;
        if target == "/reset" {
            setsockopt(
                self.socket,
                sockopt::Linger,
                &nix::libc::linger { l_onoff: 1, l_linger: 0 },
            )
            .unwrap();
        }
        stream.flush().ok()
    }

    fn response(&self, target: &str) -> String {
        let ok = "HTTP/1.1 200 OK\r\nConnection: close\r\n";
        let chunked = format!("{ok}Transfer-Encoding: chunked\r\n\r\n");
        let redirect = |location: &str| {
            let headers = "Connection: close\r\nContent-Length: 0";
            format!("HTTP/1.1 302 Found\r\n{headers}\r\nLocation: {location}\r\n\r\n")
        };
        if let Some((_, location)) = target.split_once("/go?") {
            return redirect(location);
        }
        match target {
            "/odd" => redirect("/a b/\u{e9}#part"),
            "/loop" => redirect("/loop"),
            "/hops/0" => format!("{ok}\r\narrived"),
            _ if target.starts_with("/hops/") => {
                redirect(&(target[6..].parse::<u8>().unwrap() - 1).to_string())
            }
            "/missing" => "HTTP/1.1 404 No\r\nContent-Length: 2\r\n\r\nno".into(),
            "/empty" => format!("{ok}Content-Length: 0\r\n\r\n"),
            "/short" => format!("{ok}Content-Length: 9\r\n\r\nabc"),
            "/long" => format!("{ok}Content-Length: 2\r\n\r\nabc"),
            "/large" => format!("{ok}\r\n{}", "0123456789".repeat(50_000)),
            "/until-closed" | "/reset" => "HTTP/1.0 200 OK\r\n\r\nabc".into(),
            "/chunks" => format!("{chunked}2;note=x\r\nab\r\n1\r\nc\r\n0\r\nTrailer: x\r\n\r\n"),
            "/cut-in-chunk" => format!("{chunked}5\r\nab"),
            "/cut-after-chunk" => format!("{chunked}2\r\nab\r\n"),
            "/bad-chunk" => format!("{chunked}zz\r\nab\r\n0\r\n\r\n"),
            "/hints" => format!("HTTP/1.1 103 Hints\r\nLink: a\r\n\r\n{ok}\r\nabc"),
            "/encoded" => format!("{ok}Content-Encoding: gzip\r\n\r\nas it is"),
            "/silent" => String::new(),
            "/no-http" => "SSH-2.0-OpenSSH\r\n\r\n".into(),
            _ => format!("{ok}Content-Length: {}\r\n\r\n{}", self.seen.len(), self.seen),
        }
    }
}
