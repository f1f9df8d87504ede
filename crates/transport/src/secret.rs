//! Bearer tokens, `Authorization` values and hashes.

use std::{fmt::Write, path::Path};

use anyhow::{Context, anyhow, bail};
use aws_lc_rs::{constant_time, digest, hmac, rand};
use http::HeaderValue;

use crate::files;

/// Builds an `Authorization` value, marked as sensitive so that it is not logged.
pub fn authorization(scheme: &str, secret: &str) -> anyhow::Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).map_err(|_| {
        anyhow!("the token has a line break or another control character; put it on one line")
    })?;
    value.set_sensitive(true);
    Ok(value)
}

/// A token. It has no `Debug` or `Display`, so it cannot reach a log by accident.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = files::read_text(path)?;
        let lines = text.lines().map(str::trim).zip(1..);
        // A token may begin with `#`, so `#` marks a comment only before a space, or beside another possible token.
        let mut lines: Vec<_> =
            lines.filter(|(line, _)| !line.is_empty() && !line.starts_with("# ")).collect();
        if lines.len() > 1 {
            lines.retain(|(line, _)| !line.starts_with('#') && *line != "---");
        }
        let (token, number) =
            *lines.first().with_context(|| format!("{} is empty; put a token in it", path.display()))?;
        let odd = lines
            .get(1)
            .map(|(_, number)| *number)
            .or((!token.bytes().all(|b| b.is_ascii_graphic())).then_some(number));
        if let Some(number) = odd {
            bail!(
                "{}:{number}: the file must hold one token, of ASCII characters without spaces",
                path.display()
            );
        }
        Ok(Self(token.into()))
    }

    pub fn read_or_generate(path: &Path) -> anyhow::Result<Self> {
        if !path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
            let mut bytes = [0; 32];
            rand::fill(&mut bytes).map_err(|_| anyhow!("the system has no random numbers for a token"))?;
            files::replace(path, format!("{}\n", hex(&bytes)).as_bytes())?;
        }
        Self::read(path)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Twelve hex digits of an HMAC of `message`. Without this token, nobody can test a guess of the message.
    pub fn short_hash(&self, message: &[u8]) -> String {
        hex(&hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes()), message).as_ref()[..6])
    }

    /// Whether an `Authorization` value carries this token. The comparison takes constant time.
    pub fn is_in(&self, authorization: &HeaderValue) -> bool {
        let Some((scheme, offered)) = authorization.as_bytes().split_at_checked("Bearer ".len()) else {
            return false;
        };
        scheme.eq_ignore_ascii_case(b"Bearer ")
            && constant_time::verify_slices_are_equal(
                &sha256(offered.trim_ascii()),
                &sha256(self.0.as_bytes()),
            )
            .is_ok()
    }
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest::digest(&digest::SHA256, bytes).as_ref());
    hash
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_reads_the_same_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, expected) in [
            ("0123", Some("0123")),
            ("\u{feff} 0123\r\n\r\n", Some("0123")),
            ("# for the gate\n---\n0123\n#old\n", Some("0123")),
            ("#0123\n", Some("#0123")),
            ("# none yet\n", None),
            ("0123 # mine", None),
            ("0123\n4567", None),
        ] {
            std::fs::write(&file, text).unwrap();
            assert_eq!(Token::read(file.path()).ok().as_ref().map(Token::expose), expected, "{text:?}");
        }
    }
}
