//! Plays the references while the jobs' sandboxes start, and finds out whether COMMAND can run beside itself.

use super::Options;
use crate::{
    RunContext, jobs,
    player::{Learnt, Unfit, learn_for_plans},
    stage::Spares,
};

/// Returns the references, and the number of jobs.
pub(super) async fn learn<'c>(
    context: &'c RunContext,
    spares: &Spares<'c>,
    options: &Options,
) -> Result<(Learnt, usize), Unfit> {
    let jobs = jobs::count(context, options.jobs);
    let needed = if options.replay.is_empty() { jobs } else { jobs.min(options.replay.len()) };
    let prepare = async {
        spares.prepare(context, needed.saturating_sub(2)).await;
        std::future::pending().await
    };
    let learnt = tokio::select! {
        learnt = learn_for_plans(context, spares, jobs > 1) => learnt,
        never = prepare => never,
    };
    match learnt {
        Err(Unfit::Exited(_)) if jobs > 1 && options.jobs.is_none() && context.operator.is_none() => {
            context.observer.say(
                "COMMAND ended beside a copy of itself, as if it needed a fixed port; going on with one job",
            );
            Ok((learn_for_plans(context, spares, false).await?, 1))
        }
        learnt => Ok((learnt?, jobs)),
    }
}
