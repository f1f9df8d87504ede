//! A raw `"`, `<`, `>` or backtick in a request's target.
//!
//! Go accepts them, and `curl '…?labelSelector=cores>4'` sends them, but the `http` crate refuses the request. So the
//! gate percent-encodes them before hyper parses the target. To a shard both spellings mean the same.

use percent_encoding::percent_encode_byte;

/// Each refused character, and one that the `http` crate accepts in a query. It accepts the backtick there too.
const SUBSTITUTES: [(u8, u8); 3] = [(b'"', b'\\'), (b'<', b'^'), (b'>', b'|')];

fn is_refused(byte: &u8) -> bool {
    matches!(byte, b'"' | b'<' | b'>' | b'`')
}

/// `None` if the target needs no change.
pub(super) fn escape(target: &[u8]) -> Option<Vec<u8>> {
    let spell = |byte| match is_refused(byte) {
        true => percent_encode_byte(*byte).as_bytes(),
        false => std::slice::from_ref(byte),
    };
    target.iter().any(is_refused).then(|| target.iter().flat_map(spell).copied().collect())
}

/// Like [`escape`], but the length stays, and [`restore`] finishes the job after parsing. The leading `/` becomes a `?`,
/// which marks the result.
///
/// This is for a target that the client puts into HPACK's table. A longer entry would push others out of the gate's
/// copy of the table early, and the client's next reference to one of those would fail the whole connection.
///
/// It is also `None` if the target already holds a substitute. hyper then refuses that one request.
pub(super) fn substitute(target: &[u8]) -> Option<Vec<u8>> {
    let rest = target.strip_prefix(b"/").filter(|rest| rest.iter().any(is_refused))?;
    let swap = |byte: &u8| SUBSTITUTES.iter().find(|(raw, _)| raw == byte).map_or(*byte, |(_, other)| *other);
    let is_reversible = SUBSTITUTES.iter().all(|(_, other)| !rest.contains(other));
    is_reversible.then(|| std::iter::once(b'?').chain(rest.iter().map(swap)).collect())
}

/// The escaped form of a target that came from [`substitute`]. `None` for any other target.
pub(crate) fn restore(target: &[u8]) -> Option<Vec<u8>> {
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
        let (raw, escaped) = (b"/a`<?b>1&c=\"\"", b"/a%60%3C?b%3E1&c=%22%22");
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
        assert_eq!([substitute(b"/?a|b"), substitute(b"/?a|b>1"), restore(b"/?a|b")], [None, None, None]);
    }
}
