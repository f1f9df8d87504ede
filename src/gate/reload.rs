//! Puts changed files in force: credentials as soon as they change, and the config when told to. Whatever
//! cannot be used leaves in force what was there.
//!
//! It compares contents, because neither a file's time nor a notification survives every way of replacing it,
//! such as Kubernetes' swap of a symbolic link.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{task::spawn_blocking, time::sleep};
use tracing::{error, info};

use crate::{
    admin::ReloadProblems,
    config::{Authentication, Config, ConfigFile, FileGroup, ListenerTls},
    http::tls::ServerTls,
    migration::{Coordinator, Lookup, Setup, peers::Peers},
    upstream::Shard,
    util::{
        files::ContentHash,
        secret::Token,
        sync::{Swap, lock},
    },
};

/// A file is read once it is the same at two looks, so that neither half a file nor half a pair is.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Where a running gate keeps what can be replaced.
pub(crate) struct Slots {
    pub(crate) listen: Option<Swap<ServerTls>>,
    pub(crate) admin: Option<Swap<ServerTls>>,
    pub(crate) token: Swap<Token>,
    pub(crate) authentication: Swap<Authentication>,
    pub(crate) peers: Option<Arc<Peers>>,
    pub(crate) coordinator: Arc<Coordinator>,
}

struct Accepted {
    /// Its stamps are of the files as they were last tried.
    config_file: ConfigFile,
    listener_tls: ListenerTls,
}

pub(crate) struct Reloader {
    slots: Slots,
    accepted: tokio::sync::Mutex<Accepted>,
    pub(super) problems: ReloadProblems,
}

impl Reloader {
    pub(crate) fn new(slots: Slots, config_file: ConfigFile, listener_tls: ListenerTls) -> Arc<Self> {
        Arc::new(Self {
            slots,
            accepted: Accepted { config_file, listener_tls }.into(),
            problems: Arc::default(),
        })
    }

    pub(crate) async fn watch(self: Arc<Self>) {
        let mut seen = HashMap::new();
        loop {
            sleep(LOOK_INTERVAL).await;
            let this = self.clone();
            seen = spawn_blocking(move || this.look(&seen)).await.unwrap_or_default();
        }
    }

    fn look(&self, before: &HashMap<FileGroup, ContentHash>) -> HashMap<FileGroup, ContentHash> {
        let accepted = &mut *self.accepted.blocking_lock();
        let now: HashMap<_, _> =
            accepted.config_file.parts().map(|(part, files)| (part, ContentHash::of(&files))).collect();
        for (part, hash) in now.iter().filter(|(part, hash)| before.get(part) == Some(hash)) {
            if accepted.config_file.hashes.insert(part.clone(), *hash) != Some(*hash) {
                let renewed = self.renew(part, accepted);
                self.report(format!("{part:?}"), &renewed);
                // A proxyClient is of no use without the CA, so it may have failed only for that.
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
        Accepted { config_file, listener_tls }: &mut Accepted,
    ) -> anyhow::Result<()> {
        match part {
            FileGroup::Listen => {
                listener_tls.pair = config_file.listen_pair()?;
                set(&self.slots.listen, listener_tls.tls()?);
            }
            FileGroup::Authentication => {
                let (trust, authorities) = config_file.trust()?;
                listener_tls.client_authorities = authorities;
                self.slots.authentication.set(Authentication::Relay(trust));
                set(&self.slots.listen, listener_tls.tls()?);
            }
            FileGroup::Admin => set(&self.slots.admin, config_file.admin_tls()?),
            FileGroup::AdminToken => self.slots.token.set(config_file.admin_token()?),
            FileGroup::PeerCa => {
                if let Some((peers, trust)) = self.slots.peers.as_ref().zip(config_file.peer_trust()?) {
                    peers.trust(trust);
                }
            }
            FileGroup::ShardCa(name) | FileGroup::ProxyClient(name) => {
                let is_identity = matches!(part, FileGroup::ProxyClient(_));
                // A new CA still counts for tokens while `proxyClient` is bad.
                let fresh = config_file
                    .shard(name, true)
                    .or_else(|error| if is_identity { Err(error) } else { config_file.shard(name, false) });
                if let Some((index, fresh)) = fresh? {
                    self.slots.coordinator.snapshot().setup.shards[index].renew(fresh, is_identity);
                }
            }
        }
        Ok(())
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

    /// Reads the config again, and takes all of it or none.
    pub(crate) async fn reload(&self) -> anyhow::Result<()> {
        let outcome = self.replace(&mut *self.accepted.lock().await).await;
        if outcome.is_ok() {
            lock(&self.problems).clear();
        }
        self.report("Config".into(), &outcome);
        outcome
    }

    async fn replace(&self, accepted: &mut Accepted) -> anyhow::Result<()> {
        let path = accepted.config_file.path().to_owned();
        let mut config = spawn_blocking(move || Config::load(path)).await??;
        let (mut config_file, listener_tls) = config.config_file.take().context("the config has no file")?;
        config_file.check_follows(&accepted.config_file)?;
        let token = config_file.admin_token()?;
        let earlier = self.slots.coordinator.snapshot().setup.clone();
        let shards = config.shards.into_iter().enumerate().map(|(index, fresh)| {
            // One that is declared as before keeps its connections. The next look compares its files.
            let Some(kept) = config_file.same_shard(index, &accepted.config_file) else {
                return Arc::new(Shard::new(fresh, config.limits));
            };
            for part in [FileGroup::ShardCa(fresh.name.clone()), FileGroup::ProxyClient(fresh.name)] {
                config_file.hashes.extend(accepted.config_file.hashes.get(&part).map(|hash| (part, *hash)));
            }
            earlier.shards[kept].clone()
        });
        let shards = shards.collect();
        let lookup = match config_file.has_lookups_of(&accepted.config_file) {
            true => earlier.lookup.clone(),
            false => Lookup::new(config.lookups),
        };
        self.slots
            .coordinator
            .reconfigure(config.topology, Setup::new(config.migration, shards, lookup))
            .await?;

        self.slots.token.set(token);
        self.slots.authentication.set(config.authentication);
        set(&self.slots.listen, config.listen.tls);
        set(&self.slots.admin, config.admin.tls);
        self.slots.peers.iter().zip(config.replica).for_each(|(peers, replica)| peers.trust(replica.trust));
        *accepted = Accepted { config_file, listener_tls };
        Ok(())
    }
}

fn set(slot: &Option<Swap<ServerTls>>, tls: Option<ServerTls>) {
    slot.iter().zip(tls).for_each(|(slot, tls)| slot.set(tls));
}
