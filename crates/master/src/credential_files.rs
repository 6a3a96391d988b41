//! Reads the two files in the credentials directory that identify the other masters and the first
//! admins.

use std::path::Path;

use allot_model::TokenId;
use allot_proto::{Hash, Token};

use crate::Error;

/// Holds a token that the members of a group show each other.
pub const PEER_TOKEN_FILE: &str = "peer.token";

/// Holds a line for each admin token that `allot init` has made: see [`admin_line`].
pub const ADMIN_HASHES_FILE: &str = "admin.hashes";

/// A line with the token's id and hash. The token cannot be recovered from it.
pub fn admin_line(token: &Token) -> String {
    format!("{} {}\n", token.id(), hex::encode(token.hash()))
}

#[derive(Clone, Debug)]
pub(crate) struct CredentialFiles {
    pub peer: Token,
    pub admins: Vec<(TokenId, Hash)>,
}

impl CredentialFiles {
    pub(crate) fn load(dir: &Path) -> Result<Self, Error> {
        let refuse = |name, why: String| Error::Credentials { path: dir.join(name), why };
        let read = |name| {
            std::fs::read_to_string(dir.join(name)).map_err(|why| refuse(name, why.to_string()))
        };
        let peer = read(PEER_TOKEN_FILE)?
            .parse()
            .map_err(|why| refuse(PEER_TOKEN_FILE, format!("{why}")))?;
        let admin = |(line, number): (&str, usize)| {
            let mut words = line.split_whitespace();
            let hash = words.clone().nth(1).and_then(|it| hex::FromHex::from_hex(it).ok());
            let id = words.next().filter(|it| it.len() == 12 && hex::decode(it).is_ok());
            let why =
                || refuse(ADMIN_HASHES_FILE, format!("line {number} is not an id and a hash"));
            id.and_then(|it| it.to_ascii_lowercase().parse().ok()).zip(hash).ok_or_else(why)
        };
        let admins = read(ADMIN_HASHES_FILE)?;
        let lines = admins
            .trim_start_matches('\u{feff}')
            .lines()
            .zip(1..)
            .filter(|(line, _)| !line.trim().is_empty());
        Ok(Self { peer, admins: lines.map(admin).collect::<Result<_, _>>()? })
    }
}
