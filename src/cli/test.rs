//! `shardgate test`: reads the flags, plays each scenario through `rehearsal`, and writes the reports.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use gate::layers::fault::Match;
use rehearsal::{
    ObjectName, Outcome, Verdict, report,
    scenario::{Scenario, ScenarioOverrides},
};
use wire::duration;

use super::{
    command_flags::{CommandFlags, Setting, interruption},
    output,
    reports::Reports,
    threaded_runtime,
};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 passed, 1 findings, 2 could not run.\n\n\
    Example:\n  shardgate test --sandbox --workload work.yaml --scenario write-outage --report report.html -- ./my-controller")]
pub(super) struct Args {
    /// A built-in scenario (see `shardgate scenario list`), a file, or `all` for each built-in one that applies; may be repeated
    #[arg(long, value_name = "NAME|FILE", required = true)]
    scenario: Vec<PathBuf>,
    #[command(flatten)]
    subject: CommandFlags,
    #[command(flatten)]
    setting: Setting,
    /// How long the client has to recover, in place of each scenario's recoverWithin
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    recover_within: Option<Duration>,
    /// Narrow every match that names no resources to these, such as configmaps,deployments.apps
    #[arg(long, value_delimiter = ',', value_parser = resource)]
    resource: Option<Vec<String>>,
    /// For status-only: the object whose status changes
    #[arg(long, value_name = "RESOURCE/[NAMESPACE/]NAME")]
    object: Option<ObjectName>,
    /// For status-only: what to merge into that status, such as '{"phase": "Ready"}'
    #[arg(long, value_name = "JSON", value_parser = status)]
    status: Option<serde_json::Map<String, serde_json::Value>>,
    #[command(flatten)]
    reports: Reports,
}

fn resource(text: &str) -> Result<String, String> {
    let matcher = Match { resources: Some(vec![text.into()]), ..Match::default() };
    matcher.check().map(|()| text.into()).map_err(|invalid| invalid.cause)
}

fn status(text: &str) -> Result<serde_json::Map<String, serde_json::Value>, &'static str> {
    serde_saphyr::from_str(text).map_err(|_| r#"give a JSON object, such as '{"phase": "Ready"}'"#)
}

pub(super) fn run(args: &Args) -> anyhow::Result<Verdict> {
    let files = args.reports.create()?;
    let mut title = args.subject.program_name();
    let runtime = threaded_runtime(2)?;
    let played = runtime.block_on(play_all(args, &mut title));
    // A credential plugin that hangs must not hold up the exit.
    runtime.shutdown_background();
    let outcomes = match played {
        Ok(outcomes) => {
            // Write the report files even if standard output is closed.
            let _ = output::print(&report::text::render(&outcomes));
            outcomes
        }
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            args.scenario
                .iter()
                .map(|source| Outcome::unplayed(source.display().to_string(), &error))
                .collect()
        }
    };
    files.write(
        true,
        [&|| report::json::render(&outcomes), &|| report::junit::render(&outcomes), &|| {
            report::html::render(&outcomes, &title)
        }],
    )?;
    Ok(Verdict::of_all(&outcomes))
}

async fn play_all(args: &Args, title: &mut String) -> anyhow::Result<Vec<Outcome>> {
    let interrupted = interruption()?;
    let overrides = ScenarioOverrides {
        resources: args.resource.clone(),
        object: args.object.clone(),
        status: args.status.clone(),
        require_within: args.subject.require_within,
        recover_within: args.recover_within,
        has_workload: args.subject.workload.is_some(),
    };
    let mut scenarios = Vec::new();
    for source in &args.scenario {
        match source.to_str() {
            Some("all") => scenarios.extend(Scenario::all(&overrides)?),
            _ => scenarios.push(Scenario::load(source, &overrides)?),
        }
    }
    let prepared =
        interrupted.run_until_cancelled(args.subject.prepare(&args.setting, interrupted.clone(), title));
    let (context, console) = prepared.await.context("interrupted")??;
    let outcomes = rehearsal::play_all(&context, &scenarios, args.subject.jobs).await;
    console.warn_of_lost_requests();
    Ok(outcomes)
}
