//! Installs an operator in a sandbox, in two parts around the workload's `setup`.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, bail};
use serde_json::{Value, json};

use super::{Operator, OperatorPod, aggregation::aggregate_roles, certificates::client_configs, items, text};
use crate::{
    Cluster, RunObserver, Sandbox,
    cluster::escaped,
    manifest::{Manifest, Progress, apply_all},
    sandbox::{CommandPod, address_of},
};

const TOKEN_SECONDS: u64 = 7 * 24 * 60 * 60;

impl Operator {
    /// Applies what `setup` may need. Returns the objects whose kinds are not served, since `setup` may add their CRDs.
    pub(crate) async fn install(&self, cluster: &Cluster) -> anyhow::Result<Vec<&Manifest>> {
        let is_first =
            |object: &Manifest| ["Namespace", "CustomResourceDefinition"].contains(&object.kind.as_str());
        let (first, rest) = self.objects.split_at(self.objects.partition_point(is_first));
        apply(cluster, first).await?;
        apply_served(cluster, rest).await
    }

    /// Applies the rest, and makes the Pod that COMMAND stands in for.
    pub(crate) async fn complete(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        unserved: Vec<&Manifest>,
        observer: &dyn RunObserver,
    ) -> anyhow::Result<OperatorPod> {
        let cluster = &sandbox.cluster;
        let left_out =
            Vec::from_iter(apply_served(cluster, unserved).await?.into_iter().map(Manifest::title));
        if !left_out.is_empty() {
            let note = format!("operator: left out, for lack of a CRD: {}", left_out.join(", "));
            self.told_of_unserved.call_once(|| observer.say(&note));
        }
        if !sandbox.programs.aggregates_roles() {
            aggregate_roles(cluster).await?;
        }
        let pod = self.create_pod(cluster).await.context("the operator's Pod")?;
        let token = token_for(cluster, &pod).await.context("the Pod's service account")?;
        if !has_credential(cluster, &pod).await? {
            bail!(
                "the operator's Pod could not reach the API: automountServiceAccountToken is false, and no volume has a token"
            );
        }
        let kubeconfig = sandbox.kubeconfig_for(&token, text(&pod["metadata"]["namespace"]))?;
        let socket = self.has_own_ports().then(|| sandbox.network.socket().with_file_name("pod"));
        let command = CommandPod { pod: pod.into(), socket };
        sandbox.network.attach(command.clone());
        let served = self.served_by(sandbox, &command).await?;
        apply(cluster, &self.hooks).await?;
        let identity = Cluster::find(Some(kubeconfig), None).await?;
        OperatorPod::new(self.clone(), sandbox, command, identity, token, served)
    }

    async fn create_pod(&self, cluster: &Cluster) -> anyhow::Result<Value> {
        let metadata = &self.deployment["metadata"];
        let name = text(&metadata["name"]);
        let namespace = escaped(metadata["namespace"].as_str().unwrap_or(&cluster.namespace));
        let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments/{}", escaped(name));
        let mut deployment: Value = cluster.get(&path).await?;
        let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name, "uid": deployment["metadata"]["uid"], "controller": true});
        let mut pod = deployment["spec"]["template"].take();
        // A Pod's name is its host name too, which may have 63 characters.
        pod["metadata"]["name"] = format!("{name:.55}-sandbox").into();
        pod["metadata"]["ownerReferences"] = json!([owner]);
        cluster.create(&format!("/api/v1/namespaces/{namespace}/pods"), &pod).await
    }

    /// What the API server will ask of COMMAND.
    async fn served_by(&self, sandbox: &Sandbox, command: &CommandPod) -> anyhow::Result<Served> {
        let mut served = Served::default();
        let definitions = self.objects.iter().filter(|object| object.kind == "CustomResourceDefinition");
        for manifest in definitions.chain(&self.hooks) {
            for config in client_configs(&manifest.kind, &mut manifest.value()?) {
                let called = &config["service"];
                let [Some(namespace), Some(name)] = ["namespace", "name"].map(|key| called[key].as_str())
                else {
                    continue;
                };
                let path = format!("/api/v1/namespaces/{}/services/{}", escaped(namespace), escaped(name));
                let service = sandbox.cluster.object(&path).await?.unwrap_or_default();
                let Some(port) = command.port_behind(&service, called["port"].as_u64().unwrap_or(443)) else {
                    continue;
                };
                // An operator without conversions often ships a CRD that names a webhook which is never called.
                if manifest.kind != "CustomResourceDefinition" || has_several_versions(manifest)? {
                    served.ports.insert(port);
                }
                if manifest.kind == "APIService" {
                    served.api_services.push(manifest.name.clone());
                    if !sandbox.programs.makes_endpoints() {
                        apply_served(&sandbox.cluster, &endpoints(&service, command)?).await?;
                    }
                }
            }
        }
        Ok(served)
    }
}

