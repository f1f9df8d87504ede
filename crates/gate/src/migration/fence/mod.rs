//! The fence: after a cluster reopens, a list, watch or continue token may resume only from a resourceVersion that this
//! gate has returned to this caller, for this resource, since the reopening.
//!
//! A client that slept through a move brings the origin's version to the destination, which would answer
//! 200 and silently skip events. The rule needs no knowledge of either shard's counter, so it holds
//! whether the destination is behind, ahead or overlapping.

mod body;
mod memory;
mod question;

use std::{sync::Arc, time::Duration};

use compact_str::CompactString;
use futures_util::future::OptionFuture;
use http::StatusCode;
use memory::{VersionMemory, VersionSource};
pub(crate) use question::{Handed, Question};
use serde::{Deserialize, Serialize};
use wire::{Continuation, RequestInfo, ResourceVersion, Status, Verb, scan::Shape};

use super::Replicas;
use crate::upstream::Fingerprint;

/// How long a watch from an unknown version waits before it is refused. A client that ends a watch and resumes at once
/// can arrive before the gate has seen that end and remembered the watch's last version.
const REWATCH_GRACE: Duration = Duration::from_millis(50);

/// A shared handle to the remembered versions of all clusters.
#[derive(Clone)]
pub(crate) struct Fence(Arc<VersionMemory>);

impl Fence {
    pub(crate) fn new(memory_bytes: usize) -> Self {
        Self(Arc::new(VersionMemory::within(memory_bytes)))
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.0.bytes()
    }

    /// The fence for one request, or `None` if the request neither resumes from a version nor returns one.
    ///
    /// `reopening` is the revision that reopened the cluster. No other reopening of any cluster has that revision, so a
    /// version returned before the reopening, or to a request admitted before it, can never match again.
    pub(super) fn request_fence(
        &self,
        reopening: u64,
        info: &RequestInfo,
        caller: impl FnOnce() -> Fingerprint,
    ) -> Option<RequestFence> {
        let returns_the_object = !info.resource.is_empty()
            && matches!(
                &*info.subresource,
                "" | "status" | "scale" | "resize" | "ephemeralcontainers" | "approval" | "finalize"
            );
        let shape = match info.verb {
            Verb::List => Shape::List,
            Verb::Watch => Shape::Event,
            Verb::Get | Verb::Create | Verb::Update | Verb::Patch | Verb::Delete if returns_the_object => {
                Shape::Object
            }
            _ => return None,
        };

        Some(RequestFence {
            memory: self.0.clone(),
            account: VersionOwner {
                reopening,
                caller: caller(),
                group: info.group.clone(),
                resource: info.resource.clone(),
            },
            shape,
            namespace: info.namespace.clone(),
            name: info.name.clone(),
            resumes_from: info.resource_version.clone(),
        })
    }
}

pub(super) fn expired() -> Status {
    let message =
        "the logical cluster has been migrated, and this resourceVersion may be from before; list again";
    Status::new(StatusCode::GONE, message)
}

/// The key under which versions are remembered. Namespaces and selectors are left out: they share a resource's versions.
#[derive(Clone, Default, Hash, Serialize, Deserialize)]
struct VersionOwner {
    reopening: u64,
    caller: Fingerprint,
    group: CompactString,
    resource: CompactString,
}

/// Checks the versions that one request resumes from, and remembers the versions in its response.
pub(crate) struct RequestFence {
    memory: Arc<VersionMemory>,
    account: VersionOwner,
    shape: Shape,
    namespace: CompactString,
    name: CompactString,
    resumes_from: Option<ResourceVersion>,
}

impl RequestFence {
    pub(super) async fn admits(&self, continue_token: Option<&str>, replicas: Option<&dyn Replicas>) -> bool {
        let page = match continue_token.map(Continuation::decode) {
            None | Some(Some(Continuation::Latest)) => None,
            Some(Some(Continuation::At(version))) => Some(version),
            Some(None) => return false,
        };
        for version in [&page, &self.resumes_from].into_iter().flatten() {
            if !self.was_returned(version)
                && !Box::pin(self.is_known_elsewhere_or_soon(version, replicas)).await
            {
                return false;
            }
        }
        true
    }

    /// Whether another replica has returned `version`. A watch is checked again, here too, after `REWATCH_GRACE`.
    async fn is_known_elsewhere_or_soon(
        &self,
        version: &ResourceVersion,
        replicas: Option<&dyn Replicas>,
    ) -> bool {
        let elsewhere = || OptionFuture::from(replicas.map(|replicas| self.ask_replicas(version, replicas)));
        let grace = tokio::time::sleep(REWATCH_GRACE);
        if elsewhere().await == Some(true) {
            return true;
        }
        if self.shape != Shape::Event {
            return false;
        }
        grace.await;
        self.was_returned(version) || elsewhere().await == Some(true)
    }

    fn watched_object(&self) -> Option<(&str, &str)> {
        (self.shape == Shape::Event && !self.name.is_empty()).then_some((&self.namespace, &self.name))
    }

    fn was_returned(&self, version: &ResourceVersion) -> bool {
        self.memory.handed(&self.account, version.as_str(), self.watched_object()) != Handed::No
    }

    fn was_returned_for_all(&self, version: &ResourceVersion) -> bool {
        self.memory.handed(&self.account, version.as_str(), None) == Handed::ForAll
    }

    /// Remembers a watch's last version. If the watch resumed from a version that was valid for only one object, so is
    /// its last version.
    fn remember_watch(&self, last: &ResourceVersion) {
        match &self.resumes_from {
            Some(from) if !self.name.is_empty() && !self.was_returned_for_all(from) => {
                self.remember_object(&self.name, last)
            }
            _ => self.remember(VersionSource::Watch, last),
        }
    }

    /// Remembers a version as valid for the whole resource. Only a list's version and a watch's last version qualify:
    /// if every event or write counted, a busy process would soon validate the old version of a sleeping process that
    /// shares its credential.
    fn remember(&self, source: VersionSource, version: &ResourceVersion) {
        self.memory.insert(source, (&self.account, version.as_str()));
    }

    /// Remembers a version as valid only for a watch of the object `name`.
    fn remember_object(&self, name: &str, version: &ResourceVersion) {
        // A watch may select the name in all namespaces.
        for namespace in [&*self.namespace, ""] {
            self.memory.insert(VersionSource::Object, (&self.account, version.as_str(), namespace, name));
        }
    }
}
