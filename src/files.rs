//! Reading and writing the small files that the gate keeps: state, tokens, keys.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::Context;

/// Reads UTF-8 text, without the byte-order mark that some editors add.
pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Creates a folder that only its owner can enter, unless it exists.
pub(crate) fn create_private_dir(dir: &Path) -> anyhow::Result<()> {
    let create = || {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        File::open(parent(dir))?.sync_all()
    };
    if dir.is_dir() { Ok(()) } else { create().with_context(|| format!("cannot create {}", dir.display())) }
}

/// Replaces a file, for its owner's eyes only. After a crash it holds the old bytes or the new, and the
/// new once this has returned.
pub(crate) fn replace(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        // A fixed name, so that crashes leave at most one behind.
        let name = format!(".{}.new", path.file_name().unwrap_or_default().display());
        let _ = fs::remove_file(parent(path).join(&name));
        let mut file = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempfile_in(parent(path))?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(parent(path))?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The folder that holds `path`.
pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
