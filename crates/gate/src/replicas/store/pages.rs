//! Folds records from the head into the pages, and reads the whole state back.
//!
//! Any replica may fold at any time: a page holds only what the head has already committed, a page's revision only
//! grows, and the head drops a change only after its page has been written.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use kube::api::ObjectMeta;

use super::{
    Objects,
    format::{Folded, Head, PAGES, Page, decode, page_of},
};
use crate::migration::state::State;

const PARALLEL_WRITES: usize = 4;
const MAX_ATTEMPTS: usize = 8;

fn name(objects: &Objects, index: usize) -> String {
    format!("{}.page-{index}", objects.gate)
}

/// Reads the head and the whole state. `None` if the gate has no GateState object at all.
pub(super) async fn load(objects: &Objects) -> anyhow::Result<Option<(ObjectMeta, Head, State)>> {
    let listed = objects.list().await?.into_iter();
    let found: HashMap<_, _> =
        listed.filter_map(|object| Some((object.metadata.name.clone()?, object))).collect();
    if found.is_empty() {
        return Ok(None);
    }
    let object = |name: &str| found.get(name).with_context(|| format!("the GateState {name} is missing"));
    let unusable = |name: &str| format!("cannot use the GateState {name}");
    let stored = object(&objects.gate)?;
    let head: Head = decode(&stored.spec).with_context(|| unusable(&objects.gate))?;
    let mut state = State::default();
    for (index, least) in head.folded.pages.into_iter().enumerate().filter(|(_, least)| *least > 0) {
        let name = name(objects, index);
        let page: Page = decode(&object(&name)?.spec).with_context(|| unusable(&name))?;
        ensure!(
            (least..=head.revision).contains(&page.revision),
            "the GateState {name} is from another time"
        );
        state.migrations.extend(page.records);
    }
    let state = head.applied_to(state);
    Ok(Some((stored.metadata.clone(), head, state)))
}

/// A pending write of the head's changes into the pages.
pub(crate) struct Fold {
    objects: Objects,
    before: Folded,
    state: State,
    changed: BTreeSet<usize>,
}

impl Fold {
    /// `state` must be the state at `head`'s revision.
    pub(super) fn new(objects: &Objects, head: &Head, state: &State) -> Self {
        let changed = head.changes.keys().map(page_of).collect();
        Self { objects: objects.clone(), before: head.folded.clone(), state: state.clone(), changed }
    }

    pub(crate) async fn write(&self) -> anyhow::Result<Folded> {
        let written = stream::iter(self.changed.clone()).map(|index| self.write_page(index));
        let written: Vec<_> = written.buffer_unordered(PARALLEL_WRITES).try_collect().await?;
        let mut folded = Folded { revision: self.state.revision, ..self.before };
        written.into_iter().for_each(|(index, least)| folded.pages[index] = least);
        Ok(folded)
    }

    async fn write_page(&self, index: usize) -> anyhow::Result<(usize, u64)> {
        let name = name(&self.objects, index);
        let page = Page::of(&self.state, index);
        if page.records.is_empty() {
            return Ok((index, 0));
        }
        for _ in 0..MAX_ATTEMPTS {
            let metadata = match self.objects.get(&name).await? {
                Some(stored) if stored.spec["revision"].as_u64() >= Some(page.revision) => {
                    return Ok((index, page.revision));
                }
                Some(stored) => stored.metadata,
                None => self.objects.fresh(&name),
            };
            match self.objects.write(&metadata, &page).await {
                Ok(_) => return Ok((index, page.revision)),
                Err(error) if error.is_conflict() => {}
                Err(error) => return Err(error.into()),
            }
        }
        bail!("the GateState {name} keeps changing")
    }

    /// Deletes the pages that have become empty according to `stored`, the fold that the head now records.
    pub(crate) async fn sweep(&self, stored: &Folded) -> anyhow::Result<()> {
        for index in (0..PAGES).filter(|index| self.before.pages[*index] > 0 && stored.pages[*index] == 0) {
            let page = self.objects.get(&name(&self.objects, index)).await?;
            // A page with a later revision belongs to another fold that is under way.
            if let Some(page) = page.filter(|page| page.spec["revision"].as_u64() <= Some(stored.revision)) {
                self.objects
                    .delete(&page.metadata)
                    .await
                    .or_else(|e| e.is_conflict().then_some(()).ok_or(e))?;
            }
        }
        Ok(())
    }
}
