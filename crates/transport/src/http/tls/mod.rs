//! TLS settings for clients and listeners, from PEM files.

mod chain;
#[cfg(feature = "issue")]
pub mod issue;
mod server;
mod verify;

use std::{path::Path, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use rustls::{
    ClientConfig, RootCertStore,
    client::danger::ServerCertVerifier,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
pub use server::{ServerIdentity, ServerTls};
use x509_parser::parse_x509_certificate;

use crate::files;

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(files::read_text(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

/// A certificate chain and the key that goes with it.
#[derive(Clone)]
pub struct KeyPair(Arc<CertifiedKey>);

impl KeyPair {
    pub fn read(chain: Vec<CertificateDer<'static>>, key_file: &Path) -> anyhow::Result<Self> {
        Self::new(chain, files::read_text(key_file)?.as_bytes(), &key_file.display().to_string())
    }

    /// `key_name` names the key's source in error messages.
    pub(crate) fn from_pem(certificates: &[u8], key: &[u8], key_name: &str) -> anyhow::Result<Self> {
        Self::new(CertificateDer::pem_slice_iter(certificates).flatten().collect(), key, key_name)
    }

    fn new(chain: Vec<CertificateDer<'static>>, key: &[u8], key_name: &str) -> anyhow::Result<Self> {
        // As in Go, the key's own structure says which format it has, and not its PEM label. The parser's errors are
        // dropped, because they may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key).ok();
        let key = key.and_then(|key| PrivateKeyDer::try_from(key.secret_der().to_vec()).ok()).with_context(
            || format!("{key_name} holds no unencrypted PEM private key (PKCS#1, SEC1 or PKCS#8)"),
        )?;
        let key = provider().key_provider.load_private_key(key).map_err(|error| {
            anyhow!("cannot use {key_name} with the certificate: {error}; use RSA of at least 2,048 bits, ECDSA or Ed25519")
        })?;
        // rustls could check that the key matches the certificate, but cannot parse X.509 version 1.
        let leaf = chain.first().and_then(|leaf| parse_x509_certificate(leaf).ok());
        let (_, leaf) = leaf.with_context(|| format!("there is no PEM certificate for {key_name}"))?;
        ensure!(
            key.public_key().is_none_or(|public| *public == *leaf.public_key().raw),
            "{key_name} is not the key of the first certificate"
        );
        Ok(Self(Arc::new(CertifiedKey::new(chain, key))))
    }

    pub(crate) fn not_after(&self) -> Option<jiff::Timestamp> {
        let (_, leaf) = parse_x509_certificate(self.0.cert.first()?).ok()?;
        jiff::Timestamp::from_second(leaf.validity().not_after.timestamp()).ok()
    }
}

impl PartialEq for KeyPair {
    fn eq(&self, other: &Self) -> bool {
        self.0.cert == other.0.cert
    }
}

/// Certificates to trust.
#[derive(Clone, Debug)]
pub struct Authorities {
    certificates: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    /// Whether to skip the host name check for a server whose own certificate is in `certificates`.
    pins_any_name: bool,
}

impl Authorities {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let certificates = read_certificates(path)?;
        let mut roots = RootCertStore::empty();
        for certificate in &certificates {
            roots
                .add(certificate.clone())
                .with_context(|| format!("{} holds a bad certificate", path.display()))?;
        }
        Ok(Self { certificates, roots: Arc::new(roots), pins_any_name: true })
    }

    /// Parses a CA bundle. As in Go, entries that are not usable certificates are skipped.
    pub(crate) fn from_pem(pem: &[u8]) -> anyhow::Result<Self> {
        let certificates = Vec::from_iter(CertificateDer::pem_slice_iter(pem).flatten());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.clone());
        ensure!(!roots.is_empty(), "it holds no PEM certificate");
        Ok(Self { certificates, roots: Arc::new(roots), pins_any_name: false })
    }

    fn of_system() -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(!roots.is_empty(), "this system trusts no CA; name a CA file");
        Ok(Self { certificates: Vec::new(), roots: Arc::new(roots), pins_any_name: false })
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.certificates.iter().any(|certificate| other.certificates.contains(certificate))
    }
}

/// A client's TLS settings. Without `trusted`, the system's CAs are trusted.
pub fn client_config(trusted: Option<Authorities>, pair: Option<KeyPair>) -> anyhow::Result<ClientConfig> {
    let trusted = trusted.map_or_else(Authorities::of_system, Ok)?;
    client_config_with(Arc::new(verify::TrustedServer::new(Some(trusted))), pair)
}

/// A client's TLS settings that accept any server, for `insecure-skip-tls-verify`.
pub(crate) fn insecure_client_config(pair: Option<KeyPair>) -> anyhow::Result<ClientConfig> {
    client_config_with(Arc::new(verify::TrustedServer::new(None)), pair)
}

fn client_config_with(
    verifier: Arc<dyn ServerCertVerifier>,
    pair: Option<KeyPair>,
) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    Ok(match pair {
        Some(pair) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair.0))),
        None => builder.with_no_client_auth(),
    })
}
