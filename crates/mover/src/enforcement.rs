//! Waits until the destination enforces the RBAC, webhooks and admission policies that have been copied to it.
//!
//! An API server reads them from caches, and policies only once a second. So the mover puts a *probe* of each kind after
//! the copied objects: a rule that concerns only one made-up name. A server that enforces the probe has read all before it.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Context;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::{
    api_server::{ApiServer, root_of},
    end::MoveEnd,
    etcd::{Lock, Write},
    keys::{PROBE_PREFIX, Rules},
    seal::{WHY_UNREAD, failing_webhook, object, probe_rule, role_and_binding, until},
    storage::Storage,
};

/// A server looks for the kind of a policy's parameters only every 30 s.
const ENFORCEMENT_TIMEOUT: Duration = Duration::from_secs(45);
const GROUP: &str = "admissionregistration.k8s.io";

struct Probe {
    rules: Rules,
    name: String,
    /// One for each of the resources of `rules`.
    objects: Vec<Value>,
    /// Part of the message with which a server that enforces the probe refuses it.
    refusal: &'static str,
}

/// The kinds of rules that the cluster has. An earlier run may have copied them without this wait.
pub(super) async fn rules_in_use(origin: &Storage) -> anyhow::Result<BTreeSet<Rules>> {
    let mut in_use = BTreeSet::new();
    for rules in Rules::ALL {
        if origin.has_keys_under(&format!("{}/", rules.resources()[0])).await? {
            in_use.insert(rules);
        }
    }
    Ok(in_use)
}

pub(super) async fn confirm(
    changed: BTreeSet<Rules>,
    origin: &MoveEnd,
    destination: &MoveEnd,
    lock: &Lock,
) -> anyhow::Result<()> {
    let each = changed.into_iter().map(async |rules| {
        let probes = probes_of(rules, &origin.api).await?;
        try_join_all(probes.iter().map(|probe| run(probe, destination, lock))).await
    });
    try_join_all(each).await.map(drop)
}

async fn run(probe: &Probe, destination: &MoveEnd, lock: &Lock) -> anyhow::Result<()> {
    let resources = probe.rules.resources();
    let keys = resources.iter().zip(&probe.objects).map(|(resource, object)| {
        let namespace =
            object["metadata"]["namespace"].as_str().map(|name| format!("{name}/")).unwrap_or_default();
        destination.storage.absolute(format!("{resource}/{namespace}{}", probe.name).as_bytes())
    });
    let keys = Vec::from_iter(keys);
    let puts = keys.iter().zip(&probe.objects).map(|(key, object)| {
        lock.write(Write::Put { key: key.clone(), value: object.to_string().into(), lease: lock.lease.id })
    });
    try_join_all(puts).await?;
    let enforced = destination
        .on_each_server(async |server| until(ENFORCEMENT_TIMEOUT, async || lack(probe, server).await).await);
    enforced.await.with_context(|| {
        format!("shard \"{}\" does not enforce the cluster's {}", destination.storage.shard, resources[0])
    })?;
    try_join_all(keys.into_iter().map(|key| lock.write(Write::Delete { key }))).await.map(drop)
}

/// `None` if the server enforces the probe. Otherwise, what it does instead.
async fn lack(probe: &Probe, server: &ApiServer) -> anyhow::Result<Option<String>> {
    let unread = || Some(format!("it has not read a test rule. {WHY_UNREAD}"));
    if probe.rules == Rules::Rbac {
        let rules = own_rules(server).await?;
        let is_enforced = rules.matches(&probe.name).count() == 2 || !uses_rbac(&rules);
        return Ok(if is_enforced { None } else { unread() });
    }
    let Some(refusal) = server.probe_admission(&probe.name).await? else { return Ok(unread()) };
    let cause = refusal.cause.as_deref().unwrap_or_default();
    Ok((!cause.contains(&probe.name) || !cause.contains(probe.refusal)).then(|| refusal.to_string()))
}

/// The rules that apply to the mover's user in the namespace `default`, as JSON.
pub(super) async fn own_rules(server: &ApiServer) -> anyhow::Result<String> {
    let path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews";
    Ok(server.review(path, json!({"namespace": "default"})).await?["status"]["resourceRules"].to_string())
}

/// RBAC gives every user a rule for that very review.
pub(super) fn uses_rbac(own_rules: &str) -> bool {
    own_rules.contains("selfsubjectrulesreviews")
}

