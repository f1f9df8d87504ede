//! Reads and checks kubeconfigs. Nothing here contacts a server or runs a credential plugin.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use kube::config::{Kubeconfig, KubeconfigError};

/// Kubeconfigs, merged as kubectl merges them, and the context to use if not the current one.
#[derive(Clone)]
pub(crate) struct KubeconfigSource {
    pub(crate) files: Vec<PathBuf>,
    pub(crate) context: Option<String>,
}

impl KubeconfigSource {
    /// Uses the current context of `file`. The file is read now, so that a bad kubeconfig is reported at start-up.
    pub(crate) fn checked(file: &Path) -> anyhow::Result<Self> {
        let source = Self { files: vec![file.into()], context: None };
        source.read()?;
        Ok(source)
    }

    /// The URL of the context's server.
    pub(crate) fn server(&self) -> anyhow::Result<String> {
        let (name, file) = self.read()?;
        let context =
            file.contexts.into_iter().find(|named| named.name == name).and_then(|named| named.context);
        let cluster =
            file.clusters.into_iter().find(|named| context.as_ref().is_some_and(|c| c.cluster == named.name));
        cluster
            .and_then(|named| named.cluster?.server)
            .with_context(|| format!("{}: its context has no server", self.error_context()))
    }

    /// How an error about these files begins.
    pub(crate) fn error_context(&self) -> String {
        unusable(&self.files)
    }

    /// Returns the context's name and the merged kubeconfig. It contacts no server and runs no plugin.
    pub(crate) fn read(&self) -> anyhow::Result<(String, Kubeconfig)> {
        let mut merged = Kubeconfig::default();
        for file in self.files.chunks(1) {
            merged =
                read(&file[0]).and_then(|next| Ok(merged.merge(next)?)).with_context(|| unusable(file))?;
        }
        let name = self.context.clone().or(merged.current_context.clone()).unwrap_or_default();
        check_context(&merged, &name).with_context(|| unusable(&self.files))?;
        Ok((name, merged))
    }
}

fn unusable(files: &[PathBuf]) -> String {
    format!(
        "cannot use {}",
        files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(":")
    )
}

fn read(path: &Path) -> anyhow::Result<Kubeconfig> {
    Kubeconfig::read_from(path).map_err(|error| match error {
        // The parser's message quotes the file, credentials and all.
        KubeconfigError::Parse(error) => {
            anyhow!("it is not a valid kubeconfig; see line {}", error.location().map_or(1, |at| at.line()))
        }
        other => anyhow!("{other}"),
    })
}

fn check_context(file: &Kubeconfig, name: &str) -> anyhow::Result<()> {
    let chosen =
        file.contexts.iter().find(|context| context.name == name).and_then(|named| named.context.as_ref());
    let chosen = chosen.with_context(|| {
        let known: Vec<_> = file.contexts.iter().map(|context| context.name.as_str()).collect();
        format!(
            "it has no context {name:?}; choose one of {known:?} with --context, or as its current-context"
        )
    })?;
    let cluster =
        file.clusters.iter().find(|named| named.name == chosen.cluster).and_then(|c| c.cluster.as_ref());
    ensure!(
        cluster.is_none_or(|cluster| cluster.proxy_url.as_deref().unwrap_or_default().is_empty()),
        "its cluster has a proxy-url, and the gate only connects directly"
    );
    Ok(())
}
