//! The objects that a workload has declared after each step, for `path` plans to create in one go.

use super::{Action, Patch, WorkStep, Workload};
use crate::{Cluster, ObjectName, manifest::Manifest, oracle::Key};

/// In the order in which they were first applied.
pub(crate) type Declared = Vec<(Key, Manifest)>;

impl Workload {
    /// An entry for each step from 0 on. They end before the first step that does more than declare an object: one that
    /// runs a program, writes a status, or changes an object that no step has applied.
    pub(crate) async fn declared(&self, cluster: &Cluster) -> anyhow::Result<Vec<Declared>> {
        let mut all = vec![Declared::new()];
        for step in &self.steps {
            let before = all[all.len() - 1].clone();
            let Some(after) = step.declare(before, cluster).await? else { break };
            all.push(after);
        }
        Ok(all)
    }
}

impl WorkStep {
    async fn declare(&self, mut objects: Declared, cluster: &Cluster) -> anyhow::Result<Option<Declared>> {
        // The object's index, and the version in which a step addresses it.
        let find = async |objects: &Declared, name: &ObjectName| {
            let Some(resource) = cluster.resource(&name.resource).await? else { return anyhow::Ok(None) };
            let key = Key::of(cluster, &resource, name.namespace.as_deref(), &name.name);
            let index = objects.iter().position(|(known, _)| *known == key);
            Ok(index.map(|index| (index, resource.api.api_version.clone())))
        };
        match &self.action {
            Action::Apply(applied) => {
                for object in applied {
                    let resource = cluster.resource_of(&object.api_version, &object.kind).await?;
                    let Some(resource) = resource.filter(|_| !object.name.is_empty()) else {
                        return Ok(None);
                    };
                    let key = Key::of(cluster, &resource, object.namespace.as_deref(), &object.name);
                    match objects.iter_mut().find(|(known, _)| *known == key) {
                        Some((_, known)) => *known = object.clone(),
                        None => objects.push((key, object.clone())),
                    }
                }
            }
            Action::Patch(Patch { object, merge }) if !merge.contains_key("status") => {
                let Some((index, version)) = find(&objects, object).await? else { return Ok(None) };
                let (_, known) = &mut objects[index];
                if known.api_version != version {
                    return Ok(None);
                }
                let mut value = known.value()?;
                json_patch::merge(&mut value, &merge.clone().into());
                *known = Manifest::new(value)?;
            }
            Action::Delete(object) => {
                let Some((index, _)) = find(&objects, object).await? else { return Ok(None) };
                objects.remove(index);
            }
            Action::Patch(_) | Action::Run(_) => return Ok(None),
        }
        Ok(Some(objects))
    }
}
