//! Issues certificates, for `shardgate certs`, the sandbox, and the listener of `serve --kubeconfig`.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth},
    IsCa, Issuer, KeyPair, KeyUsagePurpose,
};

use crate::files;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A certificate and its key, in PEM.
pub struct Issued {
    pub certificate: String,
    key: String,
}

impl Issued {
    /// Writes `<name>.crt` and `<name>.key`.
    pub fn write(&self, dir: &Path, name: &str) -> anyhow::Result<()> {
        files::replace(&dir.join(format!("{name}.key")), self.key.as_bytes())?;
        files::replace(&dir.join(format!("{name}.crt")), self.certificate.as_bytes())
    }

    pub fn read(dir: &Path, name: &str) -> anyhow::Result<Self> {
        let read = |ending: &str| files::read_text(&dir.join(format!("{name}.{ending}")));
        Ok(Self { certificate: read("crt")?, key: read("key")? })
    }

    /// A new CA, good for ten years.
    pub fn authority(common_name: &str) -> anyhow::Result<Self> {
        let mut params = params(common_name, 3650 * DAY);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let key = new_key()?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// A serving certificate from this CA, good for a year.
    pub fn server(&self, common_name: &str, hosts: Vec<String>) -> anyhow::Result<Self> {
        let mut params = params(common_name, 365 * DAY);
        params.subject_alt_names = CertificateParams::new(hosts).context("bad host name")?.subject_alt_names;
        self.sign(params, &[ServerAuth], &new_key()?)
    }

    /// A client certificate from this CA, good for a year.
    pub fn client(&self, user: &str, group: Option<&str>) -> anyhow::Result<Self> {
        let mut params = params(user, 365 * DAY);
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        self.sign(params, &[ClientAuth], &new_key()?)
    }

    /// A certificate from this CA for both ends of a connection, good for a year. Its key is RSA or else ECDSA.
    pub fn peer(&self, common_name: &str, hosts: Vec<String>, is_rsa: bool) -> anyhow::Result<Self> {
        let mut params = params(common_name, 365 * DAY);
        params.subject_alt_names = CertificateParams::new(hosts).context("bad host name")?.subject_alt_names;
        let key = if is_rsa { KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256) } else { new_key() };
        self.sign(params, &[ServerAuth, ClientAuth], &key?)
    }

    pub fn expose_key(&self) -> &str {
        &self.key
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        purposes: &[ExtendedKeyUsagePurpose],
        key: &KeyPair,
    ) -> anyhow::Result<Self> {
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = purposes.into();
        // Python's strict verification requires this extension.
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        Ok(Self { certificate: params.signed_by(key, &issuer)?.pem(), key: key.serialize_pem() })
    }
}

/// A P-256 key. An API server verifies a client's certificate at every request, and takes several times as long for
/// P-384, which is rcgen's default.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn params(common_name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // Backdated, to allow for clock skew.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + lifetime).into();
    params
}
