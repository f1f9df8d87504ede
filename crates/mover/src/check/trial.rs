//! Tries out a few of the cluster's objects on the destination: the largest, and one for each encryption key.

use std::collections::BTreeMap;

use bytes::Bytes;
use kube::discovery::ApiResource;
use transport::kube_client::ApiError;

use crate::{
    end::MoveEnd,
    etcd::{Lease, RequestTooLarge},
    metrics::Metrics,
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
    /// A key and its value, for each resource and way of encrypting. The way is empty for plain values.
    by_encryption: BTreeMap<(&'static str, String), (Bytes, Bytes)>,
}

impl Samples {
    /// `key` is without the shard's prefix.
    pub(super) fn note(&mut self, key: &Bytes, value: &Bytes) {
        if key.len() + value.len() > self.largest.0 {
            self.largest = (key.len() + value.len(), key.clone());
        }
        let first_part = key.split(|byte| *byte == b'/').next();
        let Some(resource) = INERT.into_iter().find(|resource| first_part == Some(resource.as_bytes()))
        else {
            return;
        };
        // The provider, its version, and the name of its key.
        let parts = value
            .strip_prefix(ENCRYPTED)
            .into_iter()
            .flat_map(|rest| rest.split(|byte| *byte == b':').take(3));
        let way = Vec::from_iter(parts.map(String::from_utf8_lossy)).join(":");
        if self.by_encryption.len() < MAX_SAMPLES {
            self.by_encryption.entry((resource, way)).or_insert_with(|| (key.clone(), value.clone()));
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

    /// Puts each sample on the destination, where that lacks its key, reads it through every API server, and deletes it.
    /// Nothing else shows whether two differing configs have a key in common. `metrics` are the destination's.
    pub(super) async fn unreadable(
        &self,
        destination: &MoveEnd,
        metrics: Option<&Metrics>,
        resources: &[ApiResource],
    ) -> anyhow::Result<Option<String>> {
        let storage = &destination.storage;
        let encrypts =
            metrics.is_some_and(|metrics| metrics.mentions("\napiserver_encryption_config_controller_"));
        for ((plural, way), (key, value)) in &self.by_encryption {
            let resource =
                resources.iter().find(|resource| resource.group.is_empty() && resource.plural == *plural);
            let Some(resource) = resource.filter(|_| encrypts || !way.is_empty()) else { continue };
            let lease = Lease::grant(&storage.etcd, LEASE_SECONDS).await?;
            let name = String::from_utf8_lossy(&key[plural.len() + 1..]);
            let read = destination.on_each_server(async |server| Ok(server.read(resource, &name).await?));
            let read = match storage.etcd.swap(&lease.put(storage.absolute(key), value.clone()), None).await?
            {
                Some(_) => read.await,
                None => Ok(()),
            };
            lease.revoke().await;
            if let Err(error) = read {
                if error.downcast_ref::<ApiError>().is_none_or(|error| error.code != Some(500)) {
                    return Err(error);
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
                return Ok(Some(format!(
                    "shard \"{}\" cannot read {plural} that are {kind}: {error:#}. {mend}",
                    storage.shard
                )));
            }
        }
        Ok(None)
    }
}
