//! Judges what fails in a run without any fault's doing. A reference with such failures shows only a broken setup.

use std::time::Duration;

use transport::sync::lock;

use super::{Halt, Run, Worker};
use crate::{
    judge::{forbidden, lasting_failures},
    layers::record::{Exchange, clipped},
    oracle::SecretValues,
    report,
};

impl Run<'_> {
    /// Reports the permissions that COMMAND lacks. For a reference run, which passes its worker, also returns why it is
    /// unhealthy otherwise. Call before the journal is closed.
    pub(super) fn judge_health(&self, reference: Option<&Worker<'_>>, halt: Option<&Halt>) -> Option<String> {
        let has_exited = reference.is_some() && matches!(halt, Some(Halt::Incident));
        let starts = self.journal.starts();
        let found = self.journal.log.with_exchanges(|all| forbidden(all, &starts, has_exited));
        self.journal.report(found.into_iter().filter(|finding| !self.is_ignored(&finding.resource)));
        let secrets = reference?.settling.mirror.secrets();
        if self.has_backed_off() {
            let warning = "COMMAND keeps failing to reach its application, which does not run in a sandbox. So statuses are not \
                           compared, and `explore` restarts it where a state is late, which can hide a missing retry";
            self.journal.warn(warning.into());
        }
        if self.has_run_commands_in_sandbox(Duration::ZERO) {
            let warning = "COMMAND runs commands in Pods, which print nothing in a sandbox. Work that waits for their output \
                           is never finished, and a finding may stem from that";
            self.journal.warn(warning.into());
            return self.lasting_failure(&secrets);
        }
        self.lasting_failure(&secrets).or_else(|| self.lasting_error(&secrets))
    }

    /// Whether COMMAND keeps failing for lack of its application, so that its next retry may be far off.
    pub(super) fn has_backed_off(&self) -> bool {
        self.stage.is_only_sandbox()
            && lock(&self.command.errors).has_backed_off(self.has_run_commands_in_sandbox(Duration::ZERO))
    }

    pub(super) fn has_run_commands_in_sandbox(&self, since: Duration) -> bool {
        let is_exec = |exchange: &Exchange| exchange.target.subresource == "exec";
        self.stage.is_only_sandbox() && self.journal.requests_since(since, |all| all.iter().any(is_exec))
    }

    fn lasting_error(&self, secrets: &SecretValues) -> Option<String> {
        let ignored = &self.stage.context.workload.as_ref()?.ignore_errors;
        let (error, count) = lock(&self.command.errors).lasting(ignored)?;
        let error =
            if secrets.are_in_log(&error) { "an error".into() } else { format!("`{}`", clipped(&error)) };
        Some(format!(
            "COMMAND logged {error} {count} times. If it lacks its webhooks, give --operator. If the error is harmless, \
             put some of its words under the workload's `ignoreErrors`"
        ))
    }

    /// Describes a request that keeps failing for another reason, if there is one.
    fn lasting_failure(&self, secrets: &SecretValues) -> Option<String> {
        let failures = self.journal.log.with_exchanges(|all| lasting_failures(all));
        let (last, count) = failures.into_iter().find(|(last, _)| !self.is_ignored(&last.target.resource))?;
        let cause = last
            .cause
            .as_ref()
            .filter(|cause| last.target.resource != "secrets" && !secrets.are_in_log(cause));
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
