//! Applies queued commands as one batch, to be stored in one write. Pure: a snapshot and commands in, a snapshot out.

use std::{borrow::Cow, sync::Arc};

use jiff::Timestamp;
use wire::ClusterName;

use super::{
    SizeBudget,
    state::{Action, Command, Migration, Refusal, Snapshot},
};

pub(super) struct CommandBatch {
    /// The resulting snapshot, or `None` if no command changed anything.
    pub(super) after: Option<Snapshot>,
    /// The results of the first commands, in order. Any other commands did not fit, and wait for the next batch.
    pub(super) steps: Vec<Result<CommandResult, Refusal>>,
}

pub(super) struct CommandResult {
    /// The cluster's record after the command or, for `Action::Forget`, the record that was dropped.
    pub(super) record: Arc<Migration>,
    pub(super) is_change: bool,
    /// Whether the command started the record's migration and, in `ended`, whether it ended that migration.
    pub(super) began: bool,
    pub(super) ended: bool,
}

impl CommandBatch {
    /// Applies commands until the size budget is used up. Only a shared store has a budget.
    pub(super) fn decide<'a>(
        before: &Snapshot,
        commands: impl IntoIterator<Item = &'a Command>,
        mut size_budget: Option<Box<dyn SizeBudget>>,
        now: Timestamp,
    ) -> Self {
        let mut draft = Cow::Borrowed(before);
        let mut steps = Vec::new();
        for command in commands {
            steps.push(step(&mut draft, command, size_budget.as_mut(), now));
            if size_budget.as_ref().is_some_and(|budget| budget.is_batch_full()) {
                break;
            }
        }
        Self { after: matches!(draft, Cow::Owned(_)).then(|| draft.into_owned()), steps }
    }

    pub(super) fn changed(&self) -> Vec<ClusterName> {
        self.steps
            .iter()
            .flatten()
            .filter(|step| step.is_change)
            .map(|step| step.record.cluster.clone())
            .collect()
    }
}

fn step(
    draft: &mut Cow<'_, Snapshot>,
    command: &Command,
    size_budget: Option<&mut Box<dyn SizeBudget>>,
    now: Timestamp,
) -> Result<CommandResult, Refusal> {
    let mut record = draft.apply(command, now)?;
    if matches!(command.action, Action::Forget) {
        draft.to_mut().forget(&record.cluster);
        return Ok(CommandResult { record: record.into(), is_change: true, began: false, ended: false });
    }
    if record.revision <= draft.state.revision {
        return Ok(CommandResult { record: record.into(), is_change: false, began: false, ended: false });
    }
    let before = draft.state.migrations.get(&record.cluster).map(Arc::as_ref);
    let began = record.is_other_than(before);
    let ended = !record.phase.is_closed() && (began || before.is_some_and(|before| before.phase.is_closed()));
    if let Some(size_budget) = size_budget {
        record.has_moved = before.is_some_and(Migration::has_changed_shard);
        size_budget.take(before, &record)?;
    }
    let record = Arc::new(record);
    draft.to_mut().put(record.clone()).map_err(|missing| Refusal::Invalid(missing.to_string()))?;
    Ok(CommandResult { record, is_change: true, began, ended })
}
