//! What `docs/reference/kcp.md` says, done with its files.

use std::{collections::HashMap, time::Duration};

use serde_json::{Value, json};

use super::{
    cached, informer,
    installation::{Kcp, MIGRATIONS, START_UP, WORKSPACES},
    stored,
};
use crate::support::{
    assert_contains, columns,
    gate::Gate,
    kube::{encryption_config, named},
    link::Line,
    process::{Background, free_port},
    until, within,
    writers::Writers,
};

async fn follower(gate: &Gate) -> Value {
    gate.admin.get("/v1/status").await.ok()["follower"].take()
}

async fn until_gates_have(kcp: &Kcp, cluster: &str, phase: &str) {
    for gate in &kcp.gates {
        until(phase, async || {
            gate.admin.get(&format!("/v1/migrations/{cluster}")).await.json()["phase"] == phase
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs kcp's programs; set KCP_BIN_DIR and run scripts/matrix go"]
async fn a_workspace_moves_under_writers_and_informers_and_gets_stuck_on_its_way_back() {
    let mut kcp = Kcp::start(true, 1).await;
    let (cluster, alice) = (kcp.workspace("team", "root").await, kcp.caller("alice", "6443"));
    assert_contains(&kcp.run_mover(0, "root:team --to beta").await.error(), "is not bound");
    kcp.apply("binding.yaml", &[]).await;
    within(START_UP, "the binding", async || {
        kcp.run_mover(0, "root:team --to beta --dry-run").await.code == Some(0)
    })
    .await;
    for (arguments, cause) in [
        ("root:team --to betta", "only beta, root"),
        ("root:team --to root", "already"),
        ("nothing --to beta", "no cluster"),
    ] {
        assert_contains(&kcp.run_mover(0, arguments).await.error(), cause);
    }

    let (path, configmaps) =
        ("/clusters/root:team", "/clusters/root:team/api/v1/namespaces/default/configmaps");
    tokio::join!(kcp.create(configmaps, named("kept")), kcp.create(configmaps, named("gone")));
    let [awake, asleep] = [(); 2].map(|()| {
        ["client-go-json", "client-go-watchlist-json"].map(|library| informer(library, &alice, path))
    });
    for informer in awake.iter().chain(&asleep) {
        until("the first list", async || cached(informer).contains("gone")).await;
    }
    // The front-proxy has named the user, and kcp's path has been resolved.
    until("the informers' watches", async || {
        let listed = kcp.gates[0].admin.get("/v1/clusters/root:team/clients").await.ok();
        let of_alice = listed["items"].as_array().unwrap().iter().filter(|client| client["user"] == "alice");
        of_alice.map(|client| client["openWatches"].as_u64().unwrap()).sum::<u64>() == 4
    })
    .await;
    asleep.iter().for_each(|informer| informer.process.signal("STOP"));
    // Past the front-proxy, so it is the gate that resolves the path.
    let mut by_path = kcp
        .caller("masters", "8444")
        .open(&format!("{configmaps}?watch=1&fieldSelector=metadata.name=kept"))
        .await;
    assert_eq!(by_path.event().await.unwrap()["type"], "ADDED");
    let version = async || {
        alice.get(&format!("{configmaps}/kept")).await.ok()["metadata"]["resourceVersion"]
            .as_str()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let (before, writers) = (version().await, Writers::in_cluster("root:team"));

    let moved = async {
        let moved = kcp.run_mover(0, "root:team --to beta").await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        moved
    };
    let moved = writers.around(&alice, (4, Duration::from_millis(50)), moved).await;
    println!("{}{}", moved.stderr, moved.stdout);
    let moved = moved.ok();
    assert_contains(&moved, "with a pause of");
    assert!(moved.lines().any(|line| line.starts_with("alice") && line.contains("back after")));
    writers.assert_none_failed();
    writers.assert_none_lost(&alice).await;
    assert!(version().await > before);
    until_gates_have(&kcp, &cluster, "Completed").await;
    by_path.assert_expires().await;
    alice.send("DELETE", &format!("{configmaps}/gone"), "").await.ok();
    asleep.iter().for_each(|informer| informer.process.signal("CONT"));
    for name in ["first", "second"] {
        // The second object shows that each informer has a working watch, or at least keeps listing.
        kcp.create(configmaps, named(name)).await;
        let stored = stored(&alice, path).await;
        for informer in awake.iter().chain(&asleep) {
            within(START_UP, informer.library.name, async || cached(informer) == stored).await;
        }
    }
    // With kcp's pull request 4219, the front-proxy expires every watch that resumes, for 90 s.
    within(2 * START_UP, "four watches", async || {
        kcp.gates[1].admin.get(&format!("/v1/migrations/{cluster}")).await.ok()["openWatches"] == 4
    })
    .await;
    for gate in &kcp.gates {
        let report = gate.admin.get(&format!("/v1/clusters/{cluster}/report")).await.ok();
        assert_eq!(
            columns(&json!([report]), &["phase", "endedBy", "watchersReturnAt", "warnings"]),
            json!([["Completed", "the follower", null, []]])
        );
        assert!(
            report["watchers"].as_array().unwrap().iter().any(|client| client["user"] == "alice"),
            "{report}"
        );
    }
    let fenced = kcp.gates[1].metric(r#"decision="fenced""#).await;
    println!("the destination's fence expired {fenced} requests");
    assert!(fenced <= 12.0, "a client loops at the fence");
    assert_eq!(follower(&kcp.gates[0]).await["warnings"], json!([]));
    assert_contains(&kcp.run_mover(0, "root:team --to beta").await.ok(), "already on shard beta");

    let mut mover =
        Background::start(&mut kcp.mover(1, "root:team --to root"), kcp.gates[1].path("mover.log"));
    mover.line_with("has left shard \"root\" before").await;
    mover.line_with("restart the processes of shard \"root\"").await;
    kcp.restart_shard(0, "").await;
    assert_eq!(mover.exit_code().await, Some(0), "{}", mover.output());
    within(START_UP, "the workspace", async || alice.get(configmaps).await.code == 200).await;
    writers.assert_none_lost(&alice).await;
}

#[tokio::test]
#[ignore = "needs kcp's programs; set KCP_BIN_DIR and run scripts/matrix go"]
async fn a_migration_that_went_wrong_is_recovered_and_each_form_of_the_followers_url_works() {
    let kcp = Kcp::start(true, 1).await;
    kcp.apply("binding.yaml", &[]).await;
    // Each object names a shard that will not do, and is then deleted on the way.
    for (name, destination, sign) in
        [("mistyped", "betta", "\"phase\":\"Migrating"), ("in-place", "root", "copy it onto itself")]
    {
        let (cluster, object) = (kcp.workspace(name, "root").await, format!("{MIGRATIONS}/{name}"));
        let configmaps = format!("/clusters/{cluster}/api/v1/namespaces/default/configmaps");
        kcp.create(&configmaps, named("kept")).await;
        kcp.apply("migration.yaml", &[("CLUSTER", &cluster), ("move-team", name), ("beta", destination)])
            .await;
        until(sign, async || kcp.admin.get(&object).await.ok().to_string().contains(sign)).await;
        until_gates_have(&kcp, &cluster, "Migrating").await;
        kcp.admin.send("DELETE", &object, "").await.ok();
        until("the deletion", async || {
            follower(&kcp.gates[0]).await["abandonedClusters"] == json!([cluster])
        })
        .await;
        // kcp may still be working on the object that it read last.
        tokio::time::sleep(Duration::from_secs(3)).await;
        kcp.apply("migration.yaml", &[("CLUSTER", &cluster), ("move-team", name)]).await;
        tokio::time::sleep(Duration::from_secs(3)).await;
        if kcp.admin.get(&object).await.ok()["status"]["phase"].is_null() {
            println!("{name}: kcp did not take up the new object by itself");
            let status = json!({"status": {"phase": "Migrating", "originShard": "root"}});
            kcp.admin.merge_patch(&format!("{object}/status"), status).await;
        }
        kcp.until_phase(&object, "Completed").await;
        until_gates_have(&kcp, &cluster, "Completed").await;
        until("the object", async || kcp.admin.get(&format!("{configmaps}/kept")).await.code == 200).await;
    }

    let export =
        kcp.admin.get("/clusters/root/apis/apis.kcp.io/v1alpha2/apiexports/migration.kcp.io").await.ok();
    let (right, wrong) = (export["status"]["identityHash"].as_str().unwrap(), &*"0a".repeat(32));
    let (cache, shard, beta) =
        (format!("{}/services/cache/shards/*", kcp.url("6440")), kcp.url("6444"), kcp.url("6445"));
    for (server, hash, expected) in [
        (format!("{shard}/clusters/*"), Some(right), "with 2 objects"),
        (format!("{shard}/clusters/root"), None, "with 2 objects"),
        (format!("{cache}/clusters/*"), Some(wrong), "with 2 objects"),
        (format!("{shard}/clusters/*"), Some(wrong), "kcp.identityHash must be"),
        (format!("{shard}/clusters/root"), Some(wrong), "kcp.identityHash must be"),
        (format!("{shard}/clusters/*"), None, "needs kcp.identityHash"),
        (format!("{beta}/clusters/*"), Some(right), "only those stored on the shard"),
    ] {
        let gate = follow(&kcp, &server, hash).await;
        until("the first attempt", async || {
            let follower = follower(&gate).await;
            follower["synced"] == true || follower["problem"].is_string()
        })
        .await;
        assert_contains(&gate.run("status").await.ok(), expected);
        if expected == "with 2 objects" {
            assert_eq!(gate.admin.get("/v1/gates/beta").await.ok(), kcp.url("8445"), "{server}");
        }
    }
}

#[tokio::test]
#[ignore = "needs kcp's programs; set KCP_BIN_DIR and run scripts/matrix go"]
async fn a_workspace_with_an_encrypted_secret_moves_only_to_a_shard_with_the_same_key() {
    let mut kcp = Kcp::start(true, 1).await;
    let encrypt = async |kcp: &mut Kcp, index: usize, key: char| {
        // kcp has already stored Secrets of its own, in plain text.
        let mut config: serde_json::Value = serde_json::from_str(&encryption_config(key)).unwrap();
        config["resources"][0]["providers"].as_array_mut().unwrap().push(json!({"identity": {}}));
        kcp.write(&format!("{key}.json"), &config.to_string());
        kcp.restart_shard(index, &format!("--encryption-provider-config={key}.json")).await;
    };
    encrypt(&mut kcp, 0, 'A').await;
    kcp.apply("binding.yaml", &[]).await;
    let secrets =
        format!("/clusters/{}/api/v1/namespaces/default/secrets", kcp.workspace("team", "root").await);
    kcp.create(&secrets, named("locked")).await;
    for key in ['B', 'A'] {
        let refusal = kcp.run_mover(0, "root:team --to beta").await.error();
        assert_contains(&refusal, "has another --encryption-provider-config or none");
        encrypt(&mut kcp, 1, key).await;
    }
    let moved = kcp.run_mover(0, "root:team --to beta").await;
    assert!(moved.stderr.contains("reading cluster") && !moved.stderr.contains("read back"), "{moved:#?}");
    moved.ok();
    kcp.admin.get(&format!("{secrets}/locked")).await.ok();
}

/// A further gate of the shard `root`, with another follower, and without `beta` under `kcp.gates`.
async fn follow(kcp: &Kcp, server: &str, identity_hash: Option<&str>) -> Gate {
    let ports = ["8444", "9444"].map(|port| kcp.url(port).rsplit(':').next().unwrap().to_owned());
    let mut changes = HashMap::from([0, 1].map(|index| (&*ports[index], free_port().to_string())));
    changes.insert(" beta", " gamma".into());
    changes.insert(
        " follower.kubeconfig",
        " other.kubeconfig".to_owned()
            + &identity_hash.map(|hash| format!("\n  identityHash: \"{hash}\"")).unwrap_or_default(),
    );
    kcp.write(
        "other.kubeconfig",
        &crate::support::kube::Kubectl::new(&kcp.caller("masters", "6444").at(server), "").kubeconfig_text(),
    );
    kcp.start_gate("root", &changes).await
}

/// kcp's pull request 4234 adds the phase `Aborting`. Name this test in `MATRIX_TESTS`, with a build that has it.
#[tokio::test]
#[ignore = "needs a kcp with the phase Aborting"]
async fn aborting_ends_with_the_cluster_open() {
    let kcp = Kcp::start(true, 1).await;
    kcp.apply("binding.yaml", &[]).await;
    let (cluster, alice) = (kcp.workspace("team", "root").await, kcp.caller("alice", "6443"));
    let path = format!("/clusters/{cluster}");
    let running = informer("client-go-json", &alice, &path);
    until("the first list", async || !running.cache().is_null()).await;
    // The copy cannot begin while the destination's gate hears nothing.
    kcp.links[1].set(Line::Cut);
    kcp.apply("migration.yaml", &[("CLUSTER", &cluster)]).await;
    until("the close", async || {
        kcp.gates[0].admin.get(&format!("/v1/migrations/{cluster}")).await.json()["phase"] == "Migrating"
    })
    .await;
    kcp.admin.send("DELETE", &format!("{WORKSPACES}/team"), "").await.ok();
    let failed = kcp.until_phase(&format!("{MIGRATIONS}/move-team"), "Failed").await;
    assert_contains(&failed["status"].to_string(), "Aborted");
    kcp.links[1].set(Line::Open);
    until_gates_have(&kcp, &cluster, "Aborted").await;
    until("the relist", async || !kcp.gates[0].logged("wildcard watches must list again").is_empty()).await;
    let own_answers = async || {
        let mut sum = 0.0;
        for decision in ["fenced", "expired", "refused"] {
            sum += kcp.gates[0].metric(&format!("decision=\"{decision}\"")).await;
        }
        sum
    };
    let before = own_answers().await;
    tokio::time::sleep(Duration::from_secs(20)).await;
    assert!(own_answers().await <= before + 2.0);
    assert_eq!(kcp.caller("alice", "8444").get(&format!("{path}/api/v1/configmaps")).await.code, 403);
}
