//! `shardgate sandbox`: runs a disposable cluster until it is stopped.

use std::sync::Arc;

use rehearsal::{Programs, Sandbox};
use transport::files;

use super::{command_flags::interruption, output};

#[derive(clap::Args)]
pub(super) struct Without {
    /// Controllers of the sandbox's kube-controller-manager to leave out, such as deployment,replicaset
    #[arg(long, value_name = "CONTROLLERS", value_delimiter = ',', value_parser = controller)]
    without: Vec<String>,
}

fn controller(name: &str) -> Result<String, &'static str> {
    let name = name.trim().to_lowercase();
    let is_name =
        name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    is_name.then_some(name).ok_or("give a controller's name, as `kube-controller-manager --help` lists it")
}

impl Without {
    pub(super) fn is_empty(&self) -> bool {
        self.without.is_empty()
    }

    pub(super) fn list(&self) -> String {
        self.without.join(",")
    }

    /// Finds the sandbox's programs, and prints their version to standard error.
    pub(super) async fn find_programs(&self) -> anyhow::Result<Arc<Programs>> {
        let programs = Programs::find(self.without.clone()).await?;
        output::note(format_args!("sandbox: {}", programs.describe()));
        Ok(programs.into())
    }
}

pub(super) async fn run(without: &Without) -> anyhow::Result<()> {
    let serve = async {
        let mut sandbox = Sandbox::start(&without.find_programs().await?, 0).await?;
        sandbox.update_controllers().await?;
        let path = sandbox.kubeconfig();
        output::print(files::read_text(&path)?.trim_end())?;
        output::note(format_args!("ready until Ctrl-C; use it with\n  export KUBECONFIG={}", path.display()));
        Err(sandbox.failure().await)
    };
    interruption()?.run_until_cancelled(serve).await.unwrap_or(Ok(()))
}
