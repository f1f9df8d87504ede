//! Tenants with their own hosts, addresses, certificates and CAs behind one gate.

use std::{path::Path, time::Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    gate::{Gate, config, folder_with, shardgate},
    http::Client,
    kube::{ApiServer, Kubectl},
    mock::Mock,
    pki::{Authority, BYPASS, USERS},
    process::{free_port, run},
    until,
};

const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

/// As kubeadm makes them: one CA for the server and the users, whose name is the same in every cluster.
struct Tenant {
    name: String,
    host: String,
    authority: Authority,
    front_proxies: Authority,
}

impl Tenant {
    fn new(name: &str) -> Self {
        let host = format!("{name}.example");
        Self {
            name: name.into(),
            host,
            authority: Authority::new("kubernetes"),
            front_proxies: Authority::new("front-proxy-ca"),
        }
    }

    fn write_files(&self, dir: &Path) {
        self.authority.server_for(&self.host).write(dir, &self.name);
        std::fs::write(dir.join(format!("{}-ca.crt", self.name)), self.authority.pem()).unwrap();
        std::fs::write(dir.join(format!("{}-front.crt", self.name)), self.front_proxies.pem()).unwrap();
    }

    fn entry(&self, shard: &str) -> Value {
        let name = &self.name;
        json!({
            "name": name, "shard": shard, "paths": [format!("root:{name}")], "hosts": [self.host.to_uppercase()],
            "certFile": format!("{name}.crt"), "keyFile": format!("{name}.key"), "clientCAFile": format!("{name}-ca.crt"),
            "requestHeader": {"clientCAFile": format!("{name}-front.crt")},
        })
    }

    fn stranger(&self, gate: &Gate) -> Client {
        gate.client.expecting(&self.host, &self.authority)
    }

    fn admin(&self, gate: &Gate) -> Client {
        self.stranger(gate)
            .certificate(self.authority.client(&format!("{}-admin", self.name), &["system:masters", BYPASS]))
    }
}

fn hosting(urls: &[&str], tenants: &[Tenant]) -> Value {
    let mut config = config("kubernetes", urls);
    config["authentication"] = Value::Null;
    config["defaultCluster"] = Value::Null;
    config["clusters"] =
        tenants.iter().zip('a'..).map(|(tenant, shard)| tenant.entry(&shard.to_string())).collect();
    config
}

async fn start(config: &Value, tenants: &[Tenant]) -> Gate {
    let dir = folder_with(config);
    tenants.iter().for_each(|tenant| tenant.write_files(dir.path()));
    Gate::serve(dir, "--config gate.json".into()).await
}

