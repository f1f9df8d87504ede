//! The lines that COMMAND writes around a plan's moment, for `--report-log`.

use std::{collections::VecDeque, time::Duration};

use wire::text::printable;

use crate::oracle::SecretValues;

const LINES_BEFORE: usize = 100;
const LINES_AFTER: usize = 200;
const MAX_LINE: usize = 1000;

#[derive(Default)]
pub(super) struct Excerpt {
    lines: VecDeque<(Duration, Vec<u8>)>,
    /// How many lines have come since the moment. `None` until then.
    after: Option<usize>,
}

impl Excerpt {
    pub(super) fn push(&mut self, at: Duration, line: &[u8]) {
        match &mut self.after {
            Some(LINES_AFTER) => return,
            Some(count) => *count += 1,
            None if self.lines.len() == LINES_BEFORE => _ = self.lines.pop_front(),
            None => {}
        }
        self.lines.push_back((at, line.trim_ascii_end().into()));
    }

    pub(super) fn mark_moment(&mut self) {
        self.after = Some(0);
    }

    /// The lines as a report may show them. `token` is COMMAND's own.
    pub(super) fn shown(&self, secrets: &SecretValues, token: Option<&str>) -> Vec<(Duration, String)> {
        let show =
            |line: &str| match secrets.are_in_log(line) || token.is_some_and(|token| line.contains(token)) {
                true => "(a line with a Secret's value)".into(),
                false => printable(line.replace('\t', " ").as_bytes(), MAX_LINE),
            };
        self.lines.iter().map(|(at, line)| (*at, show(&String::from_utf8_lossy(line)))).collect()
    }
}
