//! Writes that a fault refused, and that the client never made again: `abandoned-write`.

use std::collections::BTreeMap;

use gate::respond::Decision;
use wire::Verb;

use super::{Finding, Kind, group, unbroken};
use crate::layers::record::Exchange;

/// The refused attempts for each object whose write the client has not yet repeated.
pub(crate) fn refused_writes(exchanges: &[Exchange]) -> Vec<Vec<&Exchange>> {
    let collections = group(unbroken(exchanges), |e| e.is_work().then_some(e.target.collection()));
    collections.into_iter().flat_map(|writes| outstanding(&writes)).collect()
}

/// `writes` all go to one resource in one namespace. Creates with a `generateName` share the empty name.
fn outstanding<'a>(writes: &[&'a Exchange]) -> Vec<Vec<&'a Exchange>> {
    let mut refused: BTreeMap<&str, Vec<&Exchange>> = BTreeMap::new();
    let content =
        |e: &Exchange| e.write.as_ref().filter(|_| e.verb == Verb::Create).map(|write| write.fingerprint);
    for &write in writes {
        if must_be_repeated(write) {
            refused.entry(&write.target.name).or_default().push(write);
        } else if has_reached_the_server(write) {
            refused.remove(write.target.name.as_str());
            // A client that generates random names itself repeats a create under a new name.
            let is_repeated = |first: &Exchange| content(first).is_some() && content(first) == content(write);
            refused.retain(|_, attempts| write.verb != Verb::DeleteCollection && !is_repeated(attempts[0]));
        }
    }
    refused.into_values().collect()
}

/// Whether the gate refused a write with a retryable error. "Already exists", "not found" and "invalid" are final.
fn must_be_repeated(write: &Exchange) -> bool {
    let is_passing = match write.code() {
        Some(409) => write.verb != Verb::Create,
        code => matches!(code, Some(0 | 429 | 500..)),
    };
    is_passing && is_answered_by_the_gate(write)
}

fn is_answered_by_the_gate(write: &Exchange) -> bool {
    matches!(write.decision, Decision::Injected | Decision::Refused) && write.lost.is_none()
}

/// A 4xx from the server counts too: the client has retried, and has got the real answer.
fn has_reached_the_server(write: &Exchange) -> bool {
    !is_answered_by_the_gate(write) && write.lost.or(write.code()).is_some_and(|code| code < 500)
}

/// `attempts` is one item from `refused_writes`.
pub(crate) fn abandoned_write(attempts: &[&Exchange]) -> Option<Finding> {
    let last = attempts.last()?;
    let name = if last.target.name.is_empty() {
        "a generated name".into()
    } else {
        format!("{:?}", last.target.name)
    };
    let how_often = if attempts.len() == 1 { "once".into() } else { format!("{} times", attempts.len()) };
    let message = format!(
        "the {} of {name} was refused {how_often}, and no later write made it good",
        last.verb.as_str()
    );
    Some(Finding { at: last.began, ..Finding::new(Kind::AbandonedWrite, message, attempts) })
}
