//! `shardgate test`: reads the flags, plays each scenario through `rehearsal`, and writes the reports.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{
    output::{self, Progress},
    runtime,
    serve::stop_signal,
};
use crate::{
    layers::fault::Match,
    rehearsal::{
        self, Cluster, Outcome, RunContext, RunObserver, Verdict, report,
        scenario::{ObjectName, Scenario, ScenarioOverrides},
    },
};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 passed, 1 findings, 2 could not run.\n\n\
    Example:\n  shardgate test --scenario list-outage --report report.html -- ./my-controller")]
pub(super) struct Args {
    /// A built-in scenario (see `shardgate scenario list`) or a file; may be repeated
    #[arg(long, value_name = "NAME|FILE", required = true)]
    scenario: Vec<PathBuf>,
    /// The cluster to test against [default: KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Its context [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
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
    /// Send COMMAND's output to this file [default: standard error]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The client. Its KUBECONFIG leads through the gate
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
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
    let program = Path::new(&args.command[0]);
    let mut subject = program.file_name().unwrap_or_default().display().to_string();
    let runtime = runtime(Some(2))?;
    let played = runtime.block_on(play_all(args, &mut subject));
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
        [&report::json::render, &report::junit::render, &|outcomes| report::html::render(outcomes, &subject)];
    for ((mut file, path), render) in
        files.into_iter().zip(renderers).filter_map(|(file, render)| Some((file?, render)))
    {
        file.write_all(render(&outcomes).as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(Verdict::of_all(&outcomes))
}

fn create(path: &Path) -> anyhow::Result<(File, &Path)> {
    Ok((File::create(path).with_context(|| format!("cannot write {}", path.display()))?, path))
}

async fn play_all(args: &Args, subject: &mut String) -> anyhow::Result<Vec<Outcome>> {
    let interrupted = interruption()?;
    let overrides = ScenarioOverrides {
        resources: args.resource.clone(),
        object: args.object.clone(),
        status: args.status.clone(),
    };
    let scenarios: Vec<_> =
        args.scenario.iter().map(|source| Scenario::load(source, &overrides)).collect::<Result<_, _>>()?;
    let log = args.log.as_deref().map(create).transpose()?.map(|(file, _)| file);
    let found = Cluster::find(args.kubeconfig.clone(), args.context.clone());
    let cluster = interrupted.run_until_cancelled(found).await.context("interrupted")??;
    output::note(format_args!("context {:?}, at {}", cluster.context, cluster.server()));
    *subject = format!("{subject} in context {}, on {:.0}", cluster.context, jiff::Timestamp::now());
    interrupted.run_until_cancelled(cluster.check()).await.context("interrupted")??;

    let observer = Arc::new(Console { progress: Progress::new(), log });
    let context = RunContext { cluster, command: args.command.clone(), observer, interrupted };
    let mut outcomes = Vec::new();
    for scenario in &scenarios {
        if context.interrupted.is_cancelled() {
            outcomes.push(Outcome::unplayed(scenario.name.clone(), &anyhow::anyhow!("interrupted")));
            continue;
        }
        context.observer.say(
            format!("scenario {}: {}", scenario.name, scenario.description).trim_end_matches([':', ' ']),
        );
        outcomes.push(rehearsal::play(&context, scenario).await);
    }
    Ok(outcomes)
}

/// A token that SIGINT, SIGTERM, SIGHUP or SIGQUIT cancels. COMMAND has its own process group, so a terminal's signals
/// reach only this process, which must then stop COMMAND.
fn interruption() -> io::Result<CancellationToken> {
    let (token, stop) = (CancellationToken::new(), stop_signal()?);
    let (mut hang_up, mut quit) = (signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let cancel = token.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = stop => drop(cancel),
            _ = hang_up.recv() => drop(cancel),
            _ = quit.recv() => drop(cancel),
        }
    });
    Ok(token)
}

/// Shows a run's progress on standard error, and sends the programs' output there or to the `--log` file.
struct Console {
    progress: Progress,
    log: Option<File>,
}

impl RunObserver for Console {
    fn say(&self, line: &str) {
        self.progress.above(|| output::note(line));
    }

    fn status(&self, line: String) {
        self.progress.show(line);
    }

    fn output(&self, bytes: &[u8]) {
        // A failure to write the log does not stop the run.
        let _ = match self.log.as_ref() {
            Some(mut log) => log.write_all(bytes),
            None => self.progress.above(|| io::stderr().write_all(bytes)),
        };
    }
}
