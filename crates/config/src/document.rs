//! A YAML or JSON file whose errors read `file:line: key: cause`.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use anyhow::{anyhow, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_saphyr::{
    MessageFormatter, UserMessageFormatter,
    granit_parser::{Event, Parser},
};
use transport::files;

const TOO_DEEP: &str = "this is nested more than 64 levels deep";
/// The limit on YAML nodes: enough for 200,000 clusters with a path each.
const MAX_NODES: usize = 2_000_000;

/// The value of a file's `version` key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct Version1(u32);

impl TryFrom<u32> for Version1 {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        (version == 1)
            .then_some(Self(1))
            .ok_or_else(|| format!("this release reads version 1, not {version}"))
    }
}

impl Default for Version1 {
    fn default() -> Self {
        Self(1)
    }
}

/// A file's text and path, kept so that an error can name its line.
pub struct Document {
    pub(super) path: PathBuf,
    text: String,
}

impl Document {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = files::read_text(path)?;
        ensure!(!text.trim().is_empty(), "{} is empty", path.display());
        Ok(Self { path: path.into(), text })
    }

    /// A document that is built into the binary. Errors show `name` instead of a path.
    pub fn of_text(name: &str, text: &str) -> Self {
        Self { path: name.into(), text: text.into() }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Resolves a path that the document names, relative to the document's folder.
    pub(crate) fn path_to(&self, file: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(file)
    }

    /// Parses a `T` that has a [`Version1`]. If that fails, a wrong version is the error, because another version's keys
    /// would only be reported as unknown.
    pub fn parse_version_1<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        #[derive(Deserialize)]
        #[serde(expecting = "a map that begins with `version: 1`")]
        struct Versioned {
            version: Option<Version1>,
        }
        self.parse().or_else(|error| match self.parse::<Versioned>()?.version {
            Some(_) => Err(error),
            None => Err(self.error("version", "missing; begin the file with `version: 1`")),
        })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        let mut key = String::new();
        // The library's other limits stay: 64 levels, 50,000 aliases, and a million events that aliases repeat.
        let budget = serde_saphyr::budget! { max_nodes: MAX_NODES, max_events: 2 * MAX_NODES, enforce_alias_anchor_ratio: false };
        let options = serde_saphyr::options! { budget: budget };
        let parsed =
            serde_saphyr::with_deserializer_from_str_with_options(&self.text, options, |deserializer| {
                serde_path_to_error::deserialize(deserializer).map_err(|error| {
                    key = error.path().to_string().trim_end_matches(['.', '?']).into();
                    error.into_inner()
                })
            });
        parsed.map_err(|error| {
            // Leave out the parser's snippet: the user may have named the wrong file, and that may hold a secret.
            let cause = UserMessageFormatter.format_message(error.without_snippet());
            let cause = match &*cause {
                "expected sequence start" => "expected a list, such as [a, b] or []",
                "expected mapping start" => "expected keys and values",
                "invalid u16" | "invalid u32" => "expected a whole number, without quotes",
                "recursion limit exceeded" => TOO_DEEP,
                breach if breach.contains("breached: Depth") => TOO_DEEP,
                breach
                    if breach.contains("breached:")
                        && ["Anchor", "Alias"].iter().any(|word| breach.contains(word)) =>
                {
                    "there are too many aliases, or they repeat too much"
                }
                other => other,
            };
            // For a value that is valid YAML but not valid for its key, the parser reports the parent's line.
            let parsed_to = error.location().map_or(1, |location| location.line() as usize);
            self.error_on(parsed_to.max(self.line_of(&key)), &key, cause)
        })
    }

    /// An error at the line of `key`, which is written like `shards[0].url`.
    pub fn error(&self, key: &str, cause: impl Display) -> anyhow::Error {
        self.error_on(self.line_of(key), key, cause)
    }

    fn error_on(&self, line: usize, key: &str, cause: impl Display) -> anyhow::Error {
        let key = if key.is_empty() { String::new() } else { format!(" {key}:") };
        anyhow!("{}:{line}:{key} {cause:#}", self.path.display())
    }

    /// The line of `key` or, if it is absent, of its nearest ancestor.
    fn line_of(&self, key: &str) -> usize {
        /// A map or list that the parser is inside.
        enum Open {
            /// A map, with the key whose value comes next.
            Map(Option<String>),
            /// A list, with the index of the next item.
            List(usize),
        }
        let mut open: Vec<(String, Open)> = Vec::new();
        let mut line = 1;
        for (event, span) in Parser::new_from_str(&self.text).map_while(Result::ok) {
            let opens = match &event {
                Event::MappingStart { .. } => Some(Open::Map(None)),
                Event::SequenceStart { .. } => Some(Open::List(0)),
                Event::Scalar { .. } | Event::Alias { .. } => None,
                Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                    open.pop();
                    continue;
                }
                _ => continue,
            };
            let (path, begins_here) = match (open.last_mut(), &event) {
                (Some((parent, Open::Map(next @ None))), Event::Scalar { value: name, .. }) => {
                    (next.insert(format!("{parent}.{name}").trim_start_matches('.').into()).clone(), true)
                }
                (Some((_, Open::Map(next))), _) => (next.take().unwrap_or_default(), false),
                (Some((parent, Open::List(next))), _) => {
                    (format!("{parent}[{}]", std::mem::replace(next, *next + 1)), true)
                }
                (None, _) => (String::new(), false),
            };
            if begins_here
                && key.strip_prefix(&path).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            {
                line = span.start.line();
            }
            open.extend(opens.map(|kind| (path, kind)));
        }
        line
    }
}
