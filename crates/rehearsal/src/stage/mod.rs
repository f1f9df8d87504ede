//! The clusters of one run, brought into the state in which COMMAND starts.

mod spares;

use std::{
    cell::RefCell,
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
pub(crate) use spares::Spares;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};
use wire::duration;

use crate::{
    Cluster, FirstCluster, RunContext, Sandbox,
    manifest::Progress,
    operator::OperatorPod,
    oracle::{Footprint, Key},
    process::ProcessGroup,
    watchdog::ScratchDir,
    workload::{Action, WorkStep},
};

/// The first cluster's name in files and flags.
pub const FIRST_CLUSTER: &str = "default";
/// The offset between the first resourceVersions of reference runs. `Sandbox::start` says why.
const VERSIONS_APART: usize = 100;
const MAX_WRITTEN: usize = 2000;
const RUN_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long a step without faults may wait for its object to exist, or for a deleted object to disappear.
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(20);
pub(super) const STEP_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Stage<'a> {
    pub(super) context: &'a RunContext,
    /// The first cluster, and then those from `--cluster`.
    pub(super) clusters: Vec<Arc<Cluster>>,
    /// What the workload and COMMAND have written to.
    pub(super) scope: RefCell<Footprint>,
    /// The resources that they have written to, each with a namespace.
    pub(super) written: RefCell<BTreeSet<Key>>,
    /// `scope` and `written` as of `remember`.
    remembered: (Footprint, BTreeSet<Key>),
    /// With `--operator`, the Pod that COMMAND stands in for.
    pub(super) pod: Option<OperatorPod>,
    /// For each cluster, a `KUBECONFIG` value that bypasses the gate.
    direct_kubeconfigs: Vec<OsString>,
    sandbox: Option<Mutex<Sandbox>>,
    pub(super) dir: ScratchDir,
}

impl<'a> Stage<'a> {
    /// Starts a sandbox if needed, installs the operator, and plays the workload's `reset` and `setup`. `reference`
    /// numbers a reference run.
    pub(super) async fn set_up(context: &'a RunContext, reference: Option<usize>) -> anyhow::Result<Self> {
        let (first, sandbox) = match &context.first {
            FirstCluster::Existing(cluster) => (cluster.clone(), None),
            FirstCluster::Sandbox(programs) => {
                let skipped = reference.map_or(0, |number| (number - 1) * VERSIONS_APART);
                let sandbox = Sandbox::start(programs, skipped).await?;
                (sandbox.cluster.clone(), Some(Mutex::new(sandbox)))
            }
        };
        let clusters = [&[first], &context.others[..]].concat();
        let dir = ScratchDir::new("shardgate-test-")?;
        let direct_kubeconfigs = clusters.iter().map(|cluster| cluster.direct_kubeconfig(dir.path()));
        let mut stage = Self {
            context,
            scope: Footprint::of_contexts(&clusters).into(),
            written: RefCell::default(),
            remembered: Default::default(),
            pod: None,
            direct_kubeconfigs: direct_kubeconfigs.collect::<Result<_, _>>()?,
            clusters,
            sandbox,
            dir,
        };
        let first = stage.clusters[0].clone();
        let unserved = match &context.operator {
            Some(operator) => operator.install(&first).await.context("--operator")?,
            None => Vec::new(),
        };
        if let Some(workload) = &context.workload {
            // A sandbox is new, so there is nothing to undo in it.
            let is_needed = |(_, step): &(usize, &WorkStep)| step.cluster > 0 || stage.sandbox.is_none();
            let reset = workload.reset.iter().enumerate().filter(is_needed).map(|step| ("reset", step));
            for (list, (index, step)) in
                reset.chain(workload.setup.iter().enumerate().map(|step| ("setup", step)))
            {
                let played = stage.prepare(step, list == "reset").await;
                played.with_context(|| format!("step {} of {list} ({})", index + 1, step.describe()))?;
            }
        }
        stage.update_controllers().await?;
        if let (Some(operator), Some(sandbox)) = (&context.operator, &mut stage.sandbox) {
            let pod = operator.complete(sandbox.get_mut(), unserved, &*context.observer).await;
            stage.pod = Some(pod.context("--operator")?);
        }
        Ok(stage)
    }

    /// Notes the state that `set_up` has led to, for `rewind`.
    async fn remember(&mut self) -> anyhow::Result<()> {
        self.sandbox.as_mut().context("there is no sandbox")?.get_mut().remember().await?;
        self.remembered = (self.scope.borrow().clone(), self.written.borrow().clone());
        Ok(())
    }

    /// Undoes all that a run has done.
    async fn rewind(&mut self) -> anyhow::Result<()> {
        self.sandbox.as_mut().context("there is no sandbox")?.get_mut().rewind().await?;
        self.pod.as_mut().map(OperatorPod::rewind).transpose()?;
        self.scope.replace(self.remembered.0.clone());
        self.written.replace(self.remembered.1.clone());
        self.dir = ScratchDir::new("shardgate-test-")?;
        Ok(())
    }

