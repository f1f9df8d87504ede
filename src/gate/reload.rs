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
    config::{Authentication, Config, Listening, Part, Recipe},
    http::tls::ServerTls,
    migration::{Coordinator, Lookup, Setup, peers::Peers},
    upstream::Shard,
    util::{
        files::Stamp,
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
    recipe: Recipe,
    listening: Listening,
}

pub(crate) struct Reloader {
    slots: Slots,
    accepted: tokio::sync::Mutex<Accepted>,
    pub(super) problems: ReloadProblems,
}

impl Reloader {
    pub(crate) fn new(slots: Slots, recipe: Recipe, listening: Listening) -> Arc<Self> {
        Arc::new(Self { slots, accepted: Accepted { recipe, listening }.into(), problems: Arc::default() })
    }

    pub(crate) async fn watch(self: Arc<Self>) {
        let mut seen = HashMap::new();
        loop {
            sleep(LOOK_INTERVAL).await;
            let this = self.clone();
            seen = spawn_blocking(move || this.look(&seen)).await.unwrap_or_default();
        }
    }

    fn look(&self, before: &HashMap<Part, Stamp>) -> HashMap<Part, Stamp> {
        let accepted = &mut *self.accepted.blocking_lock();
        let now: HashMap<_, _> =
            accepted.recipe.parts().map(|(part, files)| (part, Stamp::of(&files))).collect();
        for (part, stamp) in now.iter().filter(|(part, stamp)| before.get(part) == Some(stamp)) {
            if accepted.recipe.stamps.insert(part.clone(), *stamp) != Some(*stamp) {
                let renewed = self.renew(part, accepted);
                self.report(format!("{part:?}"), &renewed);
                // A proxyClient is of no use without the CA, so it may have failed only for that.
                if let (Part::ShardCa(name), Ok(())) = (part, renewed) {
                    let sibling = Part::ProxyClient(name.clone());
                    if lock(&self.problems).contains_key(&format!("{sibling:?}")) {
                        accepted.recipe.stamps.remove(&sibling);
                    }
                }
            }
        }
        now
    }

    fn renew(&self, part: &Part, Accepted { recipe, listening }: &mut Accepted) -> anyhow::Result<()> {
        match part {
            Part::Listen => {
                listening.pair = recipe.listen_pair()?;
                set(&self.slots.listen, listening.tls()?);
            }
            Part::Authentication => {
                let (trust, authorities) = recipe.trust()?;
                listening.client_authorities = authorities;
                self.slots.authentication.set(Authentication::Relay(trust));
                set(&self.slots.listen, listening.tls()?);
            }
            Part::Admin => set(&self.slots.admin, recipe.admin_tls()?),
            Part::AdminToken => self.slots.token.set(recipe.admin_token()?),
            Part::PeerCa => {
                if let Some((peers, trust)) = self.slots.peers.as_ref().zip(recipe.peer_trust()?) {
                    peers.trust(trust);
                }
            }
            Part::ShardCa(name) | Part::ProxyClient(name) => {
                let is_identity = matches!(part, Part::ProxyClient(_));
                // A new CA still counts for tokens while `proxyClient` is bad.
                let fresh = recipe
                    .shard(name, true)
                    .or_else(|error| if is_identity { Err(error) } else { recipe.shard(name, false) });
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
        let path = accepted.recipe.path().to_owned();
        let mut config = spawn_blocking(move || Config::load(path)).await??;
        let (mut recipe, listening) = config.recipe.take().context("the config has no file")?;
        recipe.check_follows(&accepted.recipe)?;
        let token = recipe.admin_token()?;
        let earlier = self.slots.coordinator.snapshot().setup.clone();
        let shards = config.shards.into_iter().enumerate().map(|(index, fresh)| {
            // One that is declared as before keeps its connections. The next look compares its files.
            let Some(kept) = recipe.same_shard(index, &accepted.recipe) else {
                return Arc::new(Shard::new(fresh, config.limits));
            };
            for part in [Part::ShardCa(fresh.name.clone()), Part::ProxyClient(fresh.name)] {
                recipe.stamps.extend(accepted.recipe.stamps.get(&part).map(|stamp| (part, *stamp)));
            }
            earlier.shards[kept].clone()
        });
        let shards = shards.collect();
        let lookup = match recipe.has_lookups_of(&accepted.recipe) {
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
        *accepted = Accepted { recipe, listening };
        Ok(())
    }
}

fn set(slot: &Option<Swap<ServerTls>>, tls: Option<ServerTls>) {
    slot.iter().zip(tls).for_each(|(slot, tls)| slot.set(tls));
}
