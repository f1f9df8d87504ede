//! Credentials that expire: those of plugins, and OIDC's.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use futures_util::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{comparison::base64, credential, plugin, serve};
use crate::support::{
    assert_contains,
    etcd::Etcd,
    gate::shardgate,
    http::Reply,
    kube::{ApiServer, Kubectl},
    mock::Mock,
    pki::{SERVERS, USERS, subject},
    process::{Background, run},
    until,
};

/// A plugin that counts its runs, and prints what the test has last given it.
struct Plugin(TempDir);

impl Plugin {
    fn new(status: Value) -> Self {
        let this = Self(TempDir::new().unwrap());
        this.give(status);
        this
    }

    fn give(&self, status: Value) {
        std::fs::write(self.0.path().join("answer"), credential(status).to_string()).unwrap();
    }

    fn user(&self) -> Value {
        plugin(&format!("cd {}; echo \"$KUBERNETES_EXEC_INFO\" >>runs; cat answer", self.0.path().display()))
    }

    fn runs(&self) -> usize {
        std::fs::read_to_string(self.0.path().join("runs")).unwrap().lines().count()
    }
}

fn in_seconds(seconds: i64) -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() + seconds).unwrap()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_plugin_whose_token_is_short_lived_runs_once() {
    let server = ApiServer::shared(0).await;
    let token = || json!({"token": "bob-token", "expirationTimestamp": in_seconds(50)});
    let plugin = Plugin::new(token());
    let direct = Kubectl::as_user(&server.url, plugin.user(), "default");
    let (gate, through) = serve(&direct).await;
    join_all((0..3).map(|_| through.whoami(""))).await;
    direct.run("config set-context other --namespace x").await.ok();
    until("the reload", async || {
        assert_eq!(through.whoami("").await["username"], "bob");
        !gate.logged("reloaded").is_empty()
    })
    .await;
    assert_eq!(plugin.runs(), 1);

    plugin.give(token());
    std::fs::write(gate.path("idle.yaml"), "version: 1\nsteps: [{sleep: 1ms}]").unwrap();
    let arguments = format!("test --scenario idle.yaml --kubeconfig {} -- true", direct.kubeconfig.display());
    run(&mut shardgate(gate.dir.path(), &arguments)).await;
    assert_eq!(plugin.runs(), 2);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_plugin_runs_again_when_its_certificate_expires() {
    let server = ApiServer::shared(0).await;
    let status = |user, until: Timestamp| {
        let mut params = subject(user, &[]);
        params.not_after = (std::time::UNIX_EPOCH + Duration::from_secs(until.as_second() as u64)).into();
        let leaf = USERS.sign(params);
        json!({"clientCertificateData": leaf.certificate, "clientKeyData": leaf.key})
    };
    let expires = in_seconds(2);
    let plugin = Plugin::new(status("first", expires));
    let (_gate, through) = serve(&Kubectl::as_user(&server.url, plugin.user(), "default")).await;
    plugin.give(status("second", in_seconds(3600)));
    until("the first certificate to expire", async || Timestamp::now() > expires).await;
    for user in join_all((0..3).map(|_| through.whoami(""))).await {
        assert_eq!(user["username"], "second");
    }
    assert_eq!(plugin.runs(), 2);
}

#[tokio::test]
async fn a_plugin_shows_its_prompt_reads_the_terminal_and_ends_with_the_gate() {
    let dir = TempDir::new().unwrap();
    let mut user = plugin(r#"echo "log in: $KUBERNETES_EXEC_INFO" >&2; test -t 0 && exit 7; exec sleep 600"#);
    user["exec"]["interactiveMode"] = "IfAvailable".into();
    let direct = Kubectl::as_user("https://127.0.0.1:1", user, "default");
    let arguments = format!("serve --kubeconfig {}", direct.kubeconfig.display());
    let mut gate = Background::start(&mut shardgate(dir.path(), &arguments), dir.path().join("log"));
    assert_contains(&gate.line_with("log in").await, r#""interactive":false"#);
    gate.signal("TERM");
    assert_eq!(gate.exit_code().await, Some(0));

    // script(1) gives it a terminal.
    let command = format!("{} {arguments}", env!("CARGO_BIN_EXE_shardgate"));
    let mut script = tokio::process::Command::new("script");
    let shown = run(script.current_dir(&dir).args(["-qec", &command, "/dev/null"])).await.stdout;
    assert_contains(&shown, r#""interactive":true"#);
    assert_contains(&shown, "exit status: 7");
}

/// An issuer that takes each refresh token only once, and the client's secret only in the form.
struct Issuer {
    url: String,
    key: EcdsaKeyPair,
    refreshes: Mutex<usize>,
}

impl Issuer {
    async fn start() -> Arc<Self> {
        let mock = Mock::start("issuer").await;
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        let this = Arc::new(Self { url: format!("{}/manual", mock.url), key, refreshes: 0.into() });
        let issuer = this.clone();
        tokio::spawn(async move {
            while let Some(call) = mock.try_next_call().await {
                let (head, body) = call.request.into_parts();
                let form =
                    String::from_utf8(Reply::read(http::Response::new(body)).await.body.into()).unwrap();
                let (code, answer) = issuer.answer(
                    head.uri.path(),
                    form.split('&').filter_map(|pair| pair.split_once('=')).collect(),
                );
                let response =
                    http::Response::builder().status(code).header("content-type", "application/json");
                let _ = call.reply.send(response.body(answer.to_string().into()).unwrap());
            }
        });
        this
    }

    fn answer(&self, path: &str, form: HashMap<&str, &str>) -> (u16, Value) {
        let url = &self.url;
        let refreshes = &mut *self.refreshes.lock().unwrap();
        let [x, y] =
            [1, 33].map(|at| BASE64_URL_SAFE_NO_PAD.encode(&self.key.public_key().as_ref()[at..at + 32]));
        match path {
            "/manual/keys" => {
                (200, json!({"keys": [{"kty": "EC", "crv": "P-256", "alg": "ES256", "x": x, "y": y}]}))
            }
            "/manual/token" if form.get("client_secret") != Some(&"s%26") => {
                (401, json!({"error": "invalid_client"}))
            }
            "/manual/token" if form["refresh_token"] != format!("refresh-{refreshes}") => {
                (400, json!({"error": "invalid_grant"}))
            }
            "/manual/token" => {
                *refreshes += 1;
                // The first is so short-lived that a client takes it for expired after 2 s.
                let id_token = self.id_token(if *refreshes == 1 { 12 } else { 3600 });
                (
                    200,
                    json!({"access_token": "a", "id_token": id_token, "refresh_token": format!("refresh-{refreshes}")}),
                )
            }
            _ => (
                200,
                json!({"issuer": url, "token_endpoint": format!("{url}/token"), "jwks_uri": format!("{url}/keys")}),
            ),
        }
    }

    fn id_token(&self, seconds: i64) -> String {
        let claims =
            json!({"iss": self.url, "aud": "kube", "sub": "olive", "exp": in_seconds(seconds).as_second()});
        let signed = [json!({"alg": "ES256"}), claims]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        let signature = self.key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_expired_id_token_is_refreshed_and_kubectl_can_go_on_with_the_same_file() {
    let issuer = Issuer::start().await;
    let ca = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&ca, SERVERS.pem()).unwrap();
    let flags = format!(
        "--oidc-issuer-url={} --oidc-client-id=kube --oidc-ca-file={} --oidc-signing-algs=ES256 --oidc-username-prefix=oidc:",
        issuer.url,
        ca.path().display()
    );
    let server = ApiServer::start_with(Etcd::start().await, &flags).await;
    let reader = crate::support::http::Client::new(&server.url).token(&issuer.id_token(3600));
    until("the server to know the issuer", async || reader.get("/api").await.code == 200).await;
    let config = json!({
        "idp-issuer-url": issuer.url, "idp-certificate-authority-data": base64(&SERVERS.pem()), "client-id": "kube",
        "client-secret": "s&", "id-token": issuer.id_token(-60), "refresh-token": "refresh-0",
    });
    let direct = Kubectl::as_user(
        &server.url,
        json!({"auth-provider": {"name": "oidc", "config": config}}),
        "default",
    );
    // kubectl writes it anew, as YAML.
    direct.run("config set-context other").await.ok();

    let (gate, through) = serve(&direct).await;
    until("the second refresh", async || {
        assert_eq!(through.whoami("").await["username"], "oidc:olive");
        *issuer.refreshes.lock().unwrap() > 1
    })
    .await;
    assert_eq!(direct.whoami("").await, through.whoami("").await);
    assert_eq!(*issuer.refreshes.lock().unwrap(), 2);
    assert_contains(&direct.kubeconfig_text(), "refresh-token: refresh-2");
    assert!(!gate.process.output().contains("refresh-"), "a credential was logged");

    let used_up = Kubectl::as_user(
        &server.url,
        json!({"auth-provider": {"name": "oidc", "config": config}}),
        "default",
    );
    let arguments = format!("serve --kubeconfig {}", used_up.kubeconfig.display());
    assert_contains(
        &run(&mut shardgate(gate.dir.path(), &arguments)).await.error(),
        "invalid_grant; log in again",
    );
}
