//! Credentials that are replaced on disk.

use std::{cell::Cell, os::unix::fs::symlink, time::Duration};

use serde_json::json;
use tempfile::TempDir;

use super::{PODS, WATCH};
use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::Client,
    kube::Kubectl,
    mock::{JSON, Mock},
    pki::{self, Authority, PROXIES, SERVERS, USERS, subject},
    process::Background,
    until,
};

async fn served_certificate(client: &Client) -> Vec<u8> {
    let tokio_util::either::Either::Left(stream) = client.connect().await.unwrap() else { panic!("no TLS") };
    stream.get_ref().1.peer_certificates().unwrap()[0].to_vec()
}

/// Runs `change` under requests, none of which may fail.
async fn under_load(client: &Client, change: impl Future<Output = ()>) {
    let (is_over, lasting) = (Cell::new(false), client.sharing().await);
    let rounds = Cell::new(0usize);
    let load = async {
        while !is_over.get() {
            lasting.send("POST", PODS, "{}").await.ok();
            client.http1().get(PODS).await.ok();
            rounds.set(rounds.get() + 1);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::join!(load, async {
        until("the load to begin", async || rounds.get() > 0).await;
        let before = rounds.get();
        change.await;
        // One round may have been under way already.
        assert!(rounds.get() > before + 1, "no whole round of requests fell within the change");
        is_over.set(true);
    });
}

#[tokio::test]
async fn a_serving_certificate_follows_kubernetes_swap_of_a_link_and_a_bad_one_changes_nothing() {
    let (mock, volume) = (Mock::start("a").await, TempDir::new().unwrap());
    let publish = |generation: &str, leaf: &pki::Leaf| {
        std::fs::create_dir(volume.path().join(generation)).unwrap();
        leaf.write(&volume.path().join(generation), "tls");
        symlink(generation, volume.path().join("..data_tmp")).unwrap();
        std::fs::rename(volume.path().join("..data_tmp"), volume.path().join("..data")).unwrap();
    };
    publish("..1", &SERVERS.server());
    let mut config = config("kcp", &[&mock.url]);
    for (key, name) in [("certFile", "tls.crt"), ("keyFile", "tls.key")] {
        symlink(format!("..data/{name}"), volume.path().join(name)).unwrap();
        (config["listen"][key], config["admin"][key]) =
            (json!(volume.path().join(name)), json!(volume.path().join(name)));
    }
    let gate = Gate::start(&config).await;
    let client = gate.client.token("t");
    let (mut watch, feed) = mock.open(&client, WATCH, JSON).await;
    let serves = async |leaf: &pki::Leaf| {
        [served_certificate(&client).await, served_certificate(&gate.admin).await]
            == [(); 2].map(|()| leaf.der().0[0].to_vec())
    };
    under_load(&client, async {
        let (second, third) = (SERVERS.server(), SERVERS.server());
        publish("..2", &second);
        until("the new certificate", async || serves(&second).await).await;

        publish("..3", &pki::Leaf { key: second.key.clone(), ..third.clone() });
        until("the error", async || gate.metric("shardgate_reload_problems").await == 2.0).await;
        assert_contains(&gate.run("status --ca-file ca.crt").await.ok(), "is not the key of");
        assert!(serves(&second).await);

        // The bad certificate does not keep other files from being reloaded.
        std::fs::write(gate.path("state/admin.token"), "\u{feff}rotated\r\n").unwrap();
        let rotated = Client::new(&gate.admin.url).token("rotated");
        until("the new token", async || rotated.get("/v1/migrations").await.code == 200).await;
        gate.admin.get("/v1/migrations").await.failure(401);

        publish("..4", &third);
        until("the mended certificate", async || serves(&third).await).await;
        assert_eq!(gate.metric("shardgate_reload_problems").await, 0.0);
    })
    .await;
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Ok(json!({})));
    assert_eq!(gate.logged("cannot reload, so what was read before stays in force").len(), 2);
}

#[tokio::test]
async fn cas_and_the_proxy_certificate_count_from_the_next_request_and_open_watches_go_on() {
    let (mock, gate, with_token) = Mock::behind_gate().await;
    let (successor, veteran) =
        (Authority::new("new users"), gate.client.certificate(USERS.client("old", &[])));
    let newcomer = gate.client.certificate(successor.client("new", &[]));
    let watching = veteran.sharing().await;
    let (mut watch, feed) = mock.open(&watching, WATCH, JSON).await;
    newcomer.get(PODS).await.failure(401);
    under_load(&with_token, async {
        std::fs::write(gate.path("client-ca.crt"), successor.pem()).unwrap();
        until("the new CA", async || newcomer.get(PODS).await.code == 200).await;
        veteran.get(PODS).await.failure(401);
        // As on an API server, the old CA stops counting on an open connection too. Its watch goes on.
        watching.get(PODS).await.failure(401);

        // Lists and other requests each have connections to replace.
        let lasting = newcomer.sharing().await;
        let pod = format!("{PODS}/one");
        lasting.get(&pod).await.ok();
        let renewed = PROXIES.client("shardgate", &[]);
        // The proxy certificate is renewed while the shard's CA file is invalid, and must count once that is fixed.
        std::fs::write(gate.path("ca.crt"), "").unwrap();
        renewed.write(gate.dir.path(), "proxy-client");
        until("both errors", async || gate.metric("shardgate_reload_problems").await == 2.0).await;
        std::fs::write(gate.path("ca.crt"), SERVERS.pem()).unwrap();
        let presented = json!(renewed.der().0[0].as_ref());
        until("the new proxyClient", async || {
            lasting.get(PODS).await.ok()["link"]["certificate"] == presented
        })
        .await;
        assert_eq!(lasting.get(&pod).await.ok()["link"]["certificate"], presented);

        // The shard's certificate is not from this CA, which only a new connection notices.
        std::fs::write(gate.path("ca.crt"), successor.pem()).unwrap();
        until("the shard's new CA", async || gate.logged("reloaded").len() == 4).await;
        assert_contains(&gate.client.get(PODS).await.failure(503), "UnknownIssuer");
    })
    .await;
    feed.send("{}\n").await;
    assert_eq!(watch.event().await, Ok(json!({})));
}

#[tokio::test]
async fn a_certificate_that_expires_stops_counting_on_its_open_connection() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    let mut params = subject("brief", &[]);
    params.not_after = (std::time::SystemTime::now() + Duration::from_secs(4)).into();
    let client = gate.client.certificate(USERS.sign(params)).sharing().await;
    assert_eq!(client.get(PODS).await.ok()["headers"]["x-remote-user"][0], "brief");
    until("it to expire", async || client.get(PODS).await.code != 200).await;
    assert_contains(&client.get(PODS).await.failure(401), "it has expired");
    assert_eq!(client.token("t").get(PODS).await.ok()["headers"].get("x-remote-user"), None);
}

