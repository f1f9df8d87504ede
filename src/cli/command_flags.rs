//! The flags that say what is tested and where: COMMAND, its clusters and its workload.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Write},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, ensure};
use rehearsal::{
    Cluster, FIRST_CLUSTER, FirstCluster, Needs, Operator, Programs, RunContext, RunObserver, Workload,
    layers::record::Exchange, report,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use wire::{ClusterName, duration};

use super::{
    output::{self, Progress},
    sandbox::Without,
    serve::stop_signal,
};

const DEFAULT_START_WITHIN: Duration = Duration::from_secs(60);
/// Each job has a sandbox of its own, which takes several hundred MiB.
const MAX_JOBS: usize = 64;

#[derive(clap::Args)]
pub(super) struct CommandFlags {
    /// What the client is given to do. Its outcome is compared with that of two runs without faults
    #[arg(long, value_name = "FILE")]
    pub(super) workload: Option<PathBuf>,
    /// The operator's manifests: a file, a folder, a kustomization or a chart. A sandbox installs them, and COMMAND
    /// stands in for the Pod of their Deployment
    #[arg(long, value_name = "PATH")]
    operator: Option<PathBuf>,
    /// That Deployment, if there are several
    #[arg(long, value_name = "NAME", requires = "operator")]
    deployment: Option<String>,
    #[command(flatten)]
    without: Without,
    /// How long to wait for the client to start and to meet a fault [default: 60s, or as a scenario file says]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub(super) require_within: Option<Duration>,
    /// How many runs go on at once, each with its own sandbox and COMMAND [default: as many as the machine bears]
    #[arg(long, value_name = "N", value_parser = jobs)]
    pub(super) jobs: Option<NonZeroUsize>,
    /// Write every request as a line of JSON
    #[arg(long, value_name = "FILE")]
    requests: Option<PathBuf>,
    /// Send COMMAND's output to this file [default: standard error]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The client. Its KUBECONFIG leads through the gate, and so does {kubeconfig} in its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// The flags that `explore` lacks, because it always runs one long-lived COMMAND in a sandbox.
#[derive(clap::Args, Default)]
pub(super) struct Setting {
    /// Start a new cluster for each run, from KUBEBUILDER_ASSETS or PATH
    #[arg(long, conflicts_with_all = ["kubeconfig", "context"])]
    sandbox: bool,
    /// The cluster to test against [default: KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE", conflicts_with = "operator")]
    kubeconfig: Option<PathBuf>,
    /// Its context [default: the current one]
    #[arg(long, value_name = "NAME", conflicts_with = "operator")]
    context: Option<String>,
    /// A further cluster, which COMMAND reaches through {kubeconfig:NAME}; may be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = named_kubeconfig)]
    cluster: Vec<(ClusterName, PathBuf)>,
    /// COMMAND is meant to end; start it anew for each phase of a scenario
    #[arg(long)]
    once: bool,
    /// Whether `--sample` gives the steps, so that a workload needs none.
    #[arg(skip)]
    has_samples: bool,
}

impl Setting {
    pub(super) fn sandbox(has_samples: bool) -> Self {
        Self { sandbox: true, has_samples, ..Self::default() }
    }
}

fn jobs(text: &str) -> Result<NonZeroUsize, String> {
    let jobs = text.parse().ok().filter(|jobs: &NonZeroUsize| jobs.get() <= MAX_JOBS);
    jobs.ok_or_else(|| format!("give a number from 1 to {MAX_JOBS}"))
}

fn named_kubeconfig(text: &str) -> Result<(ClusterName, PathBuf), String> {
    let (name, file) =
        text.split_once('=').ok_or("give a name and a kubeconfig, such as kcp=admin.kubeconfig")?;
    Ok((name.parse().map_err(|error| format!("{error}"))?, file.into()))
}

impl CommandFlags {
    pub(super) fn program_name(&self) -> String {
        Path::new(&self.command[0]).file_name().unwrap_or_default().display().to_string()
    }

    /// Reads the files and checks the clusters. Appends the place and time of the test to `title`, the program's name.
    pub(super) async fn prepare(
        &self,
        setting: &Setting,
        interrupted: CancellationToken,
        title: &mut String,
    ) -> anyhow::Result<(RunContext, Arc<Console>)> {
        let names = self.cluster_names(setting)?;
        let is_sandbox = setting.sandbox || self.operator.is_some();
        ensure!(is_sandbox || self.without.is_empty(), "--without needs --sandbox");
        let needs = Needs { reset: !is_sandbox, steps: !setting.has_samples };
        let workload = self.workload.as_ref().map(|file| Workload::load(file, &names, needs)).transpose()?;
        let [log, requests] = [&self.log, &self.requests].map(|path| path.as_deref().map(create).transpose());
        let [log, requests] = [log?, requests?].map(|created| created.map(|(file, _)| file));
        let mut operator = None;
        let (first, place) = if is_sandbox {
            let programs = self.without.find_programs().await?;
            operator = self.load_operator(&programs)?;
            (FirstCluster::Sandbox(programs), "a sandbox".into())
        } else {
            let cluster = Cluster::find(setting.kubeconfig.clone(), setting.context.clone()).await?;
            output::note(format_args!("context {:?}, at {}", cluster.context, cluster.server()));
            let place = format!("context {}", cluster.context);
            (FirstCluster::Existing(cluster.into()), place)
        };
        *title = format!("{title} in {place}, on {:.0}", jiff::Timestamp::now());
        if let FirstCluster::Existing(cluster) = &first {
            cluster.check().await?;
        }
        let mut others = Vec::new();
        for (name, file) in &setting.cluster {
            let cluster =
                Cluster::find(Some(file.clone()), None).await.with_context(|| format!("--cluster {name}"))?;
            output::note(format_args!(
                "cluster {name}: context {:?}, at {}",
                cluster.context,
                cluster.server()
            ));
            cluster.check().await.with_context(|| format!("--cluster {name}"))?;
            others.push(Arc::new(cluster.named(name.to_string())));
        }
        let console =
            Arc::new(Console { progress: Progress::new(), log, requests, write_error: OnceLock::new() });
        let context = RunContext {
            first,
            others,
            command: self.command.clone(),
            is_once: setting.once,
            start_within: self.require_within.unwrap_or(DEFAULT_START_WITHIN),
            workload: workload.map(Arc::new),
            operator,
            keeps_output: false,
            observer: console.clone(),
            interrupted,
        };
        Ok((context, console))
    }

    fn load_operator(&self, programs: &Programs) -> anyhow::Result<Option<Arc<Operator>>> {
        let Some(path) = &self.operator else { return Ok(None) };
        let operator = Operator::load(path, self.deployment.as_deref(), &self.command, programs)
            .with_context(|| format!("--operator {}", path.display()))?;
        operator.notes(&self.command).into_iter().for_each(output::note);
        Ok(Some(operator.into()))
    }

    /// The flags and the COMMAND that make another run alike, without `--workload` and those that only name its output.
    pub(super) fn words(&self) -> Vec<String> {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let flags = [
            ("--operator", path(&self.operator)),
            ("--deployment", self.deployment.clone()),
            ("--without", (!self.without.is_empty()).then(|| self.without.list())),
            ("--require-within", self.require_within.map(duration::format)),
        ];
        let flags = flags.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?])).flatten();
        flags
            .chain(["--".into()])
            .chain(self.command.iter().map(|word| word.to_string_lossy().into()))
            .collect()
    }

    /// Returns the clusters' names, after checking that they are unique and cover each `{kubeconfig:NAME}` in COMMAND.
    fn cluster_names<'a>(&self, setting: &'a Setting) -> anyhow::Result<Vec<&'a str>> {
        let mut names = vec![FIRST_CLUSTER];
        for (name, _) in &setting.cluster {
            ensure!(!names.contains(&name.as_str()), "--cluster {name}: another cluster has that name");
            names.push(name.as_str());
        }
        let words = self.command.iter().filter_map(|word| word.to_str());
        for used in words
            .flat_map(|word| word.split("{kubeconfig:").skip(1))
            .filter_map(|rest| rest.split('}').next())
        {
            ensure!(
                names.contains(&used),
                "COMMAND has {{kubeconfig:{used}}}, and no --cluster has that name"
            );
        }
        Ok(names)
    }
}

