//! `shardgate explore`: reads the flags, runs the exploration, and writes the reports.

use std::{path::PathBuf, sync::Arc, thread::available_parallelism, time::Duration};

use anyhow::Context;
use rehearsal::{
    Plan, PlanKind, Samples, Verdict,
    explore::{Exploration, Options, explore},
    report::exploration as report,
};
use wire::duration;

use super::{
    command_flags::{CommandFlags, Setting, interruption},
    output,
    reports::{ReportFiles, Reports},
    threaded_runtime,
};

#[derive(clap::Args)]
#[command(
    mut_arg("workload", |workload| workload.required_unless_present("sample")),
    mut_arg("log", |log| log.help("Send COMMAND's output to this file [default: standard error, in reference runs and replays only]")),
    mut_arg("require_within", |time| time.help("How long COMMAND may take to lead and watch [default: 60s]")),
    after_help = "Exit status: 0 passed, 1 findings, 2 could not run.\n\n\
    Example:\n  shardgate explore --operator config/default --sample config/samples --report report.html -- ./bin/manager"
)]
pub(super) struct Args {
    #[command(flatten)]
    subject: CommandFlags,
    /// Make workloads from the objects in this file, folder or kustomization; may be repeated
    #[arg(long, value_name = "PATH", conflicts_with = "replay")]
    sample: Vec<PathBuf>,
    /// Save those workloads for editing. With --budget 0s, nothing is explored
    #[arg(long, value_name = "FOLDER", requires = "sample")]
    write_workloads: Option<PathBuf>,
    /// The kinds of plan to run [default: all, but path only with --sample]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    kinds: Vec<PlanKind>,
    /// Start no plan after this time. Those under way are finished, and what they find is confirmed
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration::parse)]
    budget: Duration,
    /// Run only this share of the plans, such as 2/8 on the second of eight machines
    #[arg(long, value_name = "I/N", default_value = "1/1", value_parser = part)]
    part: (u64, u64),
    /// Shuffles the plans that are equally promising
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How long the state may take to become the reference's
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = duration::parse)]
    recover_within: Duration,
    /// Run only this plan, as a regression test; may be repeated
    #[arg(long, value_name = "PLAN", conflicts_with_all = ["kinds", "part"])]
    replay: Vec<PathBuf>,
    /// The folder for the plans of findings
    #[arg(long, value_name = "FOLDER", default_value = "shardgate-plans")]
    plans: PathBuf,
    #[command(flatten)]
    reports: Reports,
    /// Put COMMAND's output around each finding's moment in the HTML report
    #[arg(long, requires = "report")]
    report_log: bool,
    /// Accepted for those who come from `shardgate test`.
    #[arg(long = "sandbox", hide = true)]
    _sandbox: bool,
}

fn part(text: &str) -> Result<(u64, u64), &'static str> {
    let numbers =
        text.split_once('/').and_then(|(part, parts)| Some((part.parse().ok()?, parts.parse().ok()?)));
    numbers
        .filter(|(part, parts)| (1..=*parts).contains(part))
        .ok_or("give a part and the number of parts, from 1/8 to 8/8 for eight")
}

pub(super) fn run(args: &Args) -> anyhow::Result<Verdict> {
    let files = args.reports.create()?;
    let mut title = args.subject.program_name();
    let runtime = threaded_runtime(available_parallelism()?.get() + 1)?;
    let found = match runtime.block_on(try_explore(args, &mut title, &files)) {
        Ok(found) => {
            // Write the report files even if standard output is closed.
            let _ = output::print(&report::text(&found));
            found
        }
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            Exploration::unstarted(&error)
        }
    };
    write(&files, true, &found, &title)?;
    Ok(found.verdict())
}

fn write(files: &ReportFiles<'_>, is_final: bool, found: &Exploration, title: &str) -> anyhow::Result<()> {
    files.write(is_final, [&|| report::json(found), &|| report::junit(found), &|| report::html(found, title)])
}

async fn try_explore(
    args: &Args,
    title: &mut String,
    files: &ReportFiles<'_>,
) -> anyhow::Result<Exploration> {
    let interrupted = interruption()?;
    let setting = Setting::sandbox(!args.sample.is_empty());
    let prepared =
        interrupted.run_until_cancelled(args.subject.prepare(&setting, interrupted.clone(), title));
    let (mut context, console) = prepared.await.context("interrupted")??;
    context.keeps_output = args.report_log;
    let mut samples = None;
    if !args.sample.is_empty() {
        let samples = samples.insert(Samples::load(&args.sample, context.operator.as_deref())?);
        context.workload = Some(samples.added_to(context.workload.take().map(Arc::unwrap_or_clone)).into());
    }
    let is_asked = |kind: &PlanKind| match &args.kinds[..] {
        [] => *kind != PlanKind::Path || samples.is_some() || !args.replay.is_empty(),
        kinds => kinds.contains(kind),
    };
    let patience = ["--recover-within".into(), duration::format(args.recover_within)];
    let workload = context.workload.as_deref().context("there is no workload")?;
    let replay = args.replay.iter().map(|file| Ok((Plan::load(file, workload)?, file.clone())));
    let options = Options {
        kinds: PlanKind::ALL.into_iter().filter(is_asked).collect(),
        samples,
        workloads_dir: args.write_workloads.clone(),
        workload_file: args.subject.workload.clone(),
        budget: args.budget,
        jobs: args.subject.jobs,
        part: args.part,
        seed: args.seed,
        recover_within: args.recover_within,
        plans_dir: args.plans.clone(),
        replay: replay.collect::<anyhow::Result<_>>()?,
        words: patience.into_iter().chain(args.subject.words()).collect(),
    };
    // An error here is left to the final write, which meets it again.
    let on_finding = |found: &Exploration| _ = write(files, false, found, title);
    let found = explore(&context, &options, &on_finding).await;
    console.warn_of_lost_requests();
    Ok(found)
}
