//! Finds and replaces `:path` in an HTTP/2 header block. This module keeps no HPACK dynamic table, so it must leave
//! each entry in hyper's table at the size that the client expects.

use httlib_huffman::DecoderSpeed;

use super::target;

/// The header block with `:path` escaped. `None` if it needs no change, is malformed, or holds only part of `:path`.
pub(super) fn escape_target(fields: &[u8]) -> Option<Vec<u8>> {
    let mut block = Block(fields);
    let is_indexed = block.seek_target()?;
    let before = &fields[..fields.len() - block.0.len()];
    // A Huffman code has at least five bits, so a shorter string cannot decode to more than `MAX_BYTES`.
    let may_be_too_long = |(_, bytes): &(bool, &[u8])| bytes.len() > target::MAX_BYTES * 5 / 8;
    let raw = decode(block.string().filter(|string| may_be_too_long(string) || may_need_escaping(string))?)?;
    let new = match if is_indexed { target::substitute(&raw) } else { target::escape(&raw) } {
        new if new.as_ref().unwrap_or(&raw).len() > target::MAX_BYTES => target::TOO_LONG.into(),
        new => new?,
    };
    Some([before, &plain_string_prefix(new.len()), &new, block.0].concat())
}

/// Whether the value of `:path` begins in `fields`, and continues in a later frame.
pub(super) fn has_part_of_target(fields: &[u8]) -> bool {
    let mut block = Block(fields);
    block.seek_target().is_some() && block.string().is_none()
}

/// The unread part of an HPACK header block (RFC 7541).
struct Block<'a>(&'a [u8]);

impl<'a> Block<'a> {
    /// Advances to the value of a literal `:path`. Returns whether the field is added to the dynamic table.
    fn seek_target(&mut self) -> Option<bool> {
        loop {
            let (bits, is_literal) = match self.0.first()? {
                0x80.. => (7, false),
                0x40.. => (6, true),
                0x20.. => (5, false),
                _ => (4, true),
            };
            let is_target = match self.integer(bits)? {
                _ if !is_literal => continue,
                0 => decode(self.string()?)? == b":path",
                // The two entries for `:path` in the static table.
                index => index == 4 || index == 5,
            };
            if is_target {
                return Some(bits == 6);
            }
            self.string()?;
        }
    }

    fn integer(&mut self, bits: u32) -> Option<usize> {
        let mask = (1 << bits) - 1;
        let mut value = usize::from(*self.0.split_off_first()?) & mask;
        if value < mask {
            return Some(value);
        }
        for shift in [0, 7, 14] {
            let byte = self.0.split_off_first()?;
            value += usize::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Some(value);
            }
        }
        None
    }

    /// A string literal, and whether it is Huffman-coded.
    fn string(&mut self) -> Option<(bool, &'a [u8])> {
        let is_coded = self.0.first()? & 0x80 != 0;
        let len = self.integer(7)?;
        Some((is_coded, self.0.split_off(..len)?))
    }
}

/// A quick test that avoids Huffman-decoding most targets. The code of each character that needs escaping begins with
/// one of two ten-bit patterns.
fn may_need_escaping(&(is_coded, bytes): &(bool, &[u8])) -> bool {
    let mut window = 0u32;
    !is_coded
        || bytes.iter().any(|&byte| {
            window = window << 8 | u32::from(byte);
            // Both patterns begin with seven ones, and looking for those first makes this four times as fast.
            let two_ones = window & window >> 1;
            let four_ones = two_ones & two_ones >> 2;
            let seven_ones = four_ones & four_ones >> 3;
            (seven_ones >> 3) as u8 != 0
                && (0..8).any(|shift| matches!(window >> shift & 0x3ff, 0x3f9 | 0x3fe))
        })
}

fn decode((is_coded, bytes): (bool, &[u8])) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(2 * bytes.len());
    match is_coded {
        true => httlib_huffman::decode(bytes, &mut text, DecoderSpeed::FourBits).ok()?,
        false => text.extend_from_slice(bytes),
    }
    Some(text)
}

/// Encodes the length of a string literal that is not Huffman-coded: seven bits, then a varint as in protobuf.
pub(super) fn plain_string_prefix(len: usize) -> Vec<u8> {
    let Some(rest) = len.checked_sub(127) else { return vec![len as u8] };
    let mut prefix = vec![127];
    prost::encoding::encode_varint(rest as u64, &mut prefix);
    prefix
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(410), ..ProptestConfig::default() })]

        #[test]
        fn no_raw_character_is_overlooked_at_any_bit(target in "[ -~]{0,9}[\"<>`][ -~]{0,2}") {
            let mut coded = Vec::new();
            httlib_huffman::encode(target.as_bytes(), &mut coded).unwrap();
            prop_assert!(may_need_escaping(&(true, &coded)));
        }
    }
}
