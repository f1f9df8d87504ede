//! `--operator`: an operator as its authors ship it, with COMMAND in place of its Pod.
//!
//! This file reads the manifests, and `certificates` does cert-manager's part. In each sandbox, `install` applies them
//! and returns an `OperatorPod`, which starts COMMAND. `environment` and `volumes` fill in what the Pod's spec asks for,
//! `root` lays out its files, and `isolation` puts it in namespaces of its own, where `init` connects its network.

mod aggregation;
mod certificates;
mod environment;
mod init;
mod install;
mod isolation;
mod pod;
mod root;
mod volumes;

use std::{
    ffi::{OsStr, OsString},
    path::Path,
    sync::Once,
};

use anyhow::{Context, bail, ensure};
pub use init::run_in_pod;
use isolation::Isolation;
pub(crate) use pod::{Launch, OperatorPod};
use rustix::fs::{Access, access};
use serde_json::{Value, json};
use wire::text::printable;

use crate::{
    Programs,
    manifest::{Manifest, Reader, is_kustomization, missing_namespaces},
    report::without_credentials,
};

/// In COMMAND, this word stands for the container's arguments.
const ARGS: &str = "{args}";
const MAX_NOTE: usize = 1000;

pub struct Operator {
    /// What is applied before the workload's `setup`: namespaces, then CRDs, and then the rest.
    objects: Vec<Manifest>,
    /// Webhook configurations and APIServices. They come last, because nothing answers them until COMMAND runs.
    hooks: Vec<Manifest>,
    deployment: Value,
    /// The index of the container that COMMAND stands in for.
    container: usize,
    isolation: Isolation,
    /// Every sandbox leaves out the same objects, so only the first says so.
    told_of_unserved: Once,
}

impl Operator {
    /// `path` is a file, a folder, a kustomization or a chart. `deployment` picks one of several by name.
    pub fn load(
        path: &Path,
        deployment: Option<&str>,
        command: &[OsString],
        programs: &Programs,
    ) -> anyhow::Result<Self> {
        ensure!(exists(&command[0]), "cannot start {}: there is no such program", command[0].display());
        let mut objects = certificates::issue(read(path, programs)?)?;
        let chosen = choose_deployment(&objects, deployment)?;
        let mut deployment = as_deployment(objects[chosen].value()?);
        let containers = deployment.pointer("/spec/template/spec/containers").and_then(Value::as_array);
        ensure!(
            containers.is_some_and(|all| !all.is_empty()),
            "{} has no container",
            objects[chosen].title()
        );
        // While it is paused, it makes no Pod besides the one that `install` makes.
        deployment["spec"]["paused"] = true.into();
        objects[chosen] = Manifest::new(deployment.clone())?;
        objects.extend(missing_namespaces(&objects)?);
        objects.sort_by_key(Manifest::place_in_creation);
        let is_hook =
            |object: &Manifest| object.kind.ends_with("WebhookConfiguration") || object.kind == "APIService";
        let (hooks, objects) = objects.into_iter().partition(is_hook);
        Ok(Self {
            objects,
            hooks,
            container: choose_container(&deployment["spec"]["template"], &command[0]),
            deployment,
            isolation: Isolation::probe(),
            told_of_unserved: Once::new(),
        })
    }

    /// Whether several copies of COMMAND can run at once.
    pub(crate) fn has_own_ports(&self) -> bool {
        self.isolation.has_own_network
    }

    pub(crate) fn defines(&self, object: &Manifest) -> bool {
        self.objects.iter().any(|own| own.kind == object.kind && own.name == object.name)
    }

