//! `shardgate check`, the examples, and what a bad config is told.

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{assert_contains, gate::shardgate, pki, process::run};

const GOOD: &str = "\
version: 1
listen:
  address: 127.0.0.1:8443
  certFile: server.crt
  keyFile: server.key
shards:
  - name: a
    kind: kubernetes
    url: https://localhost:6443
    caFile: ca.crt
clusters:
  - name: 0123
    shard: a
    paths: [root:org]
migration:
  retryAfter: 2s
";

async fn check(text: &str) -> crate::support::process::Finished {
    let dir = TempDir::new().unwrap();
    pki::write_all(dir.path());
    std::fs::write(dir.path().join("token"), "secret").unwrap();
    std::fs::write(dir.path().join("gate.yaml"), text).unwrap();
    run(&mut shardgate(dir.path(), "check --config gate.yaml -o json")).await
}

#[tokio::test]
async fn every_example_passes_with_the_files_that_certs_writes() {
    let dir = TempDir::new().unwrap();
    run(&mut shardgate(dir.path(), "certs")).await.ok();
    assert_contains(&run(&mut shardgate(dir.path(), "certs")).await.error(), "--force");
    std::fs::create_dir(dir.path().join("config")).unwrap();
    let examples =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap().map(Result::unwrap);
    let mut checked = 0;
    for example in examples.filter(|entry| entry.path().extension().is_some_and(|ending| ending == "yaml")) {
        let name = format!("config/{}", example.file_name().display());
        std::fs::copy(example.path(), dir.path().join(&name)).unwrap();
        assert_contains(
            &run(&mut shardgate(dir.path(), &format!("check --config {name}"))).await.ok(),
            "is valid",
        );
        checked += 1;
    }
    assert_eq!(checked, 3);
    assert!(!dir.path().join("config/state").exists(), "check writes nothing");
}

#[tokio::test]
async fn certs_writes_keys_on_the_curve_that_servers_verify_quickly() {
    let dir = TempDir::new().unwrap();
    run(&mut shardgate(dir.path(), "certs")).await.ok();
    for name in ["ca", "server", "proxy-client"] {
        let key = std::fs::read_to_string(dir.path().join(format!("certs/{name}.key"))).unwrap();
        let key = rcgen::KeyPair::from_pem(&key).unwrap();
        assert_eq!(key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256, "{name}");
    }
}

#[tokio::test]
#[ignore = "needs OpenSSL; run scripts/test"]
async fn the_gates_of_the_kcp_installation_pass_with_the_files_that_its_script_writes() {
    let dir = TempDir::new().unwrap();
    for file in
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config/kcp")).unwrap().map(Result::unwrap)
    {
        if file.path().is_file() {
            std::fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
        }
    }
    run(&mut shardgate(dir.path(), "certs")).await.ok();
    run(tokio::process::Command::new("bash").arg(dir.path().join("make-certs"))).await.ok();
    for shard in ["root", "beta"] {
        assert_contains(
            &run(&mut shardgate(dir.path(), &format!("check --config gate-{shard}.yaml"))).await.ok(),
            "is valid",
        );
    }
}

#[tokio::test]
async fn a_file_reads_the_same_however_it_was_saved() {
    let clean = check(GOOD).await.ok();
    assert_eq!(serde_json::from_str::<Value>(&clean).unwrap()["shards"][0]["clusters"][0], "0123");
    for saved in [
        GOOD.replace('\n', "\r\n"),
        format!("\u{feff}{GOOD}"),
        format!("# mine\n---\n{GOOD}\n\n"),
        format!("{GOOD}admin:\nstate:\n"),
    ] {
        assert_eq!(check(&saved).await.ok(), clean, "{saved:?}");
    }
}

