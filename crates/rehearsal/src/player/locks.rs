//! Frees the locks that a killed COMMAND held. They would expire, but its successor would wait 15 s or more for that.

use serde_json::{Value, json};
use wire::lock::{LEADER_ANNOTATION, may_be_lock};

use crate::{Cluster, layers::record::Target};

/// `None` if it cannot be done, in which case the lock just expires.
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
        // kopf lists the living operators in the status of a peering.
        _ => json!({"status": null}),
    };
    cluster.merge(&path, &patch).await.ok().map(drop)
}
