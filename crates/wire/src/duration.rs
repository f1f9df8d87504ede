//! Durations as people write them: `250ms`, `30s`, `1h 30m`.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// The longest duration accepted: far above any real use, and far below what overflows a clock.
pub const MAX: Duration = Duration::from_secs(366 * 24 * 60 * 60);

pub fn parse(text: &str) -> Result<Duration, String> {
    // Each term is parsed alone, because humantime can panic when it adds them up.
    let add = |sum: Duration, term| humantime::parse_duration(term).map(|term| sum.saturating_add(term));
    match terms(text).try_fold(Duration::ZERO, add) {
        Ok(duration) if duration <= MAX => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than a year")),
        Err(_) => {
            Err(format!("{text:?} is not a duration; give a number and a unit, such as 500ms, 30s or 1h"))
        }
    }
}

/// Splits `1h 30m` after each unit. Yields at least one part, so that an empty string fails to parse.
fn terms(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let unit = text.find(char::is_alphabetic).unwrap_or(text.len());
        let next = text[unit..].find(|c: char| c.is_ascii_digit()).map(|at| unit + at);
        rest = next.map(|next| &text[next..]);
        Some(&text[..next.unwrap_or(text.len())])
    })
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    format(*duration).serialize(serializer)
}

pub fn format(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// The milliseconds between two timestamps, or 0 if the clock went backwards.
pub fn ms_between(from: Timestamp, to: Timestamp) -> u64 {
    to.duration_since(from).as_millis().try_into().unwrap_or(0)
}

/// Formats a measured time for people, rounded: `12 ms`, `1.5 s`, `3m 20s`.
pub fn format_ms(ms: u64) -> String {
    match ms {
        ..1000 => format!("{ms} ms"),
        1000..60_000 => format!("{:.1} s", ms as f64 / 1000.0),
        _ => format(Duration::from_secs(ms / 1000)),
    }
}

pub mod optional {
    use super::{Deserialize, Deserializer, Duration, Error, Serialize, Serializer, format, parse};

    pub fn serialize<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
        duration.map(format).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
        Option::<String>::deserialize(deserializer)?
            .as_deref()
            .map(parse)
            .transpose()
            .map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_add_up_and_never_overflow() {
        for (text, seconds) in [("0", 0), ("1h 30m", 5400), ("1h30m", 5400), ("2 min 1.5s 500ms", 122)] {
            assert_eq!(parse(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for text in
            ["", "5", "1h 30", "s", "18446744073709551615s 1000000000ns", "18446744073709551615s 500ms 500ms"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
