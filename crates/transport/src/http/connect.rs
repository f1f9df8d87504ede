//! Opens connections to one server.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{
    Uri,
    uri::{Authority, Scheme},
};
use rustls::{ClientConfig, pki_types::ServerName};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    net::{TcpStream, UnixStream, lookup_host},
    time::sleep,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;

use super::{
    BoxError,
    proxy::{Hop, Proxy},
};

/// The size of a read buffer below rustls, which reads only 4 KiB at a time. Only connections that offer HTTP/2 get the
/// buffer, because HTTP/1.1 connections can be numerous.
const READ_AHEAD: usize = 64 << 10;
/// How long to wait on one of a host's addresses before also trying the next.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(500);

/// A server's URL.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub(crate) scheme: Scheme,
    pub(crate) authority: Authority,
    /// The prefix of every request's path. Empty, or starts with a slash and does not end with one.
    pub base_path: String,
}

impl Origin {
    pub fn is_tls(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    pub fn has_base_path(&self) -> bool {
        !self.base_path.is_empty()
    }

    /// Whether the host is a name, and not an IP address.
    pub fn is_named(&self) -> bool {
        self.ip().is_none()
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host().parse().ok()
    }

    pub async fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(lookup_host((self.host(), self.port())).await?.collect())
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.host() == "localhost" || self.host().parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    pub(crate) fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(if self.is_tls() { 443 } else { 80 })
    }

    /// Like `from_str`, but also accepts plain HTTP beyond loopback, for a caller that sends no credential there.
    pub(crate) fn parse_any(url: &str) -> anyhow::Result<Self> {
        const EXAMPLE: &str = "write it as https://host:6443";
        let uri: Uri = url.parse().with_context(|| format!("not a URL; {EXAMPLE}"))?;
        let (Some(scheme), Some(authority)) = (uri.scheme(), uri.authority()) else {
            bail!("the URL has no scheme or no host; {EXAMPLE}")
        };
        ensure!([Scheme::HTTP, Scheme::HTTPS].contains(scheme), "the URL's scheme is not https; {EXAMPLE}");
        ensure!(
            !authority.as_str().contains('@') && uri.query().is_none(),
            "the URL has a user or a query; {EXAMPLE}"
        );
        ensure!(
            authority.port().is_some() || authority == authority.host(),
            "the URL's port is not valid; {EXAMPLE}"
        );
        let base_path = uri.path().trim_end_matches('/').into();
        Ok(Self { scheme: scheme.clone(), authority: authority.clone(), base_path })
    }
}

/// Plain HTTP is for loopback only, because requests carry credentials.
impl FromStr for Origin {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> anyhow::Result<Self> {
        let origin = Self::parse_any(url)?;
        ensure!(
            origin.is_tls() || origin.is_loopback(),
            "plain http would expose credentials, so it is for loopback only; use https"
        );
        Ok(origin)
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}://{}{}", self.scheme, self.authority, self.base_path)
    }
}

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Duplex for T {}

pub(crate) type AnyStream = Box<dyn Duplex>;
/// A connection. Direct TLS, the usual case, is not boxed, to avoid dynamic dispatch.
pub(crate) type Stream = Either<TlsStream<BufReader<TcpStream>>, AnyStream>;

#[derive(Clone)]
struct Tls {
    name: ServerName<'static>,
    any_version: TlsConnector,
    http1: TlsConnector,
}

impl Tls {
    /// Performs the handshake. Returns the stream, and whether ALPN chose HTTP/2.
    async fn start<S: Duplex>(
        &self,
        stream: S,
        offer_http2: bool,
    ) -> io::Result<(TlsStream<BufReader<S>>, bool)> {
        let (connector, ahead) = if offer_http2 { (&self.any_version, READ_AHEAD) } else { (&self.http1, 1) };
        let stream = connector.connect(self.name.clone(), BufReader::with_capacity(ahead, stream)).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((stream, is_http2))
    }
}

/// The settings for connecting to one server. Holds no connection itself.
#[derive(Clone)]
pub struct Connector {
    pub origin: Origin,
    /// The only address to connect to. `None` means any address of the origin's host.
    address: Option<SocketAddr>,
    /// A Unix socket to connect to, in place of the origin's host.
    socket: Option<Arc<Path>>,
    tls: Option<Tls>,
    /// The proxy to go through, and how to connect to it.
    proxy: Option<Arc<(Hop, Self)>>,
}

