//! Keeps tokens that a shard refuses off the connections that other callers share.
//!
//! An API server closes an HTTP/2 connection after each 401. So one client with an expired token would make the gate
//! reconnect for each of its requests, and leave other callers' watches scattered over the closing connections.

use std::{
    hash::{BuildHasher, RandomState},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use quick_cache::sync::Cache;
use transport::pool::ConnectionClass;

/// How long after a 401 the gate tracks which tokens the shard accepts. At other times, no token is hashed.
const CAUTION: Duration = Duration::from_secs(60);
const MAX_TOKENS: usize = 10_000;

/// Which tokens a shard has recently accepted or refused. Used only to choose connections, never to reject a request.
pub(super) struct TokenHistory {
    started: Instant,
    /// In seconds since `started`, and 0 while the shard has refused no token lately.
    cautious_until: AtomicU64,
    hasher: RandomState,
    is_accepted: Cache<u64, bool>,
}

impl TokenHistory {
    pub(super) fn new() -> Self {
        Self {
            started: Instant::now(),
            cautious_until: 0.into(),
            hasher: RandomState::new(),
            is_accepted: Cache::new(MAX_TOKENS),
        }
    }

    fn is_cautious(&self) -> bool {
        self.cautious_until.load(Relaxed) != 0
    }

    fn key(&self, request: &HeaderMap) -> u64 {
        self.hasher.hash_one(request.get(AUTHORIZATION))
    }

    /// The connection class for the request's token. `usual` is the class for a token that the shard accepts.
    pub(super) fn class_for(&self, request: &HeaderMap, usual: ConnectionClass) -> ConnectionClass {
        if !self.is_cautious() || usual == ConnectionClass::Exclusive {
            return usual;
        }
        match self.is_accepted.get(&self.key(request)) {
            Some(true) => usual,
            Some(false) => ConnectionClass::Exclusive,
            None => ConnectionClass::Unproven,
        }
    }

    pub(super) fn note(&self, request: &HeaderMap, answer: StatusCode) {
        let is_accepted = answer != StatusCode::UNAUTHORIZED;
        if !is_accepted {
            self.cautious_until.store((self.started.elapsed() + CAUTION).as_secs(), Relaxed);
        } else if !self.is_cautious() {
            return;
        } else if self.started.elapsed().as_secs() > self.cautious_until.load(Relaxed) {
            self.cautious_until.store(0, Relaxed);
        }
        self.is_accepted.insert(self.key(request), is_accepted);
    }
}
