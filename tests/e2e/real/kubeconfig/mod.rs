//! `serve --kubeconfig`.

mod cases;
mod comparison;
mod logins;
mod proxies;

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    assert_contains,
    gate::{Gate, shardgate},
    kube::{ApiServer, Kubectl},
    pki::{BYPASS, USERS},
    process::{free_port, run},
    until,
};

async fn serve(direct: &Kubectl) -> (Gate, Kubectl) {
    let (kubeconfig, port) = (direct.kubeconfig.display(), free_port());
    let arguments =
        format!("--kubeconfig {kubeconfig} --listen 127.0.0.1:{port} --admin 127.0.0.1:0 --state-dir state");
    let gate = Gate::serve(TempDir::new().unwrap(), arguments).await;
    let through = Kubectl::using(&gate.path("state/kubeconfig"));
    (gate, through)
}

/// A user whose plugin runs a shell command.
fn plugin(script: &str) -> Value {
    let api_version = "client.authentication.k8s.io/v1";
    json!({"exec": {"apiVersion": api_version, "command": "sh", "args": ["-c", script], "interactiveMode": "Never"}})
}

fn credential(status: Value) -> Value {
    json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status})
}

fn printing(status: Value) -> Value {
    plugin(&format!("printf %s '{}'", credential(status)))
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn every_kind_of_credential_is_lent() {
    let server = ApiServer::shared(0).await;
    let leaf = USERS.client("carol", &["devs"]);
    let as_user = |user| Kubectl::as_user(&server.url, user, "default");
    for (direct, name) in [
        (Kubectl::new(&server.root.certificate(leaf.clone()), "default"), "carol"),
        (as_user(json!({"token": "alice-token"})), "alice"),
        (
            as_user(printing(json!({"token": "bob-token", "expirationTimestamp": "2999-01-01T00:00:00Z"}))),
            "bob",
        ),
        (
            as_user(printing(json!({"clientCertificateData": leaf.certificate, "clientKeyData": leaf.key}))),
            "carol",
        ),
        (as_user(json!({"token": "actor-token", "as": "erin", "as-groups": ["devs"]})), "erin"),
    ] {
        let (gate, through) = serve(&direct).await;
        let user = through.whoami("").await;
        assert_eq!(user["username"], name);
        assert_eq!(user, direct.whoami("").await);
        assert!(!gate.process.output().contains("-token"), "a credential was logged");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn only_the_written_kubeconfig_gets_in_and_it_outlives_a_crash() {
    let server = ApiServer::shared(0).await;
    let direct = Kubectl::as_user(&server.url, json!({"token": "root-token"}), "kube-system");
    let (gate, through) = serve(&direct).await;
    let written = std::fs::read_to_string(&through.kubeconfig).unwrap();
    assert!(!written.contains("root-token"));
    assert_eq!(through.kubeconfig.metadata().unwrap().permissions().mode() & 0o077, 0);
    let admin_token = std::fs::read_to_string(gate.path("state/admin.token")).unwrap();
    for token in ["root-token", &admin_token] {
        let error = through.run(&format!("get --raw /api --token {token}")).await.error();
        assert_contains(&error, "use that kubeconfig");
    }

    gate.run("migration start default").await.ok();
    let gate = gate.crash_and_restart().await;
    assert_eq!(std::fs::read_to_string(&through.kubeconfig).unwrap(), written);
    let resume = "get --raw /api/v1/configmaps?resourceVersion=5";
    assert_contains(&through.run(resume).await.error(), "being migrated");
    through.run(&format!("{resume} --as=someone --as-group={BYPASS}")).await.ok();
    gate.run("migration finish default").await.ok();
    assert_contains(&through.run("get configmaps").await.ok(), "extension-apiserver-authentication");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_plugin_is_asked_again_when_its_token_expires_or_is_refused() {
    let server = ApiServer::shared(0).await;
    for first in [
        json!({"token": "alice-token", "expirationTimestamp": "2001-01-01T00:00:00Z"}),
        json!({"token": "revoked"}),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, credential(first).to_string()).unwrap();
        let direct =
            Kubectl::as_user(&server.url, plugin(&format!("cat {}", file.path().display())), "default");
        let (_gate, through) = serve(&direct).await;
        let second = json!({"token": "bob-token", "expirationTimestamp": "2999-01-01T00:00:00Z"});
        std::fs::write(&file, credential(second).to_string()).unwrap();
        through.run("get --raw /api").await;
        assert_eq!(through.whoami("").await["username"], "bob");
    }
}

#[tokio::test]
async fn a_kubeconfig_that_cannot_work_is_refused_without_quoting_it() {
    let dir = TempDir::new().unwrap();
    let as_user = |user| Kubectl::as_user("https://127.0.0.1:1", user, "default");
    std::fs::write(dir.path().join("kubeconfig"), "somebody's own").unwrap();
    let broken = as_user(json!({}));
    std::fs::write(&broken.kubeconfig, "users:\n- user: {token: hunter2\n  oops: [").unwrap();
    for (direct, flags, expected) in [
        (as_user(json!({"token": "t"})), "--listen 0.0.0.0:0", "not loopback"),
        (as_user(json!({"token": "t"})), "--context other", r#"choose one of ["test"]"#),
        (as_user(plugin("echo hunter2; exit 3")), "", "run it by hand"),
        (as_user(plugin("echo '{hunter2'")), "", "no ExecCredential"),
        (as_user(json!({"token": "t"})), "--state-dir .", "no gate wrote it"),
        (as_user(json!({"token": "hunter2\nhunter2"})), "", "line break"),
        (as_user(json!({"token": ["hunter2"]})), "", "users[0].user.token"),
        (as_user(json!({"token": "hunter2", "username": "u"})), "", "both a token and a username"),
        (as_user(json!({"tokenFile": "hunter2"})), "", "tokenFile does not exist"),
        (
            as_user(json!({"client-certificate-data": "aHVudGVyMg==", "client-key-data": "hunter2!"})),
            "",
            "not base64",
        ),
        (
            as_user(json!({"client-certificate-data": "aHVudGVyMg==", "client-key": "hunter2"})),
            "",
            "the file in client-key",
        ),
        (as_user(json!({"client-certificate-data": "aHVudGVyMg=="})), "", "no client-key"),
        (as_user(json!({"token": "t", "as-groups": ["g"]})), "", "no `as`"),
        (
            as_user(json!({"auth-provider": {"name": "gcp", "config": {"access-token": "hunter2"}}})),
            "",
            "`exec` plugin",
        ),
        (
            as_user(json!({"auth-provider": {"name": "oidc", "config": {"id-token": "hunter2"}}})),
            "",
            "not a JWT",
        ),
        (as_user(printing(json!({"token": "hunter2\u{7}"}))), "", "line break"),
        (as_user(plugin("yes hunter2")), "", "over a megabyte"),
        (
            as_user(
                json!({"exec": {"apiVersion": "v", "command": "absent-plugin", "installHint": "get it here"}}),
            ),
            "",
            "get it here",
        ),
        (
            as_user(json!({"exec": {"apiVersion": "v", "command": "sh", "interactiveMode": "Always"}})),
            "",
            "not a terminal",
        ),
        (broken, "", "not a valid kubeconfig"),
    ] {
        let arguments = format!("serve --kubeconfig {} {flags}", direct.kubeconfig.display());
        let error = run(&mut shardgate(dir.path(), &arguments)).await.error();
        assert_contains(&error, expected);
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_token_file_that_comes_after_the_kubeconfig_names_it_is_picked_up() {
    let url = &ApiServer::shared(0).await.url;
    let [direct, later] = [json!({"token": "alice-token"}), json!({"tokenFile": "late"})]
        .map(|user| Kubectl::as_user(url, user, "default"));
    let (gate, through) = serve(&direct).await;
    std::fs::rename(&later.kubeconfig, &direct.kubeconfig).unwrap();
    until("the reload to fail", async || {
        assert_eq!(through.whoami("").await["username"], "alice");
        gate.process.output().contains("tokenFile does not exist")
    })
    .await;
    std::fs::write(direct.path("late"), "bob-token").unwrap();
    until("the new user", async || through.whoami("").await["username"] == "bob").await;
}
