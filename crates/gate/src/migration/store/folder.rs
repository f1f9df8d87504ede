//! Keeps the state in a folder, so that it survives a crash.
//!
//! `state.json` is replaced on every change. To keep that cheap, once it has many records they are all written to
//! `older.json` in the background, and from then on `state.json` has only those that have changed since. That relies on
//! no record ever being deleted from a folder.
//!
//! `lock` keeps a second process out, and is non-empty once there is a state, so that a deleted `state.json` is not taken
//! for a first start.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::Write,
    path::{Path, PathBuf},
    sync::Mutex,
    thread::{self, JoinHandle},
};

use anyhow::{Context, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::warn;
use transport::{
    files,
    secret::{hex, sha256},
    sync::lock,
};

use crate::migration::state::{ReachFile, Records, State};

/// Formats 2 to 4 added optional fields to a record: 2 `kcp`, 3 `floor` and `deadline`, and 4 `reach` and `keptFence`.
/// Format 5 added `after`, and `older.json`.
const LATEST_FORMAT: u32 = 5;
/// With more records than this in `state.json`, a new `older.json` is due.
const MAX_RECENT: usize = 128;
const STATE: &str = "state.json";
const OLDER: &str = "older.json";

/// The contents of either file.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    version: u32,
    /// The checksum of the exact bytes of `state`. Without it, damage that still parses could open a closed cluster.
    sha256: String,
    #[serde(borrow)]
    state: &'a RawValue,
}

/// The state at `revision`, or a part of it.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    revision: u64,
    /// If set, `migrations` has only the records that have changed after this revision, and `older.json` has the rest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    after: Option<u64>,
    migrations: Records,
}

/// What is known of `older.json`.
#[derive(Default)]
struct Older {
    /// The file has at least this revision. `None` if it is not in use.
    revision: Option<u64>,
    /// The thread that is replacing the file. It returns the new revision.
    writer: Option<JoinHandle<anyhow::Result<u64>>>,
}

impl Older {
    fn join_writer(&mut self) {
        match self.writer.take().map(JoinHandle::join) {
            Some(Ok(Ok(revision))) => self.revision = Some(revision),
            Some(Ok(Err(error))) => warn!(error = format!("{error:#}"), "cannot keep {STATE} small"),
            Some(Err(_)) | None => {}
        }
    }
}

/// A state folder, locked against other processes until the value is dropped.
pub(crate) struct Folder {
    dir: PathBuf,
    lock: File,
    older: Mutex<Older>,
}

