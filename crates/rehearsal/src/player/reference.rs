//! Gets two runs without faults that agree with each other.

use crate::{
    Outcome, RunContext,
    judge::{Finding, Kind},
    oracle::Trace,
};

/// Why there is no reference.
#[derive(Clone)]
pub(crate) enum Unfit {
    /// COMMAND lacks a permission even without faults. The outcome has only those findings.
    Forbidden(Box<Outcome>),
    /// COMMAND has exited with a failure.
    Exited(String),
    Error(String),
}

impl From<anyhow::Error> for Unfit {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(format!("{error:#}"))
    }
}

/// `run` plays one numbered run, and returns its outcome, its trace unless it ended early, and the caller's own data.
///
/// Whatever differs between the two runs is never compared. So if one did less than the other, as a first run does
/// while something is still being set up, a third run replaces it.
pub(super) async fn learn<T>(
    context: &RunContext,
    is_parallel: bool,
    run: impl AsyncFn(usize) -> anyhow::Result<(Outcome, Option<Trace>, T)>,
) -> Result<[(Outcome, Trace, T); 2], Unfit> {
    let checked = async |number: usize| {
        context.observer.say(&format!("reference run {number} of {}, without faults", number.max(2)));
        let (outcome, trace, more) = run(number).await?;
        check(context, outcome, trace, is_parallel).map(|(outcome, trace)| (outcome, trace, more))
    };
    let (first, second) = if is_parallel {
        tokio::try_join!(checked(1), checked(2))?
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

/// Whether a run without faults went well. `result` is `None` if it ended early.
pub(super) fn check<T>(
    context: &RunContext,
    mut outcome: Outcome,
    result: Option<T>,
    is_parallel: bool,
) -> Result<(Outcome, T), Unfit> {
    let is_forbidden = |finding: &Finding| finding.kind == Kind::Forbidden;
    if !outcome.allow.contains(&Kind::Forbidden) && outcome.findings.iter().any(is_forbidden) {
        outcome.findings.retain(is_forbidden);
        outcome.warnings =
            vec!["nothing else was tested, because COMMAND lacks a permission even without faults".into()];
        outcome.warnings.extend(outcome.error.take());
        return Err(Unfit::Forbidden(outcome.into()));
    }
    let exit = outcome.findings.iter().find(|finding| finding.kind == Kind::ClientExited);
    let without_faults = |problem: &str| format!("in a run without faults, {problem}");
    match (result, &outcome.error, exit) {
        (Some(result), None, None) => Ok((outcome, result)),
        (_, None, Some(exit)) => {
            Err(Unfit::Exited(without_faults(&exit.message) + hint(context, is_parallel)))
        }
        (_, error, _) => Err(Unfit::Error(without_faults(error.as_deref().unwrap_or_default()))),
    }
}

/// The usual reasons why a COMMAND that works in a cluster exits here.
fn hint(context: &RunContext, is_parallel: bool) -> &'static str {
    match (&context.operator, is_parallel) {
        (Some(_), _) => "; its output says why",
        (None, true) => ". If it needs a fixed port, or what its Pod would have, give --operator",
        (None, false) => {
            ". If it needs what its Pod would have, such as a namespace or certificates, give --operator"
        }
    }
}
