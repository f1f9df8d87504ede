//! Decodes a token once for a client that sends it anew with each request.
//!
//! nghttp2, which curl and Node.js use, keeps `Authorization` out of HPACK's table and Huffman-codes it. Decoding
//! 900 bytes is the largest single cost of a small request. So a token that repeats is handed to hyper as plain text.

use std::ops::RangeInclusive;

use aws_lc_rs::constant_time::verify_slices_are_equal;

use super::hpack;

/// Of the coded token. A shorter one is quick to decode, and a longer one is not kept.
const CODED_BYTES: RangeInclusive<usize> = 64..=4096;

/// The last Huffman-coded token of one connection.
#[derive(Default)]
pub(super) struct LastToken {
    coded: Vec<u8>,
    /// The token as a plain string literal. Empty until it has come twice in a row.
    plain: Vec<u8>,
}

impl LastToken {
    /// The same fields with the token in plain text. `None` if they are to stay as they are.
    pub(super) fn make_plain(&mut self, fields: &[u8]) -> Option<Vec<u8>> {
        let (before, coded, after) =
            hpack::split_at_coded_token(fields).filter(|(_, coded, _)| CODED_BYTES.contains(&coded.len()))?;
        // In constant time, because the callers behind a proxy share its connection.
        if verify_slices_are_equal(coded, &self.coded).is_err() {
            coded.clone_into(&mut self.coded);
            self.plain.clear();
            return None;
        }
        if self.plain.is_empty() {
            let text = hpack::decode((true, coded))?;
            self.plain = [hpack::plain_string_prefix(text.len()), text].concat();
        }
        Some([before, &self.plain, after].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An indexed method, a never-indexed `authorization` with this string literal, and an indexed scheme.
    fn fields(literal: &[u8]) -> Vec<u8> {
        [&[0x82, 0x1f, 0x08], literal, &[0x87]].concat()
    }

    fn plain(token: &str) -> Vec<u8> {
        fields(&[&hpack::plain_string_prefix(token.len()), token.as_bytes()].concat())
    }

    fn coded(token: &str) -> Vec<u8> {
        let mut code = Vec::new();
        httlib_huffman::encode(token.as_bytes(), &mut code).unwrap();
        let mut prefix = hpack::plain_string_prefix(code.len());
        prefix[0] |= 0x80;
        fields(&[prefix, code].concat())
    }

    #[test]
    fn a_token_that_repeats_becomes_plain_and_never_takes_the_place_of_another() {
        let (alice, bob, mut last) = ("a".repeat(900), "a".repeat(899) + "c", LastToken::default());
        let sent =
            [&alice, &alice, &alice, &bob, &alice, &bob, &bob].map(|token| last.make_plain(&coded(token)));
        assert_eq!(
            sent,
            [None, Some(plain(&alice)), Some(plain(&alice)), None, None, None, Some(plain(&bob))]
        );
    }

    #[test]
    fn a_token_that_is_short_long_plain_or_cut_off_is_not_kept() {
        let token = "a".repeat(900);
        for fields in [coded("short"), coded(&token.repeat(9)), plain(&token), coded(&token)[..300].into()] {
            let mut last = LastToken::default();
            assert_eq!(
                (last.make_plain(&fields), last.make_plain(&fields), last.coded.len()),
                (None, None, 0)
            );
        }
    }
}
