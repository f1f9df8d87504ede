//! A workload: what a controller is given to do. `docs/reference/workloads.md` explains each key of its file.

mod afresh;
mod perform;
mod save;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub(crate) use afresh::Declared;
use anyhow::anyhow;
use config::Document;
use gate::layers::fault::Invalid;
pub(crate) use save::Secrets;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};
use transport::files;

use crate::{
    ObjectName,
    layers::record::clipped,
    manifest::{Manifest, Reader, is_kustomization, yaml},
    oracle::Ignored,
    scenario::locate,
};

const DEFAULT_SETTLE: Duration = Duration::from_secs(2);

/// A checked workload, with the files that it names read in.
#[derive(Clone)]
pub struct Workload {
    /// Only a workload that is made from a sample has a name. Its file gets that name.
    pub(super) name: Option<String>,
    pub(super) reset: Vec<WorkStep>,
    /// Shared by the workloads that are made from samples.
    pub(super) setup: Arc<[WorkStep]>,
    /// At least one, unless samples give the steps.
    pub(super) steps: Vec<WorkStep>,
    pub(super) settle: Duration,
    pub(super) ignore: Vec<Ignored>,
    /// Phrases of the logged errors that do not make a reference unhealthy.
    pub(super) ignore_errors: Vec<String>,
}

/// What a workload's file must have.
#[derive(Clone, Copy)]
pub struct Needs {
    /// The first cluster is no sandbox, and so outlives a run.
    pub reset: bool,
    pub steps: bool,
}

#[derive(Clone)]
pub(super) struct WorkStep {
    /// An index into `Stage::clusters`.
    pub(super) cluster: usize,
    pub(super) action: Action,
    /// The file or folder that an `Apply` was read from.
    source: Option<Source>,
    /// What a step that is made from a sample does, such as `raise spec.size to 3`.
    purpose: Option<String>,
}

#[derive(Clone)]
enum Source {
    Files(PathBuf),
    Kustomization(PathBuf),
}

#[derive(Clone)]
pub(super) enum Action {
    Apply(Vec<Manifest>),
    Patch(Patch),
    Delete(ObjectName),
    Run(Vec<String>),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Patch {
    pub(super) object: ObjectName,
    pub(super) merge: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: config::Version1,
    reset: Option<Vec<RawStep>>,
    #[serde(default)]
    setup: Vec<RawStep>,
    #[serde(default)]
    steps: Vec<RawStep>,
    #[serde(default, with = "wire::duration::optional")]
    settle: Option<Duration>,
    #[serde(default)]
    ignore: Vec<Ignored>,
    #[serde(default, rename = "ignoreErrors")]
    ignore_errors: Vec<String>,
}

/// A step as it is written: one action, and perhaps a cluster.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawStep {
    /// Read apart, by kubectl's rules.
    apply: Option<IgnoredAny>,
    kustomize: Option<PathBuf>,
    patch: Option<Patch>,
    delete: Option<ObjectName>,
    run: Option<Vec<String>>,
    cluster: Option<String>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            name: None,
            reset: Vec::new(),
            setup: Arc::default(),
            steps: Vec::new(),
            settle: DEFAULT_SETTLE,
            ignore: Vec::new(),
            ignore_errors: Vec::new(),
        }
    }
}

impl Workload {
    /// `clusters` names the run's clusters.
    pub fn load(path: &Path, clusters: &[&str], needs: Needs) -> anyhow::Result<Self> {
        let document = Document::read(path)?;
        let file: File = document.parse_version_1()?;
        let at = |key: String| {
            let document = &document;
            move |invalid: Invalid| {
                let invalid = invalid.under(&key);
                document.error(&invalid.key, invalid.cause)
            }
        };
        let as_manifests = yaml::documents(document.text()).find(|parsed| !matches!(parsed, Ok(Value::Null)));
        let as_manifests = as_manifests
            .unwrap_or(Ok(Value::Null))
            .map_err(|error| anyhow!("{}:{}: {}", path.display(), error.line, error.cause))?;
        let reader = Reader::default();
        let check = |key: &str, raw: Vec<RawStep>| -> anyhow::Result<Vec<WorkStep>> {
            let checked = |(index, raw): (usize, RawStep)| {
                raw.check(&as_manifests[key][index], &reader, files::parent(path), clusters)
                    .map_err(at(format!("{key}[{index}]")))
            };
            raw.into_iter().enumerate().map(checked).collect()
        };
        if needs.steps && file.steps.is_empty() {
            return Err(document.error("steps", "a workload needs at least one step"));
        }
        if needs.reset && file.reset.is_none() {
            let cause = "missing; every run must start from the same state, so give the steps that undo a run, or use --sandbox";
            return Err(document.error("reset", cause));
        }
        if file.settle.is_some_and(|settle| settle.is_zero()) {
            return Err(document.error("settle", "give the controller some time to react, such as 2s"));
        }
        for (index, ignored) in file.ignore.iter().enumerate() {
            ignored.check().map_err(at(format!("ignore[{index}]")))?;
        }
        Ok(Self {
            name: None,
            reset: check("reset", file.reset.unwrap_or_default())?,
            setup: check("setup", file.setup)?.into(),
            steps: check("steps", file.steps)?,
            settle: file.settle.unwrap_or(DEFAULT_SETTLE),
            ignore: file.ignore,
            ignore_errors: file.ignore_errors,
        })
    }

