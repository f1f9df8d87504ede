//! A workload's manifests, against the real kubectl.

use serde_json::{Value, json};

use super::Bench;
use crate::support::{assert_contains, process::run};

const SCALARS: &str = "0400, 0644, 08, 0o17, 0x1F, -0x1f, 0b11, -0, 00, +1, 1_000, 1.0, 1.50, .5, 5., 1e3, 1E-2, 1e999, 0x, 1.2.3, \
    9223372036854775807, -9223372036854775808, 1e21, 2001-01-01, 2001-01-01T10:00:00Z, '0400', \"yes\", y, N, yes, yEs, On, \
    off, tRUE, TRUE, ~, Null, nULL, =, +, inf, nan, !!str 1, !!int '7', !!float 2, !!binary aGk=, !local 5, \"\\x7f\\N\\L\"";

/// Each file's name and text. All their objects have the label `case`.
fn files() -> Vec<(&'static str, String)> {
    let head = |version: &str, kind: &str, name: &str| {
        format!("apiVersion: {version}\nkind: {kind}\nmetadata: {{name: {name}, labels: {{case: {name}}}}}\n")
    };
    let widget = |name, spec: &str| format!("{}spec:\n{spec}\n", head("manifests.test/v1", "Thing", name));
    let pod =
        |name, spec: &str| format!("{}template: {{spec: {{{spec}}}}}\n", head("v1", "PodTemplate", name));
    let item =
        |name: &str| json!({"metadata": {"name": name, "labels": {"case": name}}, "data": {"k": "é\u{85}"}});
    let typed =
        |name| format!(r#"{{"apiVersion": "v1", "kind": "ConfigMap", {}"#, &item(name).to_string()[1..]);
    vec![
        (
            "scalars.yaml",
            widget(
                "scalars",
                &format!("  all: [{SCALARS}]\n  time: 1:30\n  text: >-\n    a\n    b\n\n    c"),
            ),
        ),
        (
            "keys.yaml",
            widget("keys", "  on: 1\n  n: 2\n  010: 3\n  1.5: 4\n  same: 1\n  same: 2\n  empty:\n  '<<': 5"),
        ),
        (
            "merges.yaml",
            widget("merges", "  a: &a {k: 1, l: 1}\n  b: &b {k: 2, m: 2}\n  c: {l: 3, <<: [*a, *b], m: 3}"),
        ),
        (
            "modes.yaml",
            pod(
                "modes",
                "containers: [{name: c, image: i}], volumes: [{name: v, secret: {secretName: s, defaultMode: 0400}}]",
            ),
        ),
        (
            "repeats.yaml",
            pod(
                "repeats",
                "containers: [{name: c, image: i, env: [{name: A, value: a}, {name: A, value: b}]}]",
            ),
        ),
        (
            "nulls.yaml",
            pod(
                "nulls",
                "containers: [{name: c, image: i, env: null, resources: }], nodeSelector: {a: null}",
            ),
        ),
        (
            "list.json",
            json!({"apiVersion": "v1", "kind": "ConfigMapList", "items": [item("one"), item("two")]})
                .to_string(),
        ),
        ("stream.json", format!("{}\n{}", typed("three"), typed("four"))),
        (
            "windows.yaml",
            format!(
                "\u{feff}---\n# nothing\n---\n{}data:\n  k: |\n    v\n...\n",
                head("v1", "ConfigMap", "windows")
            )
            .replace('\n', "\r\n"),
        ),
        (
            "scaffold.yaml",
            format!(
                "{}spec:\n  # TODO(user): Add fields here\n",
                head("manifests.test/v1", "Thing", "scaffold")
            ),
        ),
        ("utf16.yaml", head("v1", "ConfigMap", "utf16")),
    ]
}

/// Plays `setup` once, and returns what is printed.
async fn set_up(bench: &Bench, setup: &str) -> String {
    let workload = format!("version: 1\nreset: []\nsetup:\n{setup}\nsteps: [run: ['true']]");
    std::fs::write(bench.files.path("w.yaml"), workload).unwrap();
    let finished = run(&mut bench.command("--workload w.yaml", "steps: [sleep: 1ms]", "exit 7")).await;
    finished.stderr + &finished.stdout
}

async fn stored(bench: &Bench) -> Vec<Value> {
    let list: Value =
        bench.files.run("get things,podtemplates,configmaps -l case -o json").await.ok().parse().unwrap();
    let mut objects = list["items"].as_array().unwrap().clone();
    objects.iter_mut().for_each(|object| object["metadata"] = object["metadata"]["labels"].take());
    objects
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn whatever_kubectl_takes_gives_the_same_stored_object() {
    let (ours, theirs) = tokio::join!(Bench::new("manifests"), Bench::new("manifests-kubectl"));
    ours.server.install("manifests.test", "v1", "Thing", "Namespaced").await;
    let dir = ours.files.path("objects");
    std::fs::create_dir_all(dir.join("base")).unwrap();
    for (name, text) in files() {
        let utf16 = || format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        std::fs::write(
            dir.join(name),
            if name == "utf16.yaml" { utf16() } else { text.clone().into_bytes() },
        )
        .unwrap();
    }
    let kustomization =
        "configMapGenerator: [{name: made, literals: [k=v], options: {labels: {case: made}}}]";
    std::fs::write(dir.join("base/kustomization.yaml"), kustomization).unwrap();
    let inline = "{apiVersion: manifests.test/v1, kind: Thing, metadata: {name: inline, labels: {case: inline}}, spec: {mode: 0400, y: 1.0}}";
    std::fs::write(theirs.files.path("inline.yaml"), format!("---\n{inline}")).unwrap();

    let generated =
        "{apiVersion: v1, kind: ConfigMap, metadata: {generateName: g-, labels: {case: generated}}}";
    std::fs::write(theirs.files.path("generated.yaml"), format!("---\n{generated}")).unwrap();
    theirs.files.run("create -f generated.yaml").await.ok();
    theirs.files.run(&format!("apply --validate=warn -f inline.yaml -f {}", dir.display())).await.ok();
    theirs.files.run(&format!("create -k {}/base", dir.display())).await.ok();
    let printed = set_up(
        &ours,
        &format!("- apply: objects\n- kustomize: objects/base\n- apply: [{inline}, {generated}]"),
    )
    .await;
    assert_contains(&printed, "exit status: 7");
    let (ours, theirs) = tokio::join!(stored(&ours), stored(&theirs));
    assert_eq!((ours.len(), theirs.len()), (16, 16));
    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_manifest_that_cannot_be_applied_is_refused_with_its_place_and_cause() {
    let bench = Bench::new("bad-manifests").await;
    std::fs::create_dir(bench.files.path("folder")).unwrap();
    let object = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";
    for (text, cause) in [
        (
            format!("{object}---\nkind: ConfigMap\napiVersion: v1"),
            "a.yaml, document 2: metadata.name is missing",
        ),
        (object.replace("a}", "123}"), "metadata.name is not a string"),
        (
            format!("{object}data:\n  k: {{{{ .Values.k }}}}"),
            "a.yaml:5: a key must be a string; if this is a template",
        ),
        (format!("{object}data: [hunter22"), "a.yaml:4"),
    ] {
        std::fs::write(bench.files.path("folder/a.yaml"), text).unwrap();
        let printed = set_up(&bench, "- apply: folder").await;
        assert!(printed.contains(cause) && !printed.contains("hunter22"), "{printed}");
    }
    std::fs::write(bench.files.path("folder/a.yaml"), "- {op: remove, path: /data}").unwrap();
    std::fs::write(bench.files.path("folder/kustomization.yaml"), "resources: [absent.yaml]").unwrap();
    assert_contains(&set_up(&bench, "- apply: folder").await, "use the step `kustomize: FOLDER`");
    assert_contains(&set_up(&bench, "- kustomize: folder").await, "absent.yaml");

    let large = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"k": "x".repeat(8 << 20)}});
    std::fs::write(bench.files.path("large.json"), large.to_string()).unwrap();
    assert_contains(&set_up(&bench, &"- apply: large.json\n".repeat(8)).await, "over the limit of 64 MiB");
}
