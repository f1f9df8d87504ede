//! Writes the files that a user replays or edits: plans, and workloads that were made from samples.

use std::path::{Path, PathBuf};

use anyhow::Context;
use transport::files;

use crate::{Plan, RunObserver, Workload, workload::Secrets};

/// A file that is there already, with other contents, may have been edited, and stays.
pub(super) fn save_workload(
    workload: &Workload,
    folder: &Path,
    observer: &dyn RunObserver,
) -> anyhow::Result<()> {
    let file = folder.join(format!("{}.yaml", workload.name.as_deref().unwrap_or_default()));
    let cannot = || format!("cannot write {}", file.display());
    std::fs::create_dir_all(folder).with_context(cannot)?;
    let text = workload.to_yaml(folder, Secrets::Kept).with_context(cannot)?;
    if std::fs::read(&file).is_ok_and(|old| old != text.as_bytes()) {
        observer.say(&format!("{} is left as it is; remove it to have it written anew", file.display()));
        return Ok(());
    }
    files::replace(&file, text.as_bytes())
}

/// The files that replay a plan.
#[derive(Clone)]
pub(crate) struct Replay {
    pub(crate) plan: PathBuf,
    /// Only for a workload that was made from a sample.
    pub(crate) workload: Option<PathBuf>,
}

impl Replay {
    pub(crate) fn in_folder(folder: &Path, plan: &Plan, workload: &Workload) -> Self {
        let file = |ending| folder.join(format!("{}.{ending}", plan.name()));
        Self { plan: file("yaml"), workload: workload.name.as_ref().map(|_| file("workload.yaml")) }
    }

    pub(super) fn save(&self, plan: &Plan, workload: &Workload) -> anyhow::Result<()> {
        let folder = files::parent(&self.plan);
        std::fs::create_dir_all(folder)?;
        std::fs::write(&self.plan, plan.to_yaml(workload)?)?;
        let Some(file) = &self.workload else { return Ok(()) };
        files::replace(file, workload.to_yaml(folder, Secrets::Kept)?.as_bytes())
    }

    /// The flags for `shardgate explore`.
    pub(crate) fn flags(&self) -> String {
        let workload = self.workload.as_ref().map(|file| format!(" --workload {}", file.display()));
        format!("--replay {}{}", self.plan.display(), workload.unwrap_or_default())
    }
}
