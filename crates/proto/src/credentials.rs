//! A client's credentials: the token that it sends, and the CA with which it verifies masters.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allot_model::Invalid;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;

use crate::plain::MasterUsers;
use crate::trust::{Trust, certificates_in, pin_of};
use crate::{Bearer, LocalUsers, Token};

/// The variable that holds a token.
pub const TOKEN_VARIABLE: &str = "ALLOT_TOKEN";

/// The variable that names a file with a token.
pub const TOKEN_FILE_VARIABLE: &str = "ALLOT_TOKEN_FILE";

/// The variable that names more users whose master is trusted without a token.
pub const MASTER_USER_VARIABLE: &str = "ALLOT_MASTER_USER";

/// The largest token or CA file. It is enough for a system's whole bundle of CAs.
const FILE_BYTES: u64 = 1 << 20;

/// A token, and the CA if it is not the one that the token pins. With either, every connection uses
/// TLS. Files are read again for each connection. With neither, a master on this machine is trusted
/// only if this process's user, root or the user `allot` runs it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Credentials {
    token: Option<Source<Token>>,
    authorities: Option<Source<Vec<CertificateDer<'static>>>>,
    /// Sends a task's discovery token in place of `token`.
    pub(crate) task_bearer: Option<Bearer>,
    pub(crate) master_users: MasterUsers,
    pub(crate) pipes: Option<Arc<dyn Pipes>>,
}

/// Opens in-memory connections to a master in the same process. They need no token, since the
/// master knows who opened them.
#[doc(hidden)]
pub trait Pipes: std::fmt::Debug + Send + Sync {
    fn open(&self) -> tokio::io::DuplexStream;
}

#[derive(Clone, Debug)]
enum Source<T> {
    Given(T),
    File(PathBuf),
}

impl Credentials {
    /// No token and no TLS, for a master that has no credentials.
    pub fn none() -> Self {
        Self {
            token: None,
            authorities: None,
            task_bearer: None,
            master_users: MasterUsers::default(),
            pipes: None,
        }
    }

    /// Sends a task's discovery token. Unlike any other, it is also sent without TLS.
    pub(crate) fn of_task(token: &str) -> Result<Self, Invalid> {
        let bearer = Bearer::of_text(token).ok_or(Invalid::new("the task's token is malformed"))?;
        Ok(Self { task_bearer: Some(bearer), ..Self::none() })
    }

    /// From `ALLOT_TOKEN_FILE` or else `ALLOT_TOKEN`, `ALLOT_CA_FILE` and `ALLOT_MASTER_USER`.
    /// Empty counts as unset.
    pub fn from_env() -> Result<Self, Invalid> {
        let path = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let users = std::env::var(MASTER_USER_VARIABLE).unwrap_or_default().parse()?;
        let shown = Self::from_files_or_env(path(TOKEN_FILE_VARIABLE), path("ALLOT_CA_FILE"))?;
        Ok(shown.with_master_users(users))
    }

    /// From these files, with `ALLOT_TOKEN` if there is none for the token.
    #[doc(hidden)]
    pub fn from_files_or_env(
        token_file: Option<PathBuf>,
        ca_file: Option<PathBuf>,
    ) -> Result<Self, Invalid> {
        let text = std::env::var_os(TOKEN_VARIABLE).filter(|it| !it.is_empty());
        let credentials = match (token_file, text) {
            (Some(path), _) => Self::none().with_token_file(path),
            (None, Some(text)) => {
                Self::none().with_token(parse_token(&text.to_string_lossy(), TOKEN_VARIABLE)?)
            }
            (None, None) => Self::none(),
        };
        Ok(ca_file.into_iter().fold(credentials, Self::with_ca_file))
    }

    /// Sends this token.
    pub fn with_token(self, token: Token) -> Self {
        Self { token: Some(Source::Given(token)), ..self }
    }

    /// Sends the token in this file, which other users must not be able to read.
    pub fn with_token_file(self, path: impl Into<PathBuf>) -> Self {
        Self { token: Some(Source::File(path.into())), ..self }
    }

