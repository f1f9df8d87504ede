//! The list of clusters, and the ids of migrations.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::with_read_token;
use crate::support::{
    assert_contains, columns,
    gate::{Gate, config},
};

#[tokio::test]
async fn a_cluster_is_found_by_any_part_of_its_name_a_path_or_a_host() {
    let (mock, gate) = with_read_token(|config| {
        let declared = json!({"name": "payments-eu", "shard": "b"});
        config["clusters"].as_array_mut().unwrap().push(declared);
    })
    .await;
    gate.try_close("x1", json!({"destination": "b", "paths": ["root:billing"]})).await.ok();
    let found = async |query: &str| {
        let list = gate.admin.get(&format!("/v1/clusters?{query}")).await.ok();
        columns(&list["items"], &["name", "shard", "state"])
    };
    assert_eq!(found("find=%20PAY").await, json!([["payments-eu", "b", "Open"]]));
    assert_eq!(found("find=org:te").await, json!([["team", "a", "Open"]]));
    assert_eq!(found("find=bill").await, json!([["x1", "a", "Migrating"]]));
    assert_eq!(found("find=typo").await, json!([]));
    gate.finish("x1").await;
    assert_eq!(found("shard=b").await, json!([["payments-eu", "b", "Open"], ["x1", "b", "Fenced"]]));

    let page = gate.admin.get("/v1/clusters?limit=2&after=other").await.ok();
    assert_eq!(
        json!([columns(&page["items"], &["name"]), page["total"], page["next"]]),
        json!([[["payments-eu"], ["team"]], 4, "team"])
    );
    let printed: Value = gate.run("clusters -o json").await.ok().parse().unwrap();
    assert_eq!(printed, gate.admin.get("/v1/clusters").await.ok());
    assert_contains(&gate.run("clusters --shard c").await.stderr, "the config has no shard \"c\"");
    for query in ["limit=0", "limit=10001", "search=x"] {
        gate.admin.get(&format!("/v1/clusters?{query}")).await.failure(400);
    }

    let mut plain = config("kubernetes", &[&mock.url]);
    plain["clusters"][1]["hosts"] = json!(["api.money.example"]);
    let table = Gate::start(&plain).await.run("clusters money").await.ok();
    assert_eq!(
        Vec::from_iter(table.split_whitespace().skip(5)),
        ["other", "a", "Open", "-", "api.money.example"]
    );
}

#[tokio::test]
async fn an_id_names_one_migration_through_its_phases_later_ones_and_a_restart() {
    let (_mock, gate) = with_read_token(|_| {}).await;
    let id = gate.close_for("team", "b").await["id"].as_str().unwrap().to_owned();
    assert_eq!(gate.finish("team").await["id"], id);
    let next = gate.close("team").await["id"].take();
    let gate = gate.crash_and_restart().await;
    assert_eq!(columns(&gate.admin.get("/v1/history").await.ok()["items"], &["id"]), json!([[next], [id]]));
    let report = gate.admin.get(&format!("/v1/clusters/team/report?id={id}")).await.ok();
    assert_eq!(columns(&json!([report]), &["id", "destination"]), json!([[id, "b"]]));
    assert_contains(&gate.run(&format!("migration report team --id {id}")).await.ok(), "a to b, Completed");
    assert_contains(
        &gate.run(&format!("migration report other --id {id}")).await.error(),
        "has no migration",
    );
    gate.admin.get(&format!("/v1/clusters/team/report?id={id}&earlier=0")).await.failure(400);
}

#[tokio::test]
async fn the_page_stays_small_and_the_list_whole_with_a_hundred_thousand_clusters() {
    let (_mock, mut gate) = with_read_token(|_| {}).await;
    gate.kill().await;
    let now = jiff::Timestamp::now();
    let records = (0..100_000).map(|n| {
        format!(
            r#""c{n}":{{"cluster":"c{n}","phase":"Completed","owner":"admin","origin":"a","destination":null,"paths":[],"hold":null,"fence":null,"revision":{n},"startedAt":"{now}","endedAt":"{now}"}}"#
        )
    });
    let state = format!(r#"{{"revision":100000,"migrations":{{{}}}}}"#, Vec::from_iter(records).join(","));
    let checksum = String::from_iter(
        digest(&SHA256, state.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")),
    );
    std::fs::write(
        gate.path("state/state.json"),
        format!(r#"{{"version":1,"sha256":"{checksum}","state":{state}}}"#),
    )
    .unwrap();
    let gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
    let part =
        async |tail| String::from_utf8(gate.admin.get(&format!("/v1/ui/{tail}")).await.body.into()).unwrap();
    let whole = part("migrations").await + &part("gate").await;
    assert!(whole.len() < 64 << 10, "{}", whole.len());
    assert_contains(&whole, "100002 clusters");
    assert_contains(&part("migrations?find=54321").await, "#cluster=c54321");
    assert_eq!(gate.admin.get("/v1/history").await.ok()["items"].as_array().unwrap().len(), 500);
    let printed: Value = gate.run("clusters c1 -o json").await.ok().parse().unwrap();
    assert_eq!(printed["items"].as_array().unwrap().len(), 11_111);
}
