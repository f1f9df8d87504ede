//! The revision that a plain API server has reached. Only a caller who may list something can see it.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use http::{HeaderValue, Uri, header::ACCEPT};
use tokio::time::timeout;
use transport::{
    http::{MAX_BODY_BYTES, Response, read_body},
    sync::lock,
    throttle::LogThrottle,
};
use wire::ShardKind;

use super::{AuthMethod, Shard, probe::Asker, shard::PROBE_TIMEOUT};

const NAMESPACES: &str = "/api/v1/namespaces?limit=1";
const ONLY_METADATA: HeaderValue =
    HeaderValue::from_static("application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
/// For how long a revision that was read with a client's credential stands in for the current one.
const SAMPLE_LIFETIME: Duration = Duration::from_secs(60);

/// The revision as it was last read with a client's credential.
#[derive(Default)]
pub(super) struct RevisionSample {
    latest: Mutex<Option<Sample>>,
    throttle: LogThrottle,
}

#[derive(Clone, Copy)]
struct Sample {
    revision: u64,
    /// The floor that had expired the client. A sample says nothing about a later floor.
    floor: u64,
    taken: Instant,
}

impl Shard {
    /// Lists namespaces with the `lookupKubeconfig`, or else anonymously.
    pub(crate) async fn revision(&self) -> Option<u64> {
        let ask = async {
            if let Some(response) = self.ask_with_kubeconfig(Uri::from_static(NAMESPACES)).await
                && let Some(revision) = revision_of(response).await
            {
                return Some(revision);
            }
            let request = Asker::by(AuthMethod::Anonymous).get(Uri::from_static(NAMESPACES));
            revision_of(self.send(request, AuthMethod::Anonymous).await.ok()?).await
        };
        timeout(PROBE_TIMEOUT, ask).await.ok().flatten()
    }

    /// The revision that was recently sampled under this `floor`.
    pub(crate) fn sampled_revision(&self, floor: u64) -> Option<u64> {
        let sample = (*lock(&self.sample.latest))?;
        (sample.floor == floor && sample.taken.elapsed() < SAMPLE_LIFETIME).then_some(sample.revision)
    }

    /// Now and then, samples the revision with a `list` that the `client` may make. It is called when a floor expires a
    /// client, which happens without end on a shard that has been restored to below that floor.
    pub(crate) fn sample_revision(self: &Arc<Self>, floor: u64, list: Uri, client: impl FnOnce() -> Asker) {
        if self.kind == ShardKind::Kcp || !self.sample.throttle.is_due() {
            return;
        }
        let asker = client();
        let shard = self.clone();
        tokio::spawn(timeout(PROBE_TIMEOUT, async move {
            let mut request = asker.get(list);
            request.headers_mut().insert(ACCEPT, ONLY_METADATA);
            let revision = revision_of(shard.send(request, asker.auth).await.ok()?).await?;
            lock(&shard.sample.latest).replace(Sample { revision, floor, taken: Instant::now() })
        }));
    }
}

async fn revision_of(list: Response) -> Option<u64> {
    let list = read_body(list.into_body(), MAX_BODY_BYTES).await.ok()?;
    let list: serde_json::Value = serde_json::from_slice(&list).ok()?;
    list["metadata"]["resourceVersion"].as_str()?.parse().ok()
}
