//! The objects of an `apply` step: inline, or in a file or a folder, as for `kubectl apply -f`.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use serde_saphyr::{MessageFormatter, UserMessageFormatter};
use transport::files;

use crate::layers::record::clipped;

/// Large CRDs have far more YAML nodes than the parser allows by default.
const MAX_NODES: usize = 4_000_000;

/// Reads a file, or a folder's YAML and JSON files in the order of their names, without subfolders.
pub(super) fn read(path: &Path) -> anyhow::Result<Vec<Value>> {
    let mut sources = vec![path.to_owned()];
    if path.is_dir() {
        let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        sources = entries.with_context(|| format!("cannot read {}", path.display()))?;
        sources.retain(|file| is_manifest(file));
        sources.sort();
    }
    let objects = sources.iter().map(|file| read_file(file)).collect::<anyhow::Result<Vec<_>>>()?.concat();
    ensure!(!objects.is_empty(), "{} holds no object", path.display());
    Ok(objects)
}

/// Skips hidden files, such as an editor's, and kustomization files, which are not API objects.
fn is_manifest(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending))
        && !name.starts_with('.')
        && !name.starts_with("kustomization.")
}

fn read_file(file: &Path) -> anyhow::Result<Vec<Value>> {
    let budget = serde_saphyr::budget! { max_nodes: MAX_NODES, max_events: 2 * MAX_NODES, max_depth: 256 };
    let options = serde_saphyr::options! { budget: budget };
    let documents: Vec<Value> =
        serde_saphyr::from_str_multiple_with_options(&files::read_text(file)?, options).map_err(|error| {
            // Leave out the parser's snippet, which could show a Secret.
            let line = error.location().map_or(1, |location| location.line());
            anyhow!(
                "{}:{line}: {}",
                file.display(),
                UserMessageFormatter.format_message(error.without_snippet())
            )
        })?;
    let objects = documents.into_iter().filter(|document| !document.is_null()).map(objects_in);
    Ok(objects.collect::<anyhow::Result<Vec<_>>>().with_context(|| file.display().to_string())?.concat())
}

/// The object itself, or the items of a list.
pub(super) fn objects_in(mut document: Value) -> anyhow::Result<Vec<Value>> {
    if document["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) && document["items"].is_array() {
        document = document["items"].take();
    }
    if let Value::Array(items) = document {
        return Ok(items.into_iter().map(objects_in).collect::<anyhow::Result<Vec<_>>>()?.concat());
    }
    for key in ["apiVersion", "kind", "metadata.name"] {
        let text = document.pointer(&format!("/{}", key.replace('.', "/"))).and_then(Value::as_str);
        ensure!(text.is_some_and(|text| !text.is_empty()), "an object has no {key}, or it is not a string");
    }
    // A file from `kubectl get -o yaml` has these fields, and the server would refuse an apply with them.
    if let Some(metadata) = document["metadata"].as_object_mut() {
        metadata.retain(|key, _| {
            !["uid", "resourceVersion", "managedFields", "creationTimestamp"].contains(&key.as_str())
        });
    }
    Ok(vec![document])
}

/// Such as `ConfigMap w`.
pub(super) fn title(object: &Value) -> String {
    let [kind, name] =
        [&object["kind"], &object["metadata"]["name"]].map(|text| text.as_str().unwrap_or_default());
    clipped(&format!("{kind} {name}")).into()
}
