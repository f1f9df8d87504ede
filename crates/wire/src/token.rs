//! The claims of a JSON Web Token, read without verifying it: its cluster, and its subject.
//!
//! kcp reads the cluster claim without verifying the token, to route in-cluster clients that send no `/clusters/`
//! prefix. The gate must find the claim wherever kcp does, so this module errs on the side of finding one.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};

use crate::members::Members;

/// Base64url that ignores stray bits in the last character, as Go's decoders do. Padding is optional.
pub(super) const BASE64_URL: GeneralPurpose = GeneralPurpose::new(
    &alphabet::URL_SAFE,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// The JSON of the claims in an `Authorization` value.
fn payload(authorization: &[u8]) -> Option<String> {
    let mut token = String::from_utf8_lossy(authorization.strip_prefix(b"Bearer ")?).into_owned();
    // kcp's JOSE library drops white space, and also accepts the JSON serialization of a JWS.
    token.retain(|c| !c.is_whitespace());
    let payload = if token.starts_with('{') {
        BASE64_URL.decode(Members::of(&token)?.text("payload")?)
    } else {
        BASE64_URL.decode(token.split('.').nth(1)?)
    };
    Some(String::from_utf8_lossy(&payload.ok()?).into_owned())
}

/// The claims that stay the same when a token is renewed.
pub struct TokenSubject {
    pub issuer: String,
    pub name: String,
    /// The UID of the Pod to which a service account's token is bound, or empty.
    pub pod: String,
}

impl TokenSubject {
    /// Reads the claims without checking the signature. Trust them only once a server has accepted the token.
    pub fn claimed_in(authorization: &[u8]) -> Option<Self> {
        let payload = payload(authorization)?;
        let claims = Members::of(&payload)?;
        let pod = || Members::of(Members::of(claims.get("kubernetes.io")?)?.get("pod")?)?.text("uid");
        Some(Self { issuer: claims.text("iss")?, name: claims.text("sub")?, pod: pod().unwrap_or_default() })
    }
}

/// The cluster named by an `Authorization` value.
pub(super) fn claimed_cluster(authorization: &[u8]) -> Option<String> {
    let payload = payload(authorization)?;
    let claims = Members::of(&payload)?;
    let bound = claims.get("kubernetes.io").and_then(Members::of).and_then(|bound| bound.text("clusterName"));
    bound.or_else(|| claims.text("kubernetes.io/serviceaccount/clusterName"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_claim_wins_over_the_legacy_one() {
        for (claims, cluster) in [
            (r#"{"kubernetes.io":{"clusterName":"a"}}"#, Some("a")),
            (r#"{"kubernetes.io/serviceaccount/clusterName":"b"}"#, Some("b")),
            (
                r#"{"kubernetes.io":{"clusterName":"a"},"kubernetes.io/serviceaccount/clusterName":"b"}"#,
                Some("a"),
            ),
            (
                r#"{"kubernetes.io":{"clusterName":1},"kubernetes.io/serviceaccount/clusterName":"b"}"#,
                Some("b"),
            ),
            (r#"{"kubernetes.io":{"namespace":"a"}}"#, None),
            ("[]", None),
        ] {
            let header = format!("Bearer e30.{}.c2ln", BASE64_URL.encode(claims));
            assert_eq!(claimed_cluster(header.as_bytes()).as_deref(), cluster, "{claims}");
        }
    }

    #[test]
    fn the_claim_is_found_in_every_form_that_kcp_reads() {
        let payload = BASE64_URL.encode(r#"{"kubernetes.io":{"clusterName":"a"}}"#);
        let (head, tail) = payload.split_at(9);
        for (header, found) in [
            (format!("Bearer e30.{}.c2ln", payload.trim_end_matches('=')), true),
            (format!("Bearer  e30.{head} {tail}.c2ln"), true),
            (format!(r#"Bearer {{"protected":"e30","payload":"{payload}","signature":"c2ln"}}"#), true),
            (format!("bearer e30.{payload}.c2ln"), false),
            ("Bearer opaque".into(), false),
        ] {
            assert_eq!(claimed_cluster(header.as_bytes()).is_some(), found, "{header}");
        }
    }
}
