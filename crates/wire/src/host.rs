//! The host that a request names.

use std::{borrow::Cow, net::Ipv6Addr};

use http::{HeaderMap, Uri, header::HOST};

/// The one spelling of a host without a port: in lower case, without a final dot or brackets.
pub fn normalized(host: &str) -> Cow<'_, str> {
    if let Some(ip) =
        host.contains(':').then(|| host.trim_matches(['[', ']']).parse::<Ipv6Addr>().ok()).flatten()
    {
        return ip.to_string().into();
    }
    let host = host.strip_suffix('.').unwrap_or(host);
    if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    }
}

/// The host in the request's target, or else in its `Host` header.
pub fn of_request<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> Option<Cow<'a, str>> {
    let from_header = || {
        let authority = headers.get(HOST)?.to_str().ok()?;
        Some(
            authority
                .rsplit_once(':')
                .filter(|_| !authority.ends_with(']'))
                .map_or(authority, |(host, _)| host),
        )
    };
    uri.host().or_else(from_header).map(normalized)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_the_same_however_it_is_spelled() {
        for (authority, expected) in [
            ("One.Example.:6443", "one.example"),
            ("one", "one"),
            ("10.0.0.1:443", "10.0.0.1"),
            ("[0::1]:443", "::1"),
            ("[::1]", "::1"),
        ] {
            let headers = HeaderMap::from_iter([(HOST, authority.parse().unwrap())]);
            assert_eq!(of_request(&Uri::default(), &headers).unwrap(), expected);
            assert_eq!(
                of_request(&format!("https://{authority}/api").parse().unwrap(), &HeaderMap::new()).unwrap(),
                expected
            );
        }
    }
}
