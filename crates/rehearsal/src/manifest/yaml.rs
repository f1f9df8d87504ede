//! Reads YAML and JSON as kubectl does.
//!
//! kubectl has its own dialect of YAML 1.1: `0400` is octal, `yes` is true even as a key, and the last of two equal keys
//! counts. So the library only parses, and this module gives the events their meaning.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

/// The limits of one document, with its aliases expanded. The largest CRDs stay far below them.
const MAX_NODES: usize = 2_000_000;
const MAX_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 256;
/// Up to here, a float holds every whole number exactly.
const MAX_EXACT: f64 = (1u64 << 53) as f64;

/// Why a text cannot be read. It quotes nothing, because the text may hold a Secret.
pub(crate) struct Unreadable {
    pub(crate) line: usize,
    pub(crate) cause: String,
}

/// The documents of a YAML stream, or of a series of JSON objects. One is held in memory at a time.
pub(crate) fn documents(text: &str) -> Box<dyn Iterator<Item = Result<Value, Unreadable>> + '_> {
    let json = || serde_json::Deserializer::from_str(text);
    if text.trim_start().starts_with('{')
        && json().into_iter::<serde::de::IgnoredAny>().all(|each| each.is_ok())
    {
        return Box::new(json().into_iter().map(|each| {
            each.map(with_whole_numbers)
                .map_err(|error| Unreadable { line: error.line(), cause: error.to_string() })
        }));
    }
    let mut events = Parser::new_from_str(text);
    Box::new(std::iter::from_fn(move || {
        let mut builder = Builder::default();
        events.by_ref().find_map(|parsed| match parsed {
            Ok((event, span)) => {
                builder.take(event).map_err(|cause| Unreadable { line: span.start.line(), cause }).transpose()
            }
            Err(error) => Some(Err(Unreadable { line: error.marker().line(), cause: error.info() })),
        })
    }))
}

/// Builds one document.
#[derive(Default)]
struct Builder {
    /// The lists and maps that have begun and not ended.
    open: Vec<Open>,
    anchors: HashMap<usize, (Value, Size)>,
    /// All that has been built, with the copies for anchors.
    total: Size,
}

#[derive(Clone, Copy, Default)]
struct Size {
    nodes: usize,
    bytes: usize,
    depth: usize,
}

struct Open {
    value: Value,
    size: Size,
    anchor: usize,
    /// In a map, the key whose value comes next.
    key: Option<Key>,
}

enum Key {
    Name(String),
    /// `<<`, whose value's fields are added to the map.
    Merge,
}

