//! Fills aggregated ClusterRoles once, in a sandbox that lacks the controller for that.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde_json::{Value, json};

use super::{items, text};
use crate::{Cluster, cluster::escaped};

const ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
/// The longest built-in chain is from `view` through `edit` to `admin`.
const ROUNDS: usize = 4;

pub(super) async fn aggregate_roles(cluster: &Cluster) -> anyhow::Result<()> {
    for _ in 0..ROUNDS {
        let roles: Value = cluster.get(ROLES).await?;
        for role in items(&roles["items"]).filter(|role| role["aggregationRule"].is_object()) {
            let is_part = |other: &&Value| {
                let mut selectors = items(&role["aggregationRule"]["clusterRoleSelectors"]);
                other["metadata"] != role["metadata"] && selectors.any(|selector| selects(selector, other))
            };
            let rules =
                Vec::from_iter(items(&roles["items"]).filter(is_part).flat_map(|part| items(&part["rules"])));
            cluster
                .merge(
                    &format!("{ROLES}/{}", escaped(text(&role["metadata"]["name"]))),
                    &json!({"rules": rules}),
                )
                .await?;
        }
    }
    Ok(())
}

fn selects(selector: &Value, role: &Value) -> bool {
    let labels = serde_json::from_value(role["metadata"]["labels"].clone()).unwrap_or_default();
    let selector = serde_json::from_value::<LabelSelector>(selector.clone())
        .ok()
        .and_then(|each| Selector::try_from(each).ok());
    selector.is_some_and(|selector| selector.matches(&labels))
}
