//! Tries a sample's changes on COMMAND, several in one run, and makes a workload of each that draws writes.

use std::{
    cmp::Ordering,
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use serde_json::{Map, Value};

use super::{
    Sample,
    changes::{Change, changes},
    unique_name,
};
use crate::{
    Cluster, ObjectName, Outcome, Workload,
    cluster::{Resource, escaped},
    layers::record::clipped,
    oracle::Key,
    player::{Effect, Probe, Unfit, probe},
    stage::Stage,
    workload::{Action, Patch, WorkStep},
};

/// The most changes that are tried for one sample, and in one run.
const MAX_CHANGES: usize = 120;
const CHANGES_PER_RUN: usize = 6;

/// One run's work.
pub(crate) struct Survey {
    pub(crate) sample: Arc<Sample>,
    /// Each with its workload's name. `None` in the sample's first run, which proposes them.
    changes: Option<VecDeque<(String, Change)>>,
}

#[derive(Default)]
pub(crate) struct Surveyed {
    pub(crate) made: Vec<Made>,
    /// What is left for other runs.
    pub(crate) rest: Vec<Survey>,
    pub(crate) warnings: Vec<String>,
    /// The run, if COMMAND lacked a permission in it.
    pub(crate) forbidden: Option<Box<Outcome>>,
}

pub(crate) struct Made {
    pub(crate) workload: Workload,
    /// The sample's kind, and what its creation or change led to. Workloads with the same are alike.
    pub(crate) likeness: (String, bool, Effect),
}

impl Made {
    /// Whether objects come or go. The worst bugs are there.
    pub(crate) fn is_promising(&self) -> bool {
        let (.., effect) = &self.likeness;
        effect.has_deletion || !effect.counts.is_empty() || self.workload.deletes()
    }
}

/// A sample that has been created in a run.
struct Subject<'a, 'r> {
    sample: &'a Sample,
    base: &'a Workload,
    probe: &'a Probe<'a, 'r>,
    name: ObjectName,
    key: Key,
    /// Whether COMMAND keeps other objects for it. If so, a write to the sample alone does not count.
    has_dependents: bool,
}

impl Survey {
    pub(crate) fn first(sample: Arc<Sample>) -> Self {
        Self { sample, changes: None }
    }

    pub(crate) fn is_first(&self) -> bool {
        self.changes.is_none()
    }

    pub(crate) fn is_promising(&self) -> bool {
        let mut changes = self.changes.iter().flatten();
        self.sample.is_first_of_its_kind && changes.next().is_none_or(|(_, change)| change.is_promising())
    }

    /// Fails only if COMMAND does not start well.
    pub(crate) async fn run(mut self, stage: &Stage<'_>) -> Result<Surveyed, Unfit> {
        let mut found = Surveyed::default();
        let sample = self.sample.clone();
        let base = stage.context.workload.as_deref().context("there is no workload")?;
        // What a failure would be blamed on, once COMMAND has started well.
        let mut doing = None;
        let mut has_finished = false;
        let work = async |probe: Probe<'_, '_>| {
            doing = Some(sample.object.title());
            let left = self.changes.take();
            let effect = probe.play(&sample.creation()).await?.map_err(|refusal| anyhow!(refusal))?;
            ensure!(
                !effect.written.is_empty(),
                "creating it draws no write. Does COMMAND watch its kind and namespace?"
            );
            let cluster = probe.cluster();
            let resource = resource_of(cluster, &sample).await?;
            let subject = Subject::new(&sample, base, &probe, &resource, &effect);
            let Some(left) = left else {
                found.made.push(subject.recreation(effect));
                return subject.propose(&self.sample, &resource, &mut found).await;
            };
            let left = self.changes.insert(left);
            while let Some((name, change)) = left.pop_front() {
                doing = Some(format!("`{}` for {}", clipped(&change.words), sample.object.title()));
                if !subject.try_change(name, &change, &mut found).await? {
                    break;
                }
            }
            has_finished = true;
            Ok(())
        };
        let ending = probe(stage, format!("survey of {}", sample.name), work).await;
        match (ending, doing) {
            // It is not known which change has made the run unhealthy. Its workload's references will tell.
            (Err(Unfit::Error(_)), _) if has_finished => {}
            (Err(Unfit::Exited(error) | Unfit::Error(error)), Some(doing)) => {
                found.warnings.push(format!("{doing} is left out: {error}"));
            }
            (Err(unfit), None) => return Err(unfit),
            (Err(Unfit::Forbidden(outcome)), _) => found.forbidden = Some(outcome),
            (Ok(()), _) => {}
        }
        found.rest.extend(self.changes.as_ref().is_some_and(|left| !left.is_empty()).then_some(self));
        Ok(found)
    }
}

impl Sample {
    fn creation(&self) -> WorkStep {
        let objects = self.needs.iter().chain([&self.object]).cloned().collect();
        WorkStep::made(Action::Apply(objects), None)
    }
}

/// The sample's resource, in the version that a `patch` step uses.
async fn resource_of(cluster: &Cluster, Sample { object, .. }: &Sample) -> anyhow::Result<Arc<Resource>> {
    let given = cluster.resource_of(&object.api_version, &object.kind).await?;
    cluster.resource(&given.context("its kind is not served")?.name).await?.context("its kind is not served")
}

impl<'a, 'r> Subject<'a, 'r> {
    fn new(
        sample: &'a Sample,
        base: &'a Workload,
        probe: &'a Probe<'a, 'r>,
        resource: &Resource,
        creation: &Effect,
    ) -> Self {
        let object = &sample.object;
        let namespace = object.namespace.clone().filter(|_| resource.is_namespaced);
        let key = Key::of(probe.cluster(), resource, namespace.as_deref(), &object.name);
        let name = ObjectName { resource: resource.name.clone(), namespace, name: object.name.clone() };
        let has_dependents = creation.written.iter().any(|written| *written != key);
        Self { sample, base, probe, name, key, has_dependents }
    }

    fn made(&self, name: String, later: Vec<WorkStep>, effect: Effect) -> Made {
        let steps = [self.sample.creation()].into_iter().chain(later).collect();
        let workload = Workload { name: Some(name), steps, ..self.base.clone() };
        Made { likeness: (self.sample.object.kind.clone(), workload.deletes(), effect), workload }
    }

    fn recreation(&self, creation: Effect) -> Made {
        let steps = vec![WorkStep::made(Action::Delete(self.name.clone()), None), self.sample.creation()];
        // Samples of one kind have other names, and so have their dependents.
        let effect = Effect { written: Default::default(), ..creation };
        self.made(format!("{}-recreate", self.sample.name), steps, effect)
    }

    /// Shares the changes out among further runs.
    async fn propose(
        &self,
        sample: &Arc<Sample>,
        resource: &Resource,
        found: &mut Surveyed,
    ) -> anyhow::Result<()> {
        let cluster = self.probe.cluster();
        let stored: Value =
            cluster.get(&cluster.path_of(resource, self.name.namespace.as_deref(), &self.name.name)).await?;
        let path =
            format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{}", escaped(&resource.name));
        let definition = cluster.object(&path).await?.unwrap_or_default();
        let mut versions = definition["spec"]["versions"].as_array().into_iter().flatten();
        let version =
            versions.find(|version| version["name"] == resource.api.version).unwrap_or(&Value::Null);
        let mut all = changes(&sample.object.value()?, &stored, &version["schema"]["openAPIV3Schema"]);
        if all.len() > MAX_CHANGES {
            let title = sample.object.title();
            found
                .warnings
                .push(format!("of {} changes to {title}, the first {MAX_CHANGES} are tried", all.len()));
            all.truncate(MAX_CHANGES);
        }
        let mut taken = HashSet::new();
        let named = Vec::from_iter(all.into_iter().map(|change| {
            let words = format!("{} {}", change.verb, change.field.trim_start_matches("spec."));
            (format!("{}-{}", sample.name, unique_name(&words, &mut taken)), change)
        }));
        let classes = named.chunk_by(|(_, one), (_, other)| one.is_promising() == other.is_promising());
        let shares = classes.flat_map(|class| class.chunks(CHANGES_PER_RUN));
        found.rest.extend(
            shares.map(|share| Survey { sample: sample.clone(), changes: Some(share.to_vec().into()) }),
        );
        Ok(())
    }

    /// Makes a change and undoes it. Returns whether the cluster is fit for the next one.
    async fn try_change(&self, name: String, change: &Change, found: &mut Surveyed) -> anyhow::Result<bool> {
        let step = |merge: &Map<String, Value>, words: String| {
            let patch = Patch { object: self.name.clone(), merge: merge.clone() };
            WorkStep::made(Action::Patch(patch), Some(format!("{words} in {}", self.sample.object.title())))
        };
        let forth = step(&change.forth, change.words.clone());
        let back = step(&change.back, format!("restore {}", change.field));
        let Ok(effect) = self.probe.play(&forth).await?.map(|effect| self.essential(effect)) else {
            return Ok(true);
        };
        let undone = self.probe.play(&back).await?.map(|effect| self.essential(effect));
        let is_fit =
            undone.as_ref().is_ok_and(|undone| undone.written.is_empty() == effect.written.is_empty());
        if !effect.written.is_empty() {
            // An old view does most harm where something is removed and then comes back.
            let adds_objects = effect.counts.values().any(|count| *count == Ordering::Greater);
            let steps = match undone {
                Ok(_) if adds_objects && is_fit => vec![forth.clone(), back, forth],
                Ok(_) => vec![forth, back],
                Err(_) => vec![forth],
            };
            found.made.push(self.made(name, steps, effect));
        }
        Ok(is_fit)
    }

    fn essential(&self, mut effect: Effect) -> Effect {
        effect.written.retain(|written| !self.has_dependents || *written != self.key);
        effect
    }
}
