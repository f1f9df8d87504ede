//! Hides what looks like a credential in a command line.

/// The value of a flag or variable whose name ends in one of these is left out.
const SECRET_NAMES: [&str; 6] = ["token", "password", "passwd", "secret", "key", "credentials"];
const HIDDEN: &str = "HIDDEN";

pub(crate) fn without_credentials(words: &[String]) -> Vec<String> {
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
