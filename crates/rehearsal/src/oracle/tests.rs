//! The comparison and the count of changes, from tables of states.

use serde_json::{Value, json};

use super::*;

fn key(name: &str) -> Key {
    let (resource, name) = name.split_once('/').unwrap_or(("configmaps", name));
    Key { resource: resource.into(), namespace: "n".into(), name: name.into(), ..Key::default() }
}

fn scope() -> Footprint {
    Footprint([Key { namespace: "n".into(), ..Key::default() }].into())
}

/// Builds a state from YAML such as `a: {data: {x: 1}}, secrets/b: {}`. `NOW` stands for the current time.
fn snapshot(yaml: &str) -> ClusterState {
    let yaml = yaml.replace("NOW", &format!("'{}'", jiff::Timestamp::now()));
    let objects: BTreeMap<String, Value> = serde_saphyr::from_str(&format!("{{{yaml}}}")).unwrap();
    let entries = objects.into_iter().map(|(name, mut object)| {
        let key = key(&name);
        object["metadata"]["name"] = key.name.as_str().into();
        object["metadata"]["namespace"] = "n".into();
        (key, object.to_string().into())
    });
    entries.collect()
}

/// An empty second reference stands for one that equals the first.
fn differences([first, second, run]: [&str; 3]) -> String {
    let states = [first, if second.is_empty() { first } else { second }, run].map(snapshot);
    let mut secrets = SecretValues::default();
    let stored = states.iter().flatten().filter(|(key, _)| key.resource == "secrets");
    stored.for_each(|(_, secret)| secrets.add(&secret.parse().unwrap()));
    let found = compare([&states[0], &states[1]], &states[2], &scope(), &secrets).differences;
    Vec::from_iter(found.iter().map(ToString::to_string)).join("; ").replace("configmaps/n/", "")
}