    /// Whether any step runs a program, which may use files or services that all runs share.
    pub(super) fn runs_programs(&self) -> bool {
        self.setup.iter().chain(&self.steps).any(|step| matches!(step.action, Action::Run(_)))
    }

    /// Whether `setup` runs a program, which may prepare something outside the cluster that all runs share.
    pub(super) fn prepares_by_program(&self) -> bool {
        self.setup.iter().any(|step| matches!(step.action, Action::Run(_)))
    }

    pub(super) fn deletes(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.action, Action::Delete(_)))
    }

    /// A hash of the first `count` steps, which is the same on every machine with the same build.
    pub(super) fn digest(&self, count: usize) -> u64 {
        let mut hasher = DefaultHasher::new();
        for step in &self.steps[..count] {
            match &step.action {
                Action::Apply(objects) => objects.hash(&mut hasher),
                Action::Patch(Patch { object, merge }) => (object, merge).hash(&mut hasher),
                Action::Delete(object) => object.hash(&mut hasher),
                // A program's path may differ between machines.
                Action::Run(_) => {}
            }
        }
        hasher.finish()
    }

    /// Such as `step 2 (delete configmaps/w)`. Steps count from 1, and 0 is the time before the first.
    pub(super) fn step_title(&self, step: usize) -> String {
        match step.checked_sub(1) {
            Some(index) => format!("step {step} ({})", self.steps[index].describe()),
            None => "step 0 (the start)".into(),
        }
    }
}

impl RawStep {
    /// `as_manifest` is the same step as kubectl would read it, which counts for the objects in it.
    fn check(
        self,
        as_manifest: &Value,
        reader: &Reader,
        dir: &Path,
        clusters: &[&str],
    ) -> Result<WorkStep, Invalid> {
        let cluster = self.cluster.map_or(Ok(0), |name| {
            let cause = format!(
                "there is no cluster {name:?}; there are {}, and --cluster adds others",
                clusters.join(", ")
            );
            clusters.iter().position(|known| *known == name).ok_or_else(|| Invalid::new("cluster", cause))
        })?;
        let apply = |objects: anyhow::Result<Vec<Manifest>>| {
            let objects = objects.map_err(|error| Invalid::new("", format!("{error:#}")))?;
            Invalid::unless(!objects.is_empty(), "", "there is no object to apply")
                .map(|()| Action::Apply(objects))
        };
        let objects = || match &as_manifest["apply"] {
            Value::String(path) => read_files(reader, &dir.join(path)),
            inline => reader.value(inline.clone()),
        };
        let merge = || as_manifest["patch"]["merge"].as_object().cloned().unwrap_or_default();
        let files = as_manifest["apply"].as_str().map(|path| Source::Files(dir.join(path)));
        let source = self.kustomize.as_ref().map(|folder| Source::Kustomization(dir.join(folder))).or(files);
        let action = Invalid::unless_one([
            ("apply", self.apply.map(|_| apply(objects()))),
            ("kustomize", self.kustomize.map(|folder| apply(reader.kustomization(&dir.join(folder))))),
            ("patch", self.patch.map(|patch| Ok(Action::Patch(Patch { merge: merge(), ..patch })))),
            ("delete", self.delete.map(|object| Ok(Action::Delete(object)))),
            ("run", self.run.map(|command| locate(command, Some(dir)).map(Action::Run))),
        ])?;
        Ok(WorkStep { cluster, action, source, purpose: None })
    }
}

fn read_files(reader: &Reader, path: &Path) -> anyhow::Result<Vec<Manifest>> {
    let is_kustomization =
        is_kustomization(path) || path.file_stem().is_some_and(|name| name == "kustomization");
    reader.files(path).map_err(|error| match is_kustomization {
        true => anyhow!("{error:#}. This is a kustomization, so use the step `kustomize: FOLDER`"),
        false => error,
    })
}

impl WorkStep {
    /// A step in the first cluster that no file has given.
    pub(super) fn made(action: Action, purpose: Option<String>) -> Self {
        Self { cluster: 0, action, source: None, purpose }
    }

    /// A one-line description, without bodies or a program's arguments.
    pub(super) fn describe(&self) -> String {
        match &self.action {
            _ if let Some(purpose) = &self.purpose => clipped(purpose).into(),
            Action::Apply(objects) if objects.len() == 1 => {
                format!("apply {}", objects[0].title())
            }
            Action::Apply(objects) => format!("apply {} objects", objects.len()),
            Action::Patch(patch) => format!("patch {}", patch.object),
            Action::Delete(object) => format!("delete {object}"),
            Action::Run(command) => format!("run {}", clipped(&command[0])),
        }
    }
}
