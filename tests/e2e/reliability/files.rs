//! Files as people save them, and files made to exhaust a parser. The module `config` tests the config file.

use serde_json::{Value, json};

use super::gate_with;
use crate::support::assert_contains;

fn as_saved(clean: &str) -> [String; 5] {
    [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        clean.trim_end().into(),
        format!("\u{feff}# mine\r\n---\r\n{}\r\n\r\n", clean.replace('\n', "  # why\r\n")),
        format!("---\n{clean}...\n"),
    ]
}

#[tokio::test]
async fn a_fault_file_reads_the_same_however_it_was_saved() {
    let (_mock, gate, _) = gate_with("faults", json!({"enabled": true})).await;
    let clean = "match:\n  clusters: [0123]\n  names: [1e3, 1.10, no]\nrespond:\n  code: 503\n";
    for saved in as_saved(clean) {
        std::fs::write(gate.path("fault.yaml"), &saved).unwrap();
        let added: Value =
            serde_json::from_str(&gate.run("fault add 007 -f fault.yaml -o json").await.ok()).unwrap();
        let read = (&added["name"], &added["match"]["clusters"], &added["match"]["names"]);
        assert_eq!(read, (&json!("007"), &json!(["0123"]), &json!(["1e3", "1.10", "no"])), "{saved:?}");
    }
}

#[tokio::test]
async fn a_scenario_reads_the_same_however_it_was_saved() {
    let (_mock, gate, _) = gate_with("faults", json!({})).await;
    let clean = "version: 1\nname: 1.10\nsteps:\n  - fault: {name: 007, hang: {}}\n  - clear: [007]\n";
    for saved in as_saved(clean) {
        std::fs::write(gate.path("s.yaml"), &saved).unwrap();
        // Only a valid scenario gets as far as the kubeconfig. It would be invalid if `007` were read as a number.
        let ran = gate.run("test --scenario s.yaml --kubeconfig absent -- true").await;
        assert_contains(&ran.stderr, "there is no kubeconfig");
        std::fs::write(gate.path("s.yaml"), saved.replace("[007]", "[7]")).unwrap();
        assert_contains(
            &gate.run("test --scenario s.yaml --kubeconfig absent -- true").await.stderr,
            "steps[1]",
        );
    }
}

#[tokio::test]
async fn an_ambiguous_or_outsized_file_is_refused_with_its_line_and_cause() {
    let (_mock, gate, _) = gate_with("faults", json!({"enabled": true})).await;
    let nine = |name: &str| format!("[{}]", vec![format!("*{name}"); 9].join(", "));
    let laughs: String = (1..12).map(|n| format!("a{n}: &a{n} {}\n", nine(&format!("a{}", n - 1)))).collect();
    let utf16 = "\u{feff}version: 1\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, place, cause) in [
        (b"version: 1\n---\nversion: 1\n".to_vec(), "f.yaml:3:", "document"),
        (b"version: 1\nlisten:\n\taddress: x\n".into(), "f.yaml:3:", "tab"),
        (b"version: 1\n# caf\xe9\n".into(), "f.yaml:2:", "not UTF-8"),
        (utf16, "f.yaml:1:", "not UTF-8"),
        (format!("version: 1\nx: {}", "[".repeat(100_000)).into(), "f.yaml:2:", "nested"),
        (format!("version: 1\nx: {}{}", "[".repeat(70), "]".repeat(70)).into(), "f.yaml:2:", "nested"),
        (format!("version: 1\na0: &a0 [x]\n{laughs}").into(), "f.yaml:", "alias"),
        (vec![b'#'; 17 << 20], "f.yaml", "over 16 MiB"),
    ] {
        std::fs::write(gate.path("f.yaml"), bytes).unwrap();
        let error = gate.run("check --config f.yaml").await.error();
        assert_contains(&error, place);
        assert_contains(&error, cause);
    }
    std::fs::write(gate.path("two.token"), "old\nnew\n").unwrap();
    assert_contains(&gate.run("status --token-file two.token").await.error(), "two.token:2");
}
