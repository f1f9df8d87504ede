//! Remembers which resources the origin has changed during a move, so that the gate can tell which watches lack nothing.

use std::collections::{BTreeMap, BTreeSet};

use api::Handover;
use wire::is_dns_label;

use crate::keys::Place;

pub(super) struct ChangeLog {
    /// The plurals of the origin's resources.
    served: BTreeSet<String>,
    began: u64,
    /// `last` has every change after this revision.
    after: u64,
    last: BTreeMap<String, u64>,
}

impl ChangeLog {
    pub(super) fn after(revision: i64, served: BTreeSet<String>) -> Self {
        let began = revision.unsigned_abs();
        Self { served, began, after: began, last: BTreeMap::new() }
    }

    /// `key` is without the shard's prefix.
    pub(super) fn note(&mut self, key: &[u8], revision: i64) {
        let Some(Place { resource, has_group, namespace, .. }) = Place::of(key) else { return };
        let revision = revision.unsigned_abs();
        let is_known = is_dns_label(resource) && (has_group || self.served.contains(resource));
        // When there is no more room, entries become coarser: first a whole resource, and then all resources.
        let has_room = |scope: &str, most| self.last.len() < most || self.last.contains_key(scope);
        let in_namespace = format!("{resource}/{namespace}");
        let last =
            if is_known && is_dns_label(namespace) && has_room(&in_namespace, Handover::MAX_CHANGES / 2) {
                self.last.entry(in_namespace).or_default()
            } else if is_known && has_room(resource, Handover::MAX_CHANGES) {
                self.last.entry(resource.into()).or_default()
            } else {
                &mut self.after
            };
        *last = revision.max(*last);
    }

    pub(super) fn may_have_changed(&self, resource: &str) -> bool {
        self.after > self.began || self.last.keys().any(|scope| scope.split('/').next() == Some(resource))
    }

    pub(super) fn handover(&self, origin_revision: i64, destination_revision: i64) -> Handover {
        Handover {
            origin_revision: origin_revision.unsigned_abs(),
            destination_revision: destination_revision.unsigned_abs(),
            changes_after: self.after,
            changes: self.last.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_change_is_forgotten_when_the_log_is_full_or_a_key_is_strange() {
        let mut log = ChangeLog::after(10, ["pods".into(), "nodes".into()].into());
        log.note(b"pods/a/web", 11);
        log.note(b"minions/n1", 12);
        log.note(b"masterleases/127.0.0.1", 13);
        let handover = log.handover(13, 99);
        let last = [("pods", "a"), ("pods", "b"), ("nodes", "")]
            .map(|(resource, at)| handover.last_change(resource, at));
        assert_eq!(last, [11, 10, 12]);

        log.note(b"oddlynamed/x", 14);
        assert_eq!(log.handover(14, 99).last_change("secrets", ""), 14);
        for revision in 15..1000 {
            let resource = format!("r{}", revision / 3);
            log.note(format!("example.com/{resource}/n{revision}/x").as_bytes(), revision);
            let handover = log.handover(revision, 9999);
            assert_eq!(handover.last_change(&resource, &format!("n{revision}")), revision.unsigned_abs());
            assert!(handover.changes.len() <= Handover::MAX_CHANGES);
        }
    }
}
