//! The shell commands that replay a finding, for a reader who has only the report.

use crate::{Plan, Workload, report::without_credentials};

/// `words` is the rest of the exploration's own command line.
pub(super) fn commands(plan: &Plan, workload: &Workload, words: &[String]) -> String {
    let file = format!("{}.yaml", plan.name());
    let yaml = plan.to_yaml(workload).unwrap_or_default();
    let words = without_credentials(words);
    let words = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    format!("cat >{file} <<'EOF'\n{yaml}EOF\nshardgate explore --replay {file} {words}")
}
