//! Verifies a peer's certificate chain as Go does, which also accepts a peer whose own certificate says `CA:TRUE`.
//!
//! webpki refuses such a certificate before it checks anything else. So webpki gets a copy with that flag cleared, and
//! runs every check on the copy, except that the issuer's signature is verified against the original.

use rustls::{
    Error,
    client::{verify_server_cert_signed_by_trust_anchor, verify_server_name},
    pki_types::{
        AlgorithmIdentifier, CertificateDer, InvalidSignature, ServerName, SignatureVerificationAlgorithm,
        UnixTime,
    },
    server::ParsedCertificate,
};
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::{oid_registry::OID_X509_EXT_BASIC_CONSTRAINTS, parse_x509_certificate};

use super::{Authorities, provider};

/// The DER of `BOOLEAN TRUE`, which begins the basic constraints of a `CA:TRUE` certificate.
const IS_CA: [u8; 3] = [0x01, 0x01, 0xff];

impl Authorities {
    pub(super) fn verify_server(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Error> {
        as_end_entity(leaf, |leaf, algorithms| {
            let leaf = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(&leaf, &self.roots, intermediates, now, algorithms)?;
            verify_server_name(&leaf, name)
        })
    }

    pub fn verify_client(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
    ) -> Result<(), String> {
        let verified = as_end_entity(leaf, |leaf, algorithms| {
            let roots = &self.roots.roots;
            let now = UnixTime::now();
            let usage = KeyUsage::client_auth();
            EndEntityCert::try_from(leaf)?
                .verify_for_usage(algorithms, roots, intermediates, now, usage, None, None)
                .map(drop)
        });
        verified.map_err(|error| match error {
            webpki::Error::CertExpired { .. } => "it has expired".into(),
            webpki::Error::CertNotValidYet { .. } => "it is not valid yet".into(),
            webpki::Error::RequiredEkuNotFoundContext(_) => {
                "its extended key usage does not allow client authentication".into()
            }
            other => format!("invalid peer certificate: {other}"),
        })
    }
}

/// Calls `verify` with `leaf`, its `CA:TRUE` cleared, and with algorithms that still accept the issuer's signature.
fn as_end_entity<T>(
    leaf: &CertificateDer<'_>,
    verify: impl FnOnce(&CertificateDer<'_>, &[&dyn SignatureVerificationAlgorithm]) -> T,
) -> T {
    let algorithms = provider().signature_verification_algorithms.all;
    let Some((signed, flag)) = find_ca_flag(leaf) else { return verify(leaf, algorithms) };
    let mut copy = leaf.to_vec();
    copy[flag] = 0;
    let original = &leaf[signed.clone()];
    let changed = &copy[signed];
    let algorithms = Vec::from_iter(algorithms.iter().map(|&inner| OnOriginal { inner, original, changed }));
    verify(&copy.as_slice().into(), &Vec::from_iter(algorithms.iter().map(|algorithm| algorithm as _)))
}

/// The range of a certificate's signed part, and the offset of its `CA:TRUE` byte, both within `der`.
fn find_ca_flag(der: &[u8]) -> Option<(std::ops::Range<usize>, usize)> {
    let (_, parsed) = parse_x509_certificate(der).ok()?;
    let constraints = parsed.get_extension_unique(&OID_X509_EXT_BASIC_CONSTRAINTS).ok()??.value;
    // The fields follow a sequence's tag and length.
    let flag = constraints.get(2..5).filter(|field| *field == IS_CA)?.last()?;
    let signed: &[u8] = parsed.tbs_certificate.as_ref();
    let start = der.element_offset(signed.first()?)?;
    Some((start..start + signed.len(), der.element_offset(flag)?))
}

/// A signature algorithm that verifies `original` whenever it is asked to verify `changed`.
#[derive(Debug)]
struct OnOriginal<'a> {
    inner: &'a dyn SignatureVerificationAlgorithm,
    original: &'a [u8],
    changed: &'a [u8],
}

impl SignatureVerificationAlgorithm for OnOriginal<'_> {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        self.inner.verify_signature(
            key,
            if message == self.changed { self.original } else { message },
            signature,
        )
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.signature_alg_id()
    }
}