#[test]
fn a_difference_is_named_with_its_place_and_both_values() {
    let generated =
        |suffix: &str, size: u8| format!("a-{suffix}: {{metadata: {{generateName: a-}}, size: {size}}}, ");
    let pair = |one, other| generated(one, 1) + &generated(other, 2);
    let first = pair("bbbbb", "ccccc");
    let second = pair("zzzzz", "xxxxx");
    for (states, expected) in [
        (["a: {}, b: {}", "", "a: {}, c: {}"], "b is missing; c is extra"),
        (
            ["a: {data: {x: 1, k/y: 2}}", "", "a: {data: {x: 3, z: 4}}"],
            "a: /data/k~1y is absent, and should be 2; a: /data/x is 3, and should be 1; a: /data/z is 4, and should be absent",
        ),
        (["a: {x: r1, v: 1}", "a: {x: r2, v: 1}", "a: {x: r3, v: 2}"], "a: /v is 2, and should be 1"),
        (
            ["a: {data: {generation: 1}}", "", "a: {data: {generation: 2}}"],
            "a: /data/generation is 2, and should be 1",
        ),
        (["a: {x: r1}", "a: {x: r2}", "a: {}"], r#"a: /x is absent, and should be "r1""#),
        (["a: {l: [1, 2]}", "", "a: {l: [2]}"], "a: /l/- is absent, and should be 1"),
        (
            ["a: {l: [{type: A, s: 1}, {type: B, s: 2}]}", "", "a: {l: [{type: B, s: 1}, {type: A, s: 1}]}"],
            "a: /l/0/s is 1, and should be 2",
        ),
        (
            ["a: {}", "", "a: {metadata: {deletionTimestamp: NOW}}"],
            r#"a: /metadata/deletionTimestamp is "<time>", and should be absent"#,
        ),
        (
            ["a: {t: '2001-01-01T00:00:00Z'}", "", "a: {t: '2002-01-01T00:00:00Z'}"],
            r#"a: /t is "2002-01-01T00:00:00Z", and should be "2001-01-01T00:00:00Z""#,
        ),
        (
            [
                "a: {metadata: {uid: u1}}, b: {owner: u1}",
                "a: {metadata: {uid: u2}}, b: {owner: u2}",
                "a: {metadata: {uid: u3}}, b: {owner: old}",
            ],
            r#"b: /owner is "old", and should be "<uid>""#,
        ),
        ([&first, &second, &(pair("ddddd", "fffff") + &generated("ggggg", 1))], "a-* is extra"),
        (
            [&first, &second, &(generated("ddddd", 1) + &generated("fffff", 1))],
            "a-*: /size is 1, and should be 2",
        ),
        (["j-1a: {}", "j-2b: {}", "j-3c: {}, j-4d: {}"], "j-4d is extra"),
        (
            [
                "pods/web-0: {metadata: {generateName: web-}}",
                "",
                "pods/web-1: {metadata: {generateName: web-}}",
            ],
            "pods/n/web-0 is missing; pods/n/web-1 is extra",
        ),
    ] {
        assert_eq!(differences(states), expected, "{states:?}");
    }
}

#[test]
fn chance_and_history_are_no_difference() {
    let deployment = |revision: u8| {
        format!(
            "a: {{metadata: {{annotations: {{deployment.kubernetes.io/revision: '{revision}'}}}}, status: {{observedGeneration: {revision}}}}}"
        )
    };
    for states in [
        ["a: {x: r1}", "a: {x: r2}", "a: {x: r3}"],
        ["a: {x: 1}", "a: {}", "a: {x: 2}"],
        ["a: {data: {k1: 1}}", "a: {data: {k2: 1}}", "a: {data: {k3: 1}}"],
        ["a: {l: [1]}", "a: {l: [1, 2]}", "a: {l: [3, 4, 5]}"],
        ["a: {l: [x, z]}", "", "a: {l: [z, x]}"],
        [
            "a: {l: [{r: 1, k: a}, {r: 2, k: b}]}",
            "a: {l: [{r: 3, k: b}, {r: 4, k: a}]}",
            "a: {l: [{r: 5, k: b}, {r: 6, k: a}]}",
        ],
        ["a: {at: NOW, lastScaleTime: NOW}", "", "a: {at: NOW}"],
        ["a: {metadata: {finalizers: [], labels: {}}}", "", "a: {}"],
        ["j-1a: {for: j-1a}", "j-2b: {for: j-2b}", "j-3c: {for: j-3c}"],
        [&deployment(3), "", &deployment(2)],
        ["replicasets.apps/old: {spec: {replicas: 0}}, controllerrevisions.apps/r: {}", "", " "],
    ] {
        assert_eq!(differences(states), "", "{states:?}");
    }
}

#[test]
fn a_secrets_values_are_never_shown_even_where_they_were_copied() {
    // These are `hunter22` and `letmein9`.
    let [expected, found] =
        [("aHVudGVyMjI=", "hunter22"), ("bGV0bWVpbjk=", "letmein9")].map(|(encoded, plain)| {
            format!("secrets/s: {{data: {{k: '{encoded}'}}}}, a: {{url: 'db://u:{plain}@host'}}")
        });
    let shown = differences([&expected, "", &found]);
    assert_eq!(shown.matches("(a Secret's value)").count(), 4, "{shown}");
    assert!(shown.contains("secrets/n/s: /data/k is") && shown.contains("a: /url is"), "{shown}");
}

#[test]
fn only_what_was_written_to_is_in_scope() {
    let global = |name: &str| Key { namespace: "".into(), ..key(name) };
    let mut scope = scope();
    [global("nodes/mine"), global("volumes/")].into_iter().for_each(|written| scope.add(written));
    let objects = [
        key("pods/any"),
        global("nodes/mine"),
        global("volumes/any"),
        global("nodes/other"),
        Key { namespace: "m".into(), ..key("a") },
    ];
    assert_eq!(objects.map(|object| scope.contains(&object)), [true, true, true, false, false]);
}

/// `+a` creates `a`, `+a<b` with the latest `b` as its owner, and `+a*` with a generated name. `-a` deletes it.
fn changes(script: &str) -> Changes {
    let key = |name: &str| match name.starts_with('s') {
        true => Key { resource: "statefulsets.apps".into(), ..key(name) },
        false => key(name),
    };
    let mut changes = Changes::default();
    let mut uids = BTreeMap::new();
    for (uid, word) in script.split_whitespace().enumerate() {
        let (name, owner) = word[1..].split_once('<').unwrap_or((word[1..].trim_end_matches('*'), ""));
        match &word[..1] {
            "-" => changes.saw_deletion(&key(name)),
            "~" => changes.saw_new_spec(&key(name)),
            "!" => changes.note_request_to_delete(key(name)),
            _ => {}
        }
        if !word.starts_with('+') {
            continue;
        }
        let owners = Vec::from_iter(uids.get(owner).map(|uid| json!({"uid": uid})));
        let prefix = word.ends_with('*').then_some("g-");
        changes.saw(
            &key(name),
            &json!({"name": name, "uid": uid.to_string(), "generateName": prefix, "ownerReferences": owners}),
        );
        uids.insert(name, uid.to_string());
    }
    changes
}

#[test]
fn a_change_is_needless_if_neither_reference_made_it_as_often() {
    for (scripts, expected) in [
        (["+a", "+a", "+a -a +a"], "a was deleted once, and without faults never"),
        (["+a", "+a", "+a +a"], "a was deleted once, and without faults never"),
        (["+a -a", "+a -a", "+a -a +a"], "a was made anew once, and without faults never"),
        (["", "", "+a -a +a -a"], "a was deleted 2 times, and without faults never"),
        (["+a", "+a -a +a", "+a -a +a"], ""),
        (["+a -a +a", "+a -a +a", "+a"], ""),
        (["", "", "+g-bbbbb* -g-bbbbb"], ""),
        (["+j1 -j1", "+j2 -j2", "+j3 -j3"], ""),
        (["+p +c<p -p -c", "+p +c<p -p -c", "+p +c<p -p -c +c<p -c"], ""),
        (["+p -p", "+p -p", "+p -p +c<p +g<c -g -c +c<p +g<c -g -c"], ""),
        // `s` is a StatefulSet, `~` gives it a new spec, and `!` is COMMAND's request to delete.
        (["+s +p<s +c<p", "+s +p<s +c<p", "+s +p<s +c<p -p -c +p<s +c<p"], ""),
        (["+s +p<s", "+s +p<s", "+s +p<s !p -p +p<s"], "p was deleted once, and without faults never"),
        (["+s +p<s", "+s +p<s", "+s +p<s ~s -p +p<s"], "p was deleted once, and without faults never"),
        (["+o +p<o", "+o +p<o", "+o +p<o -p +p<o"], "p was deleted once, and without faults never"),
    ] {
        let [first, second, run] = scripts.map(changes);
        let found = needless([&first, &second], &run, &scope());
        assert_eq!(
            String::from_iter(found.into_iter().map(|(_, message)| message)).replace("configmaps/n/", ""),
            expected,
            "{scripts:?}"
        );
    }
}

#[test]
fn a_change_from_before_the_moment_is_forgiven_and_a_later_one_is_not() {
    let until_moment = changes("+a +b");
    let whole = changes("+a +b -a");
    let mut run = changes("+a +b -a +a");
    run.forgive([&until_moment; 2]);
    run.saw_deletion(&key("a"));
    run.saw_deletion(&key("b"));
    let found = needless([&whole; 2], &run, &scope());
    assert_eq!(Vec::from_iter(found.into_iter().map(|(object, _)| object)), [key("b")]);
}

#[test]
fn a_condition_that_one_side_lacks_is_history_only_if_it_was_true_and_is_false() {
    // Each letter is one version of the object, in which the condition is true or false.
    let state = |history: &str| {
        let version = |more: Option<Value>| {
            let conditions =
                Vec::from_iter(more.into_iter().chain([json!({"type": "Available", "status": "True"})]));
            json!({"metadata": {"name": "a"}, "status": {"conditions": conditions}})
        };
        let object = history.chars().fold(version(None), |old, letter| {
            let mut new = version(Some(
                json!({"type": "Busy", "status": if letter == 't' { "True" } else { "False" }}),
            ));
            normalize::mark_past_conditions(&old, &mut new);
            new
        });
        ClusterState::from([(key("a"), object.to_string().into())])
    };
    for (expected, found, count) in [
        ("tff", "", 0),
        ("", "tf", 0),
        ("tf", "f", 0),
        ("f", "", 1),
        ("", "f", 1),
        ("t", "", 1),
        ("tf", "t", 1),
    ] {
        let compared = compare([&state(expected); 2], &state(found), &scope(), &SecretValues::default());
        assert_eq!(compared.differences.len(), count, "{expected:?} {found:?}");
    }
}

#[test]
fn a_pod_must_be_replaced_with_its_configuration_only_if_the_references_replace_it() {
    for (resource, usage) in [
        ("secrets", "volumes: [{secret: {secretName: c}}]"),
        ("configmaps", "volumes: [{projected: {sources: [{configMap: {name: c}}]}}]"),
        (
            "secrets",
            "containers: [{env: [{valueFrom: {secretKeyRef: {name: c}}}], envFrom: [{secretRef: {name: c}}]}]",
        ),
    ] {
        let state = |uid: &str, data: &str| {
            snapshot(&format!(
                "pods/p: {{metadata: {{uid: {uid}}}, spec: {{{usage}}}}}, {resource}/c: {{data: {{k: {data}}}}}"
            ))
        };
        let before = state("old", "a");
        let kept = state("old", "b");
        let replaced = state("new", "b");
        let found = |first, second, run| {
            let found = unreplaced_pods([[&before, first], [&before, second]], [&before, run], &scope());
            String::from_iter(found.iter().map(ToString::to_string))
        };
        assert_eq!(
            found(&replaced, &replaced, &kept),
            format!(
                "pods/n/p: /metadata/uid is as before, and should be new, since {resource}/n/c has changed"
            )
        );
        assert_eq!(found(&replaced, &replaced, &replaced), "");
        assert_eq!(found(&replaced, &kept, &kept), "");
        // The references have replaced it for another reason.
        let restarted = state("new", "a");
        assert_eq!(found(&restarted, &restarted, &kept), "");
    }
}
