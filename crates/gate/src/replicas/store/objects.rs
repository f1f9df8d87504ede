//! Reads and writes one kind of the replicas' custom resources. Every write is conditional: a create fails if the name
//! is taken, and an update or delete if the resourceVersion has changed.

use std::time::Duration;

use anyhow::Context;
use kube::{
    Api,
    api::{
        ApiResource, DeleteParams, GroupVersionKind, ListParams, NotUsed, ObjectMeta, PostParams,
        Preconditions,
    },
};
use serde::Serialize;
use serde_json::Value;
use transport::kube_client::{ApiClient, ApiError};

use crate::feed::Feed;

/// `crds.yaml` is a symlink to the Helm chart's file, so that the packaged crate contains it too.
const DEFINITIONS: &str = include_str!("crds.yaml");
/// Keeps the replicas of different gates in one namespace apart.
const GATE_LABEL: &str = "shardgate.io/gate";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than `CALL_TIMEOUT`, because a list may hold the whole state.
const LIST_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) type Object = kube::api::Object<Value, NotUsed>;

fn store_client(client: kube::Client) -> ApiClient {
    ApiClient::new(client, "the store", CALL_TIMEOUT)
}

/// A client for one gate's objects of one kind.
#[derive(Clone)]
pub(crate) struct Objects {
    client: ApiClient,
    api: Api<Object>,
    resource: ApiResource,
    pub(crate) namespace: String,
    pub(crate) gate: String,
}

impl Objects {
    pub(crate) fn new(client: kube::Client, namespace: &str, gate: &str, kind: &str) -> Self {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("shardgate.io", "v1alpha1", kind));
        Self {
            api: Api::namespaced_with(client.clone(), namespace, &resource),
            client: store_client(client),
            resource,
            namespace: namespace.into(),
            gate: gate.into(),
        }
    }

    fn selection(&self) -> ListParams {
        ListParams::default().labels(&format!("{GATE_LABEL}={}", self.gate))
    }

    /// A list and watch of all this gate's objects, or only of the object `name`.
    pub(crate) fn feed(&self, name: Option<&str>) -> Feed<Object, Object> {
        let field_selector = name.map(|name| format!("metadata.name={name}"));
        let selection = ListParams { field_selector, ..self.selection() };
        Feed { api: self.api.clone(), selection, read: |object| object, list_again: Default::default() }
    }

    /// A consistent list, no older than the call.
    pub(crate) async fn list(&self) -> Result<Vec<Object>, ApiError> {
        let client = ApiClient { timeout: LIST_TIMEOUT, ..self.client.clone() };
        Ok(client.call(&self.resource.plural, self.api.list(&self.selection())).await?.items)
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<Object>, ApiError> {
        self.client.call(&self.resource.plural, self.api.get_opt(name)).await
    }

    /// The metadata with which `write` creates a new object.
    pub(crate) fn fresh(&self, name: &str) -> ObjectMeta {
        let labels = [(GATE_LABEL.into(), self.gate.clone())].into();
        ObjectMeta { name: Some(name.into()), labels: Some(labels), ..ObjectMeta::default() }
    }

    /// Replaces the object that `metadata` was read from, or creates one from `fresh`. Returns the new metadata.
    pub(crate) async fn write(
        &self,
        metadata: &ObjectMeta,
        spec: impl Serialize,
    ) -> Result<ObjectMeta, ApiError> {
        let spec = serde_json::json!(spec);
        let name = metadata.name.as_deref().unwrap_or_default();
        // One empty entry makes the server stop tracking who owns each field, which nothing here needs.
        let metadata = ObjectMeta { managed_fields: Some(vec![Default::default()]), ..metadata.clone() };
        let object = Object { metadata, ..Object::new(name, &self.resource, spec) };
        let options = PostParams::default();
        let written = match object.metadata.resource_version {
            Some(_) => {
                self.client.call(&self.resource.plural, self.api.replace(name, &options, &object)).await
            }
            None => self.client.call(&self.resource.plural, self.api.create(&options, &object)).await,
        };
        Ok(written?.metadata)
    }

    /// Deletes the object if it is still at the resourceVersion in `metadata`, or unconditionally if there is none.
    pub(crate) async fn delete(&self, metadata: &ObjectMeta) -> Result<(), ApiError> {
        let unchanged = Preconditions { resource_version: metadata.resource_version.clone(), uid: None };
        let name = metadata.name.as_deref().unwrap_or_default();
        let options = DeleteParams::default().preconditions(unchanged);
        self.client.call(&self.resource.plural, self.api.delete(name, &options)).await.map(drop)
    }
}

/// Creates whichever of shardgate's CustomResourceDefinitions are missing.
pub(crate) async fn install_definitions(client: kube::Client) -> anyhow::Result<()> {
    let client = store_client(client);
    for text in DEFINITIONS.split("\n---\n") {
        let definition = serde_json::to_vec(&serde_saphyr::from_str::<Value>(text)?)?;
        let create = http::Request::post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
            .header(http::header::CONTENT_TYPE, "application/json");
        match client.send(create, definition).await {
            Err(error) if error.code != Some(409) => {
                return Err(error).context(
                    "shardgate's CustomResourceDefinitions are missing, and the gate cannot make them; install \
                     the Helm chart, or apply its crds folder",
                );
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_an_answer_that_says_4xx_shows_that_a_write_was_not_stored() {
        for (code, body, is_refusal) in [
            (403, r#"{"kind":"Status","status":"Failure","code":403}"#, true),
            (504, r#"{"kind":"Status","status":"Failure","code":504}"#, false),
            (504, r#"{"message":"the upstream timed out"}"#, false),
            (504, "Gateway Timeout", false),
        ] {
            let answer =
                move |_| std::future::ready(http::Response::builder().status(code).body(body.to_owned()));
            let states =
                Objects::new(kube::Client::new(tower::service_fn(answer), ""), "n", "gate", "GateState");
            let error = states.write(&states.fresh("gate"), ()).await.unwrap_err();
            assert_eq!(error.is_refusal(), is_refusal, "{body}");
        }
    }
}
