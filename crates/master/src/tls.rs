//! Loads and checks a master's certificate, key and CAs, and reloads them when they are renewed.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use allot_model::Invalid;
use allot_proto::{
    Credentials, Token, certificate_fault, certificates_in, check_private, read_public, read_secret,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::RwLock;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate};
use rustls::{CertificateError, RootCertStore, ServerConfig};
use tokio::time::{Instant, sleep};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use crate::credential_files::CredentialFiles;
use crate::{Error, PEER_TOKEN_FILE};

/// Holds the CAs that sign the masters' certificates. Tokens pin one of them.
pub const CA_FILE: &str = "ca.pem";

/// Holds this master's certificate, and then any intermediate ones.
pub const CERTIFICATE_FILE: &str = "cert.pem";

/// Holds the private key of this master's certificate.
pub const KEY_FILE: &str = "key.pem";

/// The most CAs in `ca.pem`. Every handshake sends them all.
const MOST_AUTHORITIES: usize = 8;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(24 * 3600);
const WARNING_DAYS: u32 = 30;

pub(crate) struct Tls {
    dir: PathBuf,
    peer: Token,
    current: RwLock<Arc<Identity>>,
}

#[derive(Clone, PartialEq, Eq)]
struct Files {
    authorities: Vec<u8>,
    chain: Vec<u8>,
    key: Vec<u8>,
}

struct Identity {
    files: Files,
    authorities: Vec<CertificateDer<'static>>,
    /// `authorities` as tasks get them: in PEM, encoded in base64.
    encoded_authorities: String,
    chain: Vec<CertificateDer<'static>>,
    server: Arc<ServerConfig>,
}

impl Files {
    fn read(dir: &Path) -> Result<Self, Invalid> {
        Ok(Self {
            authorities: read_public(&dir.join(CA_FILE))?,
            chain: read_public(&dir.join(CERTIFICATE_FILE))?,
            key: read_secret(&dir.join(KEY_FILE))?,
        })
    }
}

impl Identity {
    fn parse(files: Files) -> Result<Self, Invalid> {
        let authorities = certificates_in(&files.authorities, CA_FILE.as_ref())?;
        Invalid::unless_within("certificates in ca.pem", authorities.len(), MOST_AUTHORITIES)?;
        let mut chain = certificates_in(&files.chain, CERTIFICATE_FILE.as_ref())?;
        // Send the CAs too: a client knows only the hash of its CA's key, and finds the CA here.
        let missing: Vec<_> =
            authorities.iter().filter(|it| !chain[1..].contains(it)).cloned().collect();
        chain.extend(missing);
        let key = PrivateKeyDer::from_pem_slice(&files.key).map_err(|_| {
            Invalid::new(format!("{KEY_FILE} is not a private key in PEM without a passphrase"))
        })?;
        let mut server = ServerConfig::builder_with_provider(allot_proto::crypto_provider())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(chain.clone(), key))
            .map_err(|why| {
                Invalid::new(format!(
                    "{KEY_FILE} and {CERTIFICATE_FILE} are not a usable pair ({why})"
                ))
            })?;
        server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        // A resumed session would skip the check of the certificate.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        let encoded_authorities =
            BASE64_STANDARD.encode(authorities.iter().map(pem).collect::<String>());
        Ok(Self { files, authorities, encoded_authorities, chain, server: server.into() })
    }

    /// Verifies the certificate as a client would after `wait`, except for the host name.
    fn verify(&self, wait: Duration) -> Result<(), CertificateError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.authorities.iter().cloned());
        let at = UnixTime::since_unix_epoch(Duration::from_secs(UnixTime::now().as_secs()) + wait);
        let algorithms = self.server.crypto_provider().signature_verification_algorithms.all;
        ParsedCertificate::try_from(&self.chain[0])
            .and_then(|own| {
                verify_server_cert_signed_by_trust_anchor(
                    &own,
                    &roots,
                    &self.chain[1..],
                    at,
                    algorithms,
                )
            })
            .map_err(|error| match error {
                rustls::Error::InvalidCertificate(error) => error,
                error => CertificateError::Other(rustls::OtherError(Arc::new(error))),
            })
    }

    fn warn_of_expiry(&self) {
        let remedy = "renew it with `allot init --renew` or your own CA; no restart is needed";
        match (self.verify(Duration::ZERO), self.verify(DAY * WARNING_DAYS)) {
            (Err(error), _) => warn!("no client can connect: {}; {remedy}", fault(&error)),
            (_, Err(CertificateError::ExpiredContext { not_after, .. })) => {
                let hours = not_after.as_secs().saturating_sub(UnixTime::now().as_secs()) / 3600;
                warn!("{CERTIFICATE_FILE} expires in {}d{:02}h; {remedy}", hours / 24, hours % 24);
            }
            _ => {}
        }
    }
}

