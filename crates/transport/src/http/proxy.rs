//! Chooses the proxy for a kubeconfig's server as Go does, and tunnels through it.

use std::future::ready;

use anyhow::{Context, bail};
use futures_util::{TryFutureExt, future::BoxFuture};
use http::Uri;
use hyper_util::{
    client::{
        legacy::connect::proxy::{SocksV5, Tunnel},
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioIo,
};
use tower::{ServiceExt, service_fn};

use super::{
    BoxError,
    connect::{AnyStream, Origin},
};

/// Which proxy to use. Not `Debug`, because a proxy's URL may hold a password.
#[derive(Clone, PartialEq)]
pub(crate) enum Proxy {
    None,
    /// `HTTPS_PROXY` or `HTTP_PROXY`, except for loopback and for the hosts in `NO_PROXY`.
    FromEnvironment,
    At(String),
}

impl Proxy {
    pub(crate) fn at(url: &str) -> anyhow::Result<Self> {
        let has_scheme = url.contains("://");
        Hop::parse(url)
            .filter(|_| has_scheme)
            .context("write it as http://, https:// or socks5://, then host:port")?;
        Ok(Self::At(url.into()))
    }

    /// `None` if the connection to `origin` is direct.
    pub(crate) fn hop_to(&self, origin: &Origin) -> anyhow::Result<Option<Hop>> {
        let name = if origin.is_tls() { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        let url = match self {
            Self::None => None,
            Self::At(url) => Some(url.clone()),
            Self::FromEnvironment
                if origin.is_loopback() || is_excepted(origin, &variable("NO_PROXY").unwrap_or_default()) =>
            {
                None
            }
            Self::FromEnvironment => variable(name),
        };
        let Some(url) = url else { return Ok(None) };
        match Hop::parse(&url) {
            None => bail!("{name} is not the URL of an http, https or socks5 proxy"),
            hop => Ok(hop),
        }
    }
}

/// The first non-empty value of an environment variable, trying its upper-case name and then its lower-case name.
pub fn variable(name: &str) -> Option<String> {
    [name, &name.to_lowercase()]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

/// Whether `NO_PROXY` covers `origin`. Adds Go's `host:port`, `*.domain` and subdomain-only `.domain` to curl's rules.
fn is_excepted(origin: &Origin, no_proxy: &str) -> bool {
    let no_proxy = no_proxy.to_lowercase();
    let port = format!(":{}", origin.port());
    no_proxy.split(',').map(str::trim).any(|entry| {
        let host =
            entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['[', ']']).trim_start_matches('*');
        let is_apex = host.strip_prefix('.').is_some_and(|domain| domain.eq_ignore_ascii_case(origin.host()));
        let matcher = Matcher::builder().all("proxy").no(host).build();
        entry == "*"
            || (!is_apex && origin.to_string().parse().is_ok_and(|uri| matcher.intercept(&uri).is_none()))
    })
}

/// A proxy, and the credential for it.
#[derive(Clone)]
pub(crate) struct Hop {
    /// The proxy's address. The scheme is https only if the proxy itself speaks TLS.
    pub(super) origin: Origin,
    is_socks: bool,
    parsed: Intercept,
}

impl Hop {
    fn parse(url: &str) -> Option<Self> {
        // In Go the last `@` ends the password.
        let url = url.replacen('@', "%40", url.matches('@').count().saturating_sub(1));
        let parsed = Matcher::builder().all(url).build().intercept(&Uri::from_static("https://any"))?;
        let uri = parsed.uri();
        let (is_socks, origin) = match uri.scheme_str()? {
            "http" | "https" => (false, uri.to_string()),
            "socks5" | "socks5h" => {
                (true, format!("http://{}:{}", uri.host()?, uri.port_u16().unwrap_or(1080)))
            }
            _ => return None,
        };
        Some(Self { origin: Origin::parse_any(&origin).ok()?, is_socks, parsed })
    }

    /// Turns a connection to the proxy into one to `target`. The proxy looks up the target's name.
    pub(super) fn tunnel(
        &self,
        stream: AnyStream,
        target: Uri,
    ) -> BoxFuture<'static, Result<AnyStream, BoxError>> {
        let mut stream = Some(TokioIo::new(stream));
        let connected = service_fn(move |_: Uri| {
            ready(stream.take().ok_or_else(|| std::io::Error::other("it is used up")))
        });
        let proxy = self.parsed.uri().clone();
        if self.is_socks {
            let socks = self
                .parsed
                .raw_auth()
                .into_iter()
                .fold(SocksV5::new(proxy, connected), |socks, (user, password)| {
                    socks.with_auth(user.into(), password.into())
                });
            return Box::pin(socks.oneshot(target).map_ok(TokioIo::into_inner).err_into());
        }
        let tunnel = self
            .parsed
            .basic_auth()
            .cloned()
            .into_iter()
            .fold(Tunnel::new(proxy, connected), Tunnel::with_auth);
        Box::pin(tunnel.oneshot(target).map_ok(TokioIo::into_inner).err_into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (host, list, is_direct) in [
            ("api.example.com", "", false),
            ("api.example.com", "other, Example.com", true),
            ("api.example.com", "ample.com", false),
            ("api.example.com", "*.example.com", true),
            ("example.com", ".example.com", false),
            ("api.example.com", "api.example.com:6443", true),
            ("api.example.com", "api.example.com:443", false),
            ("10.1.2.3", "10.0.0.0/8", true),
            ("10.1.2.3", "*", true),
            ("[fd00::1]", "[fd00::1]:6443", true),
        ] {
            let origin = format!("https://{host}:6443").parse().unwrap();
            assert_eq!(is_excepted(&origin, list), is_direct, "{host} with {list}");
        }
    }
}