impl Builder {
    /// Returns the document once it is complete.
    fn take(&mut self, event: Event<'_>) -> Result<Option<Value>, String> {
        let node = Size { nodes: 1, bytes: 0, depth: 1 };
        let mut begin = |value, anchor| self.open.push(Open { value, size: node, anchor, key: None });
        match event {
            Event::SequenceStart { anchor_id, .. } => begin(Value::Array(Vec::new()), anchor_id),
            Event::MappingStart { anchor_id, .. } => begin(Value::Object(Map::new()), anchor_id),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Open { value, size, anchor, .. } = self.open.pop().ok_or("a list or map ends twice")?;
                self.count(node)?;
                return self.add(value, size, anchor);
            }
            Event::Alias { anchor_id, .. } => {
                let size = self.anchors.get(&anchor_id).ok_or("this alias has no anchor before it")?.1;
                self.count(size)?;
                return self.add(self.anchors[&anchor_id].0.clone(), size, 0);
            }
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let map = self.open.last_mut().filter(|open| open.value.is_object() && open.key.is_none());
                if let Some(map) = map.filter(|_| is_plain && value == "<<") {
                    map.key = Some(Key::Merge);
                    return Ok(None);
                }
                let size = Size { bytes: value.len(), ..node };
                self.count(size)?;
                let value = match tag.as_ref().map(|tag| tag.core_suffix().unwrap_or(tag.suffix())) {
                    Some("binary") => binary(&value)?,
                    Some("int" | "float" | "bool" | "null") => plain(&value)?,
                    None if is_plain => plain(&value)?,
                    _ => value.into(),
                };
                return self.add(value, size, anchor_id);
            }
            _ => {}
        }
        self.count(Size::default()).map(|()| None)
    }

    fn count(&mut self, more: Size) -> Result<(), String> {
        self.total.nodes += more.nodes;
        self.total.bytes += more.bytes;
        if self.open.len() + more.depth > MAX_DEPTH {
            return Err(format!("this is nested more than {MAX_DEPTH} levels deep"));
        }
        if self.total.nodes > MAX_NODES || self.total.bytes > MAX_BYTES {
            let mib = MAX_BYTES >> 20;
            return Err(format!("with its aliases, this document has over {MAX_NODES} values or {mib} MiB"));
        }
        Ok(())
    }

    /// Adds a complete value to the list or map around it. Returns it if there is none.
    fn add(&mut self, value: Value, size: Size, anchor: usize) -> Result<Option<Value>, String> {
        if anchor != 0 {
            self.count(size)?;
            self.anchors.insert(anchor, (value.clone(), size));
        }
        let Some(parent) = self.open.last_mut() else { return Ok(Some(value)) };
        parent.size.nodes += size.nodes;
        parent.size.bytes += size.bytes;
        parent.size.depth = parent.size.depth.max(size.depth + 1);
        match (&mut parent.value, parent.key.take()) {
            (Value::Array(items), _) => items.push(value),
            (Value::Object(fields), Some(Key::Name(name))) => _ = fields.insert(name, value),
            (Value::Object(fields), Some(Key::Merge)) => {
                let sources = if let Value::Array(sources) = value { sources } else { vec![value] };
                for source in sources.into_iter().rev() {
                    let Value::Object(source) = source else {
                        return Err("`<<` needs a map, or a list of maps".into());
                    };
                    fields.extend(source);
                }
            }
            _ => {
                parent.key = Some(Key::Name(match value {
                    Value::String(name) => name,
                    Value::Bool(_) | Value::Number(_) => value.to_string(),
                    _ => return Err("a key must be a string; if this is a template, render it first".into()),
                }));
            }
        }
        Ok(None)
    }
}

fn binary(text: &str) -> Result<Value, &'static str> {
    let bytes = BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).map_err(|_| "this is not base64")?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// The value of a scalar without quotes.
fn plain(text: &str) -> Result<Value, &'static str> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ if [".inf", ".Inf", ".INF", ".nan", ".NaN", ".NAN"]
            .contains(&text.trim_start_matches(['+', '-'])) =>
        {
            return Err("JSON has no such number; put it in quotes");
        }
        _ if text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => {
            let digits = text.replace('_', "");
            let float = || digits.parse::<f64>().ok().filter(|number| number.is_finite());
            integer(&digits)
                .or_else(|| Some(with_whole_numbers(float()?.into())))
                .unwrap_or_else(|| text.into())
        }
        _ => text.into(),
    })
}

fn integer(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let (radix, digits) =
        [(16, "0x"), (8, "0o"), (2, "0b"), (8, "0"), (10, "")].into_iter().find_map(|(radix, prefix)| {
            Some((radix, unsigned.strip_prefix(prefix).filter(|rest| !rest.is_empty())?))
        })?;
    let size = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    if text.starts_with('-') { 0i64.checked_sub_unsigned(size).map(Value::from) } else { Some(size.into()) }
}

/// kubectl sends `1.0` as `1`, which an integer field accepts.
fn with_whole_numbers(value: Value) -> Value {
    match value {
        Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
            Some(float) if float.fract() == 0.0 && float.abs() <= MAX_EXACT => (float as i64).into(),
            _ => number.into(),
        },
        Value::Array(items) => items.into_iter().map(with_whole_numbers).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(key, field)| (key, with_whole_numbers(field))).collect()
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_that_would_fill_the_memory_or_the_stack_is_refused() {
        let doubling: String = (0..40).map(|n| format!("a{}: &a{} [*a{n}, *a{n}]\n", n + 1, n + 1)).collect();
        let deepening: String = (0..300).map(|n| format!("a{}: &a{} [*a{n}]\n", n + 1, n + 1)).collect();
        for (text, cause) in [
            (format!("a0: &a0 x\n{doubling}"), "with its aliases"),
            (format!("a0: &a0 x\n{deepening}"), "levels deep"),
            ("a: &a [*a]".into(), "alias"),
        ] {
            let refusal = documents(&text).find_map(Result::err).unwrap();
            assert!(refusal.cause.contains(cause), "{}", refusal.cause);
        }
    }
}
