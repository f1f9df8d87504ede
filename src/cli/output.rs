//! Results go to standard output, as tables or JSON. Progress and errors go to standard error.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(super) enum Format {
    #[default]
    Table,
    Json,
}

impl Format {
    pub(super) fn show<T: Serialize>(
        self,
        value: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        match self {
            Self::Table => print(&for_people(value)),
            Self::Json => print(&serde_json::to_string_pretty(value)?),
        }
    }
}

/// The error for a broken pipe on standard output. `main` treats it as success.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub(super) struct StdoutClosed;

pub(super) fn print(text: &str) -> anyhow::Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => StdoutClosed.into(),
        _ => anyhow::Error::from(error).context("cannot write to standard output"),
    })
}

/// Writes a line to standard error, and ignores a failure.
pub(super) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub(super) fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

pub(super) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// Shows what a command is waiting for: a spinner on a terminal, and otherwise a line for each new message.
pub(super) struct Progress(ProgressBar);

impl Progress {
    pub(super) fn new() -> Self {
        let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        if let Ok(style) = ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}") {
            bar.set_style(style);
        }
        Self(bar)
    }

    pub(super) fn update(&self, message: String) {
        if self.0.message() == message {
            return;
        }
        if self.0.is_hidden() {
            note(&message);
        }
        self.show(message);
    }

    /// Sets the spinner's message. Unlike `update`, it prints nothing if standard error is not a terminal.
    pub(super) fn show(&self, message: String) {
        if !self.0.is_hidden() && self.0.message().is_empty() {
            self.0.enable_steady_tick(Duration::from_millis(100));
        }
        self.0.set_message(message);
    }

    /// Hides the spinner while `write` runs, so that their output does not mix.
    pub(super) fn above<T>(&self, write: impl FnOnce() -> T) -> T {
        self.0.suspend(write)
    }
}