impl Folder {
    pub(crate) fn open(dir: &Path) -> anyhow::Result<Self> {
        files::create_private_dir(dir)?;
        let path = dir.join("lock");
        let lock = OpenOptions::new().create(true).append(true).open(&path);
        let lock = lock.with_context(|| format!("cannot open {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { dir: dir.into(), lock, older: Mutex::default() }),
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
        let is_new = self.lock.metadata()?.len() == 0;
        if is_new && !self.dir.join(STATE).try_exists()? {
            self.save(&State::default())?;
        }
        let Stored { revision, after, mut migrations } = self.read(STATE, |_| true)?;
        let recent = migrations.len();
        if let Some(after) = after {
            let is_in_step =
                |older: &Stored| older.after.is_none() && (after..=revision).contains(&older.revision);
            let mut all = self.read(OLDER, is_in_step)?.migrations;
            all.extend(migrations.values().cloned());
            migrations = all;
        }
        if is_new {
            (&self.lock).write_all(b"state.json must be beside this file\n")?;
            self.lock.sync_all()?;
        }
        let state = State { revision, migrations };
        let older = &mut *lock(&self.older);
        older.revision = after;
        self.write_older_if_due(older, recent, &state);
        Ok(state)
    }

    fn read(&self, name: &str, is_in_step: impl Fn(&Stored) -> bool) -> anyhow::Result<Stored> {
        let path = self.dir.join(name);
        let read = || {
            let stored = decode(&fs::read(&path)?)?;
            ensure!(is_in_step(&stored), "it is from another time than {STATE}");
            Ok(stored)
        };
        read().map_err(|cause| {
            anyhow!(
                "cannot use the state file {}: {cause:#}. The gate will not start without it, because it might \
                 open a closed cluster or use an old route. Restore the file; or, if no cluster is closed and the \
                 config names every cluster's present shard, move the folder {} away",
                path.display(),
                self.dir.display()
            )
        })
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
        let older = &mut *lock(&self.older);
        if older.writer.as_ref().is_some_and(JoinHandle::is_finished) {
            older.join_writer();
        }
        let migrations = match older.revision {
            Some(after) => state.migrations.changed_after(after).cloned().collect(),
            None => state.migrations.clone(),
        };
        let stored = Stored { revision: state.revision, after: older.revision, migrations };
        write(&self.dir.join(STATE), &stored)?;
        self.write_older_if_due(older, stored.migrations.len(), state);
        Ok(())
    }

    /// `state` must be on disk already, with `recent` records in `state.json`.
    fn write_older_if_due(&self, older: &mut Older, recent: usize, state: &State) {
        if recent > MAX_RECENT && older.writer.is_none() {
            let path = self.dir.join(OLDER);
            let whole =
                Stored { revision: state.revision, after: None, migrations: state.migrations.clone() };
            // If no thread can start, the next change tries again.
            older.writer =
                thread::Builder::new().spawn(move || write(&path, &whole).map(|()| whole.revision)).ok();
        }
    }
}

/// Unlocks explicitly. Closing is not enough: a child process that is being spawned still shares the file and its lock.
impl Drop for Folder {
    fn drop(&mut self) {
        lock(&self.older).join_writer();
        let _ = self.lock.unlock();
    }
}

fn write(path: &Path, stored: &Stored) -> anyhow::Result<()> {
    let state = serde_json::value::to_raw_value(stored)?;
    let envelope = Envelope { version: LATEST_FORMAT, sha256: checksum(&state), state: &state };
    files::replace(path, &serde_json::to_vec(&envelope)?)
}

fn checksum(state: &RawValue) -> String {
    hex(&sha256(state.get().as_bytes()))
}

fn decode(bytes: &[u8]) -> anyhow::Result<Stored> {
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
        assert_eq!(decode(&good).unwrap(), Stored { revision: 7, ..Stored::default() });
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 2;
            assert!(decode(&flipped).is_err() && decode(&good[..at]).is_err(), "byte {at}");
        }
    }

    /// Changes 100 new clusters and one old one, and stores that in a folder that is opened anew.
    fn grow(dir: &Path, state: &mut State) {
        let folder = Folder::open(dir).unwrap();
        assert_eq!(&folder.load().unwrap(), state);
        lock(&folder.older).join_writer();
        for _ in 0..100 {
            state.change_for_test(&format!("c{}", state.revision), false);
        }
        state.change_for_test("c0", state.revision.is_multiple_of(2));
        folder.save(state).unwrap();
    }

    #[test]
    fn a_change_writes_few_records_and_all_come_back() {
        let dir = tempfile::tempdir().unwrap();
        let mut state = State::default();
        for _ in 0..9 {
            grow(dir.path(), &mut state);
            let written = decode(&fs::read(dir.path().join(STATE)).unwrap()).unwrap();
            assert!(written.migrations.len() <= MAX_RECENT + 101, "{}", written.migrations.len());
        }
        assert_eq!(load(dir.path()), Ok(state));
    }

    #[test]
    fn files_from_different_times_do_not_open() {
        let dir = tempfile::tempdir().unwrap();
        let mut state = State::default();
        let mut copy_later = || {
            (0..3).for_each(|_| grow(dir.path(), &mut state));
            [STATE, OLDER].map(|name| fs::read(dir.path().join(name)).unwrap())
        };
        let early = copy_later();
        let late = copy_later();
        for (recent, older) in [(&early[0], &late[1]), (&late[0], &early[1])] {
            fs::write(dir.path().join(STATE), recent).unwrap();
            fs::write(dir.path().join(OLDER), older).unwrap();
            assert!(load(dir.path()).unwrap_err().contains("older.json: it is from another time"));
        }
        fs::remove_file(dir.path().join(OLDER)).unwrap();
        assert!(load(dir.path()).unwrap_err().contains("will not start"));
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
        let error = decode(br#"{"version":6,"other":true}"#).unwrap_err();
        assert!(error.to_string().contains("format version 6"), "{error}");
    }
}
