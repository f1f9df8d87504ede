//! Tries out a few of the cluster's objects on the destination: the largest, and one for each encryption key.

use std::collections::BTreeMap;

use bytes::Bytes;
use kube::discovery::ApiResource;
use transport::kube_client::ApiError;

use crate::{
    compare::Change,
    end::MoveEnd,
    etcd::{Lease, RequestTooLarge},
    metrics::Metrics,
    storage::Storage,
};

/// The resources whose objects do nothing by being there, so that one can be put on the destination for a moment.
const INERT: [&str; 2] = ["secrets", "configmaps"];
const ENCRYPTED: &[u8] = b"k8s:enc:";
const MAX_SAMPLES: usize = 16;
const LEASE_SECONDS: i64 = 5;

#[derive(Default)]
pub(super) struct Samples {
    /// The bytes of the largest key and value, and that key.
    largest: (usize, Bytes),
    /// By the resource, and the way of encrypting.
    by_encryption: BTreeMap<(&'static str, String), Sample>,
}

struct Sample {
    /// Without the shard's prefix.
    key: Bytes,
    value: Bytes,
    /// Whether the destination lacks the key. Such a sample is preferred.
    is_new: bool,
}

/// The provider, its version, and the name of its key. Empty for a plain value.
fn way_of_encrypting(value: &[u8]) -> String {
    let parts =
        value.strip_prefix(ENCRYPTED).into_iter().flat_map(|rest| rest.split(|byte| *byte == b':').take(3));
    Vec::from_iter(parts.map(String::from_utf8_lossy)).join(":")
}

impl Samples {
    /// `value` is that which `change` puts.
    pub(super) fn note(&mut self, Change { key, is_new, .. }: &Change, value: &Bytes) {
        if key.len() + value.len() > self.largest.0 {
            self.largest = (key.len() + value.len(), key.clone());
        }
        let first_part = key.split(|byte| *byte == b'/').next();
        let Some(resource) = INERT.into_iter().find(|resource| first_part == Some(resource.as_bytes()))
        else {
            return;
        };
        let kind = (resource, way_of_encrypting(value));
        let is_wanted = match self.by_encryption.get(&kind) {
            Some(known) => *is_new && !known.is_new,
            None => self.by_encryption.len() < MAX_SAMPLES,
        };
        if is_wanted {
            self.by_encryption
                .insert(kind, Sample { key: key.clone(), value: value.clone(), is_new: *is_new });
        }
    }

    pub(super) async fn too_large(
        &self,
        origin: &MoveEnd,
        destination: &MoveEnd,
    ) -> anyhow::Result<Option<String>> {
        let (bytes, key) = &self.largest;
        match destination.storage.etcd.ensure_takes(*bytes).await {
            Err(error) if error.is::<RequestTooLarge>() => {
                Ok(Some(format!("the key {} has {bytes} bytes, and {error}", origin.storage.show(key))))
            }
            taken => taken.map(|()| None),
        }
    }

    /// Reads each sample through every API server of the destination. Nothing else shows whether two differing configs
    /// have a key in common. `metrics` are the origin's and the destination's.
    pub(super) async fn unreadable(
        &self,
        [origin, destination]: [&MoveEnd; 2],
        metrics: Option<[&Metrics; 2]>,
        resources: &[ApiResource],
    ) -> anyhow::Result<Option<String>> {
        let Storage { shard, etcd, .. } = &destination.storage;
        let hashes = metrics.map(|metrics| metrics.map(Metrics::encryption_hashes));
        let encrypts = hashes.as_ref().is_some_and(|[_, theirs]| !theirs.is_empty());
        let has_same_config =
            hashes.is_some_and(|[ours, theirs]| !ours.is_empty() && ours.is_subset(&theirs));
        for ((plural, way), Sample { key, value, .. }) in &self.by_encryption {
            let resource =
                resources.iter().find(|resource| resource.group.is_empty() && resource.plural == *plural);
            let Some(resource) = resource.filter(|_| encrypts || !way.is_empty()) else { continue };
            let name = String::from_utf8_lossy(&key[plural.len() + 1..]);
            if origin.api.read(resource, &name).await.is_err() {
                continue;
            }
            let (kind, mend) = match way.as_str() {
                "" => (
                    "not encrypted".into(),
                    "Add `identity` to the providers in its --encryption-provider-config",
                ),
                way => (
                    format!("encrypted by {way:?}"),
                    "Give it the origin's keys in its --encryption-provider-config, and the same etcd prefix",
                ),
            };
            // A value that the destination has is never replaced. It stands in for the sample if it is encrypted alike.
            let key = destination.storage.absolute(key);
            let lease = Lease::grant(etcd, LEASE_SECONDS).await?;
            etcd.swap(&lease.put(key.clone(), value.clone()), None).await?;
            let is_alike =
                etcd.get(key).await?.is_some_and(|stored| way_of_encrypting(&stored.value) == *way);
            let read =
                destination.on_each_server(async |server| Ok(server.read(resource, &name).await?)).await;
            lease.revoke().await;
            match read {
                _ if !is_alike && has_same_config => {}
                _ if !is_alike => {
                    return Ok(Some(format!(
                        "shard \"{shard}\" may not read {plural} that are {kind}, and has older values under all their keys. {mend}. \
                         If it has that, create one more such object, so that it can be tried"
                    )));
                }
                Err(error)
                    if error.downcast_ref::<ApiError>().is_some_and(|error| error.code == Some(500)) =>
                {
                    return Ok(Some(format!(
                        "shard \"{shard}\" cannot read {plural} that are {kind}: {error:#}. {mend}"
                    )));
                }
                read => read?,
            }
        }
        Ok(None)
    }
}
