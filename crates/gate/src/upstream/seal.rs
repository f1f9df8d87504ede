//! What the gate knows of a plain API server's seal, and when it looks again.
//!
//! A permanent seal lets anyone read it, so a 403 or a 404 means that there is none. The gate looks only while the shard
//! has traffic. It asks as its own user, anonymously, or else with the token of the request that makes it look. Nothing
//! is inferred from the answer to a client's request, which a tenant could forge.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use http::{HeaderMap, StatusCode, Uri};
use tokio::{sync::Mutex, time::timeout};
use tracing::info;
use transport::{
    http::{Response, discard, read_body},
    sync::Swap,
};
use wire::{
    ShardKind,
    seal::{self, Seal},
};

use super::{
    Shard,
    probe::{Asker, Problem},
    shard::PROBE_TIMEOUT,
};

/// A request that finds an older sighting starts another look, and goes on meanwhile.
const REFRESH_AFTER: Duration = Duration::from_secs(1);
/// A request waits for a look if the sighting is this old, and no look is under way.
const STALE_AFTER: Duration = Duration::from_secs(2);
const MAX_SEAL_BYTES: usize = 64 << 10;

/// Why a shard must not be served.
pub(crate) enum Unservable {
    Sealed(Arc<Seal>),
    /// The shard has never said whether it is sealed. The string continues a sentence about it.
    Unknown(Arc<str>),
}

/// A shard's answer when it is asked for its seal.
pub(crate) enum SealAnswer {
    Open,
    Sealed(Arc<Seal>),
    /// The shard has accepted none of the credentials.
    Unauthorized,
    /// The string continues a sentence about the shard.
    Failed(String),
}

/// The result of a look.
struct Sighting {
    /// The permanent seal. A look that fails keeps the earlier result, if there is one.
    seal: Result<Option<Arc<Seal>>, Arc<str>>,
    began: Instant,
    ended: Instant,
    /// The look began after the migration record with this revision was published.
    revision: u64,
}

pub(super) struct SealLookout {
    last: Swap<Option<Sighting>>,
    /// Held during a look, so that requests share one.
    looking: Mutex<()>,
    is_refreshing: AtomicBool,
}

impl Default for SealLookout {
    fn default() -> Self {
        Self { last: None.into(), looking: Mutex::default(), is_refreshing: false.into() }
    }
}

impl Shard {
    /// Checks the shard before a request. `revision` is that of its cluster's migration record, or 0: a mover lifts a
    /// seal just before it changes the route, so an earlier look does not count. `request` may lend its token.
    pub(crate) async fn check_seal(
        self: &Arc<Self>,
        revision: u64,
        request: &HeaderMap,
    ) -> Result<(), Unservable> {
        if self.kind == ShardKind::Kcp {
            return Ok(());
        }
        if !self.has_recent_sighting(revision, request) {
            Box::pin(self.look(revision, Asker::with_token_of(request))).await;
        }
        match Option::as_ref(&self.seal.last.peek()).map(|last| &last.seal) {
            // Without a sighting, the shard has refused the request's own credential, and will do so again.
            None | Some(Ok(None)) => Ok(()),
            Some(Ok(Some(seal))) => Err(Unservable::Sealed(seal.clone())),
            Some(Err(problem)) => Err(Unservable::Unknown(problem.clone())),
        }
    }

    /// Also starts a look in the background when one is due.
    fn has_recent_sighting(self: &Arc<Self>, revision: u64, request: &HeaderMap) -> bool {
        let last = self.seal.last.peek();
        let Some(last) = Option::as_ref(&last).filter(|last| last.revision >= revision && last.seal.is_ok())
        else {
            return false;
        };
        let age = last.ended.elapsed();
        if age >= STALE_AFTER {
            return age < STALE_AFTER + PROBE_TIMEOUT && self.seal.is_refreshing.load(Relaxed);
        }
        if age >= REFRESH_AFTER && !self.seal.is_refreshing.swap(true, Relaxed) {
            let shard = self.clone();
            let lent = Asker::with_token_of(request);
            tokio::spawn(async move {
                shard.look(revision, lent).await;
                shard.seal.is_refreshing.store(false, Relaxed);
            });
        }
        true
    }

    /// The permanent seal at the last look.
    pub(crate) fn known_seal(&self) -> Option<Arc<Seal>> {
        Option::as_ref(&self.seal.last.peek())?.seal.clone().ok()?
    }

