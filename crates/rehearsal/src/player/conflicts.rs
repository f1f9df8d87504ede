//! Follows an injected 409 with the watch event that a real conflict would bring.
//!
//! A real conflict means that another client has written the object, so a correct controller may wait for that event
//! instead of retrying. If a write that a fault refused with 409 is not retried, this module causes an event.

use std::{convert::Infallible, time::Duration};

use http::Method;
use serde_json::json;
use tokio::time::sleep;

use super::Run;
use crate::{judge::refused_writes, layers::record::Target};

/// How long a client has to repeat the write by itself.
const GRACE: Duration = Duration::from_secs(1);
/// The most objects that are touched in one pass.
const MAX_OBJECTS: usize = 50;
const MANAGER: &str = "shardgate-conflict";

impl Run<'_> {
    pub(super) async fn send_events_for_conflicts(&self) -> Infallible {
        let log = &self.journal.log;
        let mut since = Duration::ZERO;
        loop {
            let until = log.now();
            sleep(GRACE).await;
            let objects = log.with_exchanges(|exchanges| {
                let last_attempts =
                    refused_writes(exchanges).into_iter().filter_map(|attempts| attempts.last().copied());
                let is_new_conflict = |(at, code)| code == 409 && (since..until).contains(&at);
                let conflicts = last_attempts.filter(|write| write.answer.is_some_and(is_new_conflict));
                Vec::from_iter(conflicts.take(MAX_OBJECTS).map(|write| write.target.clone()))
            });
            for object in objects.iter().filter(|object| object.workspace.is_empty()) {
                self.touch(object).await;
            }
            since = until;
        }
    }

    /// Causes events by adding and removing a `managedFields` entry, which no controller copies, unlike an annotation.
    async fn touch(&self, object: &Target) -> Option<()> {
        let cluster = self.stage.clusters.iter().find(|cluster| cluster.name == object.cluster)?;
        let resource = cluster.resource(&object.resource).await.ok()??;
        let path = cluster.path_of(&resource, Some(&object.namespace), &object.name);
        let patch = async |steps| {
            cluster.write(Method::PATCH, &path, "application/json-patch+json", &steps).await.ok()
        };
        let entry = json!({
            "manager": MANAGER,
            "operation": "Update",
            "apiVersion": resource.api.api_version,
            "fieldsType": "FieldsV1",
            "fieldsV1": {"f:metadata": {"f:annotations": {"f:shardgate.dev/conflict": {}}}},
        });
        let touched =
            patch(json!([{"op": "add", "path": "/metadata/managedFields/-", "value": entry}])).await?;
        let entries = touched["metadata"]["managedFields"].as_array()?;
        let at = format!(
            "/metadata/managedFields/{}",
            entries.iter().position(|entry| entry["manager"] == MANAGER)?
        );
        patch(json!([{"op": "test", "path": format!("{at}/manager"), "value": MANAGER}, {"op": "remove", "path": at}])).await.map(drop)
    }
}
