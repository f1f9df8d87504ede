//! The verifiers of the TLS handshake, which follow Go's behaviour where it differs from rustls' default.

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use x509_parser::{parse_x509_certificate, public_key::PublicKey, x509::X509Version};

use super::{Authorities, provider};

/// Implements the check that the peer holds its certificate's private key, which neither verifier relaxes.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            // Verify with the raw public key, so that a certificate which webpki cannot parse (X.509 v1) passes the
            // handshake. The client's request then gets a 401 that names the cause.
            let (_, parsed) =
                parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
            let key = parsed.public_key().raw.into();
            crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

/// Lets any client certificate through the handshake. The gate verifies the chain later, with `verify_client`.
#[derive(Debug)]
pub(super) struct AnyClient {
    hints: Vec<DistinguishedName>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl AnyClient {
    pub(super) fn new(authorities: &[Authorities]) -> Self {
        let hints = authorities.iter().flat_map(|authorities| authorities.roots.subjects()).collect();
        Self { hints, algorithms: provider().signature_verification_algorithms }
    }
}

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_signatures!();
}

/// Trusts a server whose chain leads to the CA file, or whose own certificate is in that file.
#[derive(Debug)]
pub(super) struct TrustedServer {
    /// `None` trusts any server.
    trusted: Option<Authorities>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl TrustedServer {
    pub(super) fn new(trusted: Option<Authorities>) -> Self {
        Self { trusted, algorithms: provider().signature_verification_algorithms }
    }
}

impl ServerCertVerifier for TrustedServer {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let (_, parsed) = parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
        let is_pinned = trusted.certificates.contains(leaf);
        let reissue = |cause, fix| {
            Err(Error::General(format!("the server's certificate {cause}; issue it again with {fix}")))
        };
        if matches!(parsed.public_key().parsed(), Ok(PublicKey::RSA(key)) if key.key_size() <= 2040) {
            return reissue("has an RSA key under 2,048 bits", "a key from `openssl genrsa 2048`");
        }
        if !is_pinned && parsed.version() != X509Version::V3 {
            return reissue("is not X.509 version 3", "`openssl req -addext subjectAltName=...`");
        }
        if !is_pinned {
            trusted.verify_server(leaf, intermediates, name, now)?;
        } else if !parsed.validity().is_valid() {
            return Err(CertificateError::Expired.into());
        } else if !trusted.pins_any_name {
            verify_server_name(&leaf.try_into()?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}
