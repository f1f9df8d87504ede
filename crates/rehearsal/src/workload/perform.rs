//! Performs one step of a workload, bypassing the gate.

use std::time::Duration;

use anyhow::Context;
use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use transport::kube_client::ApiError;

use super::{Action, Patch, WorkStep, manifests};
use crate::{
    Cluster, ObjectName,
    cluster::{MALFORMED, without_object},
    oracle::Key,
    stage::Stage,
};

const APPLY_PATCH: &str = "application/apply-patch+yaml";
/// How long a new CRD may take to be served.
const CRD_TIMEOUT: Duration = Duration::from_secs(30);
const CRD_POLL: Duration = Duration::from_millis(50);

pub(crate) enum Progress {
    Done,
    /// The step's object or resource does not exist, with a message. A controller may yet create it.
    Absent(String),
    /// The step cannot be done now, for this reason, but may be retried.
    Blocked(String),
}

impl WorkStep {
    /// Tries the step once, and adds each object that it addresses to the stage's scope.
    pub(crate) async fn perform(&self, stage: &Stage<'_>) -> anyhow::Result<Progress> {
        let cluster = &*stage.clusters[self.cluster];
        let progress = match &self.action {
            Action::Apply(objects) => apply_all(stage, cluster, objects).await,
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

fn still_there(object: &Value) -> String {
    let finalizers =
        object["metadata"]["finalizers"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let finalizers: String = finalizers.map(|name| format!(", and has the finalizer {name}")).collect();
    crate::layers::record::clipped(&format!(
        "{} is still being deleted{finalizers}",
        manifests::title(object)
    ))
    .into()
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

async fn apply_all(stage: &Stage<'_>, cluster: &Cluster, objects: &[Value]) -> anyhow::Result<Progress> {
    let mut definitions = Vec::new();
    for object in objects {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let [version, kind, name] =
            ["/apiVersion", "/kind", "/metadata/name"].map(|key| text(key).unwrap_or_default());
        if kind != "CustomResourceDefinition" {
            until_served(cluster, std::mem::take(&mut definitions)).await?;
        }
        let Some(resource) = cluster.resource_of(version, kind).await? else {
            return Ok(Progress::Absent(format!(
                "the cluster does not serve {kind:.100?} in {version:.100?}"
            )));
        };
        let path = cluster.path_of(&resource, text("/metadata/namespace"), name);
        stage.note_write(Key::of(cluster, &resource, text("/metadata/namespace"), name));
        // An apply would succeed on a terminating object, and be lost when the object disappears.
        let existing = cluster.object(&path).await?;
        if let Some(dying) = existing.filter(|existing| existing["metadata"]["deletionTimestamp"].is_string())
        {
            return Ok(Progress::Blocked(still_there(&dying)));
        }
        let target = format!("{path}?fieldManager=shardgate-workload&force=true");
        let applied = cluster.write(Method::PATCH, &target, APPLY_PATCH, object).await;
        let applied =
            applied.map_err(|error| if resource.name == "secrets" { without_object(error) } else { error });
        let applied = applied.with_context(|| manifests::title(object))?;
        definitions.extend((kind == "CustomResourceDefinition").then_some(applied));
    }
    until_served(cluster, definitions).await.map(|()| Progress::Done)
}

/// Waits until discovery shows the resources of these CRDs, so that COMMAND finds them as soon as it starts.
async fn until_served(cluster: &Cluster, definitions: Vec<Value>) -> anyhow::Result<()> {
    let deadline = Instant::now() + CRD_TIMEOUT;
    for name in definitions.iter().filter_map(|definition| definition["metadata"]["name"].as_str()) {
        while cluster.resource(name).await?.is_none() {
            anyhow::ensure!(
                Instant::now() < deadline,
                "the CRD {name} is not served; see the conditions in its status"
            );
            sleep(CRD_POLL).await;
        }
    }
    Ok(())
}
