//! A demo shard: the ConfigMaps of one namespace, in memory, with just enough of the API for kube-rs and `kubectl get`.
//! The gate's Kubernetes behaviour is not tested against it.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    convert::Infallible,
    sync::Arc,
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{Path, Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use futures_util::{StreamExt, stream};
use gate::respond::Handler;
use serde_json::{Value, json};
use tokio::sync::watch;
use wire::Status;

const MAX_OBJECTS: usize = 1000;
const MAX_HISTORY: usize = 1000;

/// A shard's ConfigMaps, its latest resourceVersion (`counter`), and its recent watch events (`history`).
#[derive(Default)]
struct Storage {
    counter: u64,
    objects: BTreeMap<String, Value>,
    history: VecDeque<(u64, String)>,
}

impl Storage {
    fn record(&mut self, change: &str, object: &mut Value) {
        self.counter += 1;
        object["metadata"]["resourceVersion"] = self.counter.to_string().into();
        self.history.push_back((self.counter, event(change, object)));
        if self.history.len() > MAX_HISTORY {
            self.history.pop_front();
        }
    }

    fn put(&mut self, name: String, mut object: Value) -> Value {
        self.record("ADDED", &mut object);
        self.objects.insert(name, object.clone());
        object
    }
}

fn event(change: &str, object: &Value) -> String {
    format!("{}\n", json!({"type": change, "object": object}))
}

/// A shared handle to a shard's storage. Each change wakes the open watches.
#[derive(Clone)]
pub(super) struct DemoShard(Arc<watch::Sender<Storage>>);

impl DemoShard {
    pub(super) fn new(counter: u64) -> Self {
        Self(Arc::new(watch::Sender::new(Storage { counter, ..Storage::default() })))
    }

    pub(super) fn counter(&self) -> u64 {
        self.0.borrow().counter
    }

    pub(super) fn raise_to(&self, counter: u64) {
        self.change(|storage| storage.counter = storage.counter.max(counter));
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.0.borrow().objects.keys().cloned().collect()
    }

    /// Copies as kcp does: one object at a time, each under a new version.
    pub(super) fn copy_from(&self, origin: &Self) {
        let objects = origin.0.borrow().objects.clone();
        self.change(|storage| objects.into_iter().for_each(|(name, object)| drop(storage.put(name, object))));
    }

    /// Gives a new version to each object that has not changed after `revision`, as the mover does.
    pub(super) fn rewrite(&self, revision: u64) {
        let is_old = |object: &Value| {
            object["metadata"]["resourceVersion"].as_str().and_then(|version| version.parse().ok())
                <= Some(revision)
        };
        self.change(|storage| {
            for (name, mut object) in storage.objects.clone().into_iter().filter(|(_, object)| is_old(object))
            {
                storage.record("MODIFIED", &mut object);
                storage.objects.insert(name, object);
            }
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut Storage) -> T) -> Option<T> {
        let mut result = None;
        self.0.send_modify(|storage| result = Some(change(storage)));
        result
    }

    pub(super) fn service(&self) -> impl Handler {
        let configmaps = json!({
            "name": "configmaps", "singularName": "configmap", "shortNames": ["cm"], "kind": "ConfigMap",
            "namespaced": true, "verbs": ["get", "list", "watch", "create", "delete"],
        });
        Router::new()
            .route("/readyz", get("ok"))
            .route("/api", get(Json(json!({"kind": "APIVersions", "versions": ["v1"]}))))
            .route("/apis", get(Json(json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": []}))))
            .route(
                "/api/v1",
                get(Json(
                    json!({"kind": "APIResourceList", "groupVersion": "v1", "resources": [configmaps]}),
                )),
            )
            .route("/api/v1/namespaces/default/configmaps", get(list_or_watch).post(create))
            .route("/api/v1/namespaces/default/configmaps/{name}", get(read).delete(delete))
            .fallback(async || {
                Status::new(StatusCode::NOT_FOUND, "a demo shard has only ConfigMaps, in namespace default")
            })
            .with_state(self.clone())
    }
}

async fn list_or_watch(
    State(shard): State<DemoShard>,
    Query(query): Query<HashMap<String, String>>,
) -> Response {
    let storage = shard.0.borrow();
    if query.get("watch").is_none_or(|watch| watch == "false" || watch == "0") {
        let metadata = json!({"resourceVersion": storage.counter.to_string()});
        let items = storage.objects.values();
        let list = json!({"apiVersion": "v1", "kind": "ConfigMapList", "metadata": metadata, "items": Vec::from_iter(items)});
        return Json(list).into_response();
    }
    // Like a real API server, accept a future resourceVersion, and send no event until the counter passes it.
    let (initial, from) =
        match query.get("resourceVersion").and_then(|text| text.parse().ok()).filter(|&n| n > 0) {
            Some(version) => (Vec::new(), version),
            None => {
                (storage.objects.values().map(|object| event("ADDED", object)).collect(), storage.counter)
            }
        };
    let changes = stream::unfold((shard.0.subscribe(), from), async |(mut changes, seen)| {
        let storage = changes.wait_for(|storage| storage.counter > seen).await.ok()?;
        let lines =
            storage.history.iter().filter(|(version, _)| *version > seen).map(|(_, line)| line.as_str());
        let lines = lines.collect::<String>();
        let seen = storage.counter;
        drop(storage);
        Some((lines, (changes, seen)))
    });
    let body = Body::from_stream(stream::iter(initial).chain(changes).map(Ok::<_, Infallible>));
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

async fn create(State(shard): State<DemoShard>, body: Bytes) -> Result<(StatusCode, Json<Value>), Status> {
    let mut object: Value = serde_json::from_slice(&body).unwrap_or_default();
    let Some(name) = object["metadata"]["name"].as_str().map(String::from) else {
        return Err(Status::new(StatusCode::BAD_REQUEST, "a demo shard needs JSON with a metadata.name"));
    };
    object["apiVersion"] = "v1".into();
    object["kind"] = "ConfigMap".into();
    object["metadata"]["namespace"] = "default".into();
    object["metadata"]["creationTimestamp"] = format!("{:.0}", jiff::Timestamp::now()).into();
    let stored = shard.change(|storage| {
        (storage.objects.len() < MAX_OBJECTS && !storage.objects.contains_key(&name))
            .then(|| storage.put(name, object))
    });
    let stored = stored
        .flatten()
        .ok_or_else(|| Status::new(StatusCode::CONFLICT, "it exists, or the demo shard is full"))?;
    Ok((StatusCode::CREATED, Json(stored)))
}

async fn read(State(shard): State<DemoShard>, Path(name): Path<String>) -> Response {
    found(shard.0.borrow().objects.get(&name).cloned())
}

async fn delete(State(shard): State<DemoShard>, Path(name): Path<String>) -> Response {
    let deleted = shard.change(|storage| {
        let mut object = storage.objects.remove(&name)?;
        storage.record("DELETED", &mut object);
        Some(object)
    });
    found(deleted.flatten())
}

fn found(object: Option<Value>) -> Response {
    object.map(Json).ok_or_else(|| Status::new(StatusCode::NOT_FOUND, "no such ConfigMap")).into_response()
}
