//! A listener's side of the handshake.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, OnceLock},
};

use rustls::{
    NamedGroup::{X25519, secp256r1, secp384r1},
    ServerConfig,
    crypto::CryptoProvider,
    server::{Acceptor, ServerSessionMemoryCache},
    sign::SingleCertAndKey,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use super::{Authorities, KeyPair, provider, verify::AnyClient};

/// How many sessions a listener can resume.
const SESSIONS: usize = 1024;

/// A listener's TLS settings.
#[derive(Clone)]
pub struct ServerTls {
    default: Arc<ServerIdentity>,
    by_host: HashMap<String, Arc<ServerIdentity>>,
    by_tenant: HashMap<String, Arc<ServerIdentity>>,
    sessions: Arc<ServerSessionMemoryCache>,
}

/// The certificate that a listener presents, and what it asks of clients.
pub struct ServerIdentity {
    pair: KeyPair,
    /// The CAs to name when asking for a client's certificate. `None` asks for none, and an empty list for any.
    client_authorities: Option<Vec<Authorities>>,
    /// Without and with the P-384 group. Each is built by the first handshake that needs it.
    ///
    /// Unless a post-quantum group is available, rustls chooses P-384 whenever it can. Most clients list P-384 but send a
    /// key for another curve, so that would cost them a second round trip, and the gate a much more expensive handshake.
    configs: [OnceLock<Arc<ServerConfig>>; 2],
}

impl ServerIdentity {
    /// Any certificate or none passes the handshake. As on the API server, it is verified when a request relies on it.
    pub fn new(pair: KeyPair, client_authorities: Option<Vec<Authorities>>) -> Self {
        Self { pair, client_authorities, configs: Default::default() }
    }

    fn config(&self, has_p384: bool, sessions: &Arc<ServerSessionMemoryCache>) -> Arc<ServerConfig> {
        let build = || {
            let mut provider = CryptoProvider::clone(&provider());
            provider.kx_groups.retain(|group| has_p384 || group.name() != secp384r1);
            let builder = ServerConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions()
                .expect("the provider has suites and groups for both versions");
            let builder = match &self.client_authorities {
                None => builder.with_no_client_auth(),
                Some(named) => builder.with_client_cert_verifier(Arc::new(AnyClient::new(named))),
            };
            let mut config =
                builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(self.pair.0.clone())));
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            config.session_storage = sessions.clone();
            Arc::new(config)
        };
        self.configs[usize::from(has_p384)].get_or_init(build).clone()
    }
}

impl ServerTls {
    pub fn new(default: ServerIdentity) -> Self {
        let sessions = ServerSessionMemoryCache::new(SESSIONS);
        Self { default: default.into(), by_host: HashMap::new(), by_tenant: HashMap::new(), sessions }
    }

    /// Uses `identity` for clients that name one of `hosts`, which are in lower case, and at the tenant's own address.
    pub fn add_tenant(&mut self, name: &str, hosts: &[String], identity: ServerIdentity) {
        let identity = Arc::new(identity);
        self.by_host.extend(hosts.iter().map(|host| (host.clone(), identity.clone())));
        self.by_tenant.insert(name.into(), identity);
    }

    /// `tenant` is set if the client has connected to a tenant's own address.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        tenant: Option<&str>,
    ) -> io::Result<TlsStream<S>> {
        let begun = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let hello = begun.client_hello();
        let identity = match tenant {
            Some(name) => self.by_tenant.get(name),
            None => hello.server_name().and_then(|host| self.by_host.get(host.trim_end_matches('.'))),
        };
        let mut groups = hello.named_groups().into_iter().flatten();
        let preferred = groups.find(|group| [X25519, secp256r1, secp384r1].contains(group));
        let has_p384 = !matches!(preferred, Some(X25519 | secp256r1));
        begun.into_stream(identity.unwrap_or(&self.default).config(has_p384, &self.sessions)).await
    }
}
