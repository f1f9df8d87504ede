//! `shardgate fault`: adds, lists and removes the faults of a running gate.

mod flags;

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use config::Document;
use flags::{ActionFlags, LimitFlags, MatchFlags};
use gate::{
    admin::json::{FaultList, FaultStatus},
    layers::fault::{FaultState, Spec},
};
use wire::{FaultName, duration};

use super::{gate_flags::GateFlags, output};

const EXAMPLES: &str = "Examples:
  shardgate fault add outage --verb list,watch --resource configmaps --respond 503 --for 3m
  shardgate fault add expire --resource pods --end-watch expire --count 1
  shardgate fault add hide --resource pods --drop-events DELETED
  shardgate fault add slow -f slow.yaml";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Add a fault, or replace the one of that name
    #[command(after_help = EXAMPLES)]
    Add(Box<Add>),
    /// Show the faults, with their counts and time left
    List(GateFlags),
    /// End one fault
    Remove {
        /// The fault
        name: FaultName,
        #[command(flatten)]
        remote: GateFlags,
    },
    /// End every fault
    Clear(GateFlags),
}

#[derive(clap::Args)]
pub(super) struct Add {
    /// What to call it [default: the file's `name`]
    #[arg(required_unless_present = "file")]
    name: Option<FaultName>,
    /// Take the match and the action from this YAML or JSON file; `-` is standard input
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["MatchFlags", "ActionFlags"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    matcher: MatchFlags,
    #[command(flatten)]
    action: ActionFlags,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    remote: GateFlags,
}

pub(super) async fn run(command: Command) -> anyhow::Result<()> {
    let one = |fault: &FaultStatus| table(std::slice::from_ref(fault));
    match command {
        Command::Add(add) => {
            let Add { name, file, matcher, action, limits, remote } = *add;
            let mut spec = limits.apply(match file {
                Some(file) => read(file)?,
                None => Spec { matcher: matcher.into_match(), ..action.into_spec()? },
            });
            let name =
                name.or(spec.name.take()).context("name the fault: `shardgate fault add NAME -f FILE`")?;
            spec.name = Some(name.clone());
            spec.check()?;
            let body = serde_json::to_vec(&spec)?.into();
            remote.output.show(&remote.client()?.put(&format!("/v1/faults/{name}"), body).await?, one)
        }
        Command::Remove { name, remote } => {
            remote.output.show(&remote.client()?.delete(&format!("/v1/faults/{name}")).await?, one)
        }
        Command::List(remote) => {
            remote.output.show(&remote.client()?.get("/v1/faults").await?, |list: &FaultList| {
                match list.items.as_slice() {
                    [] => "No faults. Add one with `shardgate fault add`.".into(),
                    items => table(items),
                }
            })
        }
        Command::Clear(remote) => {
            remote.output.show(&remote.client()?.delete("/v1/faults").await?, |list: &FaultList| {
                match list.items.as_slice() {
                    [] => "There were no faults.".into(),
                    items => table(items),
                }
            })
        }
    }
}

fn read(file: PathBuf) -> anyhow::Result<Spec> {
    let document = Document::read(if file.as_os_str() == "-" { "/dev/stdin".as_ref() } else { &file })?;
    let spec: Spec = document.parse()?;
    spec.check().map_err(|invalid| document.error(&invalid.key, invalid.cause))?;
    Ok(spec)
}

fn table(faults: &[FaultStatus]) -> String {
    let rows = faults.iter().map(|fault| {
        let (action, matcher) = fault.spec.describe();
        let injected = fault
            .spec
            .count
            .map_or(fault.injected.to_string(), |count| format!("{}/{count}", fault.injected));
        let left = match fault.state {
            FaultState::Ended => "ended".into(),
            _ => duration::format(Duration::from_secs(fault.seconds_left)),
        };
        let name = fault.spec.name.as_ref().map(ToString::to_string).unwrap_or_default();
        [name, action, matcher, fault.matched.to_string(), injected, left]
    });
    output::table(["NAME", "ACTION", "MATCH", "MATCHED", "INJECTED", "TIME LEFT"], rows)
}
