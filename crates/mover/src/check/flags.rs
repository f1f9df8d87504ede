//! Finds flags in which the two API servers differ, by what they publish in their data and their metrics.

use std::collections::BTreeSet;

use api::listed;
use prost::Message;
use serde_json::Value;

use crate::{
    api_server::name_of,
    end::MoveEnd,
    metrics::{Metrics, Sample},
};

const AUTHENTICATION: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
const BUILT_IN_APIS: &str = "/apis/apiregistration.k8s.io/v1/apiservices?labelSelector=kube-aggregator.kubernetes.io/automanaged%3Donstart";

/// Returns what rules the move out, and adds lesser differences to `warnings`. Each pair of `metrics` is the origin's,
/// and that of one of the destination's servers.
pub(super) async fn problems(
    [origin, destination]: [&MoveEnd; 2],
    metrics: &[[&Metrics; 2]],
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<String>> {
    let shard = &destination.storage.shard;
    let mut problems = Vec::new();
    let mut lesser = Vec::new();
    for &metrics in metrics {
        problems.extend(running_controllers(metrics[1]));
        admission_plugins(metrics, &mut problems, &mut lesser);
        lesser.extend(feature_gates(metrics).into_iter().chain(audit(metrics)));
    }
    served_apis(origin, destination, &mut problems, &mut lesser).await?;
    lesser.extend(authentication(origin, destination).await?);
    if let (Some(ours), Some(theirs)) = tokio::try_join!(node_ports(origin), node_ports(destination))?
        && ours != theirs
    {
        lesser.push(format!("has the --service-node-port-range {theirs:?}, and the origin {ours:?}"));
    }
    let about_destination = |difference| format!("shard \"{shard}\" {difference}");
    warnings.extend(BTreeSet::from_iter(lesser).into_iter().map(about_destination));
    Ok(BTreeSet::from_iter(problems).into_iter().map(about_destination).collect())
}

/// An API server's own controllers watch no ReplicaSets, and both the controller manager and the scheduler do.
fn running_controllers(metrics: &Metrics) -> Option<String> {
    let is_open_watch = |sample: Sample<'_>| {
        sample.label("verb") == "WATCH" && sample.label("resource") == "replicasets" && sample.value > 0.0
    };
    metrics.samples("apiserver_longrunning_requests").any(is_open_watch).then(|| {
        "has a client that watches ReplicaSets, such as a controller manager or a scheduler, which would act on half a copy; stop \
         it, or point its --kubeconfig at the gate"
            .into()
    })
}

/// A plugin shows in the metrics once it has run, so only those are compared that run for every create.
fn admission_plugins(metrics: [&Metrics; 2], problems: &mut Vec<String>, lesser: &mut Vec<String>) {
    let is_create = |sample: &Sample<'_>| sample.label("operation") == "CREATE";
    let has_admitted = |metrics: &Metrics| {
        metrics.samples("apiserver_admission_step_admission_duration_seconds_count").any(|sample| {
            is_create(&sample) && sample.label("type") == "validate" && sample.label("rejected") == "false"
        })
    };
    if !metrics.into_iter().all(has_admitted) {
        return;
    }
    let [ours, theirs] = metrics.map(|metrics| {
        metrics.label_values(
            "apiserver_admission_controller_admission_duration_seconds_count",
            "name",
            is_create,
        )
    });
    let flags = "--enable-admission-plugins and --disable-admission-plugins";
    problems.extend(only_in(&ours, &theirs).map(|plugins| {
        format!("does not run the admission plugins {plugins}; give its API servers the origin's {flags}")
    }));
    lesser.extend(only_in(&theirs, &ours).map(|plugins| {
        format!("runs the admission plugins {plugins}, and the origin does not; see {flags}")
    }));
}

/// Only gates that both servers know are compared.
fn feature_gates(metrics: [&Metrics; 2]) -> Option<String> {
    let with = |metrics, is_on: bool| {
        Metrics::label_values(metrics, "kubernetes_feature_enabled", "name", |sample| {
            (sample.value > 0.0) == is_on
        })
    };
    let mut settings = Vec::new();
    for is_on in [true, false] {
        let differing = &with(metrics[0], is_on) & &with(metrics[1], !is_on);
        settings.extend(differing.into_iter().map(|name| format!("{name}={is_on}")));
    }
    (!settings.is_empty())
        .then(|| format!("has other --feature-gates than the origin, which has {}", settings.join(",")))
}

