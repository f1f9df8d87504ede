//! The background task that resolves the host names of a shard's endpoints, and probes them if there are several.

use std::{
    sync::{Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::info;

use super::{
    Endpoints,
    endpoint::{Endpoint, FULL_WEIGHT},
};
use crate::upstream::probe::Problem;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A round of probes takes at most this long, so a frozen server is taken out of use within twice this time.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_millis(1400);

/// Runs until the shard is dropped.
pub(super) async fn run(endpoints: Weak<Endpoints>) {
    let look_up = async {
        while let Some(endpoints) = endpoints.upgrade() {
            look_up(&endpoints).await;
            drop(endpoints);
            sleep(LOOKUP_INTERVAL).await;
        }
    };
    let probe = async {
        let mut rounds = interval(PROBE_INTERVAL);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while let Some(endpoints) = endpoints.upgrade() {
            probe(&endpoints).await;
            drop(endpoints);
            rounds.tick().await;
        }
    };
    tokio::join!(look_up, probe);
}

async fn look_up(endpoints: &Endpoints) {
    let lookups = endpoints.origins.iter().map(async |origin| {
        // If the lookup fails, the addresses that are known stay in use.
        if let Ok(addresses) = origin.addresses().await {
            endpoints.set_addresses(origin, addresses);
        }
    });
    join_all(lookups).await;
}

async fn probe(endpoints: &Endpoints) {
    let all = endpoints.all.get();
    if all.len() < 2 {
        return;
    }
    let shard = &endpoints.shard;
    let probes = all.iter().map(async |endpoint| {
        take_has_heard(endpoint);
        let second_question = async {
            sleep(PROBE_TIMEOUT / 3).await;
            endpoint.ask_for_version().await;
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = endpoint.probe(PROBE_TIMEOUT, &endpoints.lent) => outcome,
            never = second_question => never,
        };
        if let Err(problem) = &outcome {
            endpoint.set_unhealthy(shard, problem);
        } else if endpoint.weight.fetch_update(Relaxed, Relaxed, |old| Some(FULL_WEIGHT.min(old + 1)))
            == Ok(0)
        {
            info!(%shard, %endpoint, "an API server is healthy");
        }
        // A server counts as frozen only if it has sent nothing at all. A busy one still sends other responses.
        (outcome.is_ok(), matches!(outcome, Err(Problem::Silent(_))) && !take_has_heard(endpoint))
    });
    let (healthy, frozen): (Vec<_>, Vec<_>) = join_all(probes).await.into_iter().unzip();
    // Cut a frozen server's connections only if their clients can retry on a healthy one.
    if healthy.contains(&true) {
        let frozen = all.iter().zip(frozen).filter(|(_, is_frozen)| *is_frozen);
        frozen.flat_map(|(endpoint, _)| endpoint.pools()).for_each(|pool| pool.cut());
    }
}

fn take_has_heard(endpoint: &Endpoint) -> bool {
    endpoint.pools().filter(|pool| pool.take_has_heard()).count() > 0
}
