//! Keeps the state in a folder, so that it survives a crash.
//!
//! `state.json` is replaced whole on every change. `lock` keeps a second process out, and is non-empty
//! once there is a state, so that a deleted `state.json` is not taken for a first start.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use transport::{
    files,
    secret::{hex, sha256},
};

use crate::migration::state::{ReachFile, State};

/// Formats 2 to 4 added optional fields to a record: 2 `kcp`, 3 `floor` and `deadline`, and 4 `reach` and `keptFence`.
const LATEST_FORMAT: u32 = 4;

/// The contents of `state.json`.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    version: u32,
    /// The checksum of the exact bytes of `state`. Without it, damage that still parses could open a closed cluster.
    sha256: String,
    #[serde(borrow)]
    state: &'a RawValue,
}

/// A state folder, locked against other processes until the value is dropped.
pub(crate) struct Folder {
    dir: PathBuf,
    lock: File,
}

impl Folder {
    pub(crate) fn open(dir: &Path) -> anyhow::Result<Self> {
        files::create_private_dir(dir)?;
        let path = dir.join("lock");
        let lock = OpenOptions::new().create(true).append(true).open(&path);
        let lock = lock.with_context(|| format!("cannot open {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { dir: dir.into(), lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "another shardgate process is using the state folder {}; stop it, or give this one its own folder",
                dir.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {}", path.display())),
        }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn load(&self) -> anyhow::Result<State> {
        let path = self.dir.join("state.json");
        let is_new = self.lock.metadata()?.len() == 0;
        let state = match fs::read(&path) {
            Ok(bytes) => decode(&bytes),
            Err(error) if error.kind() == ErrorKind::NotFound && is_new => {
                self.save(&State::default())?;
                Ok(State::default())
            }
            Err(error) => Err(error.into()),
        };
        let state = state.map_err(|cause| {
            anyhow!(
                "cannot use the state file {}: {cause:#}. The gate will not start without it, because it might \
                 open a closed cluster or use an old route. Restore the file; or, if no cluster is closed and the \
                 config names every cluster's present shard, move the folder {} away",
                path.display(),
                self.dir.display()
            )
        })?;
        if is_new {
            (&self.lock).write_all(b"state.json must be beside this file\n")?;
            self.lock.sync_all()?;
        }
        Ok(state)
    }

    pub(crate) fn load_reach_file(&self) -> anyhow::Result<Option<ReachFile>> {
        let path = self.dir.join("reach.json");
        let file = path.exists().then(|| ReachFile::decode(&fs::read_to_string(&path)?));
        file.transpose().with_context(|| {
            format!(
                "cannot use {}; check that the config has every closed cluster's paths, and delete it",
                path.display()
            )
        })
    }

    /// Blocks until the state is on disk.
    pub(crate) fn save(&self, state: &State) -> anyhow::Result<()> {
        let state = serde_json::value::to_raw_value(state)?;
        let envelope = Envelope { version: LATEST_FORMAT, sha256: checksum(&state), state: &state };
        files::replace(&self.dir.join("state.json"), &serde_json::to_vec(&envelope)?)
    }
}

/// Unlocks explicitly. Closing is not enough: a child process that is being spawned still shares the file and its lock.
impl Drop for Folder {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

fn checksum(state: &RawValue) -> String {
    hex(&sha256(state.get().as_bytes()))
}

fn decode(bytes: &[u8]) -> anyhow::Result<State> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let Versioned { version } = serde_json::from_slice(bytes).context("it is damaged")?;
    ensure!(
        (1..=LATEST_FORMAT).contains(&version),
        "it has format version {version} and this release reads up to {LATEST_FORMAT}; run the release that wrote it"
    );
    let envelope: Envelope<'_> = serde_json::from_slice(bytes).context("it is damaged")?;
    ensure!(
        envelope.sha256 == checksum(envelope.state),
        "it is damaged or was edited: its checksum is wrong"
    );
    serde_json::from_str(envelope.state.get()).context("it is damaged")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(dir: &Path) -> Result<State, String> {
        Folder::open(dir).and_then(|store| store.load()).map_err(|error| error.to_string())
    }

    #[test]
    fn no_single_changed_or_missing_byte_goes_unnoticed() {
        let dir = tempfile::tempdir().unwrap();
        let state = State { revision: 7, ..State::default() };
        Folder::open(dir.path()).unwrap().save(&state).unwrap();
        let good = fs::read(dir.path().join("state.json")).unwrap();
        assert_eq!(decode(&good).unwrap(), state);
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 1;
            assert!(decode(&flipped).is_err() && decode(&good[..at]).is_err(), "byte {at}");
        }
    }

    #[test]
    fn a_deleted_state_file_is_not_a_first_start() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(load(dir.path()), Ok(State::default()));
        fs::remove_file(dir.path().join("state.json")).unwrap();
        assert!(load(dir.path()).unwrap_err().contains("will not start"));
    }

    #[test]
    fn a_later_format_is_named_as_such() {
        let error = decode(br#"{"version":5,"other":true}"#).unwrap_err();
        assert!(error.to_string().contains("format version 5"), "{error}");
    }
}