impl Connector {
    /// `tls` is called only for an https origin. `server_name` replaces the host in the handshake.
    pub fn new(
        origin: Origin,
        server_name: Option<&str>,
        tls: impl FnOnce() -> anyhow::Result<ClientConfig>,
    ) -> anyhow::Result<Self> {
        if !origin.is_tls() {
            return Ok(Self { origin, address: None, socket: None, tls: None, proxy: None });
        }
        let name = server_name.unwrap_or(origin.host());
        let name =
            ServerName::try_from(name.to_owned()).with_context(|| format!("{name:?} is not a host name"))?;
        let config = tls()?;
        let offering = |protocols: &[&str]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        let tls = Tls { name, any_version: offering(&["h2", "http/1.1"]), http1: offering(&["http/1.1"]) };
        Ok(Self { origin, address: None, socket: None, tls: Some(tls), proxy: None })
    }

    /// Connects through `proxy`, if that applies to the origin. As in Go, an https proxy gets the same `tls` settings.
    pub(crate) fn through(
        self,
        proxy: &Proxy,
        tls: impl FnOnce() -> anyhow::Result<ClientConfig>,
    ) -> anyhow::Result<Self> {
        let Some(hop) = proxy.hop_to(&self.origin)? else { return Ok(self) };
        let to_proxy = Self::new(hop.origin.clone(), None, tls)?;
        Ok(Self { proxy: Some(Arc::new((hop, to_proxy))), ..self })
    }

    /// A connector for another server, with the same CA and certificate.
    pub fn to(&self, origin: Origin) -> anyhow::Result<Self> {
        let config = || {
            Ok(ClientConfig::clone(
                self.tls.as_ref().context("there is no CA to verify it with")?.http1.config(),
            ))
        };
        Self::new(origin, None, config)
    }

    pub fn at(&self, address: Option<SocketAddr>) -> Self {
        Self { address, ..self.clone() }
    }

    pub fn over_socket(self, path: PathBuf) -> Self {
        Self { socket: Some(path.into()), ..self }
    }

    /// A new connection, and whether it speaks HTTP/2.
    pub async fn connect(&self, offer_http2: bool) -> Result<(Stream, bool), BoxError> {
        if let Some(path) = &self.socket {
            return self.start_over(Box::new(UnixStream::connect(path).await?), offer_http2).await;
        }
        let Some((hop, to_proxy)) = self.proxy.as_deref() else {
            return self.connect_directly(offer_http2).await;
        };
        let Origin { scheme, authority, .. } = &self.origin;
        let target = format!("{scheme}://{}:{}", authority.host(), self.origin.port()).parse()?;
        let tunnel = async { hop.tunnel(Box::new(to_proxy.connect_directly(false).await?.0), target).await };
        let tunnel = tunnel.await.map_err(|cause| {
            anyhow::Error::from_boxed(cause).context(format!("at the proxy {}", hop.origin.authority))
        })?;
        self.start_over(tunnel, offer_http2).await
    }

    async fn start_over(&self, stream: AnyStream, offer_http2: bool) -> Result<(Stream, bool), BoxError> {
        let Some(tls) = &self.tls else { return Ok((Either::Right(stream), false)) };
        let (stream, is_http2) = tls.start(stream, offer_http2).await?;
        Ok((Either::Right(Box::new(stream)), is_http2))
    }

    /// Races the host's addresses, and uses the first connection to finish its handshake.
    async fn connect_directly(&self, offer_http2: bool) -> Result<(Stream, bool), BoxError> {
        let mut untried = match self.address {
            Some(address) => vec![address].into_iter(),
            None => self.origin.addresses().await?.into_iter(),
        };
        let mut attempts = FuturesUnordered::new();
        let mut failure = "its name has no address".into();
        loop {
            attempts.extend(untried.next().map(|address| self.connect_to(address, offer_http2)));
            tokio::select! {
                attempt = attempts.next() => match attempt {
                    Some(Ok(connection)) => return Ok(connection),
                    Some(Err(cause)) => failure = cause,
                    None => return Err(failure),
                },
                () = sleep(NEXT_ADDRESS_DELAY), if untried.len() > 0 => {}
            }
        }
    }

    async fn connect_to(&self, address: SocketAddr, offer_http2: bool) -> Result<(Stream, bool), BoxError> {
        let tcp = TcpStream::connect(address).await?;
        set_socket_options(&tcp)?;
        let Some(tls) = &self.tls else { return Ok((Either::Right(Box::new(tcp)), false)) };
        let (stream, is_http2) = tls.start(tcp, offer_http2).await?;
        Ok((Either::Left(stream), is_http2))
    }
}

impl std::fmt::Display for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.socket {
            Some(path) => path.display().fmt(f),
            None => self.origin.fmt(f),
        }
    }
}

/// Sets `TCP_NODELAY`, so that small events are sent at once, and keepalive, so that a vanished peer is noticed without
/// a timeout on idle streams.
pub fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(20)).with_interval(Duration::from_secs(4));
    SockRef::from(stream).set_tcp_keepalive(&probes)
}
