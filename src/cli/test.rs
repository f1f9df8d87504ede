//! `shardgate test`: reads the flags, plays each scenario through `rehearsal`, and writes the reports.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;

use super::{
    output, runtime,
    subject::{Subject, create, interruption},
};
use crate::{
    layers::fault::Match,
    rehearsal::{
        self, ObjectName, Outcome, Verdict, report,
        scenario::{Scenario, ScenarioOverrides},
    },
    util::duration,
};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 passed, 1 findings, 2 could not run.\n\n\
    Example:\n  shardgate test --sandbox --workload work.yaml --scenario write-outage --report report.html -- ./my-controller")]
pub(super) struct Args {
    /// A built-in scenario (see `shardgate scenario list`) or a file; may be repeated
    #[arg(long, value_name = "NAME|FILE", required = true)]
    scenario: Vec<PathBuf>,
    #[command(flatten)]
    subject: Subject,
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
    /// Write the findings as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a JUnit report
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write an HTML report with a timeline
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

fn resource(text: &str) -> Result<String, String> {
    let matcher = Match { resources: Some(vec![text.into()]), ..Match::default() };
    matcher.check().map(|()| text.into()).map_err(|invalid| invalid.cause)
}

fn status(text: &str) -> Result<serde_json::Map<String, serde_json::Value>, &'static str> {
    serde_saphyr::from_str(text).map_err(|_| r#"give a JSON object, such as '{"phase": "Ready"}'"#)
}

pub(super) fn run(args: &Args) -> ExitCode {
    let verdict = try_run(args).unwrap_or_else(|error| {
        output::note(format_args!("error: {error:#}"));
        Verdict::CouldNotRun
    });
    ExitCode::from(verdict as u8)
}

fn try_run(args: &Args) -> anyhow::Result<Verdict> {
    // Create the report files first, so that a bad path fails before the run, and so that an earlier run's report is
    // not mistaken for this run's.
    let [json, junit, html] =
        [&args.json, &args.junit, &args.report].map(|path| path.as_deref().map(create).transpose());
    let files = [json?, junit?, html?];
    let program = Path::new(&args.subject.command[0]);
    let mut title = program.file_name().unwrap_or_default().display().to_string();
    let runtime = runtime(Some(2))?;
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
    type Render<'a> = &'a dyn Fn(&[Outcome]) -> String;
    let renderers: [Render<'_>; 3] =
        [&report::json::render, &report::junit::render, &|outcomes| report::html::render(outcomes, &title)];
    for ((mut file, path), render) in
        files.into_iter().zip(renderers).filter_map(|(file, render)| Some((file?, render)))
    {
        file.write_all(render(&outcomes).as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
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
    let scenarios: Vec<_> =
        args.scenario.iter().map(|source| Scenario::load(source, &overrides)).collect::<Result<_, _>>()?;
    let prepared = interrupted.run_until_cancelled(args.subject.prepare(interrupted.clone(), title));
    let (context, console) = prepared.await.context("interrupted")??;
    let outcomes = rehearsal::play_all(&context, &scenarios).await;
    console.warn_of_lost_requests();
    Ok(outcomes)
}
