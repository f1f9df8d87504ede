//! Loads a built-in scenario or a file, applies the command line's overrides, and validates the steps.

mod schema;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use config::Document;
use gate::layers::fault::{Invalid, Match, Spec};
pub(crate) use schema::{Check, Expect, Fired, Migrate, Restart, StatusChange, Work};
use schema::{File, RawStep};
use transport::files;
use wire::{FaultName, duration};

use crate::{ObjectName, judge::Kind, layers::record::clipped};

macro_rules! builtin {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("builtin/", $name, ".yaml")))),+] };
}

/// The name and the YAML text of each built-in scenario.
pub const BUILTIN: [(&str, &str); 10] = builtin!(
    "migration",
    "list-outage",
    "watch-drops",
    "expired-watch",
    "throttling",
    "write-outage",
    "lost-response",
    "conflicts",
    "status-only",
    "lease-hang"
);

/// Values from the command line that apply to every scenario.
#[derive(Default)]
pub struct ScenarioOverrides {
    /// The resources for matches that name neither resources nor paths.
    pub resources: Option<Vec<String>>,
    pub object: Option<ObjectName>,
    pub status: Option<serde_json::Map<String, serde_json::Value>>,
    /// Overrides the `within` of each `require` step, and of each `fired` step that is not optional.
    pub require_within: Option<Duration>,
    pub recover_within: Option<Duration>,
    pub has_workload: bool,
}

pub struct Scenario {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) recover_within: Duration,
    pub(crate) restart: Restart,
    pub(crate) allow: Vec<Kind>,
    pub(crate) steps: Vec<Step>,
    /// Whether it is skipped if it does not apply to the client.
    pub(crate) is_optional: bool,
}

/// One validated step. `docs/reference/scenarios.md` describes each kind.
pub(crate) enum Step {
    Expect(Expect),
    /// Like `Expect`, but a missing request means that the scenario does not apply to the client, and is not a finding.
    Require(Expect),
    Fault {
        name: FaultName,
        spec: Box<Spec>,
        is_optional: bool,
    },
    Fired(Fired),
    /// Ends the named faults, or every fault if the list is empty.
    Clear(Vec<FaultName>),
    Sleep(Duration),
    Migrate(Migrate),
    Recover(Duration),
    SetStatus(StatusChange),
    Run(Vec<String>),
    Check(Check),
    Work(Work),
}

impl Step {
    /// A one-line description. It leaves out program arguments and bodies, which a report must not contain.
    pub(crate) fn describe(&self) -> String {
        let names = |names: &[FaultName]| names.iter().map(FaultName::as_str).collect::<Vec<_>>().join(", ");
        let program = |command: &[String]| clipped(&command[0]);
        match self {
            Self::Expect(expect) => format!("expect {}", expect.matcher),
            Self::Require(expect) => format!("wait for {}", expect.matcher),
            Self::Fault { name, spec, .. } => {
                let (action, matcher) = spec.describe();
                format!("fault {name}: {action} on {matcher}")
            }
            Self::Fired(Fired { fault: Some(name), .. }) => format!("wait for {name} to fire"),
            Self::Fired(_) => "wait for a fault to fire".into(),
            Self::Clear(all) if all.is_empty() => "clear every fault".into(),
            Self::Clear(some) => format!("clear {}", names(some)),
            Self::Sleep(time) => format!("sleep {}", duration::format(*time)),
            Self::Migrate(migrate) => format!("migrate for {}", duration::format(migrate.window)),
            Self::Recover(limit) => format!("recover within {}", duration::format(*limit)),
            Self::SetStatus(change) => format!("set the status of {}", change.object),
            Self::Run(command) => format!("run {}", program(command)),
            Self::Check(check) => format!("check {}", program(&check.run)),
            Self::Work(_) => "work".into(),
        }
    }

    /// Whether the step adds or ends faults. A sequence of such steps begins a new phase of the scenario.
    pub(super) fn changes_faults(&self) -> bool {
        matches!(self, Self::Fault { .. } | Self::Clear(_))
    }

