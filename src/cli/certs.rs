//! `shardgate certs`: writes a set of CAs and certificates for a trial.

use std::path::PathBuf;

use anyhow::ensure;
use config::KCP_BYPASS_GROUP;
use serde_json::json;
use transport::{files, http::tls::issue::Issued};

use super::output::{self, Format};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Where to write
    #[arg(long, visible_alias = "out", value_name = "DIR", default_value = "certs")]
    dir: PathBuf,
    /// A DNS name or IP address for the serving certificates, beside loopback; may be repeated
    #[arg(long = "host", value_name = "HOST", value_delimiter = ',')]
    hosts: Vec<String>,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub(super) fn run(Args { dir, mut hosts, force, output }: Args) -> anyhow::Result<()> {
    for host in &hosts {
        let is_host = rustls::pki_types::ServerName::try_from(host.trim_start_matches("*.")).is_ok();
        ensure!(
            is_host,
            "--host {host:?} is not a DNS name or an IP address; give it without scheme or port"
        );
    }
    hosts.extend(["localhost", "127.0.0.1", "::1"].map(String::from));
    // Three separate CAs, because with a shared CA any user's certificate could pass for a front proxy's.
    let servers = Issued::authority("shardgate servers")?;
    let clients = Issued::authority("shardgate clients")?;
    let proxies = Issued::authority("shardgate front proxies")?;
    let set = [
        ("ca", &servers, "clients' certificate-authority; shards[].caFile"),
        ("server", &servers.server("shardgate", hosts.clone())?, "listen and admin: certFile, keyFile"),
        ("shard", &servers.server("shard", hosts)?, "a shard's --tls-cert-file"),
        ("client-ca", &clients, "authentication.clientCAFile; a shard's --client-ca-file"),
        ("migrator", &clients.client("migrator", Some(KCP_BYPASS_GROUP))?, "a user who passes a closed gate"),
        ("front-proxy-ca", &proxies, "requestHeader.clientCAFile; a shard's --requestheader-client-ca-file"),
        ("proxy-client", &proxies.client("shardgate", None)?, "shards[].proxyClient"),
    ];
    for path in
        set.iter().flat_map(|(name, ..)| ["crt", "key"].map(|ending| dir.join(format!("{name}.{ending}"))))
    {
        ensure!(
            force || !path.exists(),
            "{} exists; choose another --dir, or replace all with --force",
            path.display()
        );
    }
    files::create_private_dir(&dir)?;
    for (name, issued, _) in &set {
        issued.write(&dir, name)?;
    }
    let items = set.map(|(name, _, purpose)| {
        let file = |ending: &str| dir.join(format!("{name}.{ending}")).display().to_string();
        json!({"certFile": file("crt"), "keyFile": file("key"), "purpose": purpose})
    });
    output.show(&json!({"items": items}), |_| {
        let rows = set
            .map(|(name, _, purpose)| [format!("{}.{{crt,key}}", dir.join(name).display()), purpose.into()]);
        output::table(["FILES", "FOR"], rows)
    })
}
