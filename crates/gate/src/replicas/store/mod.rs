//! The state that replicas share, as custom resources on a Kubernetes API server.
//!
//! `format` splits the state into a head object with the recent changes and page objects with the rest. `pages` *folds*
//! changes from the head into the pages.

mod format;
mod objects;
mod pages;

use anyhow::{Context, anyhow, bail, ensure};
pub(super) use format::PageSizes;
use format::{Folded, Head, decode, descends};
use kube::api::ObjectMeta;
pub(crate) use objects::Objects;
pub(super) use objects::{Object, install_definitions};
use pages::Fold;
use wire::ClusterName;

use super::roster::{Member, Registration};
use crate::migration::{
    state::{ReachFile, State},
    store::SaveError,
};

/// A head with more changes than this is worth folding.
const TIDY_CHANGES: usize = 64;
const REACH_ANNOTATION: &str = "shardgate.io/reach";
const RUNBOOK: &str = "see \"A lost or restored store\" in docs/reference/replicas.md";

pub(crate) struct SharedStore {
    objects: Objects,
    /// The head as it was last read or written.
    head: Head,
    metadata: ObjectMeta,
    /// The last fold that this replica wrote to the pages. The next save records it in the head.
    folded: Folded,
    /// The store was rolled back or replaced, so its revisions no longer continue the history that this replica knows.
    has_diverged: bool,
}

impl SharedStore {
    /// Creates an empty state if there is none. Fails if any of the `others` serves a newer or different state.
    pub(crate) async fn prepare(objects: &Objects, others: &[Member]) -> anyhow::Result<()> {
        let found = pages::load(objects).await?.map(|(metadata, head, _)| (metadata.uid, head.revision));
        let (uid, revision) = found.clone().unwrap_or_default();
        let knows_better = |member: &&Member| {
            let Registration { serving, state_uid, .. } = &member.registration;
            *serving > revision || (*serving > 0 && *state_uid != uid)
        };
        if let Some(member) = others.iter().find(knows_better) {
            bail!(
                "the GateState {} is missing, older than or not the same as the one that replica \"{}\" serves, so \
                 the gate might open a closed cluster or use an old route; {RUNBOOK}",
                objects.gate,
                member.name
            );
        }
        if found.is_none() {
            match objects.write(&objects.fresh(&objects.gate), Head::default()).await {
                Err(error) if error.code != Some(409) => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) async fn open(objects: Objects) -> anyhow::Result<(Self, State)> {
        let loaded = pages::load(&objects).await?;
        let (metadata, head, state) = loaded.with_context(|| missing(&objects))?;
        Ok((Self { objects, head, metadata, folded: Folded::default(), has_diverged: false }, state))
    }

    pub(crate) fn uid(&self) -> Option<String> {
        self.metadata.uid.clone()
    }

    pub(crate) fn reach_file(&self) -> anyhow::Result<Option<ReachFile>> {
        let text =
            self.metadata.annotations.as_ref().and_then(|annotations| annotations.get(REACH_ANNOTATION));
        text.map(|text| ReachFile::decode(text)).transpose().with_context(|| {
            format!("cannot use the annotation {REACH_ANNOTATION} of the GateState {}", self.objects.gate)
        })
    }

    pub(crate) async fn save(
        &mut self,
        before: &State,
        after: &State,
        changed: &[ClusterName],
    ) -> Result<(), SaveError> {
        if self.has_diverged || self.head.revision != before.revision {
            return Err(SaveError::Outdated);
        }
        let mut head = self.head.clone().trimmed(&self.folded);
        if head.is_full() {
            self.folded = Fold::new(&self.objects, &head, before).write().await.map_err(SaveError::Failed)?;
            head = head.trimmed(&self.folded);
        }
        let head = head.with(after, changed);
        match self.objects.write(&self.metadata, &head).await {
            Ok(metadata) => {
                self.head = head;
                self.metadata = metadata;
                Ok(())
            }
            Err(error) if error.is_conflict() => Err(SaveError::Outdated),
            Err(error) if error.is_refusal() => Err(SaveError::Failed(error.into())),
            Err(error) => Err(SaveError::Unconfirmed(error.into())),
        }
    }

    pub(crate) async fn refresh(&mut self, known: &State) -> anyhow::Result<Option<State>> {
        let stored = self.objects.get(&self.objects.gate).await?.with_context(|| missing(&self.objects))?;
        let head = self.read(&stored)?;
        self.has_diverged |= head.revision < self.head.revision;
        self.take(head, stored.metadata);
        self.catch_up(known).await
    }

    /// Like `refresh`, but with the head from a watch event, which may be older than the head already known.
    pub(crate) async fn absorb(&mut self, known: &State, seen: Object) -> anyhow::Result<Option<State>> {
        let head = self.read(&seen)?;
        if head.position() > self.head.position() {
            self.take(head, seen.metadata);
        }
        self.catch_up(known).await
    }

    fn take(&mut self, head: Head, metadata: ObjectMeta) {
        self.has_diverged |= metadata.uid != self.metadata.uid;
        self.head = head;
        self.metadata = metadata;
    }

    fn read(&self, object: &Object) -> anyhow::Result<Head> {
        decode(&object.spec).with_context(|| format!("cannot use the GateState {}", self.objects.gate))
    }

    async fn catch_up(&mut self, known: &State) -> anyhow::Result<Option<State>> {
        let mut next = None;
        if known.revision < self.head.folded.revision && !self.has_diverged {
            let loaded = pages::load(&self.objects).await?;
            let (metadata, head, state) = loaded.with_context(|| missing(&self.objects))?;
            self.has_diverged |= head.revision < self.head.revision || !descends(&state, known);
            self.take(head, metadata);
            next = Some(state);
        } else if known.revision < self.head.revision {
            self.has_diverged |= !self.head.descends_from(known);
            next = Some(self.head.applied_to(known.clone()));
        }
        ensure!(
            !self.has_diverged,
            "the GateState {} has gone back or been replaced since revision {}, which this replica goes on serving; \
             {RUNBOOK}",
            self.objects.gate,
            known.revision
        );
        Ok(next)
    }

    /// The fold that is due, if any. A `Fold` does not borrow this store, so writing it blocks no change.
    pub(crate) fn due_fold(&self, known: &State) -> Option<Fold> {
        let changes = &self.head.changes;
        let is_due = changes.len() > TIDY_CHANGES || changes.values().any(|change| change.record.is_none());
        let is_current = known.revision == self.head.revision && !self.has_diverged;
        (is_due && is_current).then(|| Fold::new(&self.objects, &self.head, known))
    }

    /// Records a written fold in the head or, after a conflict, with the next change. Returns the head's current fold.
    pub(crate) async fn end_fold(&mut self, known: &State, folded: Folded) -> anyhow::Result<Folded> {
        self.folded = folded;
        match self.save(known, known, &[]).await {
            Ok(()) | Err(SaveError::Outdated) => Ok(self.head.folded.clone()),
            Err(SaveError::Failed(error) | SaveError::Unconfirmed(error)) => Err(error),
        }
    }
}

fn missing(objects: &Objects) -> anyhow::Error {
    anyhow!("the GateState {} is missing; {RUNBOOK}", objects.gate)
}
