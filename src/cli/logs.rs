//! Where logs go, and in what form.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
};

use gate::log_queue::LogQueue;
use rustix::fs::{FileType, fstat};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{self, writer::BoxMakeWriter},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

/// Sends logs to standard error.
pub(crate) fn init(format: Format, level: LevelFilter) {
    // Only the `shardgate*` crates log, because the verbose logs of HTTP libraries contain headers, and so credentials.
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    // A regular file cannot block on a slow reader, and without the queue a crash loses no line.
    let writer = match fstat(io::stderr()).map(|stat| FileType::from_raw_mode(stat.st_mode)) {
        Ok(FileType::RegularFile) => BoxMakeWriter::new(io::stderr),
        _ => BoxMakeWriter::new(Arc::new(LogQueue::start(io::stderr()))),
    };
    // A failed write is not reported: on a full disk, the report would fail too, and panic.
    let layer = fmt::layer().log_internal_errors(false).with_writer(writer).with_target(false);
    let layer = match format {
        Format::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
        Format::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    // If an embedding program has already installed a subscriber, that subscriber stays.
    let _ = tracing_subscriber::registry().with(filter).with(layer).try_init();
}
