//! An entry of the config's `shards`: its URLs, and the certificates for connecting to them.

use transport::{
    http::{
        connect::{Connector, Origin},
        tls::{self, Authorities, KeyPair},
    },
    kubeconfig::KubeconfigSource,
};
use wire::ShardKind;

use crate::{ServerConfig, ShardConfig, resolve::Key, schema, storage};

const MAX_URLS: usize = 16;

/// `asserts` is true if the gate accepts client certificates, whose identities only `proxyClient` can pass on.
pub(super) fn resolve(key: &Key<'_>, entry: &schema::Shard, asserts: bool) -> anyhow::Result<ShardConfig> {
    storage::check(key, entry)?;
    let origins = origins(key, entry)?;
    key.child("proxyClient").ensure(!asserts || entry.proxy_client.is_some(), {
        "missing; with a `clientCAFile`, the gate needs a certificate from the shard's \
         --requestheader-client-ca-file to say who is calling"
    })?;
    let trusted =
        entry.ca_file.as_deref().map(|file| key.child("caFile").read(file, Authorities::read)).transpose()?;
    let files = entry.proxy_client.as_ref();
    let pair = files
        .map(|files| key.child("proxyClient").key_pair(&files.cert_file, &files.key_file))
        .transpose()?;
    let server = |origin: Origin| {
        let connector = |pair: Option<KeyPair>| {
            let tls = || tls::client_config(trusted.clone(), pair);
            Connector::new(origin.clone(), entry.server_name.as_deref(), tls)
                .map_err(|cause| key.error(cause))
        };
        let asserting = pair.clone().map(|pair| connector(Some(pair))).transpose()?;
        Ok(ServerConfig { plain: connector(None)?, asserting })
    };
    let servers = origins.into_iter().map(server).collect::<anyhow::Result<_>>()?;
    let kubeconfig = entry.lookup_kubeconfig.as_ref().filter(|_| entry.kind == ShardKind::Kubernetes);
    let kubeconfig = kubeconfig.map(|file| KubeconfigSource::file(&key.path_to(file)));
    Ok(ShardConfig { name: entry.name.clone(), kind: entry.kind, servers, kubeconfig })
}

fn origins(key: &Key<'_>, entry: &schema::Shard) -> anyhow::Result<Vec<Origin>> {
    let list = key.child("urls");
    let urls = match (&entry.url, &entry.urls) {
        (Some(url), None) => vec![(key.child("url"), url)],
        (None, Some(urls)) => urls.iter().enumerate().map(|(index, url)| (list.item(index), url)).collect(),
        (Some(_), Some(_)) => return Err(list.error("give `url` or `urls`, but not both")),
        (None, None) => {
            return Err(key.error("missing field `url`; give it, or `urls` for several API servers"));
        }
    };
    list.ensure((1..=MAX_URLS).contains(&urls.len()), format_args!("give 1 to {MAX_URLS} URLs"))?;
    let mut origins = Vec::<Origin>::new();
    for (key, url) in urls {
        let origin: Origin = url.parse().map_err(|cause| key.error(cause))?;
        key.ensure(entry.kind == ShardKind::Kubernetes || !origin.has_base_path(), {
            "a kcp shard's URL has no path, because the gate sends /clusters/<name> itself"
        })?;
        key.ensure(origin.is_tls() || (entry.ca_file.is_none() && entry.proxy_client.is_none()), {
            "caFile and proxyClient need an https URL"
        })?;
        key.ensure(!origins.contains(&origin), "this URL is listed twice")?;
        key.ensure(origins.iter().all(|other| other.base_path == origin.base_path), {
            "the URLs of one shard must all have the same path"
        })?;
        origins.push(origin);
    }
    Ok(origins)
}
