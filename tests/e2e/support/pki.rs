//! Certificates, made afresh for each run.

use std::{
    path::Path,
    sync::{Arc, LazyLock},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

pub(crate) const BYPASS: &str = "system:kcp:external-logical-cluster-admin";

pub(crate) static SERVERS: LazyLock<Authority> = LazyLock::new(|| Authority::new("servers"));
pub(crate) static USERS: LazyLock<Authority> = LazyLock::new(|| Authority::new("users"));
pub(crate) static PROXIES: LazyLock<Authority> = LazyLock::new(|| Authority::new("proxies"));

/// Every API server signs its tokens with this key, as the shards of one gate should.
static SERVICE_ACCOUNTS: LazyLock<Leaf> = LazyLock::new(|| SERVERS.server());

pub(crate) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Go and OpenSSL are much slower with rcgen's default, P-384.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

#[derive(Clone)]
pub(crate) struct Leaf {
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Authority {
    pub(crate) fn new(name: &str) -> Self {
        let mut params = subject(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        Self(CertifiedIssuer::self_signed(params, new_key()).unwrap())
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    pub(crate) fn own(&self) -> Leaf {
        Leaf { certificate: self.pem(), key: self.0.key().serialize_pem() }
    }

    pub(crate) fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        Arc::new(roots)
    }

    pub(crate) fn sign(&self, mut params: CertificateParams) -> Leaf {
        let key = new_key();
        params.use_authority_key_identifier_extension = true;
        Leaf { certificate: params.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }

    pub(crate) fn client(&self, user: &str, groups: &[&str]) -> Leaf {
        self.sign(subject(user, groups))
    }

    pub(crate) fn server(&self) -> Leaf {
        self.server_for("localhost")
    }

    pub(crate) fn server_for(&self, host: &str) -> Leaf {
        let mut params = CertificateParams::new(["127.0.0.1".into(), host.into()]).unwrap();
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        self.sign(params)
    }
}

/// A user in at most two groups: rcgen keeps one value for each way to spell an attribute.
pub(crate) fn subject(user: &str, groups: &[&str]) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, user);
    let spellings = [DnType::OrganizationName, DnType::CustomDnType(vec![2, 5, 4, 10])];
    for (index, group) in groups.iter().enumerate() {
        params.distinguished_name.push(spellings[index].clone(), *group);
    }
    params
}

impl Leaf {
    pub(crate) fn write(&self, dir: &Path, name: &str) {
        std::fs::write(dir.join(format!("{name}.crt")), &self.certificate).unwrap();
        std::fs::write(dir.join(format!("{name}.key")), &self.key).unwrap();
    }

    pub(crate) fn der(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let certificate = CertificateDer::from_pem_slice(self.certificate.as_bytes()).unwrap();
        (vec![certificate], PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap())
    }
}

/// Writes what a gate or an API server needs.
pub(crate) fn write_all(dir: &Path) {
    for (name, authority) in [("ca", &SERVERS), ("client-ca", &USERS), ("front-proxy-ca", &PROXIES)] {
        std::fs::write(dir.join(format!("{name}.crt")), authority.pem()).unwrap();
    }
    SERVERS.server().write(dir, "server");
    PROXIES.client("shardgate", &[]).write(dir, "proxy-client");
    USERS.client("etcd-client", &[]).write(dir, "etcd-client");
    SERVICE_ACCOUNTS.write(dir, "service-account");
}
