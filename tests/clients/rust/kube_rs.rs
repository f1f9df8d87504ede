//! The client matrix's kube-rs client: a stock watcher and reflector, which prints its cache.

use std::collections::BTreeMap;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    runtime::{WatchStreamExt, reflector, watcher},
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let api = Api::<ConfigMap>::namespaced(Client::try_default().await?, &std::env::var("NAMESPACE")?);
    let (store, writer) = reflector::store();
    let mut events = watcher(api, watcher::Config::default()).default_backoff().reflect(writer).boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
            Ok(_) => {
                let value = |object: &ConfigMap| object.data.as_ref()?.get("v").cloned();
                let cache: BTreeMap<_, _> =
                    store.state().iter().map(|o| (o.name_any(), value(o).unwrap_or_default())).collect();
                println!("{}", serde_json::json!({"cache": cache}));
            }
            Err(error) => eprintln!("{error}"),
        }
    }
    Ok(())
}
