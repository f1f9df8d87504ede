//! Headers with a meaning to the API server or to proxies.

use base64::Engine;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{
        ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, SEC_WEBSOCKET_EXTENSIONS, SEC_WEBSOCKET_PROTOCOL,
        TE, UPGRADE,
    },
};

use crate::token::BASE64_URL;

pub const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");
/// Lists the shards whose gates have forwarded a request to another gate, to prevent loops.
pub const SENT_ON_FROM: HeaderName = HeaderName::from_static("shardgate-sent-on-from");
pub const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");
pub const REMOTE_USER: HeaderName = HeaderName::from_static("x-remote-user");
pub const REMOTE_UID: HeaderName = HeaderName::from_static("x-remote-uid");
pub const REMOTE_GROUP: HeaderName = HeaderName::from_static("x-remote-group");
/// The `extra` user attribute that the API server gives a user who logs in with a certificate.
pub const REMOTE_CREDENTIAL_ID: HeaderName =
    HeaderName::from_static("x-remote-extra-authentication.kubernetes.io%2fcredential-id");

/// Browsers cannot set `Authorization` on a WebSocket, so they offer the token as a sub-protocol.
const WEBSOCKET_BEARER: &str = "base64url.bearer.authorization.k8s.io.";

/// Whether a header asserts an identity, which only a front proxy may do.
pub fn is_remote(name: &HeaderName) -> bool {
    name.as_str().starts_with("x-remote-")
}

pub fn is_impersonation(name: &HeaderName) -> bool {
    name.as_str().starts_with("impersonate-")
}

pub fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: Vec<HeaderName> = headers.keys().filter(|name| unwanted(name)).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

/// The comma-separated items of every line of a header.
pub fn items<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let lines = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

/// Removes the hop-by-hop headers. A request for an upgrade keeps `Connection: Upgrade` and its `Upgrade` header.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let is_fixed = |name: &HeaderName| {
        matches!(name.as_str(), "connection" | "keep-alive" | "proxy-connection" | "te" | "upgrade")
            || matches!(name.as_str(), "transfer-encoding" | "proxy-authenticate" | "proxy-authorization")
    };
    if !headers.keys().any(is_fixed) {
        return;
    }
    let named: Vec<HeaderName> = items(headers, &CONNECTION).filter_map(|item| item.parse().ok()).collect();
    let upgrade = requested_upgrade(headers).cloned();
    let wants_trailers = items(headers, &TE).any(|item| item == "trailers");
    remove_where(headers, is_fixed);
    for name in named {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
    if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
}

/// The protocol of a valid upgrade request. Never h2c, whose tunnel would carry requests that the gate does not see.
pub fn requested_upgrade(headers: &HeaderMap) -> Option<&HeaderValue> {
    let has = |name, token: &str| items(headers, name).any(|item| item.eq_ignore_ascii_case(token));
    headers.get(UPGRADE).filter(|_| has(&CONNECTION, "upgrade") && !has(&UPGRADE, "h2c"))
}

/// Whether a request whose hop-by-hop headers have been removed asks for an upgrade.
pub fn is_upgrade(headers: &HeaderMap) -> bool {
    headers.contains_key(UPGRADE)
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Makes a request ask for a response that the gate can read: uncompressed, and JSON in place of YAML or
/// CBOR. Clients decode by the response's Content-Type, and JSON is YAML.
pub fn ask_for_readable(request: &mut HeaderMap) {
    request.remove(ACCEPT_ENCODING);
    request.remove(SEC_WEBSOCKET_EXTENSIONS);
    let is_unreadable =
        |item: &str| item.starts_with("application/yaml") || item.starts_with("application/cbor");
    if !items(request, &ACCEPT).any(is_unreadable) {
        return;
    }
    let readable = items(request, &ACCEPT).map(|item| match is_unreadable(item) {
        true => format!("application/json{}", &item[item.find(';').unwrap_or(item.len())..]),
        false => item.into(),
    });
    if let Ok(accept) = HeaderValue::try_from(readable.collect::<Vec<_>>().join(",")) {
        request.insert(ACCEPT, accept);
    }
}

/// The caller's own credential as an `Authorization` value, wherever the request carries it.
pub fn authorization(headers: &HeaderMap) -> Option<HeaderValue> {
    let mut value = headers.get(AUTHORIZATION).cloned().or_else(|| {
        let encoded =
            items(headers, &SEC_WEBSOCKET_PROTOCOL).find_map(|p| p.strip_prefix(WEBSOCKET_BEARER))?;
        HeaderValue::try_from([b"Bearer ", BASE64_URL.decode(encoded).ok()?.as_slice()].concat()).ok()
    })?;
    value.set_sensitive(true);
    Some(value)
}

/// The WebSocket sub-protocols that the client offers, without the one that carries a token.
pub(super) fn websocket_protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    items(headers, &SEC_WEBSOCKET_PROTOCOL).filter(|protocol| !protocol.starts_with(WEBSOCKET_BEARER))
}

/// Removes the caller's own credential from both `Authorization` and the WebSocket sub-protocols.
pub fn remove_authorization(headers: &mut HeaderMap) {
    headers.remove(AUTHORIZATION);
    match HeaderValue::try_from(websocket_protocols(headers).collect::<Vec<_>>().join(", ")) {
        Ok(others) if !others.is_empty() => headers.insert(SEC_WEBSOCKET_PROTOCOL, others),
        _ => headers.remove(SEC_WEBSOCKET_PROTOCOL),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(lines: &[(&'static str, &str)]) -> HeaderMap {
        lines.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect()
    }

    #[test]
    fn hop_by_hop_headers_go_and_an_upgrade_stays() {
        for (before, after) in [
            (
                map(&[("connection", "keep-alive, X-Mine"), ("x-mine", "1"), ("accept", "a")]),
                map(&[("accept", "a")]),
            ),
            (map(&[("upgrade", "websocket")]), map(&[])),
            (map(&[("connection", "Upgrade"), ("upgrade", "h2c")]), map(&[])),
            (map(&[("te", "gzip, trailers")]), map(&[("te", "trailers")])),
            (
                map(&[("connection", "keep-alive, upgrade"), ("upgrade", "SPDY/3.1")]),
                map(&[("connection", "Upgrade"), ("upgrade", "SPDY/3.1")]),
            ),
        ] {
            let mut headers = before;
            remove_hop_by_hop(&mut headers);
            assert_eq!(headers, after);
        }
    }

    #[test]
    fn a_token_in_a_websocket_protocol_is_a_credential() {
        let mut headers =
            map(&[("sec-websocket-protocol", &format!("{WEBSOCKET_BEARER}c2VjcmV0, v5.channel.k8s.io"))]);
        assert_eq!(authorization(&headers).unwrap(), "Bearer secret");
        remove_authorization(&mut headers);
        assert_eq!(headers, map(&[("sec-websocket-protocol", "v5.channel.k8s.io")]));
    }
}
