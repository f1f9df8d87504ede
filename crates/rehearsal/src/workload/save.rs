//! Writes a workload that was made from a sample as a file that `Workload::load` reads.

use std::path::{Path, absolute};

use serde::Serialize;
use serde_json::{Map, Value, json};
use wire::duration;

use super::{Action, DEFAULT_SETTLE, Patch, Source, WorkStep, Workload};
use crate::{manifest::Manifest, oracle::Ignored, report::without_credentials};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Secrets {
    Kept,
    Hidden,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Head<'a> {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    settle: Option<String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    ignore: &'a [Ignored],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    ignore_errors: &'a [String],
}

impl Workload {
    /// The text of a file in `folder`.
    pub(crate) fn to_yaml(&self, folder: &Path, secrets: Secrets) -> anyhow::Result<String> {
        let settle = (self.settle != DEFAULT_SETTLE).then(|| duration::format(self.settle));
        let head = Head { version: 1, settle, ignore: &self.ignore, ignore_errors: &self.ignore_errors };
        let mut text = serde_saphyr::to_string(&head)?;
        for (key, steps) in [("setup", &*self.setup), ("steps", &self.steps)] {
            text.extend(steps.first().map(|_| format!("{key}:\n")));
            for step in steps {
                text.extend(step.purpose.as_ref().map(|_| format!("# {}\n", step.describe())));
                text += &serde_saphyr::to_string(&[step.to_value(folder, secrets)?])?;
            }
        }
        Ok(text)
    }
}

impl WorkStep {
    fn to_value(&self, folder: &Path, secrets: Secrets) -> anyhow::Result<Value> {
        let relative = |path: &Path| {
            // `..` from a link's folder leads elsewhere than the link's path suggests.
            let folder = folder.canonicalize().or_else(|_| absolute(folder))?;
            let path = path.canonicalize()?;
            anyhow::Ok(pathdiff::diff_paths(&path, folder).unwrap_or(path).to_string_lossy().into_owned())
        };
        let shown = |mut object: Value, is_secret: bool| {
            if is_secret && secrets == Secrets::Hidden {
                hide_values(&mut object);
            }
            object
        };
        let inline = |object: &Manifest| Ok(shown(object.value()?, object.kind == "Secret"));
        Ok(match (&self.source, &self.action) {
            (Some(Source::Files(path)), _) => json!({"apply": relative(path)?}),
            (Some(Source::Kustomization(path)), _) => json!({"kustomize": relative(path)?}),
            (_, Action::Apply(objects)) if let [object] = &objects[..] => json!({"apply": inline(object)?}),
            (_, Action::Apply(objects)) => {
                json!({"apply": objects.iter().map(inline).collect::<anyhow::Result<Value>>()?})
            }
            (_, Action::Patch(Patch { object, merge })) => {
                let merge = shown(merge.clone().into(), object.resource == "secrets");
                json!({"patch": {"object": object.to_string(), "merge": merge}})
            }
            (_, Action::Delete(object)) => json!({"delete": object.to_string()}),
            (_, Action::Run(command)) if secrets == Secrets::Hidden => {
                json!({"run": without_credentials(command)})
            }
            (_, Action::Run(command)) => json!({"run": command}),
        })
    }
}

/// Gives each key of a Secret the value `{}`, which suits the keys that must hold JSON too.
fn hide_values(secret: &mut Value) {
    // kubectl keeps a copy of the whole object there.
    if let Some(annotations) = secret.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    for (key, hidden) in [("data", "e30="), ("stringData", "{}")] {
        let values = secret.get_mut(key).and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut);
        values.filter(|value| value.is_string()).for_each(|value| *value = hidden.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Needs;

    #[test]
    fn a_saved_workload_means_the_same_in_another_folder() {
        let dir = tempfile::tempdir().unwrap();
        let load = |name: &str, text: &str| {
            let file = dir.path().join(name);
            std::fs::write(&file, text).unwrap();
            Workload::load(&file, &["default"], Needs { reset: false, steps: true }).unwrap()
        };
        std::fs::write(dir.path().join("n.yaml"), "{apiVersion: v1, kind: Namespace, metadata: {name: ns}}")
            .unwrap();
        let awkward = [
            "yes",
            "y",
            "n",
            "off",
            "0400",
            "1e3",
            "1_0",
            "0x1",
            "~",
            "null",
            "",
            " a",
            "a\n",
            " a\n\n b\n\n",
            "# a",
            "a: b",
            "\u{85}",
            "2001-01-01",
            "1:30",
            "=",
            "<<",
        ];
        let data = Value::from_iter(awkward.map(|text| (text, text)));
        let metadata = json!({"name": "s", "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "hunter2"}});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
        let original = json!({
            "version": 1,
            "settle": "3s",
            "ignore": [{"resource": "pods"}, {"resource": "secrets", "path": "/data"}],
            "setup": [{"apply": "n.yaml"}, {"run": ["seed", "--password=hunter2"]}],
            "steps": [
                {"apply": secret},
                {"patch": {"object": "secrets/s", "merge": {"stringData": {"n": null, "a": "hunter2"}, "x": {}, "y": []}}},
                {"delete": "secrets/s"},
            ],
        });
        let original = load("w.yaml", &original.to_string().replace('\u{85}', "\\u0085"));
        let folder = dir.path().join("saved");
        std::fs::create_dir(&folder).unwrap();
        let text = original.to_yaml(&folder, Secrets::Kept).unwrap();
        let saved = load("saved/w.yaml", &text);
        assert_eq!(
            (saved.digest(3), saved.settle, saved.ignore.len()),
            (original.digest(3), original.settle, 2)
        );
        assert!(text.contains("apply: ../n.yaml") && text.contains("hunter2"), "{text}");
        let hidden = original.to_yaml(&folder, Secrets::Hidden).unwrap();
        assert!(
            !hidden.contains("hunter2") && hidden.matches(r#""{}""#).count() == awkward.len() + 1,
            "{hidden}"
        );
    }
}
