//! Bearer tokens that the gate itself checks.

use std::{fmt::Write, path::Path};

use anyhow::{Context, anyhow, ensure};
use aws_lc_rs::{constant_time, digest, rand};
use http::HeaderValue;

use crate::files;

/// A token. It has no `Debug` or `Display`, so it cannot reach a log by accident.
#[derive(Clone)]
pub(crate) struct Token(String);

impl Token {
    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        let token = files::read_text(path)?.trim().to_owned();
        ensure!(!token.is_empty(), "{} is empty; put a token in it", path.display());
        ensure!(
            token.bytes().all(|byte| byte.is_ascii_graphic()),
            "{} must hold one token, of ASCII characters without spaces, and nothing else",
            path.display()
        );
        Ok(Self(token))
    }

    pub(crate) fn read_or_generate(path: &Path) -> anyhow::Result<Self> {
        if !path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
            let mut bytes = [0; 32];
            rand::fill(&mut bytes).map_err(|_| anyhow!("the system has no random numbers for a token"))?;
            files::replace(path, format!("{}\n", hex(&bytes)).as_bytes())?;
        }
        Self::read(path)
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }

    /// Whether an `Authorization` value carries this token. The time taken tells nothing about it.
    pub(crate) fn is_in(&self, authorization: &HeaderValue) -> bool {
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

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest::digest(&digest::SHA256, bytes).as_ref());
    hash
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
