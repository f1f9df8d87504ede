//! Query strings as Go's `net/url` reads them. Reading them any other way would let a request mean one
//! thing to the gate and another to the shard.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// Go treats a query with more pairs than this as empty.
const MAX_PAIRS: usize = 10_000;

/// The parameters that classification needs. Of duplicates, the first wins.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Query<'a> {
    pub(super) watch: Option<Cow<'a, str>>,
    pub(super) resource_version: Option<Cow<'a, str>>,
    pub(super) continue_token: Option<Cow<'a, str>>,
    pub(super) field_selector: Option<Cow<'a, str>>,
    pub(super) send_initial_events: Option<Cow<'a, str>>,
}

impl<'a> Query<'a> {
    pub(super) fn parse(raw: &'a str) -> Self {
        let mut query = Self::default();
        if raw.len() >= MAX_PAIRS && raw.split('&').count() > MAX_PAIRS {
            return query;
        }
        for (key, value) in pairs(raw) {
            let slot = match &*key {
                "watch" => &mut query.watch,
                "resourceVersion" => &mut query.resource_version,
                "continue" => &mut query.continue_token,
                "fieldSelector" => &mut query.field_selector,
                "sendInitialEvents" => &mut query.send_initial_events,
                _ => continue,
            };
            if slot.is_none() {
                *slot = unescape_component(value);
            }
        }
        query
    }

    pub(super) fn is_watch(&self) -> bool {
        self.watch.as_deref().is_some_and(is_true)
    }

    pub(super) fn sends_initial_events(&self) -> Option<bool> {
        self.send_initial_events.as_deref().map(is_true)
    }

    /// The value that the field selector requires of `metadata.name`.
    pub(super) fn selected_name(&self) -> Option<String> {
        let mut terms = split_terms(self.field_selector.as_deref()?);
        terms.sort_unstable();
        let value = terms.into_iter().find_map(|term| term.strip_prefix("metadata.name="))?;
        unescape_selector_value(value.strip_prefix('=').unwrap_or(value))
    }
}

/// Decoded keys with their raw values. A pair with a semicolon or a bad escape is dropped without an error.
fn pairs(raw: &str) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
    raw.split('&').filter(|pair| !pair.contains(';')).filter_map(|pair| {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        Some((unescape_component(key)?, value))
    })
}

/// The first value of a parameter.
pub fn value<'a>(raw: &'a str, key: &str) -> Option<Cow<'a, str>> {
    pairs(raw).filter(|(name, _)| name == key).find_map(|(_, value)| unescape_component(value))
}

pub fn is_set(raw: &str, key: &str) -> bool {
    value(raw, key).as_deref().is_some_and(is_true)
}

pub fn without(raw: &str, unwanted: &[&str]) -> String {
    let is_wanted = |pair: &&str| pairs(pair).all(|(key, _)| !unwanted.contains(&&*key));
    raw.split('&').filter(is_wanted).collect::<Vec<_>>().join("&")
}

/// Parses a boolean as the API server does: true unless `0` or `false`, under Unicode case folding (`ſ` is an `s`).
fn is_true(value: &str) -> bool {
    let folded = value.chars().map(|c| if c == 'ſ' { 's' } else { c.to_ascii_lowercase() });
    value != "0" && !folded.eq("false".chars())
}

/// Percent-decodes, or gives `None` for a malformed escape.
pub fn unescape(raw: &str) -> Option<Cow<'_, str>> {
    if !raw.contains('%') {
        return Some(raw.into());
    }
    let is_escape =
        |rest: &str| rest.as_bytes().get(..2).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit));
    raw.split('%').skip(1).all(is_escape).then(|| percent_decode_str(raw).decode_utf8_lossy())
}

fn unescape_component(raw: &str) -> Option<Cow<'_, str>> {
    if raw.contains('+') {
        return unescape(&raw.replace('+', " ")).map(|text| Cow::Owned(text.into_owned()));
    }
    unescape(raw)
}

/// Splits at commas that no backslash escapes.
fn split_terms(selector: &str) -> Vec<&str> {
    let mut escaped = false;
    let is_separator = move |c| {
        let separates = c == ',' && !escaped;
        escaped = c == '\\' && !escaped;
        separates
    };
    selector.split(is_separator).collect()
}

fn unescape_selector_value(value: &str) -> Option<String> {
    let mut chars = value.chars();
    let mut plain = String::new();
    while let Some(c) = chars.next() {
        plain.push(match c {
            '\\' => chars.next().filter(|next| matches!(next, '\\' | ',' | '='))?,
            '=' => return None,
            _ => c,
        });
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watch_is_true_unless_absent_zero_or_false() {
        for raw in ["watch", "watch=", "watch=no", "watch=1", "watch=00", "w%61tch=true", "watch=%zz&watch=1"]
        {
            assert!(Query::parse(raw).is_watch(), "{raw}");
        }
        for raw in
            ["", "watch=0", "watch=FaLsE", "watch=fal%C5%BFe", "Watch=1", "watch=0&watch=1", "watch=1;a"]
        {
            assert!(!Query::parse(raw).is_watch(), "{raw}");
        }
    }

    #[test]
    fn values_are_decoded_and_the_first_readable_one_wins() {
        for (raw, version) in [
            ("resourceVersion=5&resourceVersion=0", Some("5")),
            ("resourceVersion=&resourceVersion=5", Some("")),
            ("resourceVersion=%&resourceVersion=5", Some("5")),
            ("resourceVersion=0;x&resourceVersion=5", Some("5")),
            ("resource%56ersion=%35+%2B", Some("5 +")),
            ("resourceversion=5", None),
        ] {
            assert_eq!(Query::parse(raw).resource_version.as_deref(), version, "{raw}");
        }
    }

    #[test]
    fn too_many_pairs_empty_the_query() {
        assert!(Query::parse(&format!("watch=1{}", "&".repeat(MAX_PAIRS - 1))).is_watch());
        assert!(!Query::parse(&format!("watch=1{}", "&".repeat(MAX_PAIRS))).is_watch());
    }

    #[test]
    fn a_field_selector_can_require_a_name() {
        for (selector, name) in [
            ("metadata.name=a", Some("a")),
            ("metadata.name==a", Some("a")),
            ("status.phase=Running,metadata.name=a", Some("a")),
            ("metadata.name=b,metadata.name=a", Some("a")),
            (r"metadata.name=a\,b", Some("a,b")),
            (r"x=y\,metadata.name=a", None),
            ("metadata.name!=a", None),
            ("metadata.name=a=b", None),
        ] {
            let query = Query { field_selector: Some(selector.into()), ..Query::default() };
            assert_eq!(query.selected_name().as_deref(), name, "{selector}");
        }
    }
}
