//! Plays the scenarios of one `shardgate test`, side by side where each has a sandbox.

use std::{num::NonZeroUsize, sync::Arc};

use anyhow::anyhow;
use futures_util::{StreamExt, future::LocalBoxFuture, stream};
use tokio::sync::OnceCell;

use super::{Purpose, Unfit, play, reference};
use crate::{
    Outcome, RunContext, RunObserver, jobs,
    judge::Kind,
    layers::record::Exchange,
    oracle::Reference,
    scenario::{Scenario, Step},
};

/// The references of the scenarios that need none of their own.
type Shared = OnceCell<Result<Reference, Unfit>>;

/// `jobs` is the value of `--jobs`.
pub fn play_all<'a>(
    context: &'a RunContext,
    scenarios: &'a [Scenario],
    jobs: Option<NonZeroUsize>,
) -> LocalBoxFuture<'a, Vec<Outcome>> {
    Box::pin(async move {
        if context.workload.as_ref().is_some_and(|workload| workload.steps.len() == 1) {
            context
                .observer
                .say("warning: a workload's last step is played after the faults, and this one has no other");
        }
        let runs_programs = scenarios
            .iter()
            .flat_map(|each| &each.steps)
            .any(|step| matches!(step, Step::Run(_) | Step::Check(_)));
        let jobs = jobs::count(context, jobs, runs_programs).min(scenarios.len());
        let shared = Shared::new();
        // The references come first and alone, so that a copy of COMMAND cannot spoil them.
        if let Some(first) =
            scenarios.iter().find(|each| context.workload.is_some() && !needs_own_reference(each))
        {
            shared.get_or_init(|| learn(context, first)).await;
        }
        let side_by_side = stream::iter(scenarios.iter().enumerate()).map(async |(index, scenario)| {
            let labelled = Labelled(scenario.name.clone(), context.observer.clone());
            let observer = if jobs > 1 { Arc::new(labelled) } else { context.observer.clone() };
            (index, play_one(&RunContext { observer, ..context.clone() }, scenario, &shared).await)
        });
        let mut outcomes: Vec<_> = side_by_side.buffer_unordered(jobs.max(1)).collect().await;
        outcomes.sort_by_key(|(index, _)| *index);
        let may_share_ports = jobs > 1 && context.operator.is_none() && !context.interrupted.is_cancelled();
        for (index, outcome) in outcomes.iter_mut().filter(|_| may_share_ports) {
            let has_no_reference = needs_own_reference(&scenarios[*index]) && outcome.duration.is_zero();
            if !has_no_reference && !outcome.timeline.has_unprovoked_failure() {
                continue;
            }
            context.observer.say(
                "COMMAND ended beside a copy of itself, as if it needed a fixed port; playing that alone",
            );
            *outcome = play_one(context, &scenarios[*index], &shared).await;
        }
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    })
}

async fn play_one(context: &RunContext, scenario: &Scenario, shared: &Shared) -> Outcome {
    let played = async {
        if context.interrupted.is_cancelled() {
            return Err(anyhow!("interrupted").into());
        }
        let own = Shared::new();
        let mut reference = None;
        if context.workload.is_some() {
            let learnt = if needs_own_reference(scenario) { &own } else { shared }
                .get_or_init(|| learn(context, scenario))
                .await;
            reference = Some(learnt.as_ref().map_err(Unfit::clone)?);
        }
        let heading = format!("scenario {}: {}", scenario.name, scenario.description);
        context.observer.say(heading.trim_end_matches([':', ' ']));
        Ok(Box::pin(play(context, scenario, Purpose::Test(reference))).await?.0)
    };
    let mut outcome = played.await.unwrap_or_else(|unfit| match unfit {
        Unfit::Forbidden(outcome) => Outcome { scenario: scenario.name.clone(), ..*outcome },
        Unfit::Exited(error) | Unfit::Error(error) => {
            Outcome::unplayed(scenario.name.clone(), &anyhow!(error))
        }
    });
    if scenario.is_optional && outcome.is_inapplicable && outcome.findings.is_empty() {
        outcome.skipped = outcome.error.take();
    }
    outcome
}

fn needs_own_reference(scenario: &Scenario) -> bool {
    scenario.steps.iter().any(Step::changes_objects) || scenario.allow.contains(&Kind::Forbidden)
}

async fn learn(context: &RunContext, scenario: &Scenario) -> Result<Reference, Unfit> {
    let run = async |number| {
        let (outcome, trace) = Box::pin(play(context, scenario, Purpose::Reference(number))).await?;
        Ok((outcome, trace, ()))
    };
    Ok(reference::learn(context, false, run).await?.map(|(_, trace, ())| trace))
}

/// Puts a scenario's name before its progress.
struct Labelled(String, Arc<dyn RunObserver>);

impl RunObserver for Labelled {
    fn say(&self, line: &str) {
        self.1.say(&format!("[{}] {line}", self.0));
    }

    fn status(&self, line: String) {
        self.1.status(format!("[{}] {line}", self.0));
    }

    fn output(&self, bytes: &[u8]) {
        self.1.output(&[format!("[{}] ", self.0).as_bytes(), bytes].concat());
    }

    fn has_log(&self) -> bool {
        self.1.has_log()
    }

    fn requests(&self, run: &str, exchanges: &[Exchange]) {
        self.1.requests(run, exchanges);
    }
}
