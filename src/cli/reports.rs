//! The report files of `test` and `explore`.

use std::{
    fs::File,
    io::{Seek, Write},
    path::{Path, PathBuf},
};

use anyhow::Context;

use super::command_flags::create;

#[derive(clap::Args)]
pub(super) struct Reports {
    /// Write the findings as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a JUnit report
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write an HTML report with a timeline
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

/// The JSON, JUnit and HTML files, each only if its flag was given.
pub(super) struct ReportFiles<'a>([Option<(File, &'a Path)>; 3]);

impl Reports {
    /// Call before the run, so that a bad path fails early, and an old report is not mistaken for this run's.
    pub(super) fn create(&self) -> anyhow::Result<ReportFiles<'_>> {
        let [json, junit, html] =
            [&self.json, &self.junit, &self.report].map(|path| path.as_deref().map(create).transpose());
        Ok(ReportFiles([json?, junit?, html?]))
    }
}

impl ReportFiles<'_> {
    /// Replaces the files' contents. A pipe or a terminal cannot be rewritten, so it gets only the final report.
    pub(super) fn write(&self, is_final: bool, renderers: [&dyn Fn() -> String; 3]) -> anyhow::Result<()> {
        for ((file, path), render) in
            self.0.iter().zip(renderers).filter_map(|(file, render)| Some((file.as_ref()?, render)))
        {
            let write = |mut file: &File| {
                let is_rewritten = file.metadata()?.is_file() && !path.starts_with("/dev");
                if !is_rewritten && !is_final {
                    return Ok(());
                }
                let report = render();
                if is_rewritten {
                    file.set_len(0)?;
                    file.rewind()?;
                }
                file.write_all(report.as_bytes())
            };
            write(file).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}
