//! Stages that wait for their next run. Each is put back to its state after `setup` before it is used again.

use std::cell::{Cell, RefCell};

use super::Stage;
use crate::RunContext;

/// How many different first resourceVersions the stages get.
const OFFSETS: usize = 8;

pub(crate) struct Spares<'a> {
    stages: RefCell<Vec<Stage<'a>>>,
    /// False if `setup` must be played for each run, or a sandbox has turned out not to allow a snapshot.
    can_rewind: Cell<bool>,
    /// How many stages have been set up.
    count: Cell<usize>,
}

impl<'a> Spares<'a> {
    pub(crate) fn new(can_rewind: bool) -> Self {
        Self { stages: RefCell::default(), can_rewind: can_rewind.into(), count: 0.into() }
    }

    /// A new stage, which can be kept after its run. Any two may serve as references, so their versions are set apart.
    async fn set_up(&self, context: &'a RunContext) -> anyhow::Result<Stage<'a>> {
        let number = self.count.replace(self.count.get() + 1) % OFFSETS + 1;
        let mut stage = Box::pin(Stage::set_up(context, Some(number))).await?;
        if self.can_rewind.get() && stage.remember().await.is_err() {
            self.can_rewind.set(false);
        }
        Ok(stage)
    }

    /// A spare stage if there is one, and else a new one.
    pub(crate) async fn take(&self, context: &'a RunContext) -> anyhow::Result<Stage<'a>> {
        let spare = self.stages.borrow_mut().pop();
        if let Some(mut stage) = spare
            && stage.rewind().await.is_ok()
        {
            stage.context = context;
            return Ok(stage);
        }
        self.set_up(context).await
    }

    pub(crate) fn keep(&self, stage: Stage<'a>) {
        self.stages.borrow_mut().extend(self.can_rewind.get().then_some(stage));
    }

    /// Sets up `count` stages, one after the other. A failure is left for a run to meet.
    pub(crate) async fn prepare(&self, context: &'a RunContext, count: usize) {
        for _ in (0..count).take_while(|_| self.can_rewind.get()) {
            let Ok(stage) = self.set_up(context).await else { return };
            self.keep(stage);
        }
    }
}
