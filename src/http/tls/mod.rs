//! TLS settings for both sides, from PEM files.

#[cfg(feature = "cli")]
pub(crate) mod issue;
mod server;
mod verify;

use std::{path::Path, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use rustls::{
    ClientConfig, InconsistentKeys, RootCertStore,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
};
pub(crate) use server::ServerTls;

use crate::util::files;

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

pub(crate) fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(files::read_text(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

/// A certificate chain and the key that goes with it.
#[derive(Clone)]
pub(crate) struct KeyPair(Arc<CertifiedKey>);

impl KeyPair {
    pub(crate) fn read(chain: Vec<CertificateDer<'static>>, key_file: &Path) -> anyhow::Result<Self> {
        let key_name = key_file.display();
        // Drop the parser's own error, which may quote the key file.
        let key = PrivateKeyDer::from_pem_slice(files::read_text(key_file)?.as_bytes()).map_err(|_| {
            anyhow!("{key_name} holds no unencrypted PEM private key (PKCS#1, SEC1 or PKCS#8)")
        })?;
        match CertifiedKey::from_der(chain, key, &provider()) {
            Ok(pair) => Ok(Self(Arc::new(pair))),
            Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
                Err(anyhow!("{key_name} is not the key of the first certificate in certFile"))
            }
            Err(error) => Err(anyhow!(
                "cannot use {key_name} with the certificate: {error}; use RSA of at least 2,048 bits, ECDSA or Ed25519"
            )),
        }
    }
}

/// Certificates to trust.
#[derive(Clone, Debug)]
pub(crate) struct Authorities {
    certificates: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
}

impl Authorities {
    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        let certificates = read_certificates(path)?;
        let mut roots = RootCertStore::empty();
        for certificate in &certificates {
            roots
                .add(certificate.clone())
                .with_context(|| format!("{} holds a bad certificate", path.display()))?;
        }
        Ok(Self { certificates, roots: Arc::new(roots) })
    }

    fn of_system() -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(!roots.is_empty(), "this system trusts no CA; name a CA file");
        Ok(Self { certificates: Vec::new(), roots: Arc::new(roots) })
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.certificates.iter().any(|certificate| other.certificates.contains(certificate))
    }

    pub(crate) fn client_verifier(&self) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
        Ok(WebPkiClientVerifier::builder_with_provider(self.roots.clone(), provider()).build()?)
    }
}

/// A client's TLS settings. Without `trusted`, the system's CAs are trusted.
pub(crate) fn client_config(
    trusted: Option<Authorities>,
    pair: Option<KeyPair>,
) -> anyhow::Result<ClientConfig> {
    let trusted = trusted.map_or_else(Authorities::of_system, Ok)?;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verify::TrustedServer::new(&trusted)?));
    Ok(match pair {
        Some(pair) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair.0))),
        None => builder.with_no_client_auth(),
    })
}