pub(super) fn create(path: &Path) -> anyhow::Result<(File, &Path)> {
    Ok((File::create(path).with_context(|| format!("cannot write {}", path.display()))?, path))
}

/// A token that SIGINT, SIGTERM, SIGHUP or SIGQUIT cancels. Each program that a run starts has its own process group,
/// so a terminal's signals reach only this process, which must then stop those programs.
pub(super) fn interruption() -> io::Result<CancellationToken> {
    let token = CancellationToken::new();
    let stop = stop_signal()?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut quit = signal(SignalKind::quit())?;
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
pub(super) struct Console {
    progress: Progress,
    log: Option<File>,
    requests: Option<File>,
    /// The first failure to write to `requests`.
    write_error: OnceLock<io::Error>,
}

impl Console {
    pub(super) fn warn_of_lost_requests(&self) {
        if let Some(error) = self.write_error.get() {
            self.say(&format!("warning: the file from --requests is incomplete: {error}"));
        }
    }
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

    fn has_log(&self) -> bool {
        self.log.is_some()
    }

    fn requests(&self, run: &str, exchanges: &[Exchange]) {
        let Some(mut file) = self.requests.as_ref() else { return };
        let lines: String =
            exchanges.iter().map(|exchange| report::json::request_line(run, exchange)).collect();
        if let Err(error) = file.write_all(lines.as_bytes()) {
            let _ = self.write_error.set(error);
        }
    }
}
