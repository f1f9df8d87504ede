//! Writes that a fault refused, and that the client never made again: `abandoned-write`.

use std::collections::BTreeMap;

use gate::respond::Decision;
use wire::Verb;

use super::{Finding, Kind, group, unbroken};
use crate::layers::record::Exchange;

/// For each object that still lacks a refused write, the attempts that were refused.
pub(crate) fn refused_writes(exchanges: &[Exchange]) -> Vec<Vec<&Exchange>> {
    let collections = group(unbroken(exchanges), |e| e.is_work().then_some(e.target.collection()));
    collections.into_iter().flat_map(|writes| outstanding(&writes)).collect()
}

/// `writes` are those to one resource in one namespace. Creates with a generated name all have the empty name.
fn outstanding<'a>(writes: &[&'a Exchange]) -> Vec<Vec<&'a Exchange>> {
    let mut refused: BTreeMap<&str, Vec<&Exchange>> = BTreeMap::new();
    let content =
        |e: &Exchange| e.write.as_ref().filter(|_| e.verb == Verb::Create).map(|write| write.fingerprint);
    for &write in writes {
        if must_be_repeated(write) {
            refused.entry(&write.target.name).or_default().push(write);
        } else if has_reached_the_server(write) {
            refused.remove(write.target.name.as_str());
            // A client that makes up random names repeats a create under another.
            let is_repeated = |first: &Exchange| content(first).is_some() && content(first) == content(write);
            refused.retain(|_, attempts| write.verb != Verb::DeleteCollection && !is_repeated(attempts[0]));
        }
    }
    refused.into_values().collect()
}

/// A client may believe an answer that is final, such as "already exists", "not found" or "invalid".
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

/// Even a refusal counts, since the client has tried again, and now knows better.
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