    /// Trusts the CAs in this PEM file, and not the token's pin.
    pub fn with_ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { authorities: Some(Source::File(path.into())), ..self }
    }

    /// Without TLS, also trusts a master on this machine that one of these users runs.
    pub fn with_master_users(self, users: LocalUsers) -> Self {
        Self { master_users: MasterUsers::new(users), ..self }
    }

    /// What an agent's tasks need in `ALLOT_MASTER_USER` to trust the master that it has reached.
    #[doc(hidden)]
    pub fn master_user_for_tasks(&self) -> Option<String> {
        self.master_users.for_tasks()
    }

    /// Trusts these CAs, and not the token's pin.
    #[doc(hidden)]
    pub fn with_authorities(self, authorities: Vec<CertificateDer<'static>>) -> Self {
        Self { authorities: Some(Source::Given(authorities)), ..self }
    }

    /// With these, every address leads to the master behind `pipes`.
    #[doc(hidden)]
    pub fn within_master(pipes: Arc<dyn Pipes>) -> Self {
        Self { pipes: Some(pipes), ..Self::none() }
    }

    /// The file that the token is read from, if it is.
    pub fn token_file(&self) -> Option<&Path> {
        let Some(Source::File(path)) = &self.token else { return None };
        Some(path)
    }

    /// Whether there is a token to send.
    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    /// Reads the files now and never again, so that they may be pipes.
    #[doc(hidden)]
    pub fn loaded(&self) -> Result<Self, Invalid> {
        let loaded = Self {
            token: self.token()?.map(Source::Given),
            authorities: self.authorities()?.map(Source::Given),
            task_bearer: self.task_bearer.clone(),
            master_users: self.master_users.clone(),
            pipes: self.pipes.clone(),
        };
        loaded.master_users.look_up()?;
        loaded.read().map(|_| loaded)
    }

    /// Adds the pin of the trusted CA to a new token for the same cluster.
    #[doc(hidden)]
    pub fn pin(&self, token: Token) -> Result<Token, Invalid> {
        let own = self.token()?.and_then(|it| it.pin());
        let pins: Vec<_> = self.authorities()?.iter().flatten().filter_map(pin_of).collect();
        Ok(token.with_pin(match pins[..] {
            [only] => Some(only),
            _ => own.filter(|own| pins.is_empty() || pins.contains(own)),
        }))
    }

    /// The CAs that are trusted in place of the token's pin, if there are any.
    #[doc(hidden)]
    pub fn authorities_in_pem(&self) -> Result<Option<String>, Invalid> {
        let pem = |der: &CertificateDer| {
            // A line of PEM holds 48 bytes.
            let lines =
                String::from_iter(der.chunks(48).map(|it| BASE64_STANDARD.encode(it) + "\n"));
            format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
        };
        Ok(self.authorities()?.map(|all| all.iter().map(pem).collect()))
    }

    fn token(&self) -> Result<Option<Token>, Invalid> {
        let read = |source: &Source<Token>| match source {
            Source::Given(token) => Ok(token.clone()),
            Source::File(path) => {
                parse_token(&String::from_utf8_lossy(&read_secret(path)?), path.display())
            }
        };
        self.token.as_ref().map(read).transpose()
    }

    fn authorities(&self) -> Result<Option<Vec<CertificateDer<'static>>>, Invalid> {
        let read = |source: &Source<Vec<_>>| match source {
            Source::Given(authorities) => Ok(authorities.clone()),
            Source::File(path) => certificates_in(&read_public(path)?, path),
        };
        self.authorities.as_ref().map(read).transpose()
    }

    /// Fails if there is a token and no CA or pin, because a token must never go to an unverified
    /// server.
    pub(crate) fn read(&self) -> Result<(Option<Token>, Option<Trust>), Invalid> {
        let token = self.token()?;
        let trust = match (self.authorities()?, &token) {
            (Some(authorities), _) => Some(Trust::Authorities(authorities)),
            (None, Some(token)) => Some(Trust::Pin(token.pin().ok_or_else(|| {
                Invalid::new(
                    "the token pins no CA, so no master can be verified; give the whole token, or the \
                     cluster's ca.pem with --ca-file or ALLOT_CA_FILE",
                )
            })?)),
            (None, None) => None,
        };
        Ok((token, trust))
    }
}

fn parse_token(text: &str, origin: impl std::fmt::Display) -> Result<Token, Invalid> {
    text.parse().map_err(|why| Invalid::new(format!("{origin}: {why}")))
}

/// Refuses a file that others than its owner and group may read or write.
pub fn check_private(path: &Path) -> Result<(), Invalid> {
    let found = std::fs::metadata(path).map_err(|why| unreadable(path, why))?;
    if found.is_file() && found.mode() & 0o006 != 0 {
        let path = path.display();
        return Err(Invalid::new(format!(
            "{path} holds a secret, and other users can read or write it; run `chmod 600 {path}`"
        )));
    }
    Ok(())
}

/// The bytes of a small file that passes [`check_private`].
pub fn read_secret(path: &Path) -> Result<Vec<u8>, Invalid> {
    check_private(path).and_then(|()| read_public(path))
}

/// The bytes of a small file.
pub fn read_public(path: &Path) -> Result<Vec<u8>, Invalid> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes)))
        .map_err(|why| unreadable(path, why))?;
    if bytes.len() as u64 > FILE_BYTES {
        return Err(unreadable(path, "it is above the limit of 1MiB"));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

fn unreadable(path: &Path, why: impl std::fmt::Display) -> Invalid {
    if path
        .to_string_lossy()
        .split_once('.')
        .is_some_and(|(word, rest)| word == "allot" && rest.len() > 24)
    {
        return Invalid::new(
            "a token was given where a file name is expected; put it in ALLOT_TOKEN",
        );
    }
    Invalid::new(format!("cannot read {}: {why}", path.display()))
}
