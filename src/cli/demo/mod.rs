//! `shardgate demo`: runs the real gate in front of two in-memory shards, and takes real clients through a move.

mod clients;
mod shard;

use std::{
    fmt::Display,
    net::Ipv4Addr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use api::{
    Client, EndOptions, Expected, FinishRequest, FloorOptions, Handover, RewriteRequest, RewriteState,
    StartRequest,
};
use clients::Watcher;
use config::{AdminAccess, ListenerConfig};
use gate::{
    kubeconfig,
    server::{ConnectionLimiter, Listener, ListenerKind, Shutdown},
};
use serde_json::json;
use shard::DemoShard;
use transport::files;

use crate::{Config, Gate};

/// The origin's first resourceVersion. It is far above the destination's, so the move must raise the destination.
const ORIGIN_COUNTER: u64 = 9000;
const DESTINATION_COUNTER: u64 = 100;
/// The resourceVersion that the destination is raised to: above any that the origin reaches in the demo.
const FLOOR: u64 = 10_000;
/// How long the cluster stays closed, as if the copy took time.
const WINDOW: Duration = Duration::from_millis(1500);
const STORY_TIMEOUT: Duration = Duration::from_secs(60);

type Print = fn(&str) -> anyhow::Result<()>;

#[derive(Clone, Copy)]
struct Narrator {
    began: Instant,
    print: Print,
}

impl Narrator {
    fn say(&self, who: &str, what: impl Display) {
        // If standard output is closed, the next call of `heading` returns the error.
        let _ = (self.print)(&format!("  {:>4.1}s  {who:<8}  {what}", self.began.elapsed().as_secs_f64()));
    }

    fn heading(&self, text: &str) -> anyhow::Result<()> {
        (self.print)(&format!("\n{text}"))
    }
}

/// Runs the demo. Unless `exit` is set, the gate then keeps serving until the future is dropped.
pub(crate) async fn run(exit: bool, print: Print) -> anyhow::Result<()> {
    let dir = tempfile::Builder::new().prefix("shardgate-demo-").tempdir()?;
    let a = DemoShard::new(ORIGIN_COUNTER);
    let b = DemoShard::new(DESTINATION_COUNTER);
    let config = json!({
        "version": 1,
        "listen": {"address": "127.0.0.1:0"},
        "admin": {"address": "127.0.0.1:0"},
        "shards": [
            {"name": "a", "kind": "kubernetes", "url": serve(&a)?},
            {"name": "b", "kind": "kubernetes", "url": serve(&b)?},
        ],
        "clusters": [{"name": "team", "shard": "a"}],
        "defaultCluster": "team",
        "faults": {"enabled": true},
    });
    let config_file = dir.path().join("gate.json");
    files::replace(&config_file, config.to_string().as_bytes())?;
    let gate = Gate::start(Config::load(&config_file)?).await?;
    let access = AdminAccess { url: gate.admin_url().into(), ..AdminAccess::from_config(&config_file)? };
    let token_file = access.token_file.clone().unwrap_or_default();

    print(&format!(
        "A gate at {} stands before two demo shards, which live in memory.\n\
         Cluster \"team\" is on shard a, whose resourceVersions start at {ORIGIN_COUNTER}. Those of b start at \
         {DESTINATION_COUNTER}.",
        gate.url()
    ))?;
    let narrator = Narrator { began: Instant::now(), print };
    let admin = super::gate_flags::connect(access)?;
    tokio::time::timeout(STORY_TIMEOUT, story(&gate, &admin, (&a, &b), narrator))
        .await
        .context("the demo is stuck")??;

    let kubeconfig = dir.path().join("kubeconfig");
    kubeconfig::write(&kubeconfig, json!({"server": gate.url()}), json!({}), "default")?;
    narrator.heading(&suggestions(&gate, &kubeconfig, &token_file))?;
    if exit {
        return narrator.heading("Run the demo without --exit to try these.");
    }
    narrator.heading("Serving until Ctrl-C.")?;
    std::future::pending().await
}

fn serve(shard: &DemoShard) -> anyhow::Result<String> {
    let listener = Listener::bind(ListenerConfig { address: (Ipv4Addr::LOCALHOST, 0).into(), tls: None })?;
    let url = listener.url();
    let limiter = ConnectionLimiter::new(ListenerKind::Operators, Default::default(), Default::default());
    listener.spawn(shard.service(), limiter, &Shutdown::default());
    Ok(url)
}

async fn story(
    gate: &Gate,
    admin: &Client,
    (a, b): (&DemoShard, &DemoShard),
    narrator: Narrator,
) -> anyhow::Result<()> {
    let api_for = |who| clients::configmaps(gate.url(), who);
    let api = api_for("writer")?;
    let team = "team".parse()?;
    let write = async |name| clients::write(&api, name, &narrator).await;

    narrator.heading("1. A writer and two kube-rs watchers work through the gate.")?;
    write("apple").await?;
    let watcher = Watcher::start("watcher", api_for("watcher")?, narrator);
    watcher.until_it_has(&a.names()).await;
    write("banana").await?;
    let sleeper = Watcher::start_drowsy("sleeper", api_for("sleeper")?, narrator);
    watcher.until_it_has(&a.names()).await;
    sleeper.until_it_has(&a.names()).await;

    narrator.heading(
        "2. The operator moves the cluster to shard b. On real shards, `shardgate move` takes these steps.",
    )?;
    b.raise_to(FLOOR);
    narrator.say(
        "operator",
        format!("raised b from resourceVersion {DESTINATION_COUNTER} to {FLOOR}, above a's {}", a.counter()),
    );
    let request = StartRequest {
        destination: Some("b".parse()?),
        hold: Some(2 * WINDOW),
        keep_watches: true,
        ..StartRequest::default()
    };
    let started = admin.start(&team, &request, Expected::Anything).await?;
    narrator.say("operator", format!("closed the cluster: {}", started.phase));
    let copy_and_finish = async {
        tokio::time::sleep(WINDOW).await;
        b.copy_from(a);
        narrator.say("operator", format!("copied {} ConfigMaps from a to b", b.names().len()));
        let floor = FloorOptions { floor: Some(FLOOR), ..FloorOptions::default() };
        let handover = Handover {
            origin_revision: a.counter(),
            destination_revision: b.counter(),
            changes_after: a.counter(),
            changes: [].into(),
        };
        let copied = handover.destination_revision;
        let request = FinishRequest { handover: Some(handover) };
        let finished = admin.finish(&team, &EndOptions::default(), &floor, &request).await?;
        narrator.say("operator", format!("reopened it: {}, on shard {}", finished.phase, finished.route));
        narrator.say(
            "operator",
            "puts each copied ConfigMap again, so that watchers learn its new resourceVersion",
        );
        b.rewrite(copied);
        admin.report_rewrite(&team, &RewriteRequest { owner: None, state: RewriteState::Done }).await?;
        anyhow::Ok(())
    };
    narrator.say("writer", "creates cherry, which the gate holds until the cluster is open again");
    tokio::try_join!(copy_and_finish, async { Ok(write("cherry").await?) })?;
    watcher.until_it_has(&b.names()).await;

    narrator.heading(
        "3. Work goes on at shard b. The watcher's watch has never ended, and versions have only risen.",
    )?;
    write("damson").await?;
    watcher.until_it_has(&b.names()).await;
    let carried = admin.report(&team, 0).await?.migration.requests.carried;
    ensure!(carried == 1, "the gate has carried {carried} watches, and not the watcher's alone");

    narrator.heading(
        "4. The sleeper missed it all. Shard b knows nothing of what happened after the sleeper's resourceVersion on\n   \
         shard a. The gate expires that version, because it is below the floor.",
    )?;
    narrator.say("sleeper", format!("wakes, and watches from shard a's resourceVersion {}", a.counter()));
    sleeper.wake();
    let names = b.names();
    sleeper.until_it_has(&names).await;
    ensure!(names == ["apple", "banana", "cherry", "damson"], "a write was lost: shard b holds {names:?}");
    narrator.heading(&format!("No write was lost, and both caches match shard b: {}.", names.join(", ")))
}

fn suggestions(gate: &Gate, kubeconfig: &Path, token_file: &Path) -> String {
    let kubectl = format!("kubectl --kubeconfig '{}'", kubeconfig.display());
    let configmaps = format!("{}/clusters/team/api/v1/namespaces/default/configmaps", gate.url());
    let as_admin = format!("curl -H \"Authorization: Bearer $(cat '{}')\"", token_file.display());
    let migration = format!("{}/v1/migrations/team", gate.admin_url());
    let fault = format!("{}/v1/faults/busy", gate.admin_url());
    format!(
        "See the move at {}/ui, with the token that `cat '{}'` prints.\n\n\
         Try it from another terminal:\n\n  \
         {kubectl} get configmaps\n  \
         curl {configmaps} -d '{{\"metadata\":{{\"name\":\"elder\"}}}}'\n\n  \
         # Close the cluster, see a 503 and a 410, and reopen it.\n  \
         {as_admin} -X PUT {migration}\n  \
         curl -i {configmaps}\n  \
         curl -i '{configmaps}?resourceVersion=101'\n  \
         {as_admin} -X POST {migration}/finish\n  \
         {kubectl} get configmap elder\n\n  \
         # Fail the next list.\n  \
         {as_admin} -X PUT {fault} -d '{{\"match\":{{\"verbs\":[\"list\"]}},\"respond\":{{\"code\":429}},\"count\":1}}'\n  \
         curl -i {configmaps}",
        gate.admin_url(),
        token_file.display(),
    )
}
