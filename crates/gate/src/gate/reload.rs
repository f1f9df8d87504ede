//! Applies changed files: certificates, CAs and tokens as soon as they change, and the config on request. If a new file
//! cannot be used, the previous version stays in force.
//!
//! Changes are found by comparing contents, because modification times and notifications miss some ways of replacing a
//! file, such as Kubernetes' swap of a symbolic link.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use config::{Authentication, ClientTls, Config, ConfigFile, FileGroup, Listeners};
use tokio::{task::spawn_blocking, time::sleep};
use tracing::{error, info};
use transport::{
    files::ContentHash,
    http::tls::ServerTls,
    sync::{Swap, lock},
};

use super::cluster_listeners::ClusterListeners;
use crate::{
    admin::{Credentials, ReloadProblems},
    migration::{Coordinator, KcpSetup, Lookup, Setup, publish},
    replicas::peers::Peers,
    upstream::Shard,
};

/// How often the files are hashed. A change is applied only once two checks in a row agree, so that neither a
/// half-written file nor half of a new key pair is loaded.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// With the thousands of files of many tenants, the checks are so many times their own length apart, up to a limit.
const IDLE_FACTOR: u32 = 50;
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Handles to the parts of a running gate that a reload replaces.
pub(crate) struct Reloadable {
    pub(crate) listen: Option<Swap<ServerTls>>,
    pub(crate) admin: Option<Swap<ServerTls>>,
    pub(crate) cluster_listeners: ClusterListeners,
    pub(crate) credentials: Credentials,
    pub(crate) authentication: Swap<Authentication>,
    pub(crate) peers: Option<Arc<Peers>>,
    pub(crate) coordinator: Arc<Coordinator>,
}

struct ActiveConfig {
    /// `config_file.hashes` are from the last attempt to load each group of files, even a failed attempt.
    config_file: ConfigFile,
    listeners: Listeners,
}

pub(crate) struct Reloader {
    reloadable: Reloadable,
    accepted: tokio::sync::Mutex<ActiveConfig>,
    pub(super) problems: ReloadProblems,
}

impl Reloader {
    pub(crate) fn new(reloadable: Reloadable, config_file: ConfigFile, listeners: Listeners) -> Arc<Self> {
        Arc::new(Self {
            reloadable,
            accepted: ActiveConfig { config_file, listeners }.into(),
            problems: Arc::default(),
        })
    }

    pub(crate) async fn watch(self: Arc<Self>) {
        let mut seen = HashMap::new();
        let mut took = Duration::ZERO;
        loop {
            sleep((took * IDLE_FACTOR).clamp(CHECK_INTERVAL, MAX_CHECK_INTERVAL)).await;
            let this = self.clone();
            let began = Instant::now();
            seen = spawn_blocking(move || this.check_files(&seen)).await.unwrap_or_default();
            took = began.elapsed();
        }
    }

    /// Reloads each changed group whose hash is still the same as in `before`. Returns the hashes for the next call.
    fn check_files(&self, before: &HashMap<FileGroup, ContentHash>) -> HashMap<FileGroup, ContentHash> {
        let accepted = &mut *self.accepted.blocking_lock();
        let now: HashMap<_, _> =
            accepted.config_file.parts().map(|(part, files)| (part, ContentHash::of(&files))).collect();
        for (part, hash) in now.iter().filter(|(part, hash)| before.get(part) == Some(hash)) {
            if accepted.config_file.hashes.insert(part.clone(), *hash) != Some(*hash) {
                let renewed = self.renew(part, accepted);
                self.report(format!("{part:?}"), &renewed);
                // `proxyClient` may have failed only because the CA was bad, so forget its hash to try it again.
                if let (FileGroup::ShardCa(name), Ok(())) = (part, renewed) {
                    let sibling = FileGroup::ProxyClient(name.clone());
                    if lock(&self.problems).contains_key(&format!("{sibling:?}")) {
                        accepted.config_file.hashes.remove(&sibling);
                    }
                }
            }
        }
        now
    }

