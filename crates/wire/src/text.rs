//! Makes untrusted text safe to show in a terminal, a log or a page.

/// At most `limit` characters of `bytes`, with control characters and bidirectional overrides escaped.
pub fn printable(bytes: &[u8], limit: usize) -> String {
    let text = String::from_utf8_lossy(bytes);
    let escaped = text.chars().flat_map(|c| {
        let needless_backslash = usize::from(matches!(c, '"' | '\'' | '\\'));
        c.escape_debug().skip(needless_backslash)
    });
    escaped.take(limit).collect()
}

/// Another program's explanation of a failure, fit to be quoted in an error.
pub fn cause(bytes: &[u8]) -> String {
    printable(bytes, 1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_terminal_would_act_on_is_escaped() {
        assert_eq!(printable(r#"zoë's "a\b" <i>"#.as_bytes(), 99), r#"zoë's "a\b" <i>"#);
        assert_eq!(printable("\x1b[2J\t\u{9b}\u{202e}".as_bytes(), 99), r"\u{1b}[2J\t\u{9b}\u{202e}");
        assert_eq!(printable(b"\xffabc", 3), "\u{fffd}ab");
    }
}
