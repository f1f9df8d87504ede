//! Reads and writes one kind of the replicas' custom resources. Every write is conditional: a create fails if the name
//! is taken, and an update or delete if the resourceVersion has changed.

use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api,
    api::{
        ApiResource, DeleteParams, GroupVersionKind, ListParams, NotUsed, ObjectMeta, PostParams,
        Preconditions,
    },
};
use serde::Serialize;
use serde_json::Value;
use tokio::time::timeout;

use crate::kube_client::{Feed, describe};

const DEFINITIONS: &str = include_str!("../../../../deploy/shardgate/crds/crds.yaml");
/// Keeps the replicas of different gates in one namespace apart.
const GATE_LABEL: &str = "shardgate.io/gate";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// For a list, which may hold the whole state.
const LIST_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) type Object = kube::api::Object<Value, NotUsed>;

/// A failed call to the store's API server.
#[derive(Debug, thiserror::Error)]
#[error("{cause:#}")]
pub(crate) struct CallError {
    /// The code in the server's answer. It is 0 for JSON that is no `Status`, as from a balancer.
    pub(crate) code: Option<u16>,
    cause: anyhow::Error,
}

impl CallError {
    /// Whether a write's precondition did not hold.
    pub(crate) fn is_conflict(&self) -> bool {
        matches!(self.code, Some(404 | 409))
    }

    /// Whether the server rejected the call, so that it had no effect and a retry would have none either.
    pub(crate) fn is_refusal(&self) -> bool {
        self.code.is_some_and(|code| (400..500).contains(&code) && code != 429)
    }
}

async fn call<T>(limit: Duration, call: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    let silent = |_| CallError { code: None, cause: anyhow!("the store did not answer within {limit:?}") };
    timeout(limit, Box::pin(call)).await.map_err(silent)?.map_err(|error| CallError {
        code: if let kube::Error::Api(status) = &error { Some(status.code) } else { None },
        cause: describe(error),
    })
}

/// One gate's objects of one kind.
#[derive(Clone)]
pub(crate) struct Objects {
    api: Api<Object>,
    resource: ApiResource,
    pub(crate) gate: String,
}

impl Objects {
    pub(crate) fn new(client: kube::Client, namespace: &str, gate: &str, kind: &str) -> Self {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("shardgate.io", "v1alpha1", kind));
        Self { api: Api::namespaced_with(client, namespace, &resource), resource, gate: gate.into() }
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
    pub(crate) async fn list(&self) -> Result<Vec<Object>, CallError> {
        Ok(call(LIST_TIMEOUT, self.api.list(&self.selection())).await?.items)
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<Object>, CallError> {
        call(CALL_TIMEOUT, self.api.get_opt(name)).await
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
    ) -> Result<ObjectMeta, CallError> {
        let spec =
            serde_json::to_value(spec).map_err(|error| CallError { code: None, cause: error.into() })?;
        let name = metadata.name.as_deref().unwrap_or_default();
        let metadata = ObjectMeta { managed_fields: None, ..metadata.clone() };
        let (object, options) =
            (Object { metadata, ..Object::new(name, &self.resource, spec) }, PostParams::default());
        let written = match object.metadata.resource_version {
            Some(_) => call(CALL_TIMEOUT, self.api.replace(name, &options, &object)).await,
            None => call(CALL_TIMEOUT, self.api.create(&options, &object)).await,
        };
        Ok(written?.metadata)
    }

    /// Deletes the object if it is still at the version in `metadata`, or at any if that has none.
    pub(crate) async fn delete(&self, metadata: &ObjectMeta) -> Result<(), CallError> {
        let unchanged = Preconditions { resource_version: metadata.resource_version.clone(), uid: None };
        let (name, options) =
            (metadata.name.as_deref().unwrap_or_default(), DeleteParams::default().preconditions(unchanged));
        call(CALL_TIMEOUT, self.api.delete(name, &options)).await.map(drop)
    }
}

/// Creates whichever of shardgate's CustomResourceDefinitions are missing.
pub(crate) async fn install_definitions(client: kube::Client) -> anyhow::Result<()> {
    let api = Api::<CustomResourceDefinition>::all(client);
    for text in DEFINITIONS.split("\n---\n") {
        let definition: CustomResourceDefinition = serde_saphyr::from_str(text)?;
        match call(CALL_TIMEOUT, api.create(&PostParams::default(), &definition)).await {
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
