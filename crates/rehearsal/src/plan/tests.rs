use std::time::Duration;

use super::*;
use crate::{
    layers::{
        intercept::{Change, Transcript},
        record::Target,
    },
    oracle::{ClusterState, Key},
};

/// Parses a line for each step from 0 on, with entries such as `ADDED owners/w` and `create pods/a`. An update has a
/// precondition. A name such as `v7` also sets the version. The states hold what was created and not deleted.
fn transcript(steps: &str, listed_at_any_version: &[&str]) -> (Transcript, Vec<ClusterState>) {
    let mut transcript = Transcript::default();
    let mut state = ClusterState::new();
    let mut states = Vec::new();
    transcript.listed_at_any_version = listed_at_any_version.iter().copied().map(Into::into).collect();
    for (step, line) in (0..).zip(steps.split('\n')) {
        for (what, object) in line.split(',').filter_map(|entry| entry.trim().split_once(' ')) {
            let (resource, name) = object.split_once('/').unwrap();
            let object = Target { resource: resource.into(), name: name.into(), ..Target::default() };
            let change = match serde_json::from_value(what.into()) {
                Ok(kind) => Change::Event(kind),
                Err(_) => {
                    let verb = serde_json::from_value(what.into()).unwrap();
                    Change::Write { verb, has_precondition: what == "update", seen: 1 }
                }
            };
            match what {
                "create" => state.insert(Key::of_target(&object), "{}".into()),
                "delete" => state.remove(&Key::of_target(&object)),
                _ => None,
            };
            transcript.push(
                Duration::from_secs(10 * step),
                object,
                change,
                name.strip_prefix("v").and_then(|version| version.parse().ok()),
            );
        }
        transcript.end_step();
        states.push(state.clone());
    }
    (transcript, states)
}

fn derived(first: &str, second: &str, listed: &[&str], seed: u64) -> Vec<String> {
    let (first, states) = transcript(first, listed);
    let (second, _) = transcript(second, listed);
    let brief = |plan: Plan| {
        assert!(plan.check(states.len() - 1).is_ok(), "{plan:?}");
        let kind = plan.kind;
        let step = plan.step;
        let until = plan.until();
        let more = plan.write.map(|write| write.to_string()).into_iter().chain(plan.resource);
        format!("{kind} {step}-{until}{}", more.map(|part| format!(", {part}")).collect::<String>())
    };
    let mut plans = derive::derive([&first, &second], &states, seed);
    plans.sort_by_key(|(place, plan)| (*place, plan.kind));
    plans.into_iter().map(|(_, plan)| brief(plan)).collect()
}

fn of_kind<'a>(plans: &'a [String], kind: &str) -> Vec<&'a str> {
    let mut plans = Vec::from_iter(plans.iter().filter_map(|plan| plan.strip_prefix(kind)).map(str::trim));
    plans.sort_unstable();
    plans
}

const RECREATE: &str = "
    ADDED owners/w, create pods/a, ADDED pods/a, update owners/w
    DELETED owners/w, delete pods/a, DELETED pods/a
    ADDED owners/w, create pods/a, ADDED pods/a, update owners/w";

#[test]
fn the_kinds_take_turns_and_deletions_come_first() {
    let plans = derived(RECREATE, RECREATE, &["owners", "pods"], 0);
    let kinds = plans.iter().map(|plan| plan.split(' ').next().unwrap());
    assert_eq!(Vec::from_iter(kinds.take(6)), PlanKind::ALL.map(|kind| kind.to_string())[..6]);
    assert_eq!(
        plans[..3],
        ["crash", "lost-answer", "failed-write"].map(|kind| format!("{kind} 2-2, delete of pods/a"))
    );
    let shuffled = derived(RECREATE, RECREATE, &["owners", "pods"], 1);
    assert_ne!(plans, shuffled);
    assert_eq!(of_kind(&plans, ""), of_kind(&shuffled, ""));
}

#[test]
fn only_what_is_listed_at_any_version_can_be_stale_and_only_an_undone_write_is_repeated() {
    assert_eq!(of_kind(&derived(RECREATE, RECREATE, &[], 0), "stale"), [""; 0]);
    assert_eq!(
        of_kind(&derived(RECREATE, RECREATE, &["owners", "others"], 0), "stale"),
        [
            "0-1",
            "0-1, owners",
            "1-2",
            "1-2, create of pods/a",
            "1-2, create of pods/a, owners",
            "1-2, owners",
            "2-3",
            "2-3, delete of pods/a",
            "2-3, delete of pods/a, owners",
            "2-3, owners"
        ]
    );
}

#[test]
fn a_plan_names_only_what_both_references_did() {
    let first = format!("\ncreate pods/x1, create pods/x2, patch nodes/n, {}", "update owners/w, ".repeat(9));
    let second = format!("\ncreate pods/y1, create pods/y2, {}", "update owners/w, ".repeat(7));
    assert_eq!(
        of_kind(&derived(&first, &second, &[], 0), "crash 1-1,"),
        [
            "create of pods/*",
            "create of pods/* (number 2)",
            "update of owners/w",
            "update of owners/w (number 2)",
            "update of owners/w (number 7)"
        ]
    );
}

#[test]
fn a_resource_lags_only_while_another_can_make_the_controller_act() {
    let steps = "\nADDED secrets/s\nADDED owners/w, create pods/a\nMODIFIED owners/w\nMODIFIED owners/w";
    let plans = derived(steps, steps, &[], 0);
    assert_eq!(of_kind(&plans, "lag"), ["1-2, secrets"]);
    let restless = steps.replace("ADDED owners", "update others/v7, MODIFIED others/v7, ADDED owners");
    assert!(!derived(&restless, &restless, &[], 0).contains(&"lag 2-2, owners".into()));
    assert_eq!(of_kind(&plans, "missed"), ["1-2", "2-2", "2-3"]);
}

#[test]
fn each_released_plan_loads_and_is_written_as_it_was() {
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    let workload = Workload::load(
        &root.join("workloads/bindings.yaml"),
        &["default"],
        crate::Needs { reset: false, steps: true },
    )
    .unwrap();
    for kind in PlanKind::ALL {
        let file = root.join(format!("tests/fixtures/plans-v1/{kind}.yaml"));
        let plan = Plan::load(&file, &workload).unwrap();
        let keys = |text: &str| Vec::from_iter(text.lines().skip(1).map(String::from));
        assert_eq!(plan.kind, kind);
        assert_eq!(keys(&plan.to_yaml(&workload).unwrap()), keys(&std::fs::read_to_string(file).unwrap()));
    }
}
