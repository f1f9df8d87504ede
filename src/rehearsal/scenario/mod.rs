//! Loads a built-in scenario or a file, applies the command line's overrides, and validates the steps.

mod schema;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
pub(crate) use schema::{Check, Expect, Fired, Migrate, ObjectName, Restart, StatusChange};
use schema::{File, RawStep};

use super::judge::Kind;
use crate::{
    config::Document,
    kubernetes::FaultName,
    layers::{
        fault::{Invalid, Match, Spec},
        record::printable,
    },
    util::{duration, files},
};

macro_rules! builtin {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("builtin/", $name, ".yaml")))),+] };
}

/// The name and the YAML text of each built-in scenario.
pub(crate) const BUILTIN: [(&str, &str); 9] = builtin!(
    "migration",
    "list-outage",
    "watch-drops",
    "expired-watch",
    "throttling",
    "lost-response",
    "conflicts",
    "status-only",
    "lease-hang"
);

/// Values from the command line that apply to every scenario.
#[derive(Default)]
pub(crate) struct ScenarioOverrides {
    /// The resources for matches that name neither resources nor paths.
    pub(crate) resources: Option<Vec<String>>,
    pub(crate) object: Option<ObjectName>,
    pub(crate) status: Option<serde_json::Map<String, serde_json::Value>>,
}

/// A validated scenario, with the overrides applied.
pub(crate) struct Scenario {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) recover_within: Duration,
    pub(crate) restart: Restart,
    pub(crate) allow: Vec<Kind>,
    pub(crate) steps: Vec<Step>,
}

/// One validated step. `docs/testing-clients.md` describes each kind.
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
}

impl Step {
    /// A one-line description. It leaves out program arguments and bodies, which a report must not contain.
    pub(crate) fn describe(&self) -> String {
        let names = |names: &[FaultName]| names.iter().map(FaultName::as_str).collect::<Vec<_>>().join(", ");
        let program = |command: &[String]| printable(&command[0]);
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
        }
    }
}

pub(crate) fn builtin(name: &str) -> anyhow::Result<&'static str> {
    let found = BUILTIN.iter().find(|(known, _)| *known == name).map(|(_, text)| *text);
    found.with_context(|| {
        format!("{name:?} is not a built-in scenario; those are {}", BUILTIN.map(|(name, _)| name).join(", "))
    })
}

/// The `description` of a built-in scenario.
pub(crate) fn description(name: &str) -> anyhow::Result<String> {
    Ok(Document::of_text(name, builtin(name)?).parse::<File>()?.description)
}

impl Scenario {
    /// `source` is a built-in scenario's name, or else a file.
    pub(crate) fn load(source: &Path, overrides: &ScenarioOverrides) -> anyhow::Result<Self> {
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
            name: printable(&file.name.unwrap_or_else(stem)).into(),
            description: printable(file.description.trim()).into(),
            recover_within: file.recover_within,
            restart: file.restart,
            allow: file.allow,
            steps,
        })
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
    let fired = |fired: Fired| {
        Invalid::unless(has_faults, "", "no earlier step adds a fault")?;
        fired.fault.iter().try_for_each(known).map(|()| Step::Fired(fired))
    };
    let is_optional = raw.optional.unwrap_or(false);
    Invalid::unless(
        raw.optional.is_none() || raw.fault.is_some(),
        "optional",
        "only a fault can be optional",
    )?;
    let kinds = [
        ("expect", raw.expect.map(|e| expect(e).map(Step::Expect))),
        ("require", raw.require.map(|e| expect(e).map(Step::Require))),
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
    ];
    let keys = kinds.each_ref().map(|(key, _)| *key).join(", ");
    let mut given = kinds.into_iter().filter_map(|(key, step)| Some((key, step?)));
    match (given.next(), given.next()) {
        (Some((key, step)), None) => step.map_err(|invalid| invalid.under(key)),
        (Some((first, _)), Some((second, _))) => {
            Err(Invalid::new(second, format!("this step is also a {first}; begin each step with a dash")))
        }
        _ => Err(Invalid::new("", format!("the step is empty; give one of {keys}"))),
    }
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

/// A relative path to a program is tried beside the scenario first.
fn locate(mut command: Vec<String>, dir: Option<&Path>) -> Result<Vec<String>, Invalid> {
    let program = command.first_mut().ok_or_else(|| Invalid::new("", "give a program and its arguments"))?;
    let beside: Option<PathBuf> =
        dir.filter(|_| program.contains('/')).map(|dir| dir.join(&*program).components().collect());
    if let Some(beside) = beside.filter(|beside| beside.is_file()).as_deref().and_then(Path::to_str) {
        *program = beside.into();
    }
    Ok(command)
}
