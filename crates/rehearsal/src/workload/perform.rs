//! Performs one step of a workload, bypassing the gate.

use serde_json::json;
use transport::kube_client::ApiError;

use super::{Action, Patch, WorkStep};
use crate::{
    Cluster, ObjectName,
    cluster::{MALFORMED, without_object},
    manifest::{Progress, apply_all, still_there},
    oracle::Key,
    stage::Stage,
};

impl WorkStep {
    /// Tries the step once, and adds each object that it addresses to the stage's scope.
    pub(crate) async fn perform(&self, stage: &Stage<'_>) -> anyhow::Result<Progress> {
        let cluster = &*stage.clusters[self.cluster];
        let progress = match &self.action {
            Action::Apply(objects) => apply_all(cluster, objects, |object| stage.note_write(object)).await,
            Action::Patch(Patch { object, merge }) => {
                let Some((path, is_secret)) = locate(stage, cluster, object).await? else {
                    return Ok(unserved(object));
                };
                // With a status subresource, a patch of the object itself would silently ignore `status`.
                let mut merge = merge.clone();
                let mut patches = Vec::new();
                if cluster.resource(&object.resource).await?.is_some_and(|resource| resource.has_status) {
                    patches.extend(
                        merge
                            .remove("status")
                            .map(|status| (format!("{path}/status"), json!({"status": status}))),
                    );
                }
                patches.insert(0, (path, merge.into()));
                let patch_all = async {
                    for (path, patch) in &patches {
                        cluster.merge(path, patch).await?;
                    }
                    Ok(Progress::Done)
                };
                patch_all.await.map_err(|error| if is_secret { without_object(error) } else { error })
            }
            Action::Delete(object) => {
                let Some((path, _)) = locate(stage, cluster, object).await? else {
                    return Ok(unserved(object));
                };
                // Background deletion, as in kubectl. Some resources would orphan their dependents by default.
                cluster
                    .delete(&path, &json!({"propagationPolicy": "Background"}))
                    .await
                    .map(|_| Progress::Done)
            }
            Action::Run(command) => {
                stage.run_to_end(command, self.cluster).await.map(|status| match status.success() {
                    true => Progress::Done,
                    false => Progress::Blocked(format!("it ended with {status}")),
                })
            }
        };
        progress.or_else(|error| match error.downcast_ref::<ApiError>() {
            Some(refusal) if refusal.is_not_found() => Ok(Progress::Absent(format!("{error:#}"))),
            Some(refusal) if is_passing(refusal) => Ok(Progress::Blocked(format!("{error:#}"))),
            _ => Err(error),
        })
    }

    /// For a `delete` step: says why its object is still there, if it is.
    pub(crate) async fn lingers(&self, stage: &Stage<'_>) -> anyhow::Result<Option<String>> {
        let (Action::Delete(object), cluster) = (&self.action, &stage.clusters[self.cluster]) else {
            return Ok(None);
        };
        let Some((path, _)) = locate(stage, cluster, object).await? else { return Ok(None) };
        Ok(cluster.object(&path).await?.as_ref().map(still_there))
    }
}

/// Whether an error is transient: a conflict, an overload, a webhook that is down, or a terminating namespace.
fn is_passing(refusal: &ApiError) -> bool {
    matches!(refusal.code, Some(500..))
        && refusal.cause.as_ref().is_none_or(|cause| !cause.contains(MALFORMED))
        || matches!(refusal.code, Some(409 | 429))
        || refusal.code.is_some() && refusal.cause.as_ref().is_some_and(|cause| cause.contains("terminat"))
}

fn unserved(object: &ObjectName) -> Progress {
    Progress::Absent(format!(
        "the cluster does not serve {}; give a lower-case plural, such as configmaps",
        object.resource
    ))
}

/// The object's path, and whether it is a Secret. `None` if its resource is not served.
async fn locate(
    stage: &Stage<'_>,
    cluster: &Cluster,
    object: &ObjectName,
) -> anyhow::Result<Option<(String, bool)>> {
    Ok(cluster.resource(&object.resource).await?.map(|resource| {
        let namespace = object.namespace.as_deref();
        stage.note_write(Key::of(cluster, &resource, namespace, &object.name));
        (cluster.path_of(&resource, namespace, &object.name), resource.name == "secrets")
    }))
}
