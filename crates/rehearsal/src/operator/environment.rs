//! A container's environment, and the other values that a kubelet looks up for it.

use std::{collections::BTreeMap, num::NonZeroUsize, thread::available_parallelism};

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::{items, text};
use crate::{
    Cluster,
    cluster::escaped,
    sandbox::{NODE, NODE_ADDRESS},
};

pub(super) type Variables = BTreeMap<String, String>;

/// The Pod and container that values are looked up for.
#[derive(Clone, Copy)]
pub(super) struct Lookup<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) pod: &'a Value,
    pub(super) container: &'a Value,
}

impl Lookup<'_> {
    pub(super) async fn variables(self) -> anyhow::Result<Variables> {
        let mut variables = Variables::new();
        for source in items(&self.container["envFrom"]) {
            for (resource, field) in [("configmaps", "configMapRef"), ("secrets", "secretRef")] {
                for (key, value) in self.data(resource, &source[field]).await? {
                    let name = format!("{}{key}", text(&source["prefix"]));
                    variables.insert(name, String::from_utf8_lossy(&value).into());
                }
            }
        }
        for variable in items(&self.container["env"]) {
            let name = text(&variable["name"]);
            let from = &variable["valueFrom"];
            let value = match (&from["configMapKeyRef"], &from["secretKeyRef"]) {
                _ if from.is_null() => Ok(Some(expand(text(&variable["value"]), &variables))),
                (key @ Value::Object(_), _) => self.one_key("configmaps", key).await,
                (_, key @ Value::Object(_)) => self.one_key("secrets", key).await,
                _ => self.downward(from).map(Some),
            };
            variables.extend(
                value.with_context(|| format!("the variable {name}"))?.map(|value| (name.into(), value)),
            );
        }
        Ok(variables)
    }

    /// The data of the ConfigMap or Secret that `reference` names. There is none for an absent reference.
    pub(super) async fn data(
        self,
        resource: &str,
        reference: &Value,
    ) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
        let Some(name) = reference["name"].as_str().or(reference["secretName"].as_str()) else {
            return Ok(BTreeMap::new());
        };
        let namespace = text(&self.pod["metadata"]["namespace"]);
        let object = self
            .cluster
            .object(&format!("/api/v1/namespaces/{namespace}/{resource}/{}", escaped(name)))
            .await?;
        ensure!(
            object.is_some() || reference["optional"] == true,
            "the operator's Pod needs {resource}/{namespace}/{name}, which does not exist. No Job runs in a sandbox, \
             so create it in the workload's `setup`"
        );
        let object = object.unwrap_or_default();
        let mut data = BTreeMap::new();
        for (field, is_encoded) in [("data", resource == "secrets"), ("binaryData", true)] {
            for (key, value) in object[field].as_object().into_iter().flatten() {
                data.insert(
                    key.clone(),
                    if is_encoded { BASE64_STANDARD.decode(text(value))? } else { text(value).into() },
                );
            }
        }
        Ok(data)
    }

    async fn one_key(self, resource: &str, reference: &Value) -> anyhow::Result<Option<String>> {
        let key = text(&reference["key"]);
        let value = self.data(resource, reference).await?.remove(key);
        ensure!(
            value.is_some() || reference["optional"] == true,
            "{resource}/{} has no key {key}",
            text(&reference["name"])
        );
        Ok(value.map(|value| String::from_utf8_lossy(&value).into()))
    }

    /// The value of a `fieldRef` or a `resourceFieldRef`.
    pub(super) fn downward(self, source: &Value) -> anyhow::Result<String> {
        if let Some(resource) = source["resourceFieldRef"]["resource"].as_str() {
            return Ok(self.resource(resource, text(&source["resourceFieldRef"]["divisor"])));
        }
        let Some(path) = source["fieldRef"]["fieldPath"].as_str() else {
            bail!("a sandbox does not have this source")
        };
        let (field, key) =
            path.strip_suffix("']").and_then(|path| path.split_once("['")).unwrap_or((path, ""));
        Ok(
            match (field, self.pod.pointer(&format!("/{}", field.replace('.', "/"))).unwrap_or(&Value::Null))
            {
                // The only address that COMMAND can listen on.
                ("status.podIP" | "status.podIPs", _) => "127.0.0.1".into(),
                ("status.hostIP" | "status.hostIPs", _) => NODE_ADDRESS.into(),
                ("spec.nodeName", _) => NODE.into(),
                ("spec.serviceAccountName", Value::Null) => "default".into(),
                (_, Value::Object(all)) if key.is_empty() => {
                    Vec::from_iter(all.iter().map(|(key, value)| format!("{key}={value}"))).join("\n")
                }
                (_, value) => text(if key.is_empty() { value } else { &value[key] }).into(),
            },
        )
    }

    /// `resource` is such as `limits.memory`. Without a limit, a container may use all that the node has.
    fn resource(self, resource: &str, divisor: &str) -> String {
        let (bound, name) = resource.split_once('.').unwrap_or_default();
        let amount =
            quantity(text(&self.container["resources"][bound][name])).unwrap_or(match (bound, name) {
                ("limits", "cpu") => available_parallelism().map_or(1, NonZeroUsize::get) as f64,
                ("limits", _) => 1000.0 * 1024f64.powi(3),
                _ => 0.0,
            });
        let divisor = quantity(divisor).filter(|divisor| *divisor > 0.0).unwrap_or(1.0);
        // Whole thousandths divide without a rounding error.
        ((amount * 1000.0).round() / (divisor * 1000.0).round()).ceil().to_string()
    }
}

fn quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let power = |prefix: &str| Some(1 + "KMGTPE".find(&prefix.to_uppercase())? as i32);
    let factor = match &text[number.len()..] {
        "" => 1.0,
        "m" => 0.001,
        unit => match unit.strip_suffix('i') {
            Some(prefix) => 1024f64.powi(power(prefix)?),
            None => 1000f64.powi(power(unit)?),
        },
    };
    Some(number.parse::<f64>().ok()? * factor)
}

/// Replaces `$(NAME)` if there is such a variable, and `$$` with `$`.
pub(super) fn expand(text: &str, variables: &Variables) -> String {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        let reference = after.strip_prefix('(').and_then(|inside| inside.split_once(')'));
        let known = reference.and_then(|(name, after)| Some((variables.get(name)?.as_str(), after)));
        let (value, after) = known.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        expanded.extend([before, value]);
        rest = after;
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_variables_are_expanded() {
        let variables = Variables::from([("A".into(), "$(A)1".into())]);
        assert_eq!(expand("$(A)-$(B)-$$(A)-$A-$(A-$", &variables), "$(A)1-$(B)-$(A)-$A-$(A-$");
    }

    #[test]
    fn quantities_have_decimal_and_binary_units() {
        let parsed = ["500m", "2", "1k", "128Mi", "1e3", "1G", ""].map(quantity);
        assert_eq!(
            parsed,
            [Some(0.5), Some(2.0), Some(1e3), Some(134_217_728.0), Some(1e3), Some(1e9), None]
        );
    }
}
