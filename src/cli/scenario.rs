//! `shardgate scenario`: lists and prints the built-in scenarios.

use rehearsal::scenario::{BUILTIN, builtin, description};

use super::output;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show the built-in scenarios
    List,
    /// Print a built-in scenario's file, to copy and edit
    #[command(alias = "print")]
    Show {
        /// The scenario
        name: String,
    },
}

pub(super) fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Show { name } => output::print(builtin(&name)?.trim_end()),
        Command::List => {
            let rows = BUILTIN.iter().map(|(name, _)| Ok([name.to_string(), description(name)?]));
            output::print(&output::table(["NAME", "WHAT HAPPENS"], rows.collect::<anyhow::Result<Vec<_>>>()?))
        }
    }
}
