//! `shardgate clients`: lists who uses a cluster, and what a move will do to each.

use api::{ClientList, MoveKind, listed};
use jiff::Timestamp;
use wire::{WorkspacePath, duration};

use super::{gate_flags::GateFlags, output};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The cluster's name, or a workspace path that the gate can resolve
    cluster: WorkspacePath,
    /// The kind of move to warn of [default: carry on a plain API server, other on kcp]
    #[arg(long = "move", value_name = "KIND", value_enum)]
    kind: Option<MoveKind>,
    #[command(flatten)]
    remote: GateFlags,
}

pub(super) async fn run(Args { cluster, kind, remote }: &Args) -> anyhow::Result<()> {
    let gate = remote.client()?;
    let list = match kind {
        Some(kind) => gate.clients_in_a_move(cluster, *kind, None).await?,
        None => gate.clients(cluster).await?,
    };
    output::warn(&list.warnings);
    remote.output.show(&list, describe)
}

fn describe(ClientList { cluster, items, .. }: &ClientList) -> String {
    if items.is_empty() {
        return format!(
            "No client has used cluster {cluster} through the gate in the last hour, or since the gate started."
        );
    }
    let rows = items.iter().map(|client| {
        let idle = Timestamp::now().duration_since(client.last_seen).as_secs().max(0).unsigned_abs();
        [
            client.name.caller(),
            client.name.program(),
            listed(&client.addresses),
            client.open_watches.to_string(),
            client.writes.to_string(),
            listed(&client.leases),
            format!("{} ago", duration::format(std::time::Duration::from_secs(idle))),
        ]
    });
    let table =
        output::table(["CLIENT", "USER-AGENT", "FROM", "WATCHES", "WRITES", "LEASES", "LAST REQUEST"], rows);
    // Each client's warnings go under its row.
    let warnings = std::iter::once(&[][..]).chain(items.iter().map(|client| client.warnings.as_slice()));
    let lines = table.lines().zip(warnings).flat_map(|(line, warnings)| {
        std::iter::once(line.to_owned()).chain(warnings.iter().map(|warning| format!("  ! {warning}")))
    });
    lines.collect::<Vec<_>>().join("\n")
}