async fn probes_of(rules: Rules, origin: &ApiServer) -> anyhow::Result<Vec<Probe>> {
    Ok(match rules {
        Rules::Rbac => vec![rbac_probe()],
        Rules::MutatingWebhooks => vec![webhook_probe(rules, "MutatingWebhookConfiguration")],
        Rules::ValidatingWebhooks => vec![webhook_probe(rules, "ValidatingWebhookConfiguration")],
        Rules::MutatingPolicies | Rules::ValidatingPolicies => policy_probes(rules, origin).await?,
    })
}

fn new_name() -> String {
    format!("{PROBE_PREFIX}{:08x}", fastrand::u32(..))
}

/// Grants a verb that does not exist, through each of RBAC's four resources.
fn rbac_probe() -> Probe {
    let name = new_name();
    let grant = |kind| {
        let rule = json!({"apiGroups": ["shardgate.io"], "resources": [kind], "verbs": [name]});
        role_and_binding(kind, &name, rule, &["system:authenticated"])
    };
    let mut in_namespace = grant("Role");
    in_namespace.iter_mut().for_each(|object| object["metadata"]["namespace"] = "default".into());
    let objects = [grant("ClusterRole"), in_namespace].concat();
    Probe { rules: Rules::Rbac, name, objects, refusal: "" }
}

fn webhook_probe(rules: Rules, kind: &str) -> Probe {
    let name = new_name();
    let condition = format!("request.name == '{name}'");
    let hook =
        failing_webhook(&format!("{name}.shardgate.io"), ("probe", "/"), json!([probe_rule()]), &condition);
    let objects = vec![object(&format!("{GROUP}/v1"), kind, &name, json!({"webhooks": [hook]}))];
    Probe { rules, name, objects, refusal: "failed calling webhook" }
}

/// One probe without parameters, and one for each kind of parameters that the origin's policies use and it serves.
async fn policy_probes(rules: Rules, origin: &ApiServer) -> anyhow::Result<Vec<Probe>> {
    for version in ["v1", "v1beta1", "v1alpha1"].map(|version| format!("{GROUP}/{version}")) {
        let mut kinds = BTreeSet::new();
        let listed = origin
            .each_item(&format!("/apis/{version}/{}", rules.resources()[0]), |policy| {
                let field = |name| policy["spec"]["paramKind"][name].as_str().map(String::from);
                kinds.extend(field("apiVersion").zip(field("kind")));
                true
            })
            .await;
        match listed {
            Err(error) if error.is_not_found() => continue,
            listed => listed?,
        }
        let mut probes = vec![policy_probe(rules, &version, None)];
        for (api_version, kind) in kinds {
            let served = origin.get(&root_of(&api_version)).await.unwrap_or_default();
            if served["resources"]
                .as_array()
                .is_some_and(|all| all.iter().any(|resource| resource["kind"] == kind))
            {
                probes.push(policy_probe(
                    rules,
                    &version,
                    Some(json!({"apiVersion": api_version, "kind": kind})),
                ));
            }
        }
        return Ok(probes);
    }
    Ok(Vec::new())
}

/// A policy that refuses by an error, because a mutating policy has no other way. With parameters, the error is that none
/// has the probe's name, which the server can say only once it has read them all.
fn policy_probe(rules: Rules, version: &str, parameters: Option<Value>) -> Probe {
    let name = new_name();
    let mut rule = probe_rule();
    rule["resourceNames"] = json!([name]);
    let mut policy = json!({
        "failurePolicy": "Fail",
        "paramKind": parameters,
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "fails", "expression": "1 / 0 == 1"}],
    });
    let reference = parameters.as_ref().map(|_| json!({"name": name, "parameterNotFoundAction": "Deny"}));
    let mut binding = json!({"policyName": name, "paramRef": reference});
    let kind = if rules == Rules::MutatingPolicies {
        policy["mutations"] = json!([{"patchType": "JSONPatch", "jsonPatch": {"expression": "[]"}}]);
        "MutatingAdmissionPolicy"
    } else {
        policy["validations"] = json!([{"expression": "true"}]);
        binding["validationActions"] = json!(["Deny"]);
        "ValidatingAdmissionPolicy"
    };
    let objects = vec![
        object(version, kind, &name, json!({"spec": policy})),
        object(version, &format!("{kind}Binding"), &name, json!({"spec": binding})),
    ];
    Probe {
        rules,
        name,
        objects,
        refusal: if parameters.is_some() { "no params found" } else { "division by zero" },
    }
}
