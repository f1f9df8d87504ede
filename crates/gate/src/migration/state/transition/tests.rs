//! The state machine, from tables of commands.

use wire::ShardKind;

use super::*;
use crate::migration::state::State;

/// `<action> <cluster> [key=value]...`
fn command(line: &str) -> Command {
    let words: Vec<&str> = line.split(' ').collect();
    let option = |key: &str| words.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    let force = words.contains(&"force");
    Command {
        cluster: words[1].parse().unwrap(),
        owner: option("owner").unwrap_or_default().to_owned().try_into().unwrap(),
        precondition: option("if").map_or(Precondition::None, |tag| Precondition::ETags(vec![tag.into()])),
        action: match words[0] {
            "start" => Action::Start(StartOptions {
                destination: option("to").map(|shard| shard.parse().unwrap()),
                paths: option("path").map(|path| path.parse().unwrap()).into_iter().collect(),
                hold: option("hold").map(|hold| wire::duration::parse(hold).unwrap()),
                fence: None,
                deadline: option("deadline").map(|time| wire::duration::parse(time).unwrap()),
                keeps_watches: words.contains(&"keep"),
            }),
            "drained" => Action::Drained,
            "finish" => Action::Finish(FinishOptions {
                keeps_fence: false,
                force,
                floor: option("floor").map(|revision| Floor {
                    revision: revision.parse().unwrap(),
                    exempt_groups: Vec::new(),
                    exempt_resources: Vec::new(),
                }),
                handover: option("handover").map(|revisions| {
                    let (origin, destination) = revisions.split_once('-').unwrap();
                    Handover {
                        origin_revision: origin.parse().unwrap(),
                        destination_revision: destination.parse().unwrap(),
                        changes_after: 1,
                        changes: [].into(),
                    }
                }),
            }),
            "rewrite" => Action::Rewrite(serde_json::from_value(words[2].into()).unwrap()),
            _ => Action::Abort { force },
        },
    }
}

/// Plays commands, and describes the outcome of the last.
fn play(script: &str) -> (Snapshot, String) {
    let topology = Arc::new(crate::migration::state::example_topology(ShardKind::Kcp));
    let mut snapshot = Snapshot::new(topology.clone(), State::default()).unwrap();
    let mut outcome = String::new();
    for (second, line) in script.split("; ").enumerate() {
        outcome = match snapshot.apply(&command(line), Timestamp::from_second(second as i64).unwrap()) {
            Ok(next) => {
                let outcome = format!("{} on {} at {}", next.phase, next.route(), next.revision);
                let before = snapshot.clone();
                snapshot.put(Arc::new(next)).unwrap();
                let advanced = before.advanced_to(snapshot.state.clone()).unwrap();
                assert!(snapshot.is_as_if_new() && advanced.is_as_if_new(), "{script}");
                outcome
            }
            Err(refusal) => format!("{refusal:?}"),
        };
    }
    (snapshot, outcome)
}

#[test]
fn a_floor_stays_until_a_finish_replaces_or_drops_it() {
    let moved = "start team to=b; drained team; finish team floor=7";
    for (then, floor) in [
        ("finish team", Some(7)),
        ("finish team floor=9", Some(9)),
        ("start team to=a", Some(7)),
        ("start team to=a; abort team", Some(7)),
        ("start team to=a; drained team; finish team floor=20", Some(20)),
        ("start team; drained team; finish team", None),
    ] {
        let (snapshot, _) = play(&format!("{moved}; {then}"));
        let record = snapshot.state.migrations.values().next().unwrap();
        assert_eq!(record.floor.as_ref().map(|floor| floor.revision), floor, "{then}");
    }
    for (finish, may_be_forgotten) in [("finish team", true), ("finish team floor=7", false)] {
        let (snapshot, _) = play(&format!("start team; drained team; {finish}"));
        let record = snapshot.state.migrations.values().next().unwrap();
        assert_eq!(snapshot.routes_alike_without(record), may_be_forgotten, "{finish}");
    }
}

/// Each command of a script comes one second after the last.
#[test]
fn a_migration_cannot_finish_after_its_deadline() {
    assert_eq!(play("start team to=b deadline=3s; drained team; finish team").1, "Completed on b at 3");
    assert!(play("start team to=b deadline=2s; drained team; finish team force").1.contains("its deadline"));
    let (snapshot, outcome) = play("start team to=b deadline=1s; drained team; abort team");
    assert_eq!(outcome, "Aborted on a at 3");
    assert!(
        !snapshot.state.migrations.values().any(|record| record.floor.is_some() || record.deadline.is_some())
    );
}

