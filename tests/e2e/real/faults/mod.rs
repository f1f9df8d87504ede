//! Each action against a real API server: what the client receives, and what the server stores.

mod requests;
mod watches;
mod wording;

use serde_json::Value;

use crate::support::kube::{Site, named, names};

impl Site {
    /// The names of the namespace's ConfigMaps, read directly from the server.
    async fn stored(&self) -> String {
        names(&self.a.root.get(&self.configmaps).await.ok()).join(" ")
    }

    /// Creates a ConfigMap directly at the server.
    async fn create(&self, name: &str) -> Value {
        self.a.root.send("POST", &self.configmaps, named(name)).await.ok()
    }

    fn object(&self, name: &str) -> String {
        format!("{}/{name}", self.configmaps)
    }
}
