//! The name of an object, as users write it in a flag or a file.

use std::{fmt, str::FromStr};

use serde::Deserialize;

/// `RESOURCE[.GROUP]/[NAMESPACE/]NAME`.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct ObjectName {
    pub(crate) resource: String,
    pub(crate) namespace: Option<String>,
    pub(crate) name: String,
}

impl FromStr for ObjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_segment = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_:".contains(&b))
        };
        let (resource, namespace, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [resource, name] => (resource, None, name),
            [resource, namespace, name] => (resource, Some(namespace), name),
            _ => ("", None, ""),
        };
        match [resource, name].into_iter().chain(namespace).all(is_segment) {
            true => Ok(Self {
                resource: resource.into(),
                namespace: namespace.map(Into::into),
                name: name.into(),
            }),
            false => Err(format!(
                "{text:?} is not RESOURCE[.GROUP]/[NAMESPACE/]NAME, such as widgets.example.com/my-widget"
            )),
        }
    }
}

impl TryFrom<String> for ObjectName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        write!(f, "{}/{namespace}{}", self.resource, self.name)
    }
}