    /// Whether the step itself changes objects, so that a reference run must play it too.
    pub(super) fn changes_objects(&self) -> bool {
        matches!(self, Self::Run(_) | Self::SetStatus(_))
    }
}

pub fn builtin(name: &str) -> anyhow::Result<&'static str> {
    let found = BUILTIN.iter().find(|(known, _)| *known == name).map(|(_, text)| *text);
    found.with_context(|| {
        format!("{name:?} is not a built-in scenario; those are {}", BUILTIN.map(|(name, _)| name).join(", "))
    })
}

pub fn description(name: &str) -> anyhow::Result<String> {
    Ok(Document::of_text(name, builtin(name)?).parse::<File>()?.description)
}

impl Scenario {
    /// The built-in scenarios, as optional ones. Without an object and a status, there is no `status-only`.
    pub fn all(overrides: &ScenarioOverrides) -> anyhow::Result<Vec<Self>> {
        let names = BUILTIN
            .iter()
            .map(|(name, _)| *name)
            .filter(|name| *name != "status-only" || overrides.object.is_some());
        names.map(|name| Ok(Self { is_optional: true, ..Self::load(name.as_ref(), overrides)? })).collect()
    }

    /// `source` is a built-in scenario's name, or else a file.
    pub fn load(source: &Path, overrides: &ScenarioOverrides) -> anyhow::Result<Self> {
        let name = source.to_string_lossy();
        let (document, dir) = match builtin(&name) {
            Ok(text) => (Document::of_text(&name, text), None),
            Err(_) if source.exists() => (Document::read(source)?, Some(files::parent(source))),
            Err(unknown) => bail!("there is no such file, and {unknown}"),
        };
        let file: File = document.parse_version_1()?;
        let mut steps = Vec::new();
        for (index, raw) in file.steps.into_iter().enumerate() {
            let step = step(raw, &steps, overrides, dir)
                .map_err(|invalid| invalid.under(&format!("steps[{index}]")));
            steps.push(step.map_err(|invalid| document.error(&invalid.key, invalid.cause))?);
        }
        if steps.is_empty() {
            return Err(document.error("steps", "a scenario needs at least one step"));
        }
        let stem = || source.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self {
            is_optional: false,
            name: clipped(&file.name.unwrap_or_else(stem)).into(),
            description: clipped(file.description.trim()).into(),
            recover_within: overrides.recover_within.unwrap_or(file.recover_within),
            restart: file.restart,
            allow: file.allow,
            steps,
        })
    }

    /// The index of the step at which the workload begins: the first migration, or the step after the first faults,
    /// which may be one past the end. `None` if the scenario places the workload with `work`.
    pub(super) fn work_begins_at(&self) -> Option<usize> {
        let is_fault = |step: &Step| matches!(step, Step::Fault { .. });
        let first = self.steps.iter().position(|step| is_fault(step) || matches!(step, Step::Migrate(_)));
        let after_faults =
            first.map_or(0, |at| at + self.steps[at..].iter().take_while(|step| is_fault(step)).count());
        (!self.steps.iter().any(|step| matches!(step, Step::Work(_)))).then_some(after_faults)
    }

    /// The matches of the `expect` and `require` steps, in their order.
    pub(super) fn awaited(&self) -> Vec<Match> {
        let matcher = |step: &Step| match step {
            Step::Expect(expect) | Step::Require(expect) => Some(expect.matcher.clone()),
            _ => None,
        };
        self.steps.iter().filter_map(matcher).collect()
    }
}

