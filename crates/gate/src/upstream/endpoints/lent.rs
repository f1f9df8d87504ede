//! A client's token, borrowed to ask `/readyz` of API servers that refuse anonymous callers and `proxyClient`.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use http::HeaderMap;
use transport::sync::lock;

use crate::upstream::probe::Asker;

/// For how long after its request a token is used. That covers a round of probes.
const LOAN: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct LentToken {
    /// Set by a probe that needs a token, so that no token is kept for other shards.
    is_wanted: AtomicBool,
    token: Mutex<Option<(Asker, Instant)>>,
}

impl LentToken {
    /// Takes the token of a request that the shard has accepted, if a probe wants one.
    pub(super) fn offer(&self, request: &HeaderMap) {
        if self.is_wanted.load(Relaxed) && self.is_wanted.swap(false, Relaxed) {
            *lock(&self.token) = Asker::with_token_of(request).map(|asker| (asker, Instant::now()));
        }
    }

    pub(super) fn borrow(&self) -> Option<Asker> {
        self.is_wanted.store(true, Relaxed);
        let mut token = lock(&self.token);
        token.take_if(|(_, lent_at)| lent_at.elapsed() > LOAN);
        token.as_ref().map(|(asker, _)| asker.clone())
    }
}
