//! `--sample`: workloads that are made from sample objects.
//!
//! This file sorts the objects into those that are changed and those that only need to be there. `changes` proposes
//! changes from a sample and its schema, and `survey` tries them on COMMAND and makes a workload of each that matters.

mod changes;
mod survey;

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};
use serde_json::Value;
pub(crate) use survey::{Made, Survey, Surveyed};

use crate::{
    Operator, Workload,
    manifest::{Manifest, Reader, is_kustomization, missing_namespaces},
    workload::{Action, WorkStep},
};

const MAX_SAMPLES: usize = 100;
/// The built-in API groups whose names end in `.k8s.io`, without that. Some CRDs' groups end so too.
const BUILT_IN_GROUPS: [&str; 14] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];

pub struct Samples {
    pub(crate) all: Vec<Arc<Sample>>,
    /// What `setup` applies for them.
    support: Vec<Manifest>,
    /// The namespaces that they name, and that neither they nor the operator define.
    namespaces: Vec<Manifest>,
}

/// An object that is created, changed and deleted.
pub(crate) struct Sample {
    /// Such as `widget-w`. Its workloads' names begin so.
    name: String,
    pub(crate) object: Manifest,
    /// The samples of other kinds that it names, which are created with it.
    needs: Vec<Manifest>,
    pub(crate) is_first_of_its_kind: bool,
}

impl Samples {
    /// Each path is a file, a folder or a kustomization.
    pub fn load(paths: &[PathBuf], operator: Option<&Operator>) -> anyhow::Result<Self> {
        let reader = Reader::default();
        let mut objects = Vec::new();
        for path in paths {
            let read = if is_kustomization(path) { reader.kustomization(path) } else { reader.files(path) };
            objects.extend(read.with_context(|| format!("--sample {}", path.display()))?);
        }
        if let Some(namespace) = operator.and_then(Operator::only_namespace) {
            objects =
                objects.iter().map(|object| object.by_default_in(&namespace)).collect::<Result<_, _>>()?;
        }
        let mut namespaces = missing_namespaces(&objects)?;
        namespaces.retain(|namespace| operator.is_none_or(|operator| !operator.defines(namespace)));
        // A controller for built-in resources has only such samples.
        let has_custom = objects.iter().any(is_custom);
        let is_sample = |object: &Manifest| match has_custom {
            true => is_custom(object),
            false => !["Namespace", "CustomResourceDefinition"].contains(&object.kind.as_str()),
        };
        let (samples, mut support): (Vec<_>, Vec<_>) = objects.into_iter().partition(is_sample);
        support.sort_by_key(Manifest::place_in_creation);
        ensure!(!samples.is_empty(), "--sample has no object to create and change");
        ensure!(
            samples.len() <= MAX_SAMPLES,
            "--sample has {} objects, and the limit is {MAX_SAMPLES}",
            samples.len()
        );
        let mut names = HashSet::new();
        let mut kinds = HashSet::new();
        let all = samples.iter().map(|object| {
            ensure!(
                !object.name.is_empty(),
                "--sample: give the {} a name, so that it can be changed",
                object.title()
            );
            let names_kind = object.name.contains(&object.kind.to_lowercase());
            let words = if names_kind { object.name.clone() } else { object.title() };
            Ok(Arc::new(Sample {
                name: unique_name(&words, &mut names),
                object: object.clone(),
                needs: needs(object, &samples)?,
                is_first_of_its_kind: kinds.insert(&object.kind),
            }))
        });
        Ok(Self { all: all.collect::<Result<_, _>>()?, support, namespaces })
    }

    /// Adds what the samples need to the `setup` of the workload, if there is one.
    pub fn added_to(&self, workload: Option<Workload>) -> Workload {
        let workload = workload.unwrap_or_default();
        let step = |objects: &Vec<Manifest>| {
            (!objects.is_empty()).then(|| WorkStep::made(Action::Apply(objects.clone()), None))
        };
        let setup = step(&self.namespaces)
            .into_iter()
            .chain(workload.setup.iter().cloned())
            .chain(step(&self.support));
        let setup: Arc<[_]> = setup.collect();
        // With a name it is saved beside a finding's plan, since the user's file lacks these steps.
        let name = (setup.len() > workload.setup.len()).then(|| "with-samples".into());
        Workload { name, setup, ..workload }
    }
}

fn is_custom(object: &Manifest) -> bool {
    let (group, _) = object.api_version.split_once('/').unwrap_or_default();
    group.contains('.') && group.strip_suffix(".k8s.io").is_none_or(|name| !BUILT_IN_GROUPS.contains(&name))
}

/// `words` as a file's name that `taken` does not hold yet.
fn unique_name(words: &str, taken: &mut HashSet<String>) -> String {
    let words = words.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = Vec::from_iter(words).join("-").to_lowercase();
    stem.truncate(100);
    let numbered = (2..).map(|number| format!("{stem}-{number}"));
    [stem.clone()].into_iter().chain(numbered).find(|name| taken.insert(name.clone())).unwrap_or_default()
}

/// The samples that `object` names, and those that they name, with the most basic first. One of each kind is taken.
fn needs(object: &Manifest, samples: &[Manifest]) -> anyhow::Result<Vec<Manifest>> {
    fn mentions(value: &Value, name: &str) -> bool {
        match value {
            Value::Object(fields) => fields.values().any(|field| mentions(field, name)),
            Value::Array(items) => items.iter().any(|item| mentions(item, name)),
            _ => value == name,
        }
    }
    let mut found = vec![object.clone()];
    let mut next = 0;
    while let Some(user) = found.get(next).map(Manifest::value).transpose()? {
        for other in samples.iter().filter(|other| mentions(&user["spec"], &other.name)) {
            if found.iter().all(|known| known.kind != other.kind) {
                found.push(other.clone());
            }
        }
        next += 1;
    }
    Ok(found.into_iter().skip(1).rev().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_told_from_what_they_need() {
        let dir = tempfile::tempdir().unwrap();
        let objects = [
            "apiVersion: a.io/v1, kind: Topic, metadata: {name: t, namespace: team}, spec: {clusters: [name: c]}",
            "apiVersion: a.io/v1, kind: Cluster, metadata: {name: c}, spec: {class: fast}",
            "apiVersion: a.io/v2, kind: Cluster, metadata: {name: c}",
            "apiVersion: gateway.networking.k8s.io/v1, kind: Class, metadata: {name: fast}",
            "apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: i}",
        ];
        std::fs::write(
            dir.path().join("s.yaml"),
            objects.map(|object| format!("---\n{{{object}}}\n")).concat(),
        )
        .unwrap();
        let samples = Samples::load(&[dir.path().into()], None).unwrap();
        let titles = |objects: &[Manifest]| Vec::from_iter(objects.iter().map(Manifest::title)).join(", ");
        let all = samples
            .all
            .iter()
            .map(|each| format!("{} {} [{}]", each.name, each.is_first_of_its_kind, titles(&each.needs)));
        assert_eq!(
            Vec::from_iter(all),
            [
                "topic-t true [Class fast, Cluster c]",
                "cluster-c true [Class fast]",
                "cluster-c-2 false []",
                "class-fast true []"
            ]
        );
        assert_eq!([titles(&samples.support), titles(&samples.namespaces)], ["Ingress i", "Namespace team"]);
    }
}
