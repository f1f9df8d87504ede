//! Kubernetes objects from users' files, kustomizations and charts. They mean what they mean to kubectl.

mod apply;
mod render;
pub(crate) mod yaml;

use std::{cell::Cell, collections::BTreeSet, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
pub(crate) use apply::{Progress, apply_all, still_there};
use serde_json::{Value, json};
use transport::files;

use crate::layers::record::clipped;

/// The most JSON that one workload, or one operator, may have. A run holds several copies of what is applied.
const MAX_BYTES: usize = 64 << 20;
const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// One object. It is kept as text, which takes a fraction of the memory of a `Value`.
#[derive(Clone, PartialEq, Hash)]
pub(crate) struct Manifest {
    pub(crate) api_version: String,
    pub(crate) kind: String,
    pub(crate) namespace: Option<String>,
    /// Empty if the server generates the name.
    pub(crate) name: String,
    json: String,
}

impl Manifest {
    pub(crate) fn new(mut object: Value) -> anyhow::Result<Self> {
        ensure!(object.is_object(), "this is not a Kubernetes object");
        // A file from `kubectl get -o yaml` has these fields, and the server would refuse an apply with them.
        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.retain(|key, _| {
                !["uid", "resourceVersion", "managedFields", "creationTimestamp"].contains(&key.as_str())
            });
        }
        // A null annotation is empty, and any other null field is absent, as in `kubectl apply`.
        let annotations = object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
        annotations
            .into_iter()
            .flatten()
            .filter(|(_, value)| value.is_null())
            .for_each(|(_, value)| *value = "".into());
        remove_nulls(&mut object);
        let text = |key: &str| match object.pointer(&format!("/{}", key.replace('.', "/"))) {
            Some(Value::String(text)) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
            None => Ok(None),
            Some(_) => bail!("{key} is not a string; put it in quotes"),
        };
        let required = |key| text(key)?.with_context(|| format!("{key} is missing"));
        Ok(Self {
            api_version: required("apiVersion")?,
            kind: required("kind")?,
            namespace: text("metadata.namespace")?,
            name: match text("metadata.generateName")? {
                Some(_) => text("metadata.name")?.unwrap_or_default(),
                None => required("metadata.name")?,
            },
            json: object.to_string(),
        })
    }

    pub(crate) fn value(&self) -> anyhow::Result<Value> {
        serde_json::from_str(&self.json).with_context(|| self.title())
    }

    /// The object in `namespace`, unless it names another. The server ignores that for a kind without namespaces.
    pub(crate) fn by_default_in(&self, namespace: &str) -> anyhow::Result<Self> {
        let mut object = self.value()?;
        object["metadata"]["namespace"] = self.namespace.as_deref().unwrap_or(namespace).into();
        Self::new(object)
    }

    /// A sort key that puts first what other objects need: Namespaces, and then CRDs.
    pub(crate) fn place_in_creation(&self) -> (bool, bool) {
        (self.kind != "Namespace", self.kind != "CustomResourceDefinition")
    }

    /// Such as `ConfigMap w`.
    pub(crate) fn title(&self) -> String {
        clipped(format!("{} {}", self.kind, self.name).trim_end()).into()
    }
}

pub(crate) fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

/// Reads manifests, up to `MAX_BYTES` in all.
#[derive(Default)]
pub(crate) struct Reader {
    bytes: Cell<usize>,
}

impl Reader {
    /// Reads a file, or a folder's YAML and JSON files in the order of their names, without subfolders.
    pub(crate) fn files(&self, path: &Path) -> anyhow::Result<Vec<Manifest>> {
        let mut sources = vec![path.to_owned()];
        if path.is_dir() {
            let entries =
                path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            sources = entries.with_context(|| format!("cannot read {}", path.display()))?;
            sources.retain(|file| is_manifest(file));
            sources.sort();
        }
        let mut objects = Vec::new();
        for file in &sources {
            let bytes = files::read(file).with_context(|| format!("cannot read {}", file.display()))?;
            objects.extend(self.stream(&bytes, &file.display().to_string())?);
        }
        ensure!(!objects.is_empty(), "{} holds no object", path.display());
        Ok(objects)
    }

    /// Reads YAML or JSON documents. Errors call them `source`.
    fn stream(&self, bytes: &[u8], source: &str) -> anyhow::Result<Vec<Manifest>> {
        // kubectl also takes UTF-16 with a byte-order mark, as PowerShell writes it.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!is_malformed, "{source}: this is not UTF-8; save the file in that encoding");
        let mut objects = Vec::new();
        for (number, document) in (1..).zip(yaml::documents(&text)) {
            let document = document.map_err(|error| anyhow!("{source}:{}: {}", error.line, error.cause))?;
            objects.extend(self.value(document).with_context(|| format!("{source}, document {number}"))?);
        }
        Ok(objects)
    }

    /// The object itself, or the items of a list.
    pub(crate) fn value(&self, mut document: Value) -> anyhow::Result<Vec<Manifest>> {
        let kind = document["kind"].as_str().unwrap_or_default().to_owned();
        let is_list = kind == "List" || kind.ends_with("List") && document.get("items").is_some();
        if is_list {
            let version = document["apiVersion"].take();
            document = document["items"].take();
            // The items of a list from the API server have no type of their own.
            let items = document.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut);
            for item in items.filter(|item| !item.contains_key("kind") && !item.contains_key("apiVersion")) {
                item.insert("kind".into(), kind.trim_end_matches("List").into());
                item.insert("apiVersion".into(), version.clone());
            }
        }
        let mut objects = Vec::new();
        match document {
            Value::Null => {}
            Value::Array(items) => {
                for item in items {
                    objects.extend(self.value(item)?);
                }
            }
            object => {
                let object = Manifest::new(object)?;
                self.bytes.update(|bytes| bytes + object.json.len());
                ensure!(
                    self.bytes.get() <= MAX_BYTES,
                    "the objects are over the limit of {} MiB in all",
                    MAX_BYTES >> 20
                );
                objects.push(object);
            }
        }
        Ok(objects)
    }
}

/// The namespaces that objects name and that none of them defines. An installer's `--create-namespace` makes those.
pub(crate) fn missing_namespaces(objects: &[Manifest]) -> anyhow::Result<Vec<Manifest>> {
    let is_defined =
        |name: &&String| objects.iter().any(|object| object.kind == "Namespace" && object.name == **name);
    let named = BTreeSet::from_iter(objects.iter().filter_map(|object| object.namespace.as_ref()));
    let missing = named.into_iter().filter(|name| !is_defined(name));
    missing
        .map(|name| {
            Manifest::new(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
        })
        .collect()
}

/// Whether `path` is a kustomization's folder.
pub(crate) fn is_kustomization(path: &Path) -> bool {
    KUSTOMIZATIONS.iter().any(|name| path.join(name).is_file())
}

/// Skips hidden files, such as an editor's, and kustomization files, which are not API objects.
fn is_manifest(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending))
        && !name.starts_with('.')
        && !name.starts_with("kustomization.")
        && !file.is_dir()
}