#[tokio::test]
async fn a_kubeconfig_follows_its_files_but_never_to_another_server() {
    let (mock, other, dir) = (Mock::start("a").await, Mock::start("b").await, TempDir::new().unwrap());
    let point = |url: &str, user| {
        std::fs::write(dir.path().join("source"), Kubectl::as_user(url, user, "n").kubeconfig_text())
            .unwrap();
    };
    let (source, token_file) = (dir.path().join("source"), dir.path().join("token"));
    std::fs::write(&token_file, "first").unwrap();
    point(&mock.url, json!({"tokenFile": token_file}));
    let arguments = format!(
        "--kubeconfig {} --listen 127.0.0.1:0 --admin 127.0.0.1:0 --state-dir state",
        source.display()
    );
    let gate = Gate::serve(TempDir::new().unwrap(), arguments).await;
    // A request for the status makes the gate probe the shard, with the kubeconfig's credential.
    let lends = async |token: &str| {
        gate.admin.get("/v1/status").await.ok();
        mock.echoed().last().unwrap()["headers"]["authorization"][0] == format!("Bearer {token}")
    };
    assert!(lends("first").await);
    std::fs::write(&token_file, "second\n").unwrap();
    until("the token file", async || lends("second").await).await;
    point(&mock.url, json!({"token": "third"}));
    until("the kubeconfig", async || lends("third").await).await;
    point(&other.url, json!({"token": "fourth"}));
    until("the refusal", async || lends("third").await && gate.process.output().contains("needs a restart"))
        .await;
    assert!(other.echoed().is_empty());
}

#[tokio::test]
async fn a_kubeconfig_may_be_a_pipe_and_its_gate_ends_with_the_terminal() {
    let (mock, dir) = (Mock::start("a").await, TempDir::new().unwrap());
    let files = Kubectl::as_user(&mock.url, json!({"token": "t"}), "n");
    let script = r#"exec "$0" serve --kubeconfig <(cat "$1") --listen 127.0.0.1:0 --admin 127.0.0.1:0"#;
    let mut bash = tokio::process::Command::new("bash");
    bash.current_dir(&dir).args(["-c", script, env!("CARGO_BIN_EXE_shardgate")]).arg(&files.kubeconfig);
    let mut gate = Background::start(&mut bash, dir.path().join("log"));
    gate.line_with("serving").await;
    // This reads the mask of caught signals. Sending SIGHUP would show nothing under nohup, which makes it ignored.
    let status = std::fs::read_to_string(format!("/proc/{}/status", gate.child.id().unwrap())).unwrap();
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    assert_eq!(u64::from_str_radix(caught.trim(), 16).unwrap() & 1, 0, "it catches SIGHUP");
}
