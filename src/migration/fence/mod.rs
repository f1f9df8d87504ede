//! The fence: after a cluster reopens, a list, watch or continue token may resume only from a
//! resourceVersion that this gate has handed to this caller, for this resource, since the reopening.
//!
//! A client that slept through a move brings the origin's version to the destination, which would answer
//! 200 and silently skip events. The rule needs no knowledge of either shard's counter, so it holds
//! whether the destination is behind, ahead or overlapping.

mod body;
mod memory;

use std::sync::Arc;

use compact_str::CompactString;
use http::{HeaderMap, StatusCode};
use memory::{Memory, Source};

use crate::{
    api::{Continuation, RequestInfo, ResourceVersion, Status, Verb, scan::Shape},
    identity::{Credential, Fingerprint},
};

pub(crate) struct Fence(Arc<Memory>);

impl Fence {
    pub(crate) fn new(memory_bytes: usize) -> Self {
        Self(Arc::new(Memory::within(memory_bytes)))
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.0.bytes()
    }

    /// The request's ledger, unless it has nothing to do with versions.
    ///
    /// `reopening` is the revision that reopened the cluster. No other reopening of any cluster has it, so
    /// whatever was handed out before it, or to a request admitted before it, can never match again.
    pub(super) fn ledger(&self, reopening: u64, info: &RequestInfo, request: &HeaderMap) -> Option<Ledger> {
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
        let caller = Credential::of(request).fingerprint();
        Some(Ledger {
            memory: self.0.clone(),
            account: Account {
                reopening,
                caller,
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

/// Whose versions these are. Namespace and selector do not count, because a resource has one history.
#[derive(Hash)]
struct Account {
    reopening: u64,
    caller: Fingerprint,
    group: CompactString,
    resource: CompactString,
}

/// What one request may resume from, and where the versions in its response are entered.
pub(super) struct Ledger {
    memory: Arc<Memory>,
    account: Account,
    shape: Shape,
    namespace: CompactString,
    name: CompactString,
    resumes_from: Option<ResourceVersion>,
}

impl Ledger {
    pub(super) fn admits(&self, continue_token: Option<&str>) -> bool {
        let admits_page = continue_token.is_none_or(|token| match Continuation::decode(token) {
            Some(Continuation::Latest) => true,
            Some(Continuation::At(version)) => self.was_handed(&version),
            None => false,
        });
        admits_page && self.resumes_from.as_ref().is_none_or(|version| self.was_handed(version))
    }

    fn was_handed(&self, version: &ResourceVersion) -> bool {
        let watches_one_object = self.shape == Shape::Event && !self.name.is_empty();
        let key = (&self.account, version, &*self.namespace, &*self.name);
        self.was_handed_for_all(version) || (watches_one_object && self.memory.contains(Source::Object, key))
    }

    fn was_handed_for_all(&self, version: &ResourceVersion) -> bool {
        [Source::List, Source::Watch]
            .into_iter()
            .any(|source| self.memory.contains(source, (&self.account, version)))
    }

    /// A watch that was let in on one object's version stays a matter of that object.
    fn hand_watch(&self, last: &ResourceVersion) {
        match &self.resumes_from {
            Some(from) if !self.name.is_empty() && !self.was_handed_for_all(from) => {
                self.hand_object(&self.name, last)
            }
            _ => self.hand(Source::Watch, last),
        }
    }

    /// Only a list's version and a watch's last count. If every event or write did, a busy process would
    /// soon unlock the old version of a sleeping one that shares its credential.
    fn hand(&self, source: Source, version: &ResourceVersion) {
        self.memory.insert(source, (&self.account, version));
    }

    fn hand_object(&self, name: &str, version: &ResourceVersion) {
        // A watch may select the name in all namespaces.
        for namespace in [&*self.namespace, ""] {
            self.memory.insert(Source::Object, (&self.account, version, namespace, name));
        }
    }
}
