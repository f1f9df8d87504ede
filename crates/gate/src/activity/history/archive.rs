//! Where the history is stored: `history.json` in the state folder, or the GateState `<gate>.history`.
//!
//! The history is stored apart from the state, so that a damaged history does not stop a gate.

use std::{fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, bail, ensure};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::task::spawn_blocking;
use transport::files;

use super::entry::{Entry, fit_watchers, merged};
use crate::replicas::store::Objects;

const FORMAT: u64 = 2;
/// Differs from the label of the gate's other objects, so that lists of the state do not fetch the history.
const LABEL: &str = "shardgate.io/history-of";
/// How many times a save is tried while it conflicts with other replicas' saves.
const MAX_ATTEMPTS: usize = 8;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u64,
    entries: Vec<Entry>,
}

pub(crate) enum Archive {
    File(PathBuf),
    Shared(Box<Objects>),
}

impl Archive {
    pub(super) async fn load(&self) -> anyhow::Result<Vec<Entry>> {
        Ok(self.read().await?.0)
    }

    /// Merges this process's entries into the stored history. A history that cannot be read is never overwritten.
    pub(super) async fn add(&self, own: Vec<Entry>) -> anyhow::Result<()> {
        for _ in 0..MAX_ATTEMPTS {
            let (earlier, metadata) = self.read().await?;
            let mut entries = merged(earlier.iter().chain(&own).cloned());
            fit_watchers(&mut entries);
            if entries == merged(earlier) {
                return Ok(());
            }
            let stored = Stored { format: FORMAT, entries };
            match self {
                Self::File(path) => {
                    let path = path.clone();
                    return spawn_blocking(move || files::replace(&path, &serde_json::to_vec(&stored)?))
                        .await?;
                }
                Self::Shared(objects) => match objects.write(&metadata, stored).await {
                    Err(error) if error.is_conflict() => {}
                    written => return Ok(written.map(drop)?),
                },
            }
        }
        bail!("other replicas kept changing the history")
    }

    /// The entries, and on a shared store the metadata with which to replace them.
    async fn read(&self) -> anyhow::Result<(Vec<Entry>, ObjectMeta)> {
        let unusable =
            |place: String| format!("cannot use {place}; restore it, or delete it to begin a new history");
        match self {
            Self::File(path) => {
                let file = path.clone();
                let entries = spawn_blocking(move || match fs::read(file) {
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
                    bytes => decode(serde_json::from_slice(&bytes?).context("it is damaged")?),
                });
                Ok((
                    entries.await?.with_context(|| unusable(path.display().to_string()))?,
                    ObjectMeta::default(),
                ))
            }
            Self::Shared(objects) => {
                let name = format!("{}.history", objects.gate);
                let Some(object) = objects.get(&name).await? else {
                    let labels = Some([(LABEL.into(), objects.gate.clone())].into());
                    return Ok((Vec::new(), ObjectMeta { labels, ..objects.fresh(&name) }));
                };
                Ok((
                    decode(object.spec).with_context(|| unusable(format!("the GateState {name}")))?,
                    object.metadata,
                ))
            }
        }
    }
}

fn decode(stored: Value) -> anyhow::Result<Vec<Entry>> {
    let format = stored["format"].as_u64().context("it is damaged: it has no format")?;
    ensure!((1..=FORMAT).contains(&format), "it has format {format}, and this release reads up to {FORMAT}");
    Ok(serde_json::from_value::<Stored>(stored).context("it is damaged")?.entries)
}