fn step(
    raw: RawStep,
    earlier: &[Step],
    overrides: &ScenarioOverrides,
    dir: Option<&Path>,
) -> Result<Step, Invalid> {
    let expect = |mut expect: Expect| {
        narrow(&mut expect.matcher, overrides);
        expect.matcher.check().map(|()| expect).map_err(|invalid| invalid.under("match"))
    };
    let known = |name: &FaultName| {
        let is_it = |step: &Step| matches!(step, Step::Fault { name: added, .. } if added == name);
        Invalid::unless(earlier.iter().any(is_it), "", format!("no earlier step adds a fault \"{name}\""))
    };
    let has_faults = earlier.iter().any(|step| matches!(step, Step::Fault { .. }));
    let is_optional = raw.optional.unwrap_or(false);
    let may_be_optional = raw.optional.is_none() || raw.fault.is_some() || raw.fired.is_some();
    Invalid::unless(may_be_optional, "optional", "only a fault can be optional, or the wait for one")?;
    let fired = |fired: Fired| {
        Invalid::unless(has_faults, "", "no earlier step adds a fault")?;
        fired.fault.iter().try_for_each(known)?;
        let within = overrides.require_within.filter(|_| !is_optional).unwrap_or(fired.within);
        Ok(Step::Fired(Fired { within, is_optional, ..fired }))
    };
    let require =
        |given: Expect| expect(Expect { within: overrides.require_within.unwrap_or(given.within), ..given });
    let work = |work| {
        Invalid::unless(overrides.has_workload, "", "this step needs --workload").map(|()| Step::Work(work))
    };
    Invalid::unless_one([
        ("expect", raw.expect.map(|e| expect(e).map(Step::Expect))),
        ("require", raw.require.map(|e| require(e).map(Step::Require))),
        ("fault", raw.fault.map(|spec| fault(spec, is_optional, earlier.len(), overrides))),
        ("fired", raw.fired.map(fired)),
        ("clear", raw.clear.map(|names| names.iter().try_for_each(known).map(|()| Step::Clear(names)))),
        ("sleep", raw.sleep.map(|time| Ok(Step::Sleep(time)))),
        ("migrate", raw.migrate.map(|migrate| Ok(Step::Migrate(migrate)))),
        ("recover", raw.recover.map(|limit| Ok(Step::Recover(limit)))),
        ("setStatus", raw.set_status.map(|given| given.complete(overrides).map(Step::SetStatus))),
        ("run", raw.run.map(|run| locate(run, dir).map(Step::Run))),
        (
            "check",
            raw.check.map(|check| {
                Ok(Step::Check(Check { run: locate(check.run, dir).map_err(|e| e.under("run"))?, ..check }))
            }),
        ),
        ("work", raw.work.map(work)),
    ])
}

fn fault(
    mut spec: Spec,
    is_optional: bool,
    index: usize,
    overrides: &ScenarioOverrides,
) -> Result<Step, Invalid> {
    narrow(spec.matcher.get_or_insert_default(), overrides);
    // The default lifetime guards against forgotten faults. A scenario always ends its faults, so they need no limit.
    spec.lifetime.get_or_insert(duration::MAX);
    spec.check()?;
    let numbered = || format!("step-{}", index + 1).parse().map_err(|error| Invalid::new("name", error));
    Ok(Step::Fault { name: spec.name.clone().map_or_else(numbered, Ok)?, spec: spec.into(), is_optional })
}

fn narrow(matcher: &mut Match, overrides: &ScenarioOverrides) {
    if matcher.resources.is_none() && matcher.paths.is_none() {
        matcher.resources.clone_from(&overrides.resources);
    }
}

/// Resolves a program's relative path against `dir`, the scenario's or workload's folder, if the file is there.
pub(super) fn locate(mut command: Vec<String>, dir: Option<&Path>) -> Result<Vec<String>, Invalid> {
    let program = command.first_mut().ok_or_else(|| Invalid::new("", "give a program and its arguments"))?;
    let beside: Option<PathBuf> =
        dir.filter(|_| program.contains('/')).map(|dir| dir.join(&*program).components().collect());
    if let Some(beside) = beside.filter(|beside| beside.is_file()).as_deref().and_then(Path::to_str) {
        *program = beside.into();
    }
    Ok(command)
}
