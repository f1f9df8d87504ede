//! The identity in a client certificate. The chain is verified once per connection and set of CAs, and the expiry on every request.

use std::sync::{Arc, Mutex};

use config::ClientTrust;
use http::{HeaderMap, HeaderValue};
use rustls::pki_types::CertificateDer;
use transport::{
    http::tls::Authorities,
    secret::{hex, sha256},
    sync::lock,
};
use wire::headers::{REMOTE_CREDENTIAL_ID, REMOTE_GROUP, REMOTE_UID, REMOTE_USER};
use x509_parser::{
    der_parser::oid,
    prelude::{AttributeTypeAndValue, X509Certificate, X509Version, parse_x509_certificate},
};

use crate::server::ClientConnection;

/// The identity that a verified certificate proves: a front proxy, a user, both or neither.
pub(super) struct CertificateIdentity {
    pub(super) is_front_proxy: bool,
    /// The certificate's user, as `X-Remote-*` headers.
    pub(super) user: Option<HeaderMap>,
    not_after: i64,
}

/// The result of verifying a certificate: its identity, or why it was rejected.
pub(super) struct CheckedCertificate(Result<CertificateIdentity, String>);

/// In the extensions of a watch: when the identity ends that its certificate has proved.
#[derive(Clone, Copy)]
pub(crate) struct CertificateExpiry(pub(crate) jiff::Timestamp);

impl CheckedCertificate {
    pub(super) fn expiry(&self) -> Option<CertificateExpiry> {
        jiff::Timestamp::from_second(self.0.as_ref().ok()?.not_after).ok().map(CertificateExpiry)
    }

    /// The result as of now: a certificate that has expired since it was verified is rejected.
    pub(super) fn now(&self) -> Result<&CertificateIdentity, &str> {
        match &self.0 {
            Ok(identity) if jiff::Timestamp::now().as_second() > identity.not_after => Err("it has expired"),
            checked => checked.as_ref().map_err(String::as_str),
        }
    }
}

/// The user and groups of a client certificate that `authorities` have issued, or why the certificate is rejected.
pub(crate) fn verified_user(
    authorities: &Authorities,
    (leaf, intermediates): (&CertificateDer<'_>, &[CertificateDer<'_>]),
) -> Result<(String, Vec<String>), String> {
    let trust = ClientTrust { users: Some(authorities.clone()), front_proxy: None };
    let headers = verify_chain(&trust, leaf, intermediates)?.user.ok_or("it has no common name")?;
    let texts = |name| {
        headers.get_all(name).into_iter().map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
    };
    Ok((texts(REMOTE_USER).collect(), texts(REMOTE_GROUP).collect()))
}

/// What a connection's certificate has proved under the CAs of its last request. A reload replaces those, and so the result.
type Verified = Mutex<Option<(Arc<ClientTrust>, Arc<CheckedCertificate>)>>;

/// Verifies the client's certificate, and caches the result on the connection. `None` if there is no certificate.
pub(super) fn verify_once(
    trust: &Arc<ClientTrust>,
    client: &ClientConnection,
) -> Option<Arc<CheckedCertificate>> {
    let (leaf, intermediates) = client.certificates.split_first()?;
    let verified: &Verified = client.identity.get_or_init(|| Box::<Verified>::default()).downcast_ref()?;
    let mut last = lock(verified);
    last.take_if(|(known, _)| !Arc::ptr_eq(known, trust));
    let verify = || (trust.clone(), CheckedCertificate(verify_chain(trust, leaf, intermediates)).into());
    Some(last.get_or_insert_with(verify).1.clone())
}

fn verify_chain(
    trust: &ClientTrust,
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
) -> Result<CertificateIdentity, String> {
    let (_, parsed) =
        parse_x509_certificate(leaf).map_err(|error| format!("it cannot be parsed: {error}"))?;
    if parsed.version() != X509Version::V3 {
        return Err(
            "it is not X.509 version 3; issue it again with an extension, such as extendedKeyUsage".into()
        );
    }
    // If there are several common names, use the last, as Go does.
    let name = parsed.subject().iter_common_name().last().map(text).transpose()?.unwrap_or_default();
    let verify = |authorities: &Authorities| authorities.verify_client(leaf, intermediates);
    let as_user = trust.users.as_ref().map(verify);
    let as_front_proxy = trust.front_proxy.as_ref().map(|proxy| {
        verify(&proxy.authorities)
            .map(|_| proxy.allowed_names.is_empty() || proxy.allowed_names.iter().any(|n| n == name))
    });
    let is_front_proxy = as_front_proxy == Some(Ok(true));
    let user = match (as_user, as_front_proxy) {
        (Some(Ok(_)), _) if !name.is_empty() => Some(user_headers(name, &parsed, leaf)?),
        (Some(Ok(_)), _) | (_, Some(Ok(true))) => None,
        (_, Some(Ok(false))) => {
            return Err(format!("{name:?} is not among the front proxies' allowedNames"));
        }
        (Some(Err(cause)), _) | (None, Some(Err(cause))) => return Err(cause),
        (None, None) => None,
    };
    // The identity lasts until the earliest expiry in the chain. An intermediate that has already expired is
    // skipped, because it cannot be part of the accepted chain.
    let issuers =
        intermediates.iter().filter_map(|der| parse_x509_certificate(der).ok().map(|(_, issuer)| issuer));
    let ends =
        issuers.filter(|issuer| issuer.validity().is_valid()).map(|issuer| issuer.validity().not_after);
    let not_after = ends.fold(parsed.validity().not_after, Ord::min).timestamp();
    Ok(CertificateIdentity { is_front_proxy, user, not_after })
}

/// The user that the API server would see, had the certificate reached it.
fn user_headers(name: &str, certificate: &X509Certificate<'_>, der: &[u8]) -> Result<HeaderMap, String> {
    let subject = certificate.subject();
    let mut headers = HeaderMap::from_iter([(REMOTE_USER, header_value(name)?)]);
    for group in subject.iter_organization() {
        headers.append(REMOTE_GROUP, header_value(text(group)?)?);
    }
    // Kubernetes' own attribute for a user's UID.
    for uid in subject.iter_by_oid(&oid!(1.3.6.1.4.1.57683.2)) {
        if headers.insert(REMOTE_UID, header_value(text(uid)?)?).is_some() {
            return Err("it has more than one UID".into());
        }
    }
    headers.insert(REMOTE_CREDENTIAL_ID, header_value(&format!("X509SHA256={}", hex(&sha256(der))))?);
    Ok(headers)
}

fn text<'a>(attribute: &'a AttributeTypeAndValue<'_>) -> Result<&'a str, String> {
    attribute.as_str().map_err(|_| "its subject is not UTF-8".into())
}

/// Refuses surrounding whitespace: HTTP trims a header's value, which would turn the user `admin ` into `admin`.
fn header_value(text: &str) -> Result<HeaderValue, String> {
    let value = HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| text.trim_ascii() == text);
    value.ok_or_else(|| format!("its subject holds {text:?}, which a header cannot carry unchanged"))
}
