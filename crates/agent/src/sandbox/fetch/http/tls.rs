//! TLS to a server or a proxy, and which certificates are trusted.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, Error};

use super::connect::Stream;

/// A refused certificate gives `PermissionDenied`, and a server without TLS `Unsupported`.
pub(super) fn secure(
    mut stream: Box<dyn Stream>,
    host: &str,
    authorities: &[CertificateDer<'static>],
) -> io::Result<Box<dyn Stream>> {
    let failed = |kind, why: &dyn Display| io::Error::new(kind, format!("TLS with {host}: {why}"));
    let name = ServerName::try_from(host.trim_end_matches('.').to_string())
        .map_err(|why| failed(ErrorKind::Other, &why))?;
    let mut connection = ClientConnection::new(config(authorities)?.into(), name)
        .map_err(|why| failed(ErrorKind::Other, &why))?;
    while connection.is_handshaking() {
        connection.complete_io(&mut stream).map_err(|error| {
            let kind = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(Error::InvalidCertificate(_)) => ErrorKind::PermissionDenied,
                Some(Error::InvalidMessage(_)) => ErrorKind::Unsupported,
                _ => ErrorKind::Other,
            };
            failed(kind, &error)
        })?;
    }
    Ok(Box::new(rustls::StreamOwned::new(connection, stream)))
}

/// Built for each connection, because one of the task's earlier files may be the CA bundle.
fn config(authorities: &[CertificateDer<'static>]) -> io::Result<ClientConfig> {
    let mut trusted = match std::env::var_os("CURL_CA_BUNDLE").filter(|path| !path.is_empty()) {
        Some(path) => rustls_native_certs::load_certs_from_paths(Some(path.as_ref()), None),
        None => rustls_native_certs::load_native_certs(),
    };
    trusted.certs.extend_from_slice(authorities);
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(trusted.certs.iter().cloned());
    if roots.is_empty() {
        let cause = trusted.errors.first().map(|it| format!(" ({it})")).unwrap_or_default();
        return Err(io::Error::other(format!(
            "the agent has no root certificates{cause}; install them, or set SSL_CERT_FILE for the task"
        )));
    }
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is small and simple to build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let chains =
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
    let verifier = Verifier { chains: chains.map_err(io::Error::other)?, trusted: trusted.certs };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(io::Error::other)?.dangerous();
    Ok(builder.with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
}

/// Also accepts a server whose own certificate is in the trusted set. `openssl req -x509` marks a
/// self-signed certificate as a CA, and WebPKI does not accept a CA as a server.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(own, intermediates, name, ocsp, now) {
            // WebPKI checks the dates first, so a certificate that gets this error has not expired.
            Err(Error::InvalidCertificate(CertificateError::Other(why)))
                if format!("{why:?}").contains("CaUsedAsEndEntity") =>
            {
                if !self.trusted.iter().any(|trusted| trusted[..] == own[..]) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
