//! Has kubectl render a kustomization, and Helm a chart.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};

use super::{Manifest, Reader};
use crate::process::locate;

/// Some charts name their objects after the release.
const RELEASE: &str = "operator";

impl Reader {
    pub(crate) fn kustomization(&self, folder: &Path) -> anyhow::Result<Vec<Manifest>> {
        self.render("kubectl", "kustomize", folder, &[])
    }

    /// Renders a chart with its default values, for the namespace `default` of Kubernetes 1.`minor`.
    pub(crate) fn chart(&self, chart: &Path, minor: u32) -> anyhow::Result<Vec<Manifest>> {
        let flags = [
            &format!("--name-template={RELEASE}"),
            &format!("--kube-version=1.{minor}.0"),
            "--namespace=default",
            "--include-crds",
            "--skip-tests",
            "--api-versions=cert-manager.io/v1",
        ];
        self.render("helm", "template", chart, &flags)
    }

    fn render(
        &self,
        program: &str,
        verb: &str,
        path: &Path,
        flags: &[&str],
    ) -> anyhow::Result<Vec<Manifest>> {
        let source = format!("`{program} {verb} {}`", path.display());
        // Both programs would take some relative paths for the name of a repository.
        let path = path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
        let missing =
            || format!("{source} needs {program}, which is neither in KUBEBUILDER_ASSETS nor on PATH");
        let mut command = Command::new(locate(program).with_context(missing)?);
        command.arg(verb).arg(path).args(flags).stdin(Stdio::null());
        let output = command.output().with_context(|| format!("cannot run {source}"))?;
        ensure!(
            output.status.success(),
            "{source} failed: {}",
            wire::text::cause(output.stderr.trim_ascii())
        );
        let objects = self.stream(&output.stdout, &source)?;
        ensure!(!objects.is_empty(), "{source} gives no object");
        Ok(objects)
    }
}
