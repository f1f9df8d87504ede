//! Parses kubeconfigs into kube's types, and finds one context's entries in them.
//!
//! kube's own reader is not used, because it treats an empty value as set, and refuses entries that lack a field.
//! client-go treats both as unset.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::files;

/// A kubeconfig, and its absolute path.
pub(super) struct File(PathBuf, Kubeconfig);

/// One context's entries. Paths in an entry are relative to the file that the entry is from.
pub(super) struct Chosen {
    pub(super) context: String,
    pub(super) namespace: Option<String>,
    pub(super) cluster: Cluster,
    pub(super) cluster_file: PathBuf,
    /// The user and its file, or else the name of a user that no file defines, which is harmless over plain HTTP.
    pub(super) user: Result<(AuthInfo, PathBuf), String>,
}

pub(super) fn read(path: &Path) -> anyhow::Result<File> {
    let bytes = files::read(path).context("it cannot be read")?;
    // As in Go, the last of duplicate keys wins, and only the first YAML document is read.
    let options =
        serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, strict_booleans: true };
    let first = serde_saphyr::read_with_options(&mut bytes.as_slice(), options).next();
    // Report only the line, because the parser's messages quote the file, credentials included.
    let mut tree = first.unwrap_or(Ok(Value::Object(Default::default()))).map_err(|error| {
        anyhow!("it is not a valid kubeconfig; see line {}", error.location().map_or(1, |at| at.line()))
    })?;
    ensure!(tree.is_object(), "it is not a valid kubeconfig, because it has no keys");
    drop_unset(&mut tree);
    fill_in_names(&mut tree);
    let parsed = serde_path_to_error::deserialize(tree).map_err(|error| {
        anyhow!(
            "it is not a valid kubeconfig; check {}, and quote text that looks like a number",
            error.path()
        )
    })?;
    Ok(File(std::path::absolute(path)?, parsed))
}

/// Removes every key whose value is null or an empty string, except within an `extension`, which a plugin gets unchanged.
/// Also turns a name that looks like a number into a string, and a switch's `yes` or `no` into a boolean.
fn drop_unset(tree: &mut Value) {
    match tree {
        Value::Array(items) => items.iter_mut().for_each(drop_unset),
        Value::Object(map) => map.retain(|key, value| {
            match (key.as_str(), &*value) {
                ("extension", _) => return true,
                ("name" | "cluster" | "user" | "current-context" | "namespace", Value::Number(number)) => {
                    *value = number.to_string().into()
                }
                (
                    "insecure-skip-tls-verify" | "disable-compression" | "provideClusterInfo" | "colors",
                    Value::String(word),
                ) => {
                    *value = serde_saphyr::from_str::<bool>(word).map_or(Value::Null, Value::Bool);
                }
                _ => drop_unset(value),
            }
            !value.is_null() && *value != ""
        }),
        _ => {}
    }
}

/// Adds the fields that kube requires, and Go does not.
fn fill_in_names(tree: &mut Value) {
    for list in ["clusters", "users", "contexts"] {
        let entries = tree.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for entry in entries.filter_map(Value::as_object_mut) {
            entry.entry("name").or_insert("".into());
            if let Some(context) = entry.get_mut("context").and_then(Value::as_object_mut) {
                context.entry("cluster").or_insert("".into());
            }
        }
    }
}

/// Finds a context's entries. As in kubectl, the first file that has an entry, or sets the current context, wins.
pub(super) fn choose(files: &[File], context: Option<&str>) -> anyhow::Result<Chosen> {
    let current = || files.iter().find_map(|File(_, file)| file.current_context.as_deref());
    let name = context.filter(|name| !name.is_empty()).or_else(current).unwrap_or_default();
    let Some((chosen, _)) = find(files, "context", name, |file| &file.contexts, |entry| &entry.name)? else {
        let known =
            Vec::from_iter(files.iter().flat_map(|File(_, file)| &file.contexts).map(|entry| &entry.name));
        bail!(
            "it has no context {name:?}; choose one of {known:?} with --context, or as its current-context"
        );
    };
    let chosen = chosen.context.clone().unwrap_or_default();
    let (cluster, cluster_file) =
        find(files, "cluster", &chosen.cluster, |file| &file.clusters, |entry| &entry.name)?.with_context(
            || format!("it has no cluster {:?}, which context {name:?} names", chosen.cluster),
        )?;
    let user_name = chosen.user.unwrap_or_default();
    let user = match find(files, "user", &user_name, |file| &file.auth_infos, |entry| &entry.name)? {
        Some((user, path)) => Ok((user.auth_info.clone().unwrap_or_default(), path)),
        None if user_name.is_empty() => Ok(Default::default()),
        None => Err(user_name),
    };
    let cluster = cluster.cluster.clone().unwrap_or_default();
    Ok(Chosen { context: name.into(), namespace: chosen.namespace, cluster, cluster_file, user })
}

fn find<'a, T>(
    files: &'a [File],
    kind: &str,
    name: &str,
    list: fn(&Kubeconfig) -> &Vec<T>,
    name_of: fn(&T) -> &String,
) -> anyhow::Result<Option<(&'a T, PathBuf)>> {
    for File(path, file) in files {
        let mut named = list(file).iter().filter(|entry| name_of(entry) == name);
        if let Some(entry) = named.next() {
            ensure!(named.next().is_none(), "it has the {kind} {name:?} twice; remove one");
            return Ok(Some((entry, path.clone())));
        }
    }
    Ok(None)
}
