//! Durations as people write them: `250ms`, `30s`, `1h 30m`.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// The longest duration accepted: far above any real use, and far below what overflows a clock.
pub(crate) const MAX: Duration = Duration::from_secs(366 * 24 * 60 * 60);

pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than a year")),
        Err(_) => {
            Err(format!("{text:?} is not a duration; give a number and a unit, such as 500ms, 30s or 1h"))
        }
    }
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

pub(crate) fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    format(*duration).serialize(serializer)
}

pub(crate) fn format(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

pub(crate) mod optional {
    use super::{Deserialize, Deserializer, Duration, Error, Serialize, Serializer, format, parse};

    pub(crate) fn serialize<S: Serializer>(
        duration: &Option<Duration>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        duration.map(format).serialize(serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Duration>, D::Error> {
        Option::<String>::deserialize(deserializer)?
            .as_deref()
            .map(parse)
            .transpose()
            .map_err(D::Error::custom)
    }
}
