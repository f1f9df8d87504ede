//! Follows a LogicalClusterMigration to its end, and says when kcp is stuck.

use std::time::Duration;

use anyhow::{bail, ensure};
use tokio::time::{Instant, sleep};
use wire::duration;

use super::calls::{Kcp, KcpMigration};
use crate::{Notice, Notify};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After this long without progress the mover warns, but keeps waiting, because restarting a shard may unblock kcp.
const STUCK_AFTER: Duration = Duration::from_secs(15);
const GIVE_UP_AFTER: Duration = Duration::from_secs(300);

/// Returns the object once it is `Completed`.
pub(super) async fn follow(
    kcp: &Kcp,
    mut migration: KcpMigration,
    notify: Notify<'_>,
) -> anyhow::Result<KcpMigration> {
    let name = migration.name().to_owned();
    let mut progressed = Instant::now();
    let mut has_warned = false;
    notify(Notice::Step(format!("following LogicalClusterMigration {name} in workspace {}", kcp.home)));
    loop {
        sleep(POLL_INTERVAL).await;
        let mut unreadable = None;
        match kcp.migration(&name).await {
            Ok(Some(next)) => {
                let before = &migration.status;
                let now = &next.status;
                if now.phase != before.phase {
                    notify(Notice::Step(format!("kcp's phase: {}", now.phase.escape_debug())));
                } else if now.entries_copied != before.entries_copied {
                    notify(Notice::Count(format!("copying: {} objects", now.entries_copied)));
                }
                if (&now.phase, now.entries_copied) != (&before.phase, before.entries_copied) {
                    progressed = Instant::now();
                    has_warned = false;
                }
                migration = next;
            }
            Ok(None) if migration.status.phase == "CancellationFinalize" => {
                migration.status.phase = "Cancelled".into()
            }
            // A shard that is starting answers 404 too, so this is no reason to give up at once.
            Ok(None) => {
                unreadable = Some(format!(
                    "LogicalClusterMigration {name:?} is not there. If it was deleted on the way, and kcp has not cancelled it, \
                     the cluster stays closed until it is created again, with the same name and spec"
                ))
            }
            Err(error) => unreadable = Some(format!("the migration cannot be read: {error:#}")),
        }
        match migration.status.phase.as_str() {
            "Completed" => return Ok(migration),
            "Failed" => bail!("kcp has failed LogicalClusterMigration {name:?}{}", complaints(&migration)),
            "Cancelled" => {
                bail!("LogicalClusterMigration {name:?} was cancelled, and the cluster stays on its origin")
            }
            _ => {}
        }
        let stuck = |time| unreadable.clone().unwrap_or_else(|| why_stuck(&migration, time));
        ensure!(
            progressed.elapsed() < GIVE_UP_AFTER,
            "{}. Run the command again to go on waiting",
            stuck(GIVE_UP_AFTER)
        );
        if progressed.elapsed() > STUCK_AFTER && !std::mem::replace(&mut has_warned, true) {
            notify(Notice::Warning(stuck(STUCK_AFTER)));
        }
    }
}

fn why_stuck(migration: &KcpMigration, time: Duration) -> String {
    let origin = &migration.status.origin_shard;
    let destination = &migration.spec.destination_shard;
    let advice = match migration.status.phase.as_str() {
        "" => "before its first phase: check that the origin runs, with --feature-gates=LogicalClusterMigration=true".into(),
        "Migrating" => format!("in the copy: see the log of shard {destination:?}, and `shardgate status` at both gates"),
        "DestinationFinalize" => format!(
            "in DestinationFinalize. That happens when a workspace returns to a process that it has left: restart the \
             processes of shard {destination:?}, and the move completes"
        ),
        phase => format!("in phase {phase:?}: see the log of shard {origin:?}"),
    };
    format!("kcp has been stuck for {} {advice}{}", duration::format(time), complaints(migration))
}

/// The messages of the conditions that are false.
fn complaints(migration: &KcpMigration) -> String {
    let failing = migration.status.conditions.iter().filter(|condition| condition["status"] == "False");
    failing
        .filter_map(|condition| Some(format!(". kcp says: {:?}", condition["message"].as_str()?)))
        .collect()
}