    fn renew(
        &self,
        part: &FileGroup,
        ActiveConfig { config_file, listeners }: &mut ActiveConfig,
    ) -> anyhow::Result<()> {
        let credentials = &self.reloadable.credentials;
        match part {
            FileGroup::Listen => {
                listeners.clients.pair = config_file.listen_pair()?;
                self.present(&listeners.clients);
            }
            FileGroup::Authentication => {
                listeners.clients.trust = config_file.trust()?.into();
                self.present(&listeners.clients);
            }
            FileGroup::Cluster(name) => {
                listeners
                    .clients
                    .tenants
                    .extend(config_file.tenant(name)?.map(|tenant| (name.clone(), tenant)));
                self.present(&listeners.clients);
            }
            FileGroup::Admin => {
                listeners.admin.pair = config_file.admin_pair()?;
                set(&self.reloadable.admin, listeners.admin.tls());
            }
            FileGroup::AdminCa => {
                let certificates = config_file.admin_certificates()?;
                listeners.admin.client_authorities = certificates.authorities.clone();
                credentials.certificates.set(certificates);
                set(&self.reloadable.admin, listeners.admin.tls());
            }
            FileGroup::AdminToken => credentials.token.set(config_file.admin_token()?),
            FileGroup::ReadToken => {
                credentials.read_token.set(config_file.read_token(&credentials.token.get())?)
            }
            FileGroup::PeerCa => {
                if let Some((peers, trust)) = self.reloadable.peers.as_ref().zip(config_file.peer_trust()?) {
                    peers.trust(trust);
                }
            }
            FileGroup::KcpGates => {
                let setup = self.reloadable.coordinator.snapshot().setup.clone();
                let gates = setup.kcp.iter().flat_map(|kcp| kcp.gates.iter());
                gates.zip(config_file.kcp_gates()?).for_each(|(gate, fresh)| gate.renew(fresh, true));
            }
            FileGroup::ShardCa(name) | FileGroup::ProxyClient(name) => {
                let is_identity = matches!(part, FileGroup::ProxyClient(_));
                // If `proxyClient` is bad, still apply a new CA to the connections that present no certificate.
                let fresh = config_file
                    .shard(name, true)
                    .or_else(|error| if is_identity { Err(error) } else { config_file.shard(name, false) });
                if let Some((index, fresh)) = fresh? {
                    self.reloadable.coordinator.snapshot().setup.shards[index].renew(fresh, is_identity);
                }
            }
        }
        Ok(())
    }

    fn present(&self, clients: &ClientTls) {
        self.reloadable.authentication.set(Authentication::Relay(clients.trust()));
        set(&self.reloadable.listen, clients.tls());
    }

    fn report(&self, part: String, outcome: &anyhow::Result<()>) {
        match outcome {
            Ok(()) => {
                info!(part, "reloaded");
                lock(&self.problems).remove(&part);
            }
            Err(cause) => {
                let problem = format!("{cause:#}");
                error!(part, problem, "cannot reload, so what was read before stays in force");
                lock(&self.problems).insert(part, problem);
            }
        }
    }

    /// Reads the config again, and applies all of it or none.
    pub(crate) async fn reload(&self) -> anyhow::Result<()> {
        let outcome = self.replace(&mut *self.accepted.lock().await).await;
        if outcome.is_ok() {
            lock(&self.problems).clear();
        }
        self.report("Config".into(), &outcome);
        outcome
    }

    async fn replace(&self, accepted: &mut ActiveConfig) -> anyhow::Result<()> {
        let path = accepted.config_file.path().to_owned();
        let mut config = spawn_blocking(move || Config::load(path)).await??;
        let (mut config_file, listeners) = config.config_file.take().context("the config has no file")?;
        config_file.check_reloadable(&accepted.config_file)?;
        let token = config_file.admin_token()?;
        let bound = self.reloadable.cluster_listeners.bind(&config.topology.listeners)?;
        let earlier = self.reloadable.coordinator.snapshot().setup.clone();
        let shards = config.shards.into_iter().enumerate().map(|(index, fresh)| {
            // A shard with an unchanged entry keeps its connections, and its old hashes, so that the next `check_files`
            // notices changed files.
            let Some(kept) = config_file.same_shard(index, &accepted.config_file) else {
                return Arc::new(Shard::new(fresh, config.limits));
            };
            for part in [FileGroup::ShardCa(fresh.name.clone()), FileGroup::ProxyClient(fresh.name)] {
                config_file.hashes.extend(accepted.config_file.hashes.get(&part).map(|hash| (part, *hash)));
            }
            earlier.shards[kept].clone()
        });
        let shards = shards.collect();
        let lookup = match config_file.has_same_lookups(&accepted.config_file) {
            true => earlier.lookup.clone(),
            false => Lookup::new(config.lookups),
        };
        let kcp = config.kcp.as_ref().map(|kcp| KcpSetup::new(kcp, config.limits));
        let setup = Setup::new(config.migration, shards, lookup).beside(kcp);
        // A gate-wide CA must never be in force together with a second tenant. So it goes before the new clusters come, and
        // comes after the old ones have gone.
        let authentication = &self.reloadable.authentication;
        let in_force = authentication.get();
        let new = Arc::new(config.authentication);
        if !new.has_gate_wide_ca() {
            authentication.set_shared(new.clone());
        }
        let published = publish::reconfigure(&self.reloadable.coordinator, config.topology, setup).await;
        authentication.set_shared(if published.is_ok() { new } else { in_force });
        published?;

        self.reloadable.credentials.token.set(token);
        self.reloadable.credentials.read_token.set(config.read_token);
        self.reloadable.credentials.certificates.set(config.admin_certificates);
        set(&self.reloadable.listen, config.listen.tls);
        self.reloadable.cluster_listeners.serve(bound);
        set(&self.reloadable.admin, config.admin.tls);
        self.reloadable
            .peers
            .iter()
            .zip(config.replica)
            .for_each(|(peers, replica)| peers.trust(replica.trust));
        *accepted = ActiveConfig { config_file, listeners };
        Ok(())
    }
}

fn set(slot: &Option<Swap<ServerTls>>, tls: Option<ServerTls>) {
    slot.iter().zip(tls).for_each(|(slot, tls)| slot.set(tls));
}