async fn reload(gate: &Gate, config: &Value) -> Option<String> {
    let ends = || {
        ["reloaded", "cannot reload, so what was read before stays in force"]
            .map(|message| gate.logged(message))
    };
    let count =
        |logged: &[Vec<Value>; 2]| logged.iter().flatten().filter(|line| line["part"] == "Config").count();
    let before = ends();
    std::fs::write(gate.path("gate.json"), config.to_string()).unwrap();
    gate.process.signal("HUP");
    until("the reload", async || count(&ends()) > count(&before)).await;
    ends()[1].get(before[1].len()).map(|line| line["problem"].to_string())
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_certificate_counts_only_in_the_cluster_whose_ca_signed_it() {
    let (a, b) = tokio::join!(ApiServer::shared(0), ApiServer::shared(1));
    a.create_namespace("only-of-one").await;
    let tenants = [Tenant::new("one"), Tenant::new("two")];
    let [one, two] = &tenants;
    let mut config = hosting(&[&a.url, &b.url], &tenants);
    let address = format!("127.0.0.1:{}", free_port());
    config["clusters"][0]["listen"] = json!(address);
    let gate = start(&config, &tenants).await;
    let marker = "/api/v1/namespaces/only-of-one";
    // A Pod knows its server only by the Service's address.
    let as_pod =
        |caller: &Client| caller.at(&format!("https://{address}")).expecting("127.0.0.1", &one.authority);

    let files = Kubectl::new(&one.admin(&gate), "default");
    let mut kubeconfig: Value = serde_json::from_str(&files.kubeconfig_text()).unwrap();
    kubeconfig["clusters"][0]["cluster"]["tls-server-name"] = json!(one.host);
    kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"] =
        json!(BASE64_STANDARD.encode(one.authority.pem()));
    std::fs::write(&files.kubeconfig, kubeconfig.to_string()).unwrap();
    files.run("get namespace only-of-one").await.ok();
    assert_eq!(files.whoami("").await["username"], "one-admin");
    as_pod(&one.admin(&gate)).get(marker).await.ok();
    as_pod(&gate.client.token("root-token")).header("host", &two.host).get(marker).await.ok();
    gate.client
        .certificate(one.authority.client("ann", &["system:masters"]))
        .get(&format!("/clusters/one{marker}"))
        .await
        .ok();
    assert_contains(&gate.client.token("root-token").get(marker).await.failure(404), "names no cluster");

    let front_proxy = two.stranger(&gate).certificate(two.front_proxies.client("front-proxy-client", &[]));
    let front_proxy =
        front_proxy.header("x-remote-user", "two-admin").header("x-remote-group", "system:masters");
    for is_closed in [false, true] {
        for intruder in [two.admin(&gate), front_proxy.clone()] {
            let reused = intruder.sharing().await;
            for caller in [&reused, &intruder.http1()] {
                assert_eq!(
                    caller.send("POST", WHO_AM_I, "{}").await.ok()["status"]["userInfo"]["username"],
                    "two-admin"
                );
                caller.get(marker).await.failure(404);
                for prefix in
                    ["/clusters/one", "/clusters/root:one", "/clusters/%6fne", "/services/x/clusters/one"]
                {
                    assert_contains(
                        &caller.get(&format!("{prefix}{marker}")).await.failure(401),
                        "not accepted",
                    );
                }
                caller.header("host", "One.example.:443").get(marker).await.failure(401);
            }
            as_pod(&intruder).get(marker).await.failure(401);
            intruder.expecting(&one.host, &one.authority).get(marker).await.failure(401);
        }
        if !is_closed {
            gate.close("one").await;
        }
    }
    one.admin(&gate).get(marker).await.ok();
}

#[tokio::test]
async fn tenants_come_go_and_change_their_certificates_while_the_gate_runs() {
    let (a, b) = tokio::join!(Mock::start("a"), Mock::start("b"));
    let tenants = [Tenant::new("one"), Tenant::new("two")];
    let [one, two] = &tenants;
    let mut both = hosting(&[&a.url, &b.url], &tenants);
    let address = format!("127.0.0.1:{}", free_port());
    both["clusters"][1]["listen"] = json!(address);
    let first = hosting(&[&a.url, &b.url], &tenants[..1]);
    let gate = start(&first, &tenants).await;
    assert!(two.admin(&gate).connect().await.is_err());

    let taken = std::net::TcpListener::bind(&address).unwrap();
    assert_contains(&reload(&gate, &both).await.unwrap(), "the `listen` of cluster");
    assert!(two.admin(&gate).connect().await.is_err());
    drop(taken);
    assert_eq!(reload(&gate, &both).await, None);
    let at_own_address = two.admin(&gate).at(&format!("https://{address}"));
    for caller in [&two.admin(&gate), &at_own_address] {
        let echo = caller.get("/api").await.ok();
        assert_eq!(
            (&echo["shard"], &echo["headers"]["x-remote-user"][0]),
            (&json!("b"), &json!("two-admin"))
        );
    }

    // A new tenant gets the name of an old one, whose admin is still connected.
    let connected = one.admin(&gate).sharing().await;
    connected.get("/api").await.ok();
    let successor = Tenant::new("one");
    successor.write_files(gate.dir.path());
    until("the new certificate", async || successor.admin(&gate).connect().await.is_ok()).await;
    successor.admin(&gate).get("/api").await.ok();
    connected.get("/api").await.failure(401);

    assert_eq!(reload(&gate, &first).await, None);
    until("the port to close", async || std::net::TcpStream::connect(&address).is_err()).await;
}

#[tokio::test]
async fn a_connection_from_the_time_of_a_gate_wide_ca_does_not_count_in_a_later_tenant() {
    let (a, b) = tokio::join!(Mock::start("a"), Mock::start("b"));
    let tenants = [Tenant::new("one")];
    let mut alone = hosting(&[&a.url, &b.url], &tenants);
    let mut both = alone.clone();
    alone["authentication"] = json!({"clientCAFile": alone["clusters"][0]["clientCAFile"].take()});
    alone["clusters"][0]["requestHeader"] = Value::Null;
    both["clusters"].as_array_mut().unwrap().push(json!({"name": "two", "shard": "b"}));
    let gate = start(&alone, &tenants).await;
    let connected = tenants[0].admin(&gate).sharing().await;
    let user_in = async |path| {
        connected.get(path).await.json()["headers"]["x-remote-user"].get(0).cloned().unwrap_or_default()
    };
    assert_eq!(user_in("/api").await, "one-admin");
    assert_eq!(reload(&gate, &both).await, None);
    assert_eq!(user_in("/clusters/two/api").await, Value::Null);
    assert_eq!(user_in("/api").await, "one-admin");
}

#[tokio::test]
async fn a_config_that_would_mix_tenants_up_is_refused() {
    let tenants = [Tenant::new("one"), Tenant::new("two")];
    let good = hosting(&["https://127.0.0.1:1", "https://127.0.0.1:2", "https://127.0.0.1:3"], &tenants);
    let dir = folder_with(&good);
    tenants.iter().for_each(|tenant| tenant.write_files(dir.path()));
    run(&mut shardgate(dir.path(), "check --config gate.json")).await.ok();
    for (pointer, value, expected) in [
        (
            "/authentication",
            json!({"clientCAFile": "client-ca.crt"}),
            "move `clientCAFile` to each entry of `clusters`",
        ),
        (
            "/authentication",
            json!({"requestHeader": {"clientCAFile": "ca.crt"}}),
            "move `requestHeader` to each",
        ),
        (
            "/clusters/1/hosts",
            json!(["one.example."]),
            "clusters[1].hosts[0]: this is already a host of cluster \"one\"",
        ),
        ("/clusters/1/hosts", json!(["https://two.example:6443"]), "without a scheme, a port"),
        ("/clusters/1/hosts", json!([]), "no client would get this certificate"),
        ("/clusters/1/keyFile", json!("one.key"), "is not the key of the first certificate"),
        ("/shards/1/kind", json!("kcp"), "kcp has one of each"),
        ("/shards/1/proxyClient", Value::Null, "shards[1].proxyClient: missing"),
        ("/shards/2/proxyClient", Value::Null, "shards[2].proxyClient: missing"),
        ("/listen", json!({"address": "127.0.0.1:0"}), "this cluster needs TLS"),
    ] {
        let mut bad = good.clone();
        *bad.pointer_mut(pointer).unwrap() = value;
        std::fs::write(dir.path().join("gate.json"), bad.to_string()).unwrap();
        assert_contains(&run(&mut shardgate(dir.path(), "check --config gate.json")).await.error(), expected);
    }
}

mod benchmark {
    use super::*;

    const HANDSHAKES: usize = 1000;

    fn cpu_ms(gate: &Gate) -> f64 {
        let stat =
            std::fs::read_to_string(format!("/proc/{}/stat", gate.process.child.id().unwrap())).unwrap();
        stat.split_whitespace().skip(13).take(2).map(|ticks| 10.0 * ticks.parse::<f64>().unwrap()).sum()
    }

    #[tokio::test]
    #[ignore = "a benchmark; name a release build in TEST_BINARY"]
    async fn a_thousand_tenants() {
        println!(
            "\n| Tenants | Start-up (s) | Reload (s) | CPU of a handshake and a request (ms) | Idle CPU (%) | Memory: at the start, after the handshakes (MiB) |"
        );
        let shard = Mock::start("a").await;
        for count in [1, 1000] {
            let tenants = Vec::from_iter((0..count).map(|number| Tenant::new(&format!("t{number}"))));
            let mut config = hosting(&[&shard.url], &[]);
            let template = config["shards"][0].take();
            config["shards"] = json!([]);
            let dir = folder_with(&config);
            for tenant in &tenants {
                let name = &tenant.name;
                tenant.write_files(dir.path());
                let mut entry = template.clone();
                entry["name"] = json!(name);
                config["shards"].as_array_mut().unwrap().push(entry);
                config["clusters"].as_array_mut().unwrap().push(tenant.entry(name));
            }
            std::fs::write(dir.path().join("gate.json"), config.to_string()).unwrap();
            let began = Instant::now();
            let gate = Gate::serve(dir, "--config gate.json".into()).await;
            let start_up = began.elapsed().as_secs_f64();
            let at_start = gate.memory_kib("VmRSS") / 1024;
            let began = Instant::now();
            assert_eq!(reload(&gate, &config).await, None);
            let reloaded = began.elapsed().as_secs_f64();
            let before = cpu_ms(&gate);
            tokio::time::sleep(std::time::Duration::from_secs(20)).await;
            let idle = (cpu_ms(&gate) - before) / 200.0;
            let before = cpu_ms(&gate);
            for tenant in tenants.iter().cycle().take(HANDSHAKES) {
                // The gate verifies this certificate and refuses it, so no connection to a shard is counted.
                tenant.stranger(&gate).certificate(USERS.client("ann", &[])).get("/api").await.failure(401);
            }
            let handshake = (cpu_ms(&gate) - before) / HANDSHAKES as f64;
            println!(
                "| {count} | {start_up:.2} | {reloaded:.2} | {handshake:.2} | {idle:.1} | {at_start}, {} |",
                gate.memory_kib("VmRSS") / 1024
            );
        }
    }
}
