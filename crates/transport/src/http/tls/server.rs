//! A listener's side of the handshake.

use std::{io, sync::Arc};

use rustls::{
    NamedGroup::{self, X25519, secp256r1, secp384r1},
    ServerConfig,
    crypto::CryptoProvider,
    server::Acceptor,
    sign::SingleCertAndKey,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use super::{Authorities, KeyPair, provider, verify::AnyClient};

/// A listener's TLS settings, with and without the P-384 group.
///
/// Unless a post-quantum group is available, rustls chooses P-384 whenever it can. Most clients list P-384 but send a
/// key for another curve, so that would cost them a second round trip, and the gate a much more expensive handshake.
#[derive(Clone)]
pub struct ServerTls {
    without_p384: Arc<ServerConfig>,
    with_p384: Arc<ServerConfig>,
}

impl ServerTls {
    /// Asks clients for a certificate from `client_authorities`, if there are any, but lets any certificate or none
    /// through the handshake. As on the API server, a certificate is verified when a request relies on it.
    pub fn new(pair: KeyPair, client_authorities: &[Authorities]) -> anyhow::Result<Self> {
        let certificate = Arc::new(SingleCertAndKey::from(pair.0));
        let config = |is_offered: fn(NamedGroup) -> bool| {
            let mut provider = CryptoProvider::clone(&provider());
            provider.kx_groups.retain(|group| is_offered(group.name()));
            let builder =
                ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
            let builder = match client_authorities {
                [] => builder.with_no_client_auth(),
                some => builder.with_client_cert_verifier(Arc::new(AnyClient::new(some))),
            };
            let mut config = builder.with_cert_resolver(certificate.clone());
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            anyhow::Ok(Arc::new(config))
        };
        Ok(Self { without_p384: config(|group| group != secp384r1)?, with_p384: config(|_| true)? })
    }

    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(&self, stream: S) -> io::Result<TlsStream<S>> {
        let begun = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let hello = begun.client_hello();
        let mut groups = hello.named_groups().into_iter().flatten();
        let config = match groups.find(|group| [X25519, secp256r1, secp384r1].contains(group)) {
            Some(X25519 | secp256r1) => &self.without_p384,
            _ => &self.with_p384,
        };
        begun.into_stream(config.clone()).await
    }
}