fn audit(metrics: [&Metrics; 2]) -> Option<String> {
    let has_audited = metrics
        .each_ref()
        .map(|metrics| metrics.samples("apiserver_audit_event_total").any(|sample| sample.value > 0.0));
    (has_audited == [true, false])
        .then(|| "has audited no request, unlike the origin; see --audit-policy-file".into())
}

/// A built-in API that only the origin serves rules the move out if the cluster has objects that no other version serves.
async fn served_apis(
    origin: &MoveEnd,
    destination: &MoveEnd,
    problems: &mut Vec<String>,
    lesser: &mut Vec<String>,
) -> anyhow::Result<()> {
    let (ours, theirs) =
        tokio::try_join!(origin.api.find(BUILT_IN_APIS), destination.api.find(BUILT_IN_APIS))?;
    let ours = built_in_versions(&ours.unwrap_or_default());
    let theirs = built_in_versions(&theirs.unwrap_or_default());
    let (wanted, served) =
        tokio::try_join!(origin.api.stored_resources(), destination.api.stored_resources())?;
    let served = BTreeSet::from_iter(served.iter().map(name_of));
    let mut unserved = Vec::new();
    for resource in wanted
        .iter()
        .filter(|wanted| ours.contains(&wanted.api_version) && !served.contains(&name_of(wanted)))
    {
        if !origin.api.peek(resource).await?.is_empty() {
            unserved.push(name_of(resource));
        }
    }
    if !unserved.is_empty() {
        problems.push(format!(
            "does not serve {}, of which the cluster has objects; give its API servers the origin's --runtime-config and \
             --feature-gates",
            listed(&unserved)
        ));
    } else if let Some(versions) = only_in(&ours, &theirs) {
        lesser.push(format!("does not serve {versions}; see --runtime-config"));
    }
    Ok(())
}

fn built_in_versions(api_services: &Value) -> BTreeSet<String> {
    let version_of = |item: &Value| {
        let part = |name| item["spec"][name].as_str().unwrap_or_default();
        format!("{}/{}", part("group"), part("version")).trim_start_matches('/').to_owned()
    };
    api_services["items"].as_array().into_iter().flatten().map(version_of).collect()
}

/// Each key of this ConfigMap is the name of a flag. Its value holds certificates, or a JSON list.
async fn authentication(origin: &MoveEnd, destination: &MoveEnd) -> anyhow::Result<Option<String>> {
    let (ours, theirs) =
        tokio::try_join!(origin.api.find(AUTHENTICATION), destination.api.find(AUTHENTICATION))?;
    let ours = ours.unwrap_or_default();
    let theirs = theirs.unwrap_or_default();
    let parts = |value: &Value| {
        let parts = value.as_str().unwrap_or_default().split(['\n', ',', '[', ']']);
        BTreeSet::from_iter(parts.filter(|part| !part.is_empty()).map(String::from))
    };
    let settings = ours["data"].as_object().into_iter().flatten();
    let lacking = settings.filter(|(flag, value)| !parts(value).is_subset(&parts(&theirs["data"][flag])));
    let flags = Vec::from_iter(lacking.map(|(flag, _)| format!("--{}", flag.escape_debug())));
    Ok((!flags.is_empty()).then(|| {
        format!("may refuse clients that the origin accepts, because it differs in {}", flags.join(", "))
    }))
}

/// The envelope of an object that is stored as protobuf, around a RangeAllocation.
#[derive(Message)]
struct StoredAllocation {
    #[prost(message, required, tag = "2")]
    object: RangeAllocation,
}

#[derive(Message)]
struct RangeAllocation {
    #[prost(string, tag = "2")]
    range: String,
}

async fn node_ports(MoveEnd { storage, .. }: &MoveEnd) -> anyhow::Result<Option<String>> {
    let stored = storage.etcd.get(storage.absolute(b"ranges/servicenodeports")).await?;
    let stored =
        stored.and_then(|stored| StoredAllocation::decode(stored.value.strip_prefix(b"k8s\0")?).ok());
    Ok(stored.map(|stored| stored.object.range).filter(|range| !range.is_empty()))
}

fn only_in<T: Ord + ToString>(these: &BTreeSet<T>, those: &BTreeSet<T>) -> Option<String> {
    let names =
        Vec::from_iter(these.difference(those).map(|name| name.to_string().escape_debug().to_string()));
    (!names.is_empty()).then(|| names.join(", "))
}
