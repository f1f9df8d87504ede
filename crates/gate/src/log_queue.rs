//! Writes the log on a separate thread, so that a stalled reader of the log blocks no request.

use std::{
    io::{self, Write},
    sync::{
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

const MAX_QUEUED_BYTES: usize = 4 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUED_BYTES: AtomicUsize = AtomicUsize::new(0);
static LOST_LINES: AtomicU64 = AtomicU64::new(0);

/// The number of lines that did not fit into the queue, or could not be written.
pub(crate) fn lost_lines() -> u64 {
    LOST_LINES.load(Relaxed)
}

/// Waits up to `FLUSH_TIMEOUT` for the queue to empty. Call before the process exits.
pub fn flush() {
    let began = Instant::now();
    while QUEUED_BYTES.load(Relaxed) > 0 && began.elapsed() < FLUSH_TIMEOUT {
        thread::sleep(Duration::from_millis(1));
    }
}

/// A log writer that never blocks. Each write must be one line, which is dropped if the queue is full.
pub struct LogQueue(mpsc::Sender<Vec<u8>>);

impl LogQueue {
    pub fn start(mut output: impl Write + Send + 'static) -> Self {
        let (sender, lines) = mpsc::channel::<Vec<u8>>();
        thread::spawn(move || {
            for line in lines {
                LOST_LINES.fetch_add(output.write_all(&line).is_err().into(), Relaxed);
                QUEUED_BYTES.fetch_sub(line.len(), Relaxed);
            }
        });
        Self(sender)
    }
}

impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let grow = |queued| Some(queued + line.len()).filter(|sum| *sum <= MAX_QUEUED_BYTES);
        let is_queued =
            QUEUED_BYTES.fetch_update(Relaxed, Relaxed, grow).is_ok() && self.0.send(line.into()).is_ok();
        LOST_LINES.fetch_add((!is_queued).into(), Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