#[tokio::test]
async fn a_bad_config_names_its_file_line_and_key() {
    let second_shard = "    caFile: ca.crt\n  - {name: a, url: 'https://localhost'}\n";
    let one_ca =
        "authentication:\n  clientCAFile: ca.crt\n  requestHeader: {clientCAFile: ca.crt}\nmigration:";
    let replicas =
        |keys| format!("admin: {{tokenFile: token}}\nstate: {{kubernetes: {{{keys}}}}}\nmigration:");
    for (from, to, place, cause) in [
        ("version: 1", "version: 2\nnew: true", "1: version", "reads version 1"),
        ("version: 1\n", "", "1: version", "missing"),
        ("migration:", "migrations:", "15: migrations", "unknown field"),
        ("caFile", "cafile", "10: shards[0].cafile", "caFile"),
        ("kubernetes", "k8s", "8: shards[0].kind", "kcp"),
        ("2s", "2", "16: migration.retryAfter", "500ms"),
        ("127.0.0.1:8443", "8443", "3: listen.address", "IP address and a port"),
        ("127.0.0.1:8443", "127.0.0.1:9443", "1: admin.address", "own port"),
        ("migration:", "admin: {address: '0.0.0.0:1'}\nmigration:", "15: admin.address", "needs TLS"),
        ("  keyFile: server.key\n", "", "4: listen.certFile", "needs a keyFile"),
        ("server.key", "proxy-client.key", "5: listen.keyFile", "not the key"),
        ("server.key", "server.crt", "5: listen.keyFile", "no unencrypted PEM private key"),
        ("ca.crt", "absent.crt", "10: shards[0].caFile", "absent.crt"),
        ("https://localhost:6443", "localhost:6443", "9: shards[0].url", "https://host:6443"),
        ("https://localhost:6443", "https://localhost:99999", "9: shards[0].url", "port"),
        ("https://localhost", "http://shard.example", "9: shards[0].url", "loopback only"),
        ("url: https://localhost:6443", "urls: []", "9: shards[0].urls", "1 to 16"),
        (
            "url: https://localhost:6443",
            "urls: ['https://a', 'b:1']",
            "9: shards[0].urls[1]",
            "https://host:6443",
        ),
        ("url: https://localhost:6443", "urls: ['https://a', 'https://a/']", "9: shards[0].urls[1]", "twice"),
        ("    caFile: ca.crt\n", "    urls: ['https://a']\n", "10: shards[0].urls", "not both"),
        (
            "migration:",
            &replicas("outOfTouchTimeout: 0s"),
            "16: state.kubernetes.outOfTouchTimeout",
            "at least 1s",
        ),
        ("    caFile: ca.crt\n", second_shard, "11: shards[1].name", "two shards"),
        ("migration:", "state:\n  kubernetes:\nmigration:", "16: state.kubernetes", "admin.tokenFile"),
        ("migration:", "state: {dir: d, kubernetes: {}}\nmigration:", "15: state.dir", "either"),
        ("migration:", &replicas("replica: Gate_0"), "16: state.kubernetes.replica", "lower-case"),
        ("migration:", &replicas("name: a.b"), "16: state.kubernetes.name", "inner hyphens"),
        (
            "migration:",
            &replicas("advertise: '10.0.0.1:9443'"),
            "16: state.kubernetes.advertise",
            "use https",
        ),
        ("migration:", "limits: {headerTimeout: 0s}\nmigration:", "15: limits.headerTimeout", "above zero"),
        ("migration:", "shutdown: {delay: 10s}\nmigration:", "15: shutdown.delay", "twice as long"),
        ("0123", "Team", "12: clusters[0].name", "lower-case"),
        ("shard: a", "shard: b", "13: clusters[0].shard", "one of a"),
        (
            "[root:org]",
            "[root:org]\n  - {name: x, paths: [root:org]}",
            "15: clusters[1].paths[0]",
            "\"0123\"",
        ),
        ("migration:", "defaultCluster: x\nmigration:", "15: defaultCluster", "declare"),
        (
            "migration:",
            "authentication: {clientCAFile: ca.crt}\nmigration:",
            "7: shards[0].proxyClient",
            "missing",
        ),
        ("migration:", "kcp: {kubeconfig: absent}\nmigration:", "15: kcp.kubeconfig", "absent"),
        (
            "migration:",
            "kcp: {kubeconfig: x, identityHash: a/b}\nmigration:",
            "15: kcp.identityHash",
            "APIExport",
        ),
        (
            "clusters:",
            "  - {name: b, url: 'https://b'}\nkcp: {kubeconfig: x}\nclusters:",
            "12: kcp",
            "exactly one shard",
        ),
        ("clusters:", "    etcd: {endpoints: []}\nclusters:", "11: shards[0].etcd.endpoints", "at least one"),
        (
            "clusters:",
            "    etcd: {endpoints: [\"etcd:2379\"]}\nclusters:",
            "11: shards[0].etcd.endpoints[0]",
            "https://host:2379",
        ),
        (
            "clusters:",
            "    etcd: {endpoints: [\"https://e\"], keyFile: k}\nclusters:",
            "11: shards[0].etcd",
            "both certFile and keyFile",
        ),
        ("migration:", one_ca, "17: authentication.requestHeader", "allowedNames"),
        ("  retryAfter: 2s", "  retryAfter: 2s\n  retryAfter: 3s", "17:", "retryAfter"),
    ] {
        let error = check(&GOOD.replace(from, to)).await.error();
        assert_contains(&error, &format!("gate.yaml:{place}"));
        assert_contains(&error, cause);
    }
}
