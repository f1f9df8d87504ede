//! The files in a container's volumes.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{environment::Lookup, items, text};

pub(super) const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const DEFAULT_MODE: u64 = 0o644;

#[derive(Clone, PartialEq)]
pub(super) struct File {
    pub(super) bytes: Vec<u8>,
    pub(super) mode: u32,
}

impl File {
    pub(super) fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), mode: DEFAULT_MODE as u32 }
    }
}

/// What the Pod has in place of the host's, by path.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Mounts {
    pub(super) folders: Vec<PathBuf>,
    pub(super) files: BTreeMap<PathBuf, File>,
}

impl Mounts {
    /// The present contents of the container's volumes. Any but a Secret, a ConfigMap or a projection is empty.
    pub(super) async fn of(lookup: Lookup<'_>, token: &str) -> anyhow::Result<Self> {
        let mut mounts = Self::default();
        for mount in items(&lookup.container["volumeMounts"]) {
            let path = PathBuf::from("/").join(text(&mount["mountPath"]));
            let volume = items(&lookup.pod["spec"]["volumes"]).find(|volume| volume["name"] == mount["name"]);
            let Some(volume) = volume.filter(|_| path != std::path::Path::new(ACCOUNT_FOLDER)) else {
                continue;
            };
            let files = files_of(lookup, volume, token)
                .await
                .with_context(|| format!("the volume {}", mount["name"]))?;
            let part = text(&mount["subPath"]);
            if let Some(file) = files.get(&PathBuf::from(part)) {
                mounts.files.insert(path, file.clone());
                continue;
            }
            let inside = files
                .into_iter()
                .filter_map(|(name, file)| Some((path.join(name.strip_prefix(part).ok()?), file)));
            mounts.files.extend(inside);
            mounts.folders.push(path);
        }
        Ok(mounts)
    }
}

async fn files_of(
    lookup: Lookup<'_>,
    volume: &Value,
    token: &str,
) -> anyhow::Result<BTreeMap<PathBuf, File>> {
    // A volume of one kind has the same fields as a projection with one source.
    let alone = json!([volume]);
    let sources = volume.pointer("/projected/sources").unwrap_or(&alone);
    let default_mode =
        volume.as_object().into_iter().flatten().find_map(|(_, kind)| kind["defaultMode"].as_u64());
    let mut files = BTreeMap::new();
    let mut add = |item: &Value, bytes: Vec<u8>| {
        let mode = item["mode"].as_u64().or(default_mode).unwrap_or(DEFAULT_MODE) as u32;
        files.insert(PathBuf::from(text(&item["path"])), File { bytes, mode });
    };
    for source in items(sources) {
        for (resource, reference) in [("configmaps", &source["configMap"]), ("secrets", &source["secret"])] {
            let data = lookup.data(resource, reference).await?;
            let every_key = data.keys().map(|key| json!({"key": key, "path": key})).collect();
            for item in items(reference.get("items").unwrap_or(&every_key)) {
                let bytes = data.get(text(&item["key"]));
                ensure!(
                    bytes.is_some() || reference["optional"] == true,
                    "its source has no key {}",
                    item["key"]
                );
                bytes.into_iter().for_each(|bytes| add(item, bytes.clone()));
            }
        }
        for item in items(&source["downwardAPI"]["items"]) {
            add(item, lookup.downward(item)?.into());
        }
        source.get("serviceAccountToken").into_iter().for_each(|item| add(item, token.into()));
    }
    Ok(files)
}
