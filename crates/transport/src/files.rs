//! Reading and writing the small files that the gate keeps: state, tokens, keys.

use std::{
    fs::{self, DirBuilder, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};

/// Far above any config or bundle of CAs.
const MAX_FILE_BYTES: u64 = 16 << 20;

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    match bytes.len() as u64 {
        ..=MAX_FILE_BYTES => Ok(bytes),
        _ => Err(io::Error::other(format!("it is over {} MiB", MAX_FILE_BYTES >> 20))),
    }
}

/// A hash of the contents of several files, to detect a change in any of them.
#[derive(Clone, Copy, PartialEq)]
pub struct ContentHash(u64);

impl ContentHash {
    pub fn of(files: &[PathBuf]) -> Self {
        let mut hasher = DefaultHasher::new();
        // Skip all but regular files: a pipe, as from a shell's `<(...)`, can be read only once.
        files.iter().for_each(|file| file.is_file().then(|| read(file).ok()).hash(&mut hasher));
        Self(hasher.finish())
    }
}

/// Reads UTF-8 text, without the byte-order mark that some editors add.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
        anyhow!("{}:{line}: this is not UTF-8; save the file in that encoding", path.display())
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Creates a folder that only its owner can enter, unless it exists.
pub fn create_private_dir(dir: &Path) -> anyhow::Result<()> {
    let create = || {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        File::open(parent(dir))?.sync_all()
    };
    if dir.is_dir() { Ok(()) } else { create().with_context(|| format!("cannot create {}", dir.display())) }
}

/// The error of a [`replace`] that has put the new file in place, but cannot promise that it survives a crash.
#[derive(Debug, thiserror::Error)]
#[error("{} was replaced, but its folder cannot be synced", .0.display())]
pub struct NotSynced(PathBuf);

/// Atomically replaces a file with one that only its owner can read. After a crash the file holds the old bytes or the
/// new, and always the new once this has returned.
pub fn replace(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        // A fixed name, so that crashes leave at most one temporary file behind.
        let name = format!(".{}.new", path.file_name().unwrap_or_default().display());
        let _ = fs::remove_file(parent(path).join(&name));
        let mut file = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempfile_in(parent(path))?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    File::open(parent(path)).and_then(|folder| folder.sync_all()).context(NotSynced(path.into()))
}

/// The folder that holds `path`, or `.` for a bare file name.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
