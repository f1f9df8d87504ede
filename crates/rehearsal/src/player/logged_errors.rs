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
/// Errors that a sound controller meets: races with its cache, and the server's refusals, which are judged from the requests.
const ROUTINE: [&str; 5] =
    ["has been modified", "already exists", "not found", "forbidden", "internal error occurred"];
/// Errors of a controller that calls its application, which does not run in a sandbox.
const UNREACHABLE: [&str; 7] =
    ["connect", "dial ", "no such host", "timeout", "timed out", "deadline exceeded", "no container runs"];
/// After this many failures, the usual work queue waits for seconds before it retries, and soon for minutes.
const BACKED_OFF: usize = 8;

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
        if has_any(&kind, &ROUTINE) || (self.0.len() >= MAX_KINDS && !self.0.contains_key(&kind)) {
            return;
        }
        let seen =
            self.0.entry(kind).or_insert_with(|| Seen { text: text.into(), count: 0, first: at, last: at });
        seen.count += 1;
        seen.last = at;
    }

    /// The most frequent lasting error that has none of the `ignored` phrases, and its count.
    pub(super) fn lasting(&self, ignored: &[String]) -> Option<(String, usize)> {
        let unexpected = self.0.iter().filter(|(kind, _)| !has_any(kind, &UNREACHABLE)).map(|(_, seen)| seen);
        let lasting = unexpected.filter(|seen| seen.count >= MIN_COUNT && seen.last - seen.first >= MIN_TIME);
        let wanted = lasting.filter(|seen| !ignored.iter().any(|phrase| seen.text.contains(phrase)));
        wanted.max_by_key(|seen| seen.count).map(|seen| (seen.text.clone(), seen.count))
    }

    /// Whether one error has come so often that COMMAND's retries must be rare. `is_any` counts every error, not only
    /// those from calling the application.
    pub(super) fn has_backed_off(&self, is_any: bool) -> bool {
        self.0.iter().any(|(kind, seen)| seen.count >= BACKED_OFF && (is_any || has_any(kind, &UNREACHABLE)))
    }
}

fn has_any(kind: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| kind.contains(phrase))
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
    fn a_controller_backs_off_once_its_application_has_failed_it_often() {
        for (error, count, runs_commands, expected) in [
            ("dial tcp: i/o timeout", 8, false, true),
            ("dial tcp: i/o timeout", 7, false, false),
            ("unexpected end of JSON input", 8, false, false),
            ("unexpected end of JSON input", 8, true, true),
            ("the object has been modified", 99, true, false),
        ] {
            let mut errors = LoggedErrors::default();
            (0..count)
                .for_each(|_| errors.push(Duration::ZERO, format!(r#"{{"error":"{error}"}}"#).as_bytes()));
            assert_eq!(errors.has_backed_off(runs_commands), expected, "{error} {count}");
        }
    }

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