#[test]
fn commands_follow_the_state_machine() {
    for (script, expected) in [
        ("start team to=b", "Draining on a at 1"),
        ("start team to=b; drained team", "Migrating on a at 2"),
        ("start root:org:team to=b; drained team; finish team", "Completed on b at 3"),
        ("start team to=b; finish team force", "Conflict"),
        ("start team to=b; abort root:org:team", "Aborted on a at 2"),
        ("start team to=b; abort team; drained team", "Aborted on a at 2"),
        ("start team; drained team; finish team", "Completed on a at 3"),
        ("start team to=b; drained team; finish team; start team to=a; abort team", "Aborted on b at 5"),
        ("start undeclared", "Draining on a at 1"),
        // Repetition is harmless, and only a new path drains again.
        ("start team to=b; start team to=b", "Draining on a at 1"),
        ("start team hold=5s path=root:p; drained team; start team path=root:p", "Migrating on a at 2"),
        ("start team; drained team; start team hold=5s", "Migrating on a at 3"),
        ("start team; drained team; start team path=root:p", "Draining on a at 3"),
        ("start team to=b; drained team; finish team; finish team", "Completed on b at 3"),
        ("start team to=b; abort team; abort team", "Aborted on a at 2"),
        // A migration is a lock.
        ("start team owner=x; start team owner=y", "Conflict"),
        ("start team to=b; start team", "Conflict"),
        ("start team owner=x; drained team; finish team", "Conflict"),
        ("start team owner=x; abort team owner=y", "Conflict"),
        ("start team owner=x; abort team force", "Aborted on a at 2"),
        ("start team owner=x; abort team owner=x; start team owner=y", "Draining on a at 3"),
        ("start team; drained team; finish team; abort team force", "Conflict"),
        ("start team; abort team; finish team", "Conflict"),
        // Compare and swap.
        ("start team; abort team if=\"1\"", "Aborted on a at 2"),
        ("start team; abort team if=*", "Aborted on a at 2"),
        ("start team; abort team; start team; drained team if=\"1\"", "PreconditionFailed"),
        ("start team if=*", "PreconditionFailed"),
        // A handover, and the rewrite after it.
        (
            "start team to=b keep; drained team; finish team floor=7 handover=7-8; rewrite team Done",
            "Completed on b at 4",
        ),
        (
            "start team to=b keep; drained team; finish team floor=7 handover=7-8; rewrite team Done owner=x",
            "Conflict",
        ),
        (
            "start team to=b keep; drained team; finish team floor=7 handover=7-8; rewrite team Failed; rewrite team Done",
            "Conflict",
        ),
        ("start team to=b keep; drained team; finish team floor=7; rewrite team Running", "Conflict"),
        ("start team to=b keep; drained team; finish team floor=7 handover=8-9", "Invalid"),
        ("start team to=b keep; drained team; finish team floor=7 handover=6-7", "Invalid"),
        ("start team to=b keep; drained team; finish team handover=6-8", "Invalid"),
        ("start team keep; drained team; finish team floor=7 handover=6-8", "Invalid"),
        ("start team to=b; start team to=b keep; drained team; finish team floor=7 handover=6-8", "Invalid"),
        // Invalid commands, and paths that belong to another cluster.
        ("finish team", "NotFound"),
        ("start team to=c", "Invalid"),
        ("start root:unknown", "Invalid"),
        ("start system:admin", "Invalid"),
        ("start x path=root:org:team", "Conflict"),
        ("start x path=y", "Conflict"),
        ("start x path=root:p; start y path=root:p", "Conflict"),
    ] {
        let (_, outcome) = play(script);
        assert!(outcome.starts_with(expected), "{script}: {outcome}");
    }
}

#[test]
fn clients_that_may_hold_the_origins_versions_are_fenced() {
    let carried = "start team to=b keep; drained team; finish team floor=7 handover=6-8";
    for (script, fenced_since) in [
        (carried.to_owned(), None),
        (format!("{carried}; rewrite team Done; start team keep; abort team"), None),
        (format!("{carried}; rewrite team Failed"), Some(4)),
        (format!("{carried}; rewrite team Failed; start team keep; abort team"), Some(4)),
        (format!("{carried}; start team keep; abort team"), Some(4)),
        (format!("start team; drained team; finish team; {carried}; rewrite team Running"), Some(3)),
        ("start team keep; abort team".into(), None),
        ("start team; abort team".into(), Some(2)),
    ] {
        let (snapshot, _) = play(&script);
        let record = snapshot.state.migrations.values().next().unwrap();
        let now = Timestamp::from_second(60).unwrap();
        assert_eq!(record.fenced_since(&Default::default(), now), fenced_since, "{script}");
    }
}

#[test]
fn a_conflict_names_the_holder() {
    for script in ["start team owner=alice; start team", "start team owner=alice; finish team"] {
        assert!(play(script).1.contains("alice"), "{script}");
    }
}

#[test]
fn a_path_stays_with_its_cluster_until_another_claims_it() {
    for (script, cluster) in [
        ("start x path=root:p; abort x; start x; abort x", "x"),
        ("start x; start x path=root:p", "x"),
        ("start x path=root:p; abort x; start y path=root:p; abort y; start x; abort x", "y"),
    ] {
        assert_eq!(play(script).0.resolve(&"root:p".parse().unwrap()).unwrap().as_str(), cluster, "{script}");
    }
}
