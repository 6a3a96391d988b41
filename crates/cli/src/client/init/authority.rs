//! The CA that `allot init` makes, and the certificates that it signs.

use std::time::{Duration, SystemTime};

use allot_proto::{Hash, hash_of};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};

const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_DAYS: u32 = 20 * 365;

/// A CA's key. Its certificate follows from the key except for the dates, so only the key is needed
/// to sign again.
pub struct Authority(pub KeyPair);

fn params(name: &str, hosts: Vec<String>, days: u32) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // Valid from yesterday, for machines whose clocks are behind.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    Ok(params)
}

impl Authority {
    pub fn pin(&self) -> Hash {
        hash_of(&self.0.subject_public_key_info())
    }

    pub fn name(&self) -> String {
        let [a, b, c, d, ..] = self.pin();
        format!("Allot CA {:08x}", u32::from_be_bytes([a, b, c, d]))
    }

    fn params(&self) -> anyhow::Result<CertificateParams> {
        let mut params = params(&self.name(), Vec::new(), CA_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(params)
    }

    /// Its own certificate, in PEM.
    pub fn certificate(&self) -> anyhow::Result<String> {
        Ok(self.params()?.self_signed(&self.0)?.pem())
    }

    /// A master's certificate, in PEM.
    pub fn sign(&self, host: &str, key: &KeyPair, days: u32) -> anyhow::Result<String> {
        let mut params = params("Allot master", vec![host.into()], days)?;
        // rcgen would derive the serial number from the key, which stays the same in a renewal.
        params.serial_number = Some(uuid::Uuid::new_v4().as_bytes().to_vec().into());
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &Issuer::new(self.params()?, &self.0))?.pem())
    }
}
