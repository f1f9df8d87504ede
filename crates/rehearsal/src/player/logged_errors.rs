//! Counts the errors in COMMAND's structured log. A controller that fails before it sends a request shows it nowhere else.

use std::{collections::HashMap, time::Duration};

const MAX_KINDS: usize = 1000;
const MAX_BYTES: usize = 1000;
/// An error lasts once it has come this often, over this long. A controller that waits for something stays far below.
const MIN_COUNT: usize = 50;
const MIN_TIME: Duration = Duration::from_secs(2);
/// How zap, slog, logrus and klog introduce an error's text.
const FIELDS: [&str; 6] =
    [r#""error": ""#, r#""error":""#, r#""err": ""#, r#""err":""#, r#" error=""#, r#" err=""#];
/// Errors that a sound controller meets: races with its cache, Pods that do not answer in a sandbox, and the server's
/// refusals, which are judged from the requests.
const EXPECTED: [&str; 12] = [
    "has been modified",
    "already exists",
    "not found",
    "forbidden",
    "internal error occurred",
    "connect",
    "dial ",
    "no such host",
    "timeout",
    "timed out",
    "deadline exceeded",
    "no container runs",
];

/// The errors, by their text without digits.
#[derive(Default)]
pub(super) struct LoggedErrors(HashMap<String, Seen>);

struct Seen {
    text: String,
    count: usize,
    first: Duration,
    last: Duration,
}

impl LoggedErrors {
    pub(super) fn push(&mut self, at: Duration, line: &[u8]) {
        let line = String::from_utf8_lossy(line);
        let Some(text) = error_in(&line) else { return };
        let kind = text.to_lowercase().replace(|c: char| c.is_ascii_digit(), "");
        if EXPECTED.iter().any(|words| kind.contains(words))
            || (self.0.len() >= MAX_KINDS && !self.0.contains_key(&kind))
        {
            return;
        }
        let seen =
            self.0.entry(kind).or_insert_with(|| Seen { text: text.into(), count: 0, first: at, last: at });
        seen.count += 1;
        seen.last = at;
    }

    /// The most frequent lasting error that has none of the `ignored` phrases, and its count.
    pub(super) fn lasting(&self, ignored: &[String]) -> Option<(String, usize)> {
        let lasting =
            self.0.values().filter(|seen| seen.count >= MIN_COUNT && seen.last - seen.first >= MIN_TIME);
        let wanted = lasting.filter(|seen| !ignored.iter().any(|phrase| seen.text.contains(phrase)));
        wanted.max_by_key(|seen| seen.count).map(|seen| (seen.text.clone(), seen.count))
    }
}

fn error_in(line: &str) -> Option<&str> {
    let rest = FIELDS.iter().find_map(|field| line.split_once(field))?.1;
    let end = rest.match_indices('"').map(|(at, _)| at).find(|at| !rest[..*at].ends_with('\\'))?;
    Some(&rest[..rest.floor_char_boundary(end.min(MAX_BYTES))]).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unexpected_error_that_keeps_coming_lasts() {
        for (line, count, ignored, expected) in [
            (
                r#"ERROR Reconciler error {"error": "no \"index\" in pod-@"}"#,
                50,
                "x y",
                Some(r#"no \"index\" in pod-0"#),
            ),
            (r#"E0102 main.go:1] "Failed" err="no label" pod="p@""#, 50, "x y", Some("no label")),
            (r#"{"level":"error","error":"no label"}"#, 49, "x y", None),
            (r#"{"level":"error","error":"no label"}"#, 50, "label", None),
            (r#"{"level":"error","error":"dial tcp 198.18.0.@: i/o timeout"}"#, 500, "x y", None),
            (r#"{"level":"info","error":""}"#, 500, "x y", None),
        ] {
            let mut errors = LoggedErrors::default();
            for number in 0..count {
                errors.push(
                    Duration::from_millis(100 * number),
                    line.replace('@', &number.to_string()).as_bytes(),
                );
            }
            assert_eq!(
                errors.lasting(&[ignored.into()]).map(|(text, _)| text).as_deref(),
                expected,
                "{line}"
            );
        }
    }
}
