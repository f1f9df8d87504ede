//! The shell commands that replay a finding, for a reader who has only the report.

use crate::{Plan, Workload};

/// The value of a flag or variable whose name ends in one of these is left out.
const SECRET_NAMES: [&str; 6] = ["token", "password", "passwd", "secret", "key", "credentials"];
const HIDDEN: &str = "HIDDEN";

/// `words` is the rest of the exploration's own command line.
pub(super) fn commands(plan: &Plan, workload: &Workload, words: &[String]) -> String {
    let file = format!("{}.yaml", plan.name());
    let yaml = plan.to_yaml(workload).unwrap_or_default();
    let words = without_credentials(words);
    let words = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    format!("cat >{file} <<'EOF'\n{yaml}EOF\nshardgate explore --replay {file} {words}")
}

fn without_credentials(words: &[String]) -> Vec<String> {
    let is_secret = |name: &str| SECRET_NAMES.iter().any(|ending| name.to_lowercase().ends_with(ending));
    let hide = |(index, word): (usize, &String)| {
        let flag = words[..index].last().filter(|flag| flag.starts_with('-') && !flag.contains('='));
        if flag.is_some_and(|flag| is_secret(flag)) && !word.starts_with('-') {
            return HIDDEN.into();
        }
        // A word may be a whole script.
        let parts = word.split(' ').map(|part| match (part.split_once('='), part.split_once("://")) {
            (Some((name, _)), _) if is_secret(name) => format!("{name}={HIDDEN}"),
            (_, Some((scheme, rest))) if let Some((_, host)) = rest.rsplit_once('@') => {
                format!("{scheme}://{HIDDEN}@{host}")
            }
            _ => part.into(),
        });
        Vec::from_iter(parts).join(" ")
    };
    words.iter().enumerate().map(hide).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_looks_like_a_credential_is_hidden() {
        let words = [
            "env",
            "API_KEY=a",
            "./m",
            "--token",
            "b",
            "--db=pg://u:c@h/d",
            "--secret-name=s",
            "--key",
            "--v",
        ];
        assert_eq!(
            without_credentials(&words.map(String::from)).join(" "),
            "env API_KEY=HIDDEN ./m --token HIDDEN --db=pg://HIDDEN@h/d --secret-name=s --key --v"
        );
    }
}