    /// Plays a step of `reset` or `setup`, and waits for a deletion to finish. In `reset`, a missing object is fine.
    async fn prepare(&self, step: &WorkStep, is_reset: bool) -> anyhow::Result<()> {
        let is_program = matches!(step.action, Action::Run(_));
        if is_program {
            self.update_controllers().await?;
        }
        let deadline = Instant::now() + STEP_TIMEOUT;
        let mut has_acted = false;
        loop {
            let progress = if has_acted { Progress::Done } else { step.perform(self).await? };
            let obstacle = match progress {
                Progress::Absent(_) if is_reset && !matches!(step.action, Action::Apply(_)) => return Ok(()),
                Progress::Absent(obstacle) | Progress::Blocked(obstacle) => obstacle,
                Progress::Done => {
                    has_acted = true;
                    let Some(obstacle) = step.lingers(self).await? else { return Ok(()) };
                    obstacle + ". COMMAND does not run now, so first patch its finalizers away"
                }
            };
            if is_program || Instant::now() >= deadline {
                bail!(obstacle);
            }
            // The step may be waiting for a built-in controller to create or delete something.
            self.update_controllers().await?;
            sleep(STEP_PAUSE).await;
        }
    }

    pub(super) async fn update_controllers(&self) -> anyhow::Result<()> {
        match &self.sandbox {
            Some(sandbox) => sandbox.lock().await.update_controllers().await,
            None => Ok(()),
        }
    }

    pub(super) fn is_only_sandbox(&self) -> bool {
        self.sandbox.is_some() && self.clusters.len() == 1
    }

    /// Fails if a cluster can no longer be used, or a program of the sandbox has ended.
    pub(super) async fn check(&self) -> anyhow::Result<()> {
        self.check_sandbox().await?;
        futures_util::future::try_join_all(self.clusters.iter().map(|cluster| cluster.check()))
            .await
            .map(drop)
    }

    pub(super) async fn check_sandbox(&self) -> anyhow::Result<()> {
        let Some(sandbox) = &self.sandbox else { return Ok(()) };
        timeout(STEP_PAUSE, sandbox.lock().await.failure()).await.map_or(Ok(()), Err)
    }

    pub(super) fn note_write(&self, object: Key) {
        let mut written = self.written.borrow_mut();
        if written.len() < MAX_WRITTEN {
            written.insert(Key { name: "".into(), ..object.clone() });
        }
        self.scope.borrow_mut().add(object);
    }

    /// Runs a step's program, with a `KUBECONFIG` that bypasses the gate of the cluster with this index.
    pub(super) async fn run(&self, command: &[String], cluster: usize) -> anyhow::Result<ExitStatus> {
        let is_one_file = std::env::split_paths(&self.direct_kubeconfigs[0]).count() == 1;
        let names_first =
            |word: &String| word.contains("{kubeconfig}") || word.contains("{kubeconfig:default}");
        ensure!(
            is_one_file || !command.iter().any(names_first),
            "{{kubeconfig}} stands for one file, and with --context or a list in KUBECONFIG there are several; let the \
             program read KUBECONFIG"
        );
        let command = self.with_kubeconfigs(command, &self.direct_kubeconfigs);
        let environment = [("KUBECONFIG", self.direct_kubeconfigs[cluster].clone())];
        let mut group = ProcessGroup::start(&command, &environment, &self.context.output())?;
        let status = group.exit().await;
        group.stop().await;
        status
    }

    pub(super) async fn run_to_end(&self, command: &[String], cluster: usize) -> anyhow::Result<ExitStatus> {
        let endless = |_| anyhow!("it has not ended after {}", duration::format(RUN_TIMEOUT));
        timeout(RUN_TIMEOUT, self.run(command, cluster)).await.map_err(endless)?
    }

    /// Replaces `{kubeconfig:NAME}` with that cluster's entry in `files`, and `{kubeconfig}` with the first entry.
    pub(super) fn with_kubeconfigs(
        &self,
        command: &[impl AsRef<OsStr>],
        files: &[impl AsRef<OsStr>],
    ) -> Vec<OsString> {
        let names = self.context.cluster_names().into_iter().map(|name| format!("{{kubeconfig:{name}}}"));
        let places = Vec::from_iter(names.zip(files).chain([("{kubeconfig}".into(), &files[0])]));
        let filled = |word: &str| {
            places.iter().fold(word.to_owned(), |word, (place, file)| {
                word.replace(place, &file.as_ref().to_string_lossy())
            })
        };
        let words = command.iter().map(AsRef::as_ref);
        words.map(|word| word.to_str().map_or(word.into(), |text| filled(text).into())).collect()
    }
}
