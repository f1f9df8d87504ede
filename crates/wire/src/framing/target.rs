//! Handles an unescaped `"`, `<`, `>` or backtick in a request's target.
//!
//! Go accepts them, and `curl '…?labelSelector=cores>4'` sends them, but the `http` crate refuses the request. So the
//! gate percent-encodes them before hyper parses the target. To a shard both spellings mean the same.

use percent_encoding::percent_encode_byte;

/// Pairs of a refused character and a stand-in that the `http` crate accepts in a query. The backtick needs none there.
const SUBSTITUTES: [(u8, u8); 3] = [(b'"', b'\\'), (b'<', b'^'), (b'>', b'|')];

/// The longest target that the `http` crate takes.
pub(crate) const MAX_BYTES: usize = u16::MAX as usize - 1;
/// Replaces an overlong target, so that the gate answers 414. Otherwise h2 would reset the stream, and a Go client
/// would redial for ever. Like the target that it replaces, this marker is too large for HPACK's table.
pub static TOO_LONG: [u8; MAX_BYTES] = [b'?'; MAX_BYTES];

fn is_refused(byte: &u8) -> bool {
    matches!(byte, b'"' | b'<' | b'>' | b'`')
}

/// Percent-encodes the refused characters. `None` if the target has none.
pub(super) fn escape(target: &[u8]) -> Option<Vec<u8>> {
    let spell = |byte| match is_refused(byte) {
        true => percent_encode_byte(*byte).as_bytes(),
        false => std::slice::from_ref(byte),
    };
    // Nearly every target is clean, and this finds that out faster than a loop over `is_refused`.
    memchr::memchr3(b'"', b'<', b'>', target).or_else(|| memchr::memchr(b'`', target))?;
    Some(target.iter().flat_map(spell).copied().collect())
}

/// Like [`escape`], but keeps the length: swaps in [`SUBSTITUTES`], which [`restore`] escapes after parsing. The
/// leading `/` becomes a `?`, to mark the target as substituted.
///
/// This is for a target that the client puts into HPACK's table. A longer entry would push others out of the gate's
/// copy of the table early, and the client's next reference to one of those would fail the whole connection.
///
/// A target that already holds a substitute could not be restored. It becomes all question marks, so that the gate
/// answers 400. h2 would reset the stream instead, and it closes a connection on which it has done that too often.
pub(super) fn substitute(target: &[u8]) -> Option<Vec<u8>> {
    // The `http` crate drops a fragment without looking at it.
    let (kept, fragment) = target.split_at(memchr::memchr(b'#', target).unwrap_or(target.len()));
    let rest = kept.strip_prefix(b"/").filter(|rest| rest.iter().any(is_refused))?;
    if SUBSTITUTES.iter().any(|(_, other)| rest.contains(other)) {
        return Some(vec![b'?'; target.len()]);
    }
    let swap = |byte: &u8| SUBSTITUTES.iter().find(|(raw, _)| raw == byte).map_or(*byte, |(_, other)| *other);
    Some([b"?", Vec::from_iter(rest.iter().map(swap)).as_slice(), fragment].concat())
}

/// The escaped form of a target that came from [`substitute`]. `None` for any other target, and for one
/// that cannot be restored.
pub fn restore(target: &[u8]) -> Option<Vec<u8>> {
    let swap = |byte: &u8| SUBSTITUTES.iter().find(|(_, other)| other == byte).map_or(*byte, |(raw, _)| *raw);
    let rest = target.strip_prefix(b"?")?;
    escape(&Vec::from_iter(std::iter::once(b'/').chain(rest.iter().map(swap))))
}

#[cfg(test)]
mod tests {
    use http::uri::PathAndQuery;

    use super::*;

    #[test]
    fn both_ways_give_the_same_target_and_the_http_crate_accepts_each_step() {
        let raw = b"/a`<?b>1&c=\"\"";
        let escaped = b"/a%60%3C?b%3E1&c=%22%22";
        let substituted = substitute(raw).unwrap();
        assert_eq!(substituted.len(), raw.len());
        let parsed = PathAndQuery::try_from(substituted).unwrap();
        assert_eq!(
            [escape(raw), restore(parsed.as_str().as_bytes())],
            [Some(escaped.into()), Some(escaped.into())]
        );
        assert!(PathAndQuery::try_from(escaped.as_slice()).is_ok());
    }

    #[test]
    fn a_substitute_that_the_client_sent_is_never_changed() {
        assert_eq!([substitute(b"/?a|b"), restore(b"/?a|b")], [None, None]);
        assert_eq!([substitute(b"/?|>"), restore(b"????")], [Some(b"????".into()), None]);
    }
}