    /// A namespace that it watches, if it does not watch all: by the usual variable, or for lack of any wider right.
    pub(crate) fn only_namespace(&self) -> Option<String> {
        let own = self.deployment["metadata"]["namespace"].as_str();
        let container = &self.deployment["spec"]["template"]["spec"]["containers"][self.container];
        let variable = items(&container["env"]).find(|each| text(&each["name"]).ends_with("WATCH_NAMESPACE"));
        let namespace = match variable {
            Some(variable) if variable["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.namespace" => own,
            Some(variable) => text(&variable["value"]).split(',').next().filter(|name| !name.is_empty()),
            None => own.filter(|_| self.objects.iter().all(|each| each.kind != "ClusterRoleBinding")),
        };
        namespace.map(Into::into)
    }

    /// What the user should know before the first run.
    pub fn notes(&self, command: &[OsString]) -> Vec<String> {
        let container = &self.deployment["spec"]["template"]["spec"]["containers"][self.container];
        let arguments =
            without_credentials(&Vec::from_iter(arguments_of(container).into_iter().map(String::from)))
                .join(" ");
        let arguments = match takes_arguments(command) {
            _ if arguments.is_empty() => String::new(),
            true => format!(", with its arguments: {arguments}"),
            false => {
                format!(". It has arguments of its own; add {ARGS} to them for the container's: {arguments}")
            }
        };
        let [container, deployment] = [&container["name"], &self.deployment["metadata"]["name"]].map(text);
        let role = format!(
            "operator: COMMAND stands in for container {container} of Deployment {deployment}{arguments}"
        );
        [printable(role.as_bytes(), MAX_NOTE)].into_iter().chain(self.isolation.warning()).collect()
    }
}

/// Within its Pod, a program that is missing would look like one that has failed.
fn exists(program: &OsStr) -> bool {
    let is_program = |file: &Path| file.is_file() && access(file, Access::EXEC_OK).is_ok();
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    match program.as_encoded_bytes().contains(&b'/') {
        true => is_program(program.as_ref()),
        false => std::env::split_paths(&search_path).any(|folder| is_program(&folder.join(program))),
    }
}

fn read(path: &Path, programs: &Programs) -> anyhow::Result<Vec<Manifest>> {
    let reader = Reader::default();
    let is_index =
        path.file_stem().is_some_and(|stem| stem == "Chart" || stem.eq_ignore_ascii_case("kustomization"));
    let path = if is_index && path.is_file() { transport::files::parent(path) } else { path };
    let objects =
        if path.join("Chart.yaml").is_file() || path.extension().is_some_and(|ending| ending == "tgz") {
            reader.chart(path, programs.minor())?
        } else if is_kustomization(path) {
            reader.kustomization(path)?
        } else {
            reader.files(path)?
        };
    let mut installed = Vec::new();
    for object in objects {
        // Helm also renders the hooks for upgrades and deletions.
        let hooks = object.value()?["metadata"]["annotations"]["helm.sh/hook"].as_str().map(String::from);
        installed.extend(hooks.is_none_or(|hooks| hooks.contains("install")).then_some(object));
    }
    Ok(installed)
}

fn choose_deployment(objects: &[Manifest], name: Option<&str>) -> anyhow::Result<usize> {
    let is_named = |object: &Manifest| Some(object.name.as_str()) == name;
    let has_no_deployment = objects.iter().all(|object| object.kind != "Deployment");
    let is_candidate = |object: &Manifest| {
        object.kind == "Deployment"
            || (object.kind == "StatefulSet" && (has_no_deployment || is_named(object)))
    };
    let all = Vec::from_iter((0..objects.len()).filter(|index| is_candidate(&objects[*index])));
    let names = Vec::from_iter(all.iter().map(|index| objects[*index].name.as_str())).join(", ");
    let names = printable(names.as_bytes(), MAX_NOTE);
    match (&all[..], name) {
        ([], _) => {
            bail!(
                "there is no Deployment or StatefulSet; give what installs the whole operator, such as config/default"
            )
        }
        ([only], None) => Ok(*only),
        (_, None) => bail!("there are several Deployments, so name COMMAND's with --deployment: {names}"),
        (_, Some(name)) => (all.iter().copied().find(|index| objects[*index].name == name))
            .with_context(|| format!("there is no Deployment {name:?}, only {names}")),
    }
}

/// A StatefulSet cannot be paused, so it is installed as a Deployment, with an empty folder for each claim.
fn as_deployment(mut workload: Value) -> Value {
    if workload["kind"] == "StatefulSet" {
        let mut spec = workload["spec"].take();
        let claims = items(&spec["volumeClaimTemplates"])
            .map(|claim| json!({"name": claim["metadata"]["name"], "emptyDir": {}}));
        let volumes = items(&spec["template"]["spec"]["volumes"]).cloned().chain(claims).collect();
        if let Some(pod) = spec.pointer_mut("/template/spec").and_then(Value::as_object_mut) {
            pod.insert("volumes".into(), volumes);
        }
        workload["kind"] = "Deployment".into();
        workload["spec"] = json!({"selector": spec["selector"], "template": spec["template"]});
    }
    workload
}

/// The container that runs a program of COMMAND's name, or else kubectl's default, kubebuilder's, or the first.
fn choose_container(template: &Value, program: &OsStr) -> usize {
    let program = Path::new(program).file_name();
    let default = &template["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"];
    let rank = |container: &Value| {
        let names =
            [&container["name"], &container["command"][0]].map(|name| Path::new(text(name)).file_name());
        (!names.contains(&program), container["name"] != *default, container["name"] != "manager")
    };
    items(&template["spec"]["containers"]).map(rank).zip(0..).min().map_or(0, |(_, index)| index)
}

/// What follows the program on a container's command line.
fn arguments_of(container: &Value) -> Vec<&str> {
    items(&container["command"]).skip(1).chain(items(&container["args"])).map(text).collect()
}

/// A COMMAND with arguments of its own runs as it is given, unless it asks for the container's too.
fn takes_arguments(command: &[OsString]) -> bool {
    command.len() == 1 || command.iter().any(|word| word == ARGS)
}

/// A list's items. There are none if the field is absent.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A string field. It is empty if it is absent.
fn text(field: &Value) -> &str {
    field.as_str().unwrap_or_default()
}
