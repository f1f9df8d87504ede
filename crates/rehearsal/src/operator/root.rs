//! The root folder that COMMAND sees: the Pod's volumes at their paths, and the host's files everywhere else.
//!
//! It is a scratch folder with real folders on the way to each volume, and /tmp. Every other entry of such a folder links to the
//! host's, under `HOST`. So a volume needs no mount point on the host, and is updated by an ordinary write.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use anyhow::Context;

use super::volumes::Mounts;
use crate::watchdog::ScratchDir;

/// Where COMMAND sees the host's root folder.
pub(super) const HOST: &str = "/.host";

pub(super) struct Root(ScratchDir);

impl Root {
    pub(super) fn new() -> anyhow::Result<Self> {
        ScratchDir::new("shardgate-pod-").map(Self)
    }

    /// Where the host sees a path of the Pod.
    pub(super) fn place_of(&self, path: &Path) -> PathBuf {
        self.place_of_real(&without_links(path))
    }

    fn place_of_real(&self, real: &Path) -> PathBuf {
        self.0.path().join(real.strip_prefix("/").unwrap_or(real))
    }

    /// Changes the volumes' contents from `old` to `new`. Each file is replaced in one step.
    pub(super) fn update(&self, old: &Mounts, new: &Mounts) -> anyhow::Result<()> {
        for folder in &new.folders {
            fs::create_dir_all(self.place_of(folder))
                .with_context(|| format!("cannot mount {}", folder.display()))?;
        }
        for (path, file) in new.files.iter().filter(|(path, file)| old.files.get(*path) != Some(file)) {
            let write = || {
                let place = self.place_of_file(path, new);
                let draft = self.0.path().join(".draft");
                fs::create_dir_all(transport::files::parent(&place))?;
                fs::write(&draft, &file.bytes)?;
                // COMMAND is the file's owner, whereas a Pod may read it through its group.
                fs::set_permissions(&draft, PermissionsExt::from_mode(file.mode | 0o400))?;
                fs::rename(draft, place)
            };
            write().with_context(|| format!("cannot mount {}", path.display()))?;
        }
        for path in old.files.keys().filter(|path| !new.files.contains_key(*path)) {
            let _ = fs::remove_file(self.place_of_file(path, old));
        }
        Ok(())
    }

    /// Within a volume, the host's links do not count.
    fn place_of_file(&self, path: &Path, mounts: &Mounts) -> PathBuf {
        let volume = mounts.folders.iter().filter(|folder| path.starts_with(folder)).max();
        let folder = volume.map_or(transport::files::parent(path), PathBuf::as_path);
        self.place_of(folder).join(path.strip_prefix(folder).unwrap_or(path))
    }

    /// Adds the links to the host's files. A volume hides those, except on the way to the paths in `needed`. Returns the
    /// host's top-level folders that must be mounted: programs would notice a link in place of /usr or /proc.
    pub(super) fn link_to_host(&self, mounts: &Mounts, needed: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
        let volumes = Vec::from_iter(mounts.folders.iter().map(|folder| without_links(folder)));
        let single_files =
            mounts.files.keys().filter(|file| !mounts.folders.iter().any(|each| file.starts_with(each)));
        let mut parents =
            Vec::from_iter(single_files.map(|file| without_links(transport::files::parent(file))));
        // What COMMAND creates there, such as its webhook's key, must reach neither the host nor another run.
        let temporary = without_links(Path::new("/tmp"));
        fs::create_dir_all(self.place_of_real(&temporary))?;
        parents.push(temporary);
        let own = BTreeSet::from_iter(volumes.iter().chain(&parents).flat_map(|folder| folder.ancestors()));
        let needed = Vec::from_iter(needed.iter().map(|path| without_links(path)));
        let mut mounted = Vec::new();
        for folder in &own {
            let is_hidden = volumes.iter().any(|volume| folder.starts_with(volume));
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let path = entry.path();
                if own.contains(&*path) || (is_hidden && !needed.iter().any(|each| each.starts_with(&path))) {
                    continue;
                }
                let place = self.place_of_real(&path);
                let made = match path.read_link() {
                    Ok(target) => symlink(target, place),
                    Err(_) if *folder == Path::new("/") && path.is_dir() => {
                        mounted.push(path.clone());
                        fs::create_dir(place)
                    }
                    Err(_) => symlink(Path::new(HOST).join(path.strip_prefix("/")?), place),
                };
                // What is there already is the Pod's own, or from an earlier start.
                if !made.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists) {
                    made.with_context(|| format!("cannot show {} to COMMAND", path.display()))?;
                }
            }
        }
        Ok(mounted)
    }
}

/// An absolute path without `..`, and with the host's links resolved as far as it exists: /var/run is often /run.
fn without_links(path: &Path) -> PathBuf {
    let mut real = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => real.push(name),
            Component::ParentDir => _ = real.pop(),
            _ => {}
        }
        real = real.canonicalize().unwrap_or(real);
    }
    real
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::volumes::File;

    #[test]
    fn a_pod_without_volumes_has_its_own_temporary_folder_and_sees_the_hosts_files_there() {
        let on_host = tempfile::NamedTempFile::new_in("/tmp").unwrap();
        let root = Root::new().unwrap();
        let mounted = root.link_to_host(&Mounts::default(), &[]).unwrap();
        assert!(mounted.contains(&"/usr".into()) && !mounted.contains(&"/tmp".into()), "{mounted:?}");
        assert!(root.place_of(on_host.path()).is_symlink());
    }

    #[test]
    fn no_mount_path_leads_out_of_the_root_or_changes_the_host() {
        let host = tempfile::tempdir().unwrap();
        let on_host = |name: &str| host.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(on_host("run/volume")).unwrap();
        fs::write(on_host("run/other"), "").unwrap();
        fs::write(on_host("run/volume/old"), "host").unwrap();
        symlink(on_host("run"), on_host("link")).unwrap();
        symlink(on_host("run/other"), on_host("run/volume/key")).unwrap();
        let folders = vec![
            on_host("link/volume"),
            Path::new("/../../../..").join(on_host("new").strip_prefix("/").unwrap()),
        ];
        let files = folders.iter().map(|folder| (folder.join("key"), File::new("pod"))).collect();
        let mounts = Mounts { folders, files };
        let root = Root::new().unwrap();
        for _ in 0..2 {
            root.update(&Mounts::default(), &mounts).unwrap();
            root.link_to_host(&mounts, &[]).unwrap();
        }
        let in_pod = |name| root.place_of_real(&on_host(name));
        assert_eq!(
            ["run/volume/key", "new/key"].map(|name| fs::read_to_string(in_pod(name)).unwrap()),
            ["pod"; 2]
        );
        assert!(in_pod("run/other").is_symlink() && !in_pod("run/volume/old").is_symlink());
        drop(root);
        assert!(!on_host("new").exists() && on_host("run/volume/old").exists());
        assert_eq!(fs::read_to_string(on_host("run/other")).unwrap(), "");
    }
}
