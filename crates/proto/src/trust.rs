//! How a client verifies a master: against given CAs, or against the one that its token pins.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use allot_model::Invalid;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::{Hash, hash_of};

#[derive(Clone, Debug)]
pub(crate) enum Trust {
    Pin(Hash),
    Authorities(Vec<CertificateDer<'static>>),
}

/// The algorithms that masters and their clients use.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and simple to build"
)]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// SHA-256 of the certificate's SubjectPublicKeyInfo, if it can be parsed.
pub fn pin_of(certificate: &CertificateDer<'_>) -> Option<Hash> {
    Some(hash_of(&ParsedCertificate::try_from(certificate).ok()?.subject_public_key_info()))
}

/// The certificates in the PEM text of the file at `path`. There is at least one.
pub fn certificates_in(pem: &[u8], path: &Path) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(Invalid::new(format!(
            "{} is cut short, or is not certificates in PEM, which start with -----BEGIN CERTIFICATE-----",
            path.display()
        ))),
    }
}

/// What is wrong with a certificate, as the rest of a sentence about it.
pub fn certificate_fault(error: &CertificateError) -> String {
    // RFC 3339 ends with the year 9999.
    let date = |at: &UnixTime| {
        humantime::format_rfc3339_seconds(
            UNIX_EPOCH + Duration::from_secs(at.as_secs().min(253_402_300_799)),
        )
    };
    match error {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "is not signed by the expected CA, or lacks an intermediate certificate".into()
        }
        CertificateError::ExpiredContext { not_after, .. } => {
            format!("expired at {}", date(not_after))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            format!("is not valid before {}; check the clocks", date(not_before))
        }
        CertificateError::NotValidForNameContext { .. } => {
            format!("is for another host name ({error})")
        }
        _ => format!("is not valid ({error})"),
    }
}

impl Trust {
    pub(crate) fn client_config(self) -> Result<ClientConfig, Error> {
        let provider = crypto_provider();
        let mut config = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { trust: self, provider }))
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".into()];
        Ok(config)
    }
}

/// Only chooses the trust anchors. All checks are rustls's own.
#[derive(Debug)]
struct Verifier {
    trust: Trust,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let mut roots = RootCertStore::empty();
        match &self.trust {
            Trust::Authorities(all) => roots.add_parsable_certificates(all.iter().cloned()),
            Trust::Pin(pin) => roots.add_parsable_certificates(
                chain.iter().filter(|it| pin_of(it) == Some(*pin)).cloned(),
            ),
        };
        WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone())
            .build()
            .map_err(|_no_anchor| CertificateError::UnknownIssuer)?
            .verify_server_cert(end_entity, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
