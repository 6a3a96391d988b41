//! Searches `/proc/net/tcp` for a socket, on a kernel that cannot look one up.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;

use super::{Ends, PeerSocket};

/// The kernel lists its sockets page by page, and may skip one while others come and go.
const TRIES: usize = 3;

pub(super) fn find(ends: Ends) -> io::Result<PeerSocket> {
    for path in ["/proc/net/tcp", "/proc/net/tcp6"].repeat(TRIES) {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        for line in BufReader::new(file).lines() {
            if let Some(found) = read(&line?, ends) {
                return Ok(found);
            }
        }
    }
    Ok(PeerSocket::Absent)
}

/// The socket on this line, if it has these ends.
fn read(line: &str, ends: Ends) -> Option<PeerSocket> {
    let mut fields = line.split_whitespace();
    if end(fields.nth(1)?)? != ends.own || end(fields.next()?)? != ends.other {
        return None;
    }
    let state = u8::from_str_radix(fields.next()?, 16).ok()?;
    let uid = fields.nth(3)?.parse().ok()?;
    let inode = fields.nth(1)?.parse().ok()?;
    Some(PeerSocket::listed(state, uid, inode))
}

/// The address is written as 32-bit words, each in this machine's byte order.
fn end(text: &str) -> Option<(IpAddr, u16)> {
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
