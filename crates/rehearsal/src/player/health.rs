//! Judges what the server itself has refused during a run. A reference with such refusals shows only a broken setup.

use super::{Run, Worker};
use crate::{
    judge::{forbidden, lasting_failures},
    oracle::SecretValues,
    report,
};

impl Run<'_> {
    /// Reports the permissions that COMMAND lacks. For a reference run, which passes its worker, also returns why it is
    /// unhealthy otherwise. Call before the journal is closed.
    pub(super) fn judge_health(
        &self,
        reference: Option<&Worker<'_>>,
        has_ended_early: bool,
    ) -> Option<String> {
        let has_failed =
            reference.is_some() && has_ended_early && !self.stage.context.interrupted.is_cancelled();
        let found = self.journal.log.with_exchanges(|all| Vec::from_iter(forbidden(all, has_failed)));
        self.journal.report(found.into_iter().filter(|finding| !self.is_ignored(&finding.resource)));
        self.lasting_failure(&reference?.settling.mirror.secrets())
    }

    /// Describes a request that keeps failing for another reason, if there is one.
    fn lasting_failure(&self, secrets: &SecretValues) -> Option<String> {
        let failures = self.journal.log.with_exchanges(|all| lasting_failures(all));
        let (last, count) = failures.into_iter().find(|(last, _)| !self.is_ignored(&last.target.resource))?;
        let cause =
            last.cause.as_ref().filter(|cause| last.target.resource != "secrets" && !secrets.are_in(cause));
        let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        Some(format!(
            "COMMAND's request to {} failed {count} times, last with {}{cause}",
            report::request(&last),
            last.code()?
        ))
    }

    fn is_ignored(&self, resource: &str) -> bool {
        let mut ignored = self.stage.context.workload.iter().flat_map(|workload| &workload.ignore);
        ignored.any(|ignored| ignored.is_all_of(resource))
    }
}