/// Written afresh, because `ca.pem` may hold more than certificates.
fn pem(certificate: &CertificateDer<'_>) -> String {
    let lines: String =
        certificate.chunks(48).map(|it| BASE64_STANDARD.encode(it) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

fn fault(error: &CertificateError) -> Invalid {
    Invalid::new(format!("{CERTIFICATE_FILE} {}", certificate_fault(error)))
}

fn is_untimely(error: &CertificateError) -> bool {
    matches!(
        error,
        CertificateError::ExpiredContext { .. } | CertificateError::NotValidYetContext { .. }
    )
}

impl Tls {
    /// An expired certificate is only a warning. This machine's clock may be wrong, and if not,
    /// clients get a clear error from the handshake.
    pub(crate) fn load(dir: &Path) -> Result<Arc<Self>, Error> {
        let load = || {
            check_private(&dir.join(PEER_TOKEN_FILE))?;
            let identity = Identity::parse(Files::read(dir)?)?;
            match identity.verify(Duration::ZERO) {
                Err(error) if !is_untimely(&error) => Err(fault(&error)),
                _ => Ok(identity),
            }
        };
        let identity = load().map_err(|why: Invalid| Error::Credentials {
            path: dir.into(),
            why: why.to_string(),
        })?;
        let peer = CredentialFiles::load(dir)?.peer;
        Ok(Arc::new(Self { dir: dir.into(), peer, current: RwLock::new(identity.into()) }))
    }

    fn current(&self) -> Arc<Identity> {
        self.current.read().clone()
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.current().server.clone().into()
    }

    pub(crate) fn encoded_authorities(&self) -> String {
        self.current.read().encoded_authorities.clone()
    }

    /// The credentials for calls to the other masters.
    pub(crate) fn peer_credentials(&self) -> Credentials {
        Credentials::none()
            .with_token(self.peer.clone())
            .with_authorities(self.current().authorities.clone())
    }

    /// Reloads the files, and returns whether they have changed.
    fn reload(&self) -> Result<bool, Invalid> {
        let files = Files::read(&self.dir)?;
        if files == self.current().files {
            return Ok(false);
        }
        let identity = Identity::parse(files)?;
        identity.verify(Duration::ZERO).map_err(|error| fault(&error))?;
        *self.current.write() = identity.into();
        Ok(true)
    }

    /// Uses renewed files for new connections, and warns daily when the expiry is near.
    pub(crate) async fn follow(self: Arc<Self>) -> Infallible {
        let mut complaint = None;
        let mut warn_at = Instant::now();
        loop {
            if Instant::now() >= warn_at {
                self.current().warn_of_expiry();
                warn_at = Instant::now() + DAY;
            }
            sleep(LOOK_INTERVAL).await;
            let this = self.clone();
            let Ok(outcome) = tokio::task::spawn_blocking(move || this.reload()).await else {
                continue;
            };
            let outcome = outcome.map_err(|why| why.to_string());
            match &outcome {
                Ok(true) => {
                    info!("now serving the new certificate in {}", self.dir.display());
                    warn_at = Instant::now();
                }
                Err(why) if complaint.as_ref() != Some(why) => {
                    warn!(
                        "keeping the old certificate, as the files in {} cannot be used: {why}",
                        self.dir.display()
                    );
                }
                _ => {}
            }
            complaint = outcome.err();
        }
    }
}
