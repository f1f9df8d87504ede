//! Gets two runs without faults that agree with each other.

use anyhow::{Context, anyhow};

use crate::{Outcome, RunContext, judge::Kind, oracle::Trace};

/// `run` plays one numbered run, and returns its outcome, its trace unless it ended early, and the caller's own data.
///
/// Whatever differs between the two runs is never compared. So if one did less than the other, as a first run does
/// while something is still being set up, a third run replaces it.
pub(super) async fn learn<T>(
    context: &RunContext,
    is_parallel: bool,
    run: impl AsyncFn(usize) -> anyhow::Result<(Outcome, Option<Trace>, T)>,
) -> anyhow::Result<[(Outcome, Trace, T); 2]> {
    let checked = async |number: usize| {
        context.observer.say(&format!("reference run {number} of {}, without faults", number.max(2)));
        let (outcome, trace, more) = run(number).await?;
        let exit = outcome.findings.iter().find(|finding| finding.kind == Kind::ClientExited);
        let problem = outcome.error.as_deref().or(exit.map(|finding| finding.message.as_str()));
        let trace = trace.filter(|_| problem.is_none());
        let trace =
            trace.with_context(|| format!("in a run without faults, {}", problem.unwrap_or_default()))?;
        anyhow::Ok((outcome, trace, more))
    };
    let (first, second) = if is_parallel {
        let hint = "With --jobs, copies of COMMAND run at once, so it must not need a fixed port";
        tokio::try_join!(checked(1), checked(2)).map_err(|error| anyhow!("{error:#}. {hint}"))?
    } else {
        (checked(1).await?, checked(2).await?)
    };
    if first.1.agrees_with(&second.1) {
        return Ok([first, second]);
    }
    context.observer.say("the two runs did not do the same work");
    let third = checked(3).await?;
    Ok([if first.1.agrees_with(&third.1) { first } else { second }, third])
}