    /// Looks now, for `status`.
    pub(crate) async fn seal_now(&self) -> SealAnswer {
        if self.kind == ShardKind::Kcp {
            return SealAnswer::Open;
        }
        let began = Instant::now();
        let mut answer = self.ask_for_seal(None).await;
        if matches!(answer, SealAnswer::Unauthorized)
            && let Some(response) = self.ask_with_kubeconfig(Uri::from_static(seal::TARGET)).await
        {
            answer = read(response).await;
        }
        // Tell requests too, unless they have never looked or are looking now.
        if let Ok(_looking) = self.seal.looking.try_lock()
            && Option::as_ref(&self.seal.last.get()).is_some_and(|last| last.began < began)
        {
            self.note(&answer, began, 0);
        }
        match answer {
            SealAnswer::Open => answer,
            _ => self.known_seal().map_or(answer, SealAnswer::Sealed),
        }
    }

    async fn look(&self, revision: u64, lent: Option<Asker>) {
        let asked = Instant::now();
        let _looking = self.seal.looking.lock().await;
        // Share a look that has just ended. If it began for an earlier record, it must also have begun after this call.
        let is_shared =
            |last: &Sighting| last.ended >= asked && (last.revision >= revision || last.began >= asked);
        if !Option::as_ref(&self.seal.last.get()).is_some_and(is_shared) {
            let began = Instant::now();
            self.note(&self.ask_for_seal(lent).await, began, revision);
        }
    }

    /// Call it while holding `looking`.
    fn note(&self, answer: &SealAnswer, began: Instant, revision: u64) {
        let last = self.seal.last.get();
        let last = Option::as_ref(&last);
        let seal = match answer {
            SealAnswer::Open => Ok(None),
            SealAnswer::Sealed(seal) => {
                if self.known_seal().is_none() {
                    info!(shard = %self.name, cluster = %seal.cluster, destination = %seal.destination, "a shard is sealed");
                }
                Ok(Some(seal.clone()))
            }
            SealAnswer::Unauthorized if last.is_some_and(|last| last.seal.is_err()) => {
                return self.seal.last.set(None);
            }
            SealAnswer::Unauthorized => return,
            SealAnswer::Failed(problem) => {
                last.and_then(|last| last.seal.clone().ok()).ok_or_else(|| problem.as_str().into())
            }
        };
        let revision = last.map_or(revision, |last| last.revision.max(revision));
        self.seal.last.set(Some(Sighting { seal, began, ended: Instant::now(), revision }));
    }

    async fn refuses_everything(&self, asker: &Asker) -> bool {
        let Ok(response) = self.send(asker.get(Uri::from_static("/version")), asker.auth).await else {
            return false;
        };
        let is_refused = response.status() == StatusCode::FORBIDDEN;
        discard(response.into_body());
        is_refused
    }

    async fn ask_for_seal(&self, lent: Option<Asker>) -> SealAnswer {
        let ask = async {
            for asker in self.own_askers().into_iter().chain(lent) {
                // A server that is starting refuses everything with 403, until it has read its roles.
                if self.known_seal().is_some() && self.refuses_everything(&asker).await {
                    continue;
                }
                let answer = match self.send(asker.get(Uri::from_static(seal::TARGET)), asker.auth).await {
                    Ok(response) => read(response).await,
                    Err(error) => SealAnswer::Failed(error.to_string()),
                };
                if !matches!(answer, SealAnswer::Unauthorized) {
                    return answer;
                }
            }
            SealAnswer::Unauthorized
        };
        let silent = |_| SealAnswer::Failed(Problem::Silent(PROBE_TIMEOUT).to_string());
        timeout(PROBE_TIMEOUT, ask).await.unwrap_or_else(silent)
    }
}

async fn read(response: Response) -> SealAnswer {
    let code = response.status();
    let body = read_body(response.into_body(), MAX_SEAL_BYTES).await;
    match code {
        StatusCode::UNAUTHORIZED => SealAnswer::Unauthorized,
        StatusCode::OK => {
            match body.map_err(|error| format!("broke off: {error}")).and_then(|body| Seal::read(&body)) {
                Ok(seal) => seal
                    .filter(Seal::is_permanent)
                    .map_or(SealAnswer::Open, |seal| SealAnswer::Sealed(seal.into())),
                Err(problem) => SealAnswer::Failed(problem),
            }
        }
        _ if code.is_server_error() || code == StatusCode::TOO_MANY_REQUESTS => {
            SealAnswer::Failed(format!("answers {code}"))
        }
        _ => SealAnswer::Open,
    }
}
