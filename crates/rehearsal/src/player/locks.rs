//! Releases a killed COMMAND's leader election locks, so that its successor need not wait 15 s or more for expiry.

use serde_json::{Value, json};
use wire::lock::{LEADER_ANNOTATION, may_be_lock};

use crate::{Cluster, layers::record::Target};

/// `None` if the lock cannot be released, in which case it expires as usual.
pub(super) async fn release(cluster: &Cluster, lock: &Target) -> Option<()> {
    let resource = cluster.resource(&lock.resource).await.ok()??;
    let path = cluster.path_of(&resource, Some(&lock.namespace), &lock.name);
    let patch = match resource.api.plural.as_str() {
        "leases" => json!({"spec": {"holderIdentity": ""}}),
        plural if may_be_lock(plural) => {
            let object = cluster.object(&path).await.ok()??;
            let mut record: Value =
                object["metadata"]["annotations"][LEADER_ANNOTATION].as_str()?.parse().ok()?;
            record.as_object_mut()?.insert("holderIdentity".into(), "".into());
            json!({"metadata": {"annotations": {LEADER_ANNOTATION: record.to_string()}}})
        }
        // kopf lists the live operators in the status of its peering object.
        _ => json!({"status": null}),
    };
    cluster.merge(&path, &patch).await.ok().map(drop)
}
