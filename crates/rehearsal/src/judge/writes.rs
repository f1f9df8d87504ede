//! Unsafe retries of writes: `duplicate-create` and `blind-write`.

use std::collections::HashMap;

use wire::Verb;

use super::{Finding, Kind};
use crate::layers::record::{End, Exchange, Write};

/// The number of random characters that the API server appends to a `generateName`.
const RANDOM_SUFFIX_LEN: usize = 5;

fn real_write(exchange: &Exchange) -> Option<&Write> {
    exchange.write.as_ref().filter(|write| !write.is_dry_run)
}

/// `collection` is the requests for one resource in one namespace.
pub(super) fn duplicate_create(collection: &[&Exchange]) -> Option<Finding> {
    // Creates that committed without the client learning of it, by fingerprint.
    let mut unknown: HashMap<u64, &Exchange> = HashMap::new();
    let mut duplicates: Vec<[&Exchange; 2]> = Vec::new();
    for &exchange in collection {
        let name = &exchange.target.name;
        let is_about = |lost: &Exchange| !name.is_empty() && lost.target.name == *name;
        let is_after = |lost: &Exchange| lost.answer.is_some_and(|(at, _)| at <= exchange.began);
        // After a list, the client knows what exists, so a further create may be deliberate.
        let is_look = exchange.verb == Verb::List && exchange.is_served();
        unknown.retain(|_, lost| !(is_about(lost) || (is_look && is_after(lost))));
        // If the client creates the same name again, the name was not random.
        duplicates.retain(|[lost, _]| exchange.verb != Verb::Create || !is_about(lost));
        if exchange.verb == Verb::Delete && exchange.is_served() {
            // The client may have deleted the duplicate.
            duplicates.pop();
        }
        let is_create = exchange.verb == Verb::Create && exchange.target.subresource.is_empty();
        let has_committed = exchange.lost.or(exchange.code()) == Some(201);
        let Some(write) = real_write(exchange).filter(|_| is_create && has_committed) else { continue };
        if let Some(lost) = unknown.get(&write.fingerprint).filter(|lost| is_after(lost))
            && (write.generates_name || are_random_variants(&lost.target.name, name))
        {
            duplicates.push([*lost, exchange]);
        }
        if exchange.lost.is_some() || exchange.ended_as(End::Broken) {
            unknown.insert(write.fingerprint, exchange);
        }
    }
    let message = "a create committed, its answer was lost, and the same create then made a second object";
    Some(Finding::new(Kind::DuplicateCreate, message.into(), duplicates.first()?))
}

/// Whether two names differ by a random part or a Unix time, like `job-x7k2p` and `job-9qwz4`. Counters (`item-00001`
/// and `item-00002`) and words do not count.
fn are_random_variants(first: &str, second: &str) -> bool {
    let differing = first.bytes().zip(second.bytes()).filter(|(a, b)| a != b).count();
    let suffixes = [first, second].map(|name| name.rsplit('-').next().unwrap_or(name));
    let is_word =
        |end: &&str| end.bytes().all(|b| b.is_ascii_lowercase()) && end.contains(['a', 'e', 'i', 'o', 'u']);
    let is_time = |end: &&str| end.parse::<u64>().is_ok_and(|number| number > 1_000_000_000);
    let is_random = first.len() >= RANDOM_SUFFIX_LEN && differing >= 3 && !suffixes.iter().all(is_word);
    first.len() == second.len() && (is_random || (differing > 0 && suffixes.iter().all(is_time)))
}

/// `object` is the creates, updates and patches of one object. Writes with an id below `since` are used only to learn
/// which kinds of write the client usually makes.
pub(super) fn blind_write(object: &[&Exchange], since: u64) -> Option<Finding> {
    let writes: Vec<_> =
        object.iter().filter_map(|&e| Some((e, real_write(e).filter(|_| e.verb != Verb::Create)?))).collect();
    let write_kind = |(exchange, write): &(&Exchange, &Write)| {
        (exchange.verb, exchange.target.subresource.clone(), write.has_precondition, write.is_forced)
    };
    writes
        .iter()
        .enumerate()
        .filter(|(_, (exchange, _))| exchange.id >= since && exchange.code() == Some(409))
        .find_map(|(at, refused)| {
            let is_retry = |(later, _): &&(&Exchange, &Write)| {
                later.target.subresource == refused.0.target.subresource
                    && refused.0.answer.is_some_and(|(at, _)| at <= later.began)
            };
            let retry = writes[at + 1..].iter().find(is_retry)?;
            let how = match (refused.1, retry.1) {
                (Write { is_forced: false, .. }, Write { is_forced: true, .. }) => "with force",
                (Write { has_precondition: Some(true), .. }, Write { has_precondition: Some(false), .. }) => {
                    "without a resourceVersion"
                }
                _ => return None,
            };
            // A kind of write that the client also made before the conflict is not a reaction to it.
            let was_used_before = writes[..at].iter().any(|earlier| write_kind(earlier) == write_kind(retry));
            let message =
                format!("after a conflict on {:?}, the next write came {how}", refused.0.target.name);
            (!was_used_before).then(|| Finding::new(Kind::BlindWrite, message, &[refused.0, retry.0]))
        })
}
