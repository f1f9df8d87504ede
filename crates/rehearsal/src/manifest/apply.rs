//! Applies manifests, bypassing the gate.

use std::time::Duration;

use anyhow::{Context, ensure};
use http::Method;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use transport::kube_client::ApiError;

use super::Manifest;
use crate::{
    Cluster,
    cluster::{JSON, MERGE_PATCH, without_object},
    layers::record::clipped,
    oracle::Key,
};

const APPLY_PATCH: &str = "application/apply-patch+yaml";
const MANAGER: &str = "fieldManager=shardgate-workload";
const CRD: &str = "CustomResourceDefinition";
/// How long a new CRD may take to be served.
const CRD_TIMEOUT: Duration = Duration::from_secs(30);
const CRD_POLL: Duration = Duration::from_millis(50);

/// The result of trying a step once.
pub(crate) enum Progress {
    Done,
    /// The step's object or resource does not exist, with a message. A controller may yet create it.
    Absent(String),
    /// The step cannot be done now, for this reason, but may be retried.
    Blocked(String),
}

/// Applies the objects in order, and stops at the first that cannot be applied now. `note` is told of each.
pub(crate) async fn apply_all(
    cluster: &Cluster,
    objects: impl IntoIterator<Item = &Manifest>,
    note: impl Fn(Key),
) -> anyhow::Result<Progress> {
    let mut definitions = Vec::new();
    for object in objects {
        let Manifest { api_version, kind, namespace, name, .. } = object;
        if kind != CRD {
            until_served(cluster, std::mem::take(&mut definitions)).await?;
        }
        let Some(resource) = cluster.resource_of(api_version, kind).await? else {
            return Ok(Progress::Absent(format!(
                "the cluster does not serve {kind:.100?} in {api_version:.100?}"
            )));
        };
        let collection = cluster.collection_of(&resource, namespace.as_deref());
        let path = cluster.path_of(&resource, namespace.as_deref(), name);
        note(Key::of(cluster, &resource, namespace.as_deref(), name));
        let existing = if name.is_empty() { None } else { cluster.object(&path).await? };
        // An apply would succeed on a terminating object, and be lost when the object disappears.
        if let Some(dying) = existing.as_ref().filter(|old| old["metadata"]["deletionTimestamp"].is_string())
        {
            return Ok(Progress::Blocked(still_there(dying)));
        }
        let written = write(cluster, object, &collection, &path, existing.is_some()).await;
        written
            .map_err(|error| if resource.name == "secrets" { without_object(error) } else { error })
            .with_context(|| object.title())?;
        definitions.extend((kind == CRD).then_some(name));
    }
    until_served(cluster, definitions).await.map(|()| Progress::Done)
}

/// A server-side apply if possible. That takes neither a generated name nor a list with a repeated key, such as a
/// variable in `env`, nor in old releases a port without its protocol or a quantity without quotes. kubectl takes them all.
async fn write(
    cluster: &Cluster,
    object: &Manifest,
    collection: &str,
    path: &str,
    exists: bool,
) -> anyhow::Result<()> {
    // Kubernetes 1.18 panics at the apply of an APIService.
    if !object.name.is_empty() && object.kind != "APIService" {
        let target = format!("{path}?{MANAGER}&force=true");
        match cluster.send(Method::PATCH, &target, APPLY_PATCH, as_yaml(&object.json)).await {
            Err(error) if is_only_unfit_for_apply(&error) => {}
            applied => return applied,
        }
    }
    let (method, path, media_type) =
        if exists { (Method::PATCH, path, MERGE_PATCH) } else { (Method::POST, collection, JSON) };
    cluster
        .send(method, &format!("{path}?{MANAGER}&fieldValidation=Strict"), media_type, object.json.clone())
        .await
}

fn is_only_unfit_for_apply(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<ApiError>().and_then(|refusal| refusal.cause.as_ref());
    let signs = ["duplicate entries for key", "omits key field", "expected string, got"];
    cause.is_some_and(|cause| signs.iter().any(|sign| cause.contains(sign)))
}

/// The server parses an apply as YAML, which refuses some characters that JSON allows, and takes others for line breaks.
fn as_yaml(json: &str) -> String {
    let mut yaml = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                yaml += &format!("\\u{:04x}", u32::from(character));
            }
            _ => yaml.push(character),
        }
    }
    yaml
}

/// Says that an object is being deleted, and what holds it.
pub(crate) fn still_there(object: &Value) -> String {
    let [kind, name] =
        [&object["kind"], &object["metadata"]["name"]].map(|text| text.as_str().unwrap_or_default());
    let finalizers =
        object["metadata"]["finalizers"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let finalizers: String = finalizers.map(|name| format!(", and has the finalizer {name}")).collect();
    clipped(&format!("{kind} {name} is still being deleted{finalizers}")).into()
}

/// Waits until discovery shows the resources of these CRDs, so that COMMAND finds them as soon as it starts.
async fn until_served(cluster: &Cluster, names: Vec<&String>) -> anyhow::Result<()> {
    let deadline = Instant::now() + CRD_TIMEOUT;
    for name in names {
        while cluster.resource(name).await?.is_none() {
            ensure!(
                Instant::now() < deadline,
                "the CRD {name} is not served; see the conditions in its status"
            );
            sleep(CRD_POLL).await;
        }
    }
    Ok(())
}
