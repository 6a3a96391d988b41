//! Downloads over HTTP and HTTPS, as `curl --fail --location` does.
//!
//! This file follows redirects and decides which servers get the password. Errors quote only a
//! URL's host, because the rest may contain a secret.

mod connect;
mod exchange;
mod proxy;
mod tls;
mod url;

use std::io::{self, Read};

use self::exchange::Answer;
use self::url::{Scheme, Url};

const REDIRECTS: usize = 50;

pub(super) fn get(address: &str) -> io::Result<impl Read + use<>> {
    let malformed = |why| io::Error::other(format!("its address is malformed: {why}"));
    let first = Url::parse(address).map_err(malformed)?;
    let mut url = first.clone();
    for _ in 0..=REDIRECTS {
        let proxy = proxy::choose(&url, |name| std::env::var(name).ok())?;
        let location = match exchange::get(&url, proxy.as_ref())? {
            Answer::Body(body) => return Ok(body),
            Answer::Redirect(location) => location,
        };
        url = url.join(&location).map_err(|why| {
            io::Error::other(format!("it redirects to an address that is malformed: {why}"))
        })?;
        if first.scheme == Scheme::Https && url.scheme == Scheme::Http {
            return Err(io::Error::other("it redirects from HTTPS to HTTP"));
        }
        if url.login.is_none() && url.origin() == first.origin() {
            url.login.clone_from(&first.login);
        }
    }
    Err(io::Error::other(format!("more than {REDIRECTS} redirects")))
}