#[derive(Default)]
pub(super) struct Served {
    /// COMMAND's ports that webhooks and APIServices lead to.
    pub(super) ports: BTreeSet<u16>,
    pub(super) api_services: Vec<String>,
}

fn has_several_versions(definition: &Manifest) -> anyhow::Result<bool> {
    Ok(items(&definition.value()?["spec"]["versions"]).count() > 1)
}

async fn apply(cluster: &Cluster, objects: impl IntoIterator<Item = &Manifest>) -> anyhow::Result<()> {
    match apply_all(cluster, objects, drop).await? {
        Progress::Done => Ok(()),
        Progress::Absent(obstacle) | Progress::Blocked(obstacle) => bail!(obstacle),
    }
}

/// Applies the objects whose kinds are served, and returns the others.
async fn apply_served<'a>(
    cluster: &Cluster,
    objects: impl IntoIterator<Item = &'a Manifest>,
) -> anyhow::Result<Vec<&'a Manifest>> {
    let resources = cluster.discover().await?;
    let is_served = |object: &&Manifest| {
        resources
            .iter()
            .any(|each| each.api.api_version == object.api_version && each.api.kind == object.kind)
    };
    let (served, unserved): (Vec<_>, _) = objects.into_iter().partition(is_served);
    apply(cluster, served).await.map(|()| unserved)
}

/// Whether a kubelet would give the Pod a credential: its service account's, or one in a Secret.
async fn has_credential(cluster: &Cluster, pod: &Value) -> anyhow::Result<bool> {
    let spec = &pod["spec"];
    let name = spec["serviceAccountName"].as_str().unwrap_or("default");
    let account: Value = cluster
        .get(&format!("/api/v1/namespaces/{}/serviceaccounts/{name}", text(&pod["metadata"]["namespace"])))
        .await?;
    let is_mounted =
        [spec, &account].into_iter().find_map(|each| each["automountServiceAccountToken"].as_bool());
    Ok(is_mounted != Some(false)
        || items(&spec["volumes"]).any(|volume| volume.get("projected").or(volume.get("secret")).is_some()))
}

async fn token_for(cluster: &Cluster, pod: &Value) -> anyhow::Result<String> {
    let accounts = format!("/api/v1/namespaces/{}/serviceaccounts", text(&pod["metadata"]["namespace"]));
    let name = pod["spec"]["serviceAccountName"].as_str().unwrap_or("default");
    if name == "default" {
        // The error is ignored, because a controller manager may have been quicker.
        let _ = cluster.create(&accounts, &json!({"metadata": {"name": name}})).await;
    }
    let request = json!({"spec": {"expirationSeconds": TOKEN_SECONDS}});
    Ok(text(&cluster.create(&format!("{accounts}/{name}/token"), &request).await?["status"]["token"]).into())
}

/// The API server calls an APIService only once its Service has endpoints, in either form.
fn endpoints(service: &Value, command: &CommandPod) -> anyhow::Result<[Manifest; 2]> {
    let [namespace, name] = ["namespace", "name"].map(|key| text(&service["metadata"][key]));
    let address = address_of(namespace, text(&command.pod["metadata"]["name"]));
    let ports = Vec::from_iter(items(&service["spec"]["ports"]).filter_map(|port| {
        Some(json!({"name": text(&port["name"]), "port": command.port_behind(service, port["port"].as_u64()?)?}))
    }));
    let metadata =
        json!({"namespace": namespace, "name": name, "labels": {"kubernetes.io/service-name": name}});
    let subsets = json!([{"addresses": [{"ip": address}], "ports": ports}]);
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata,
        "addressType": "IPv4",
        "endpoints": [{"addresses": [address], "conditions": {"ready": true}}],
        "ports": ports,
    });
    let endpoints =
        json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets});
    Ok([Manifest::new(endpoints)?, Manifest::new(slice)?])
}
