//! The list of addresses at which a client looks for the master.

use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use allot_model::Invalid;
use tonic::transport::Endpoint;

const DEFAULT_PORT: u16 = 5050;
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// One or more masters, written `host:port,host:port`. The port is 5050 unless given.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}", self.0.join(","))]
pub struct Masters(Vec<String>);

impl Masters {
    /// Each `host:port`, in the order given.
    pub fn addresses(&self) -> &[String] {
        &self.0
    }
}

/// Every connection to a master starts here.
pub(crate) fn tuned_endpoint(address: &str) -> Endpoint {
    endpoint(address)
        .expect("each address was checked when it was read")
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE)
}

fn endpoint(address: &str) -> Option<Endpoint> {
    Endpoint::from_shared(format!("http://{address}")).ok()
}

pub(crate) fn read_address(text: &str) -> Option<String> {
    let text = text.strip_prefix("http://").map_or(text, |rest| rest.trim_end_matches('/'));
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok()?),
        _ => (text, DEFAULT_PORT),
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(ip) => ip.parse::<Ipv6Addr>().is_ok(),
        // A bare number is a port that lacks its host.
        None => {
            !host.chars().all(|c| c.is_ascii_digit())
                && host.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'))
        }
    };
    let address = format!("{host}:{port}");
    (is_host && port != 0 && endpoint(&address).is_some()).then_some(address)
}

impl FromStr for Masters {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let addresses = text.split(',').map(str::trim).map(|item| {
            let remedy = "write HOST or HOST:PORT, as in 127.0.0.1:5050 or [::1]:5050";
            read_address(item).ok_or_else(|| Invalid::value("master address", item, remedy))
        });
        addresses.collect::<Result<_, _>>().map(Self)
    }
}

impl From<SocketAddr> for Masters {
    fn from(address: SocketAddr) -> Self {
        // Made afresh to leave out an IPv6 scope, which a URI cannot hold.
        Self(vec![SocketAddr::new(address.ip(), address.port()).to_string()])
    }
}

/// `127.0.0.1:5050`.
impl Default for Masters {
    fn default() -> Self {
        SocketAddr::from(([127, 0, 0, 1], DEFAULT_PORT)).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_its_order_and_gains_the_default_port() {
        let masters: Masters = "m1, 10.0.0.2:7,[::1],[::1]:8,http://m3:9/".parse().unwrap();
        assert_eq!(masters.to_string(), "m1:5050,10.0.0.2:7,[::1]:5050,[::1]:8,m3:9");
        assert_eq!(masters.addresses().len(), 5);
    }

    #[test]
    fn what_is_no_address_is_refused() {
        for text in ["", "a,", ":1", "5050", "a:0", "a:65536", "a:b", "a b", "::1", "https://a"] {
            let error = text.parse::<Masters>().unwrap_err().to_string();
            assert!(error.contains("HOST:PORT"), "{text:?}: {error}");
        }
    }
}
