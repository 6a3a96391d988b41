//! Chooses the proxy for a URL from the environment.

use std::io;
use std::net::IpAddr;

use super::url::{Endpoint, Login, Scheme, Url, split_before};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Http,
    Https,
    /// The client looks up the host's name.
    Socks5,
    /// The proxy looks it up.
    Socks5h,
}

#[derive(Debug)]
pub(super) struct Proxy {
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    pub login: Option<Login>,
}

/// Reads curl's variables, and also `HTTP_PROXY`, which curl ignores to protect CGI programs.
pub(super) fn choose(url: &Url, env: impl Fn(&str) -> Option<String>) -> io::Result<Option<Proxy>> {
    let first_set = |names: &[&'static str]| {
        names.iter().find_map(|&name| Some((name, env(name).filter(|it| !it.is_empty())?)))
    };
    if first_set(&["no_proxy", "NO_PROXY"]).is_some_and(|(_, list)| exempts(&list, &url.endpoint)) {
        return Ok(None);
    }
    let names = match url.scheme {
        Scheme::Http => ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"],
        Scheme::Https => ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
    };
    let Some((name, value)) = first_set(&names) else { return Ok(None) };
    parse(&value).map(Some).map_err(|why| io::Error::other(format!("cannot use {name}: {why}")))
}

fn parse(text: &str) -> Result<Proxy, &'static str> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let (protocol, default_port) = match &*scheme.to_ascii_lowercase() {
        "http" => (Protocol::Http, 1080),
        "https" => (Protocol::Https, 443),
        "socks5" => (Protocol::Socks5, 1080),
        "socks5h" => (Protocol::Socks5h, 1080),
        _ => return Err("its scheme is not http, https, socks5 or socks5h"),
    };
    let (endpoint, login) = Endpoint::parse(split_before(rest, &['/', '?', '#']).0, default_port)?;
    Ok(Proxy { protocol, endpoint, login })
}

/// Whether a `NO_PROXY` list covers this host. Names are not looked up.
fn exempts(list: &str, endpoint: &Endpoint) -> bool {
    let mut entries = list.split([',', ' ', '\t']).filter(|entry| !entry.is_empty());
    list == "*"
        || match endpoint.ip() {
            Some(ip) => entries.any(|entry| is_in_range(ip, entry)),
            None => entries.any(|entry| is_in_domain(&endpoint.host, entry)),
        }
}

fn is_in_domain(host: &str, domain: &str) -> bool {
    let plain = |name: &str| format!(".{}", name.trim_matches('.').to_ascii_lowercase());
    plain(host).ends_with(&plain(domain))
}

/// `range` is an address, with or without `/BITS`.
fn is_in_range(ip: IpAddr, range: &str) -> bool {
    let (network, bits) =
        range.split_once('/').map_or((range, None), |(it, bits)| (it, Some(bits)));
    let (difference, width) = match (ip, network.parse()) {
        (IpAddr::V4(ip), Ok(IpAddr::V4(it))) => (u128::from(ip.to_bits() ^ it.to_bits()), 32),
        (IpAddr::V6(ip), Ok(IpAddr::V6(it))) => (ip.to_bits() ^ it.to_bits(), 128),
        _ => return false,
    };
    let bits = bits.map_or(Some(width), |bits| bits.parse::<u32>().ok());
    let host_bits = bits.and_then(|bits| width.checked_sub(bits));
    host_bits.is_some_and(|count| difference.checked_shr(count).unwrap_or(0) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scheme_has_its_own_variables_and_lower_case_comes_first() {
        for (url, set, expected) in [
            ("http://h", "HTTPS_PROXY", None),
            ("https://h", "http_proxy", None),
            ("http://h", "HTTP_PROXY", Some("HTTP_PROXY")),
            ("http://h", "ALL_PROXY HTTP_PROXY http_proxy", Some("http_proxy")),
            ("https://h", "all_proxy HTTPS_PROXY", Some("HTTPS_PROXY")),
            ("https://h", "ALL_PROXY", Some("ALL_PROXY")),
        ] {
            let env = |name: &str| set.split(' ').any(|it| it == name).then(|| name.to_string());
            let proxy = choose(&Url::parse(url).unwrap(), env).unwrap();
            assert_eq!(proxy.map(|it| it.endpoint.host).as_deref(), expected, "{url} {set}");
        }
    }

    #[test]
    fn no_proxy_knows_domains_and_ranges() {
        for (list, host, expected) in [
            ("a.org, Example.com", "www.example.COM.", true),
            (".example.com", "example.com", true),
            ("example.com", "badexample.com", false),
            ("10.0.0.0/8", "10.200.0.1", true),
            ("10.0.0.0/9", "10.200.0.1", false),
            ("10.0.0.0/33", "10.0.0.0", false),
            ("0.1", "10.200.0.1", false),
            ("fd00::/8", "[fd12::1]", true),
            ("::1", "[0::1]", true),
            ("*", "any", true),
            (",.", "any", false),
        ] {
            let endpoint = Endpoint::parse(host, 80).unwrap().0;
            assert_eq!(exempts(list, &endpoint), expected, "{list} {host}");
        }
    }
}
