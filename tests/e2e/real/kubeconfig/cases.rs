//! Kubeconfigs that kubectl accepts. Each changes one trait of one that works, and a seeded test combines the traits.

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    comparison::{Setup, base64},
    plugin, printing, proxies,
};
use crate::support::{
    kube::{ApiServer, Kubectl},
    pki::{SERVERS, USERS, subject},
    process::{Background, free_port, run},
};

/// Traits of different kinds can be combined.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    User,
    Trust,
    Route,
    Context,
    Merge,
    Spelling,
    Alone,
}

struct Case {
    kind: Kind,
    name: String,
    /// `<user> <namespace>`, by kubectl.
    expected: &'static str,
    change: Box<dyn Fn(&mut Setup)>,
}

fn case(kind: Kind, name: &str, expected: &'static str, change: impl Fn(&mut Setup) + 'static) -> Case {
    Case { kind, name: name.into(), expected, change: Box::new(change) }
}

const ALICE: &str = "alice default";
const BOB: &str = "bob default";
const CAROL: &str = "carol default";
const BY_PLUGIN: &str = "client1 default";

fn wrapped(data: &str) -> String {
    Vec::from_iter(data.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap())).join("\r\n") + "\n"
}

/// Certificates of `carol` that only OpenSSL makes, by name: each one's PEM and its key's.
async fn openssl_users() -> Vec<(&'static str, String, String)> {
    let dir = TempDir::new().unwrap();
    USERS.own().write(dir.path(), "ca");
    let script = "set -e
        openssl genrsa -traditional -out pkcs1.key 2048
        openssl ecparam -genkey -name prime256v1 -out sec1.key
        openssl genpkey -algorithm ed25519 -out ed25519.key
        for key in pkcs1 sec1 ed25519; do
          openssl req -x509 -key $key.key -subj /O=devs/CN=carol -CA ca.crt -CAkey ca.key -out $key.crt
        done
        openssl req -new -key pkcs1.key -subj /O=devs/CN=carol | openssl x509 -req -CA ca.crt -CAkey ca.key -out v1.crt";
    run(Command::new("sh").current_dir(&dir).args(["-c", script])).await.ok();
    let read = |name: &str| std::fs::read_to_string(dir.path().join(name)).unwrap();
    let relabelled = |name| read(name).replace("RSA PRIVATE", "PRIVATE").replace("EC PRIVATE", "PRIVATE");
    vec![
        ("PKCS#1", read("pkcs1.crt"), read("pkcs1.key")),
        ("SEC1 after its parameters", read("sec1.crt"), read("sec1.key")),
        ("Ed25519", read("ed25519.crt"), read("ed25519.key")),
        ("PKCS#1 under the label PRIVATE KEY", read("pkcs1.crt"), relabelled("pkcs1.key")),
        ("SEC1 under the label PRIVATE KEY", read("sec1.crt"), relabelled("sec1.key")),
        ("X.509 version 1, before OpenSSL 3.2", read("v1.crt"), read("pkcs1.key")),
    ]
}

async fn users() -> Vec<Case> {
    let carol = USERS.client("carol", &["devs"]);
    let exec = |more: Value| {
        let mut exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "interactiveMode": "IfAvailable"});
        exec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        exec
    };
    let both = format!("{}{}", carol.certificate, carol.key);
    let stranger = SERVERS.client("stranger", &[]);
    let if_given =
        |test: &str| format!("{test} && printf %s '{}'", super::credential(json!({"token": "bob-token"})));
    let mut table = vec![
        ("empty basic fields", ALICE, json!({"token": "alice-token", "username": "", "password": ""})),
        (
            "empty and null fields",
            ALICE,
            json!({"token": "alice-token", "tokenFile": "", "client-certificate": "", "client-key-data": "", "as": "", "exec": null, "as-groups": null}),
        ),
        ("an empty token and a file", BOB, json!({"token": "", "tokenFile": "bob.token"})),
        ("a token and a file", BOB, json!({"token": "alice-token", "tokenFile": "bob.token"})),
        ("a token and a missing file", ALICE, json!({"token": "alice-token", "tokenFile": "absent"})),
        ("a token and an empty file", ALICE, json!({"token": "alice-token", "tokenFile": "empty.token"})),
        ("certificate files", CAROL, json!({"client-certificate": "carol.crt", "client-key": "./carol.key"})),
        (
            "wrapped certificate data",
            CAROL,
            json!({"client-certificate-data": wrapped(&base64(&carol.certificate)), "client-key-data": wrapped(&base64(&carol.key))}),
        ),
        (
            "certificate and key in one",
            CAROL,
            json!({"client-certificate-data": base64(&both), "client-key-data": base64(&both)}),
        ),
        (
            "a certificate and a token",
            CAROL,
            json!({"client-certificate": "carol.crt", "client-key": "carol.key", "token": "alice-token"}),
        ),
        ("a key without a certificate", ALICE, json!({"client-key": "carol.key", "token": "alice-token"})),
        (
            "a certificate and a password",
            CAROL,
            json!({"client-certificate": "carol.crt", "client-key": "carol.key", "username": "u", "password": "p"}),
        ),
        (
            "impersonation in full",
            "erin default",
            json!({"token": "actor-token", "as": "erin", "as-uid": "7", "as-groups": ["devs", "two words"], "as-user-extra": {"example.com/Scope%": ["a", "b"]}}),
        ),
        (
            "a plugin beside the kubeconfig",
            BY_PLUGIN,
            json!({"exec": exec(json!({"args": null, "env": null}))}),
        ),
        ("a token before a plugin", ALICE, json!({"token": "alice-token", "exec": exec(json!({}))})),
        (
            "a certificate before a plugin",
            CAROL,
            json!({"client-certificate": "carol.crt", "client-key": "carol.key", "exec": exec(json!({"command": "false"}))}),
        ),
        (
            "a v1beta1 plugin without a mode",
            BY_PLUGIN,
            json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "sh", "args": ["-c", "./folder*/plugin | sed s,/v1,/v1beta1,"]}}),
        ),
        (
            "a plugin's variables",
            BOB,
            json!({"exec": exec(json!({"command": "sh", "args": ["-c", if_given(r#"test "$A,${B-unset}" = 1,"#)], "env": [{"name": "A", "value": "1"}, {"name": "B", "value": ""}]}))}),
        ),
        (
            "a plugin that asks for the cluster",
            BOB,
            json!({"exec": exec(json!({"command": "sh", "provideClusterInfo": true, "args": ["-c", if_given(r#"echo "$KUBERNETES_EXEC_INFO" | grep '"interactive":false' | grep -q '"server":"https'"#)]}))}),
        ),
        (
            "a plugin that prints YAML",
            BOB,
            plugin(
                "printf 'apiVersion: client.authentication.k8s.io/v1\\nkind: ExecCredential\\nstatus: {token: bob-token}'",
            ),
        ),
        (
            "a plugin's token beside a certificate that the server ignores",
            BOB,
            printing(
                json!({"token": "bob-token", "clientCertificateData": stranger.certificate, "clientKeyData": stranger.key}),
            ),
        ),
        (
            "a plugin's certificate beside an empty token",
            CAROL,
            printing(
                json!({"token": "", "clientCertificateData": carol.certificate, "clientKeyData": carol.key}),
            ),
        ),
        (
            "a token before an auth-provider",
            ALICE,
            json!({"token": "alice-token", "auth-provider": {"name": "oidc", "config": {"idp-issuer-url": "https://127.0.0.1:1", "client-id": "c"}}}),
        ),
    ];
    for (name, certificate, key) in openssl_users().await {
        table.push((
            name,
            CAROL,
            json!({"client-certificate-data": base64(&certificate), "client-key-data": base64(&key)}),
        ));
    }
    table
        .into_iter()
        .map(|(name, expected, user)| {
            case(Kind::User, name, expected, move |setup| *setup.user() = user.clone())
        })
        .collect()
}

/// With the processes that they need.
async fn cases(server: &ApiServer) -> (Vec<Case>, impl Sized + use<>) {
    let mut cases = users().await;
    let ca = SERVERS.pem();
    for (name, trust) in [
        ("wrapped CA data", json!({"certificate-authority-data": wrapped(&base64(&ca))})),
        (
            "a CA file beside empty data",
            json!({"certificate-authority-data": "", "certificate-authority": "ca.crt"}),
        ),
        (
            "a bundle with comments and a bad entry",
            json!({"certificate-authority-data": base64(&format!("# ours\n-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n{}text\n{ca}", USERS.pem()))}),
        ),
        (
            "a bundle with the server's own certificate",
            json!({"certificate-authority-data": base64(&format!("{ca}{}", server.certificate()))}),
        ),
        ("no verification", json!({"certificate-authority-data": null, "insecure-skip-tls-verify": true})),
    ] {
        let trust = trust.as_object().unwrap().clone();
        cases.push(case(Kind::Trust, name, ALICE, move |setup| {
            setup.cluster().as_object_mut().unwrap().extend(trust.clone())
        }));
    }
    let own = base64(&server.certificate());
    cases.push(case(Kind::Alone, "only the server's own certificate", ALICE, move |setup| {
        setup.cluster()["certificate-authority-data"] = own.clone().into()
    }));

    let url = server.url.clone();
    let far = url.replace("127.0.0.1", "shard.test");
    let mut routes = vec![
        ("a final slash".to_owned(), json!({"server": format!("{url}/")}), vec![]),
        (
            "a name, and empty settings".into(),
            json!({"server": url.replace("127.0.0.1", "localhost"), "proxy-url": "", "tls-server-name": ""}),
            vec![],
        ),
        (
            "loopback beside HTTPS_PROXY".into(),
            json!({}),
            vec![("HTTPS_PROXY", "http://127.0.0.1:1".to_owned())],
        ),
    ];
    for scheme in ["http", "https", "socks5"] {
        let proxy = proxies::start(scheme).await;
        let cluster = json!({"server": far, "tls-server-name": "localhost"});
        routes.push((
            format!("{scheme} in https_proxy"),
            cluster.clone(),
            vec![("https_proxy", proxy.clone()), ("NO_PROXY", "shard.test:1,.shard.test".into())],
        ));
        let cluster = json!({"server": far, "tls-server-name": "localhost", "proxy-url": proxy});
        routes.push((
            format!("{scheme} in proxy-url"),
            cluster,
            vec![("HTTPS_PROXY", "http://127.0.0.1:1".into()), ("NO_PROXY", "*".into())],
        ));
    }
    for (name, cluster, variables) in routes {
        cases.push(case(Kind::Route, &name, ALICE, move |setup| {
            setup.cluster().as_object_mut().unwrap().extend(cluster.as_object().unwrap().clone());
            setup.variables.clone_from(&variables);
        }));
    }

    let (bob, port) = (Kubectl::as_user(&url, json!({"token": "bob-token"}), "default"), free_port());
    let mut kubectl_proxy =
        Background::start(&mut bob.command(&format!("proxy --port {port}")), bob.path("log"));
    kubectl_proxy.line_with("Starting to serve").await;
    cases.push(case(Kind::Alone, "no scheme, at kubectl proxy", BOB, move |setup| {
        setup.cluster()["server"] = format!("localhost:{port}").into()
    }));
    cases.push(case(Kind::Alone, "plain HTTP, and a user that is missing", BOB, move |setup| {
        (*setup.cluster(), setup.context()["user"]) =
            (json!({"server": format!("http://127.0.0.1:{port}")}), "absent".into());
    }));

    cases.extend([
        case(Kind::Context, "a namespace", "alice kube-public", |setup| setup.context()["namespace"] = "kube-public".into()),
        case(Kind::Context, "an empty namespace", ALICE, |setup| setup.context()["namespace"] = "".into()),
        case(Kind::Context, "other entries that are incomplete", ALICE, |setup| {
            for (list, entry) in [
                ("contexts", json!({"name": "half", "context": {"namespace": "x"}})),
                ("clusters", json!({"cluster": {"certificate-authority": "absent", "proxy-url": "::"}})),
                ("users", json!({"name": "old", "user": {"auth-provider": {"name": "gcp", "config": null}, "unknown": 1}})),
            ] {
                setup.main()[list].as_array_mut().unwrap().push(entry);
            }
        }),
        case(Kind::Merge, "an empty current-context first", ALICE, |setup| {
            setup.kubeconfigs.insert(0, json!({"apiVersion": "v1", "kind": "Config", "current-context": "", "users": null, "preferences": {}}));
        }),
        case(Kind::Merge, "the first current-context", "alice kube-system", |setup| {
            let contexts = json!([{"name": "first", "context": {"cluster": "c", "user": "u", "namespace": "kube-system"}}]);
            setup.kubeconfigs.insert(0, json!({"current-context": "first", "contexts": contexts}));
        }),
        case(Kind::Merge, "the first user, whole, with its own folder", BOB, |setup| {
            setup.kubeconfigs.insert(0, json!({"users": [{"name": "u", "user": {"tokenFile": "../folder 1/bob.token"}}]}));
        }),
        case(Kind::Spelling, "YAML with a BOM and CRLF", ALICE, |setup| {
            setup.spell = |tree| format!("\u{feff}# mine\n---\n{}", serde_saphyr::to_string(tree).unwrap()).replace('\n', "\r\n").into();
        }),
        case(Kind::Spelling, "UTF-16", ALICE, |setup| {
            setup.spell = |tree| format!("\u{feff}{}", serde_saphyr::to_string(tree).unwrap()).encode_utf16().flat_map(u16::to_le_bytes).collect();
        }),
        case(Kind::Spelling, "a key twice, and a second document", ALICE, |setup| {
            setup.spell = |tree| format!("kind: Other\nkind: Config\n{}---\ncurrent-context: second\n", serde_saphyr::to_string(tree).unwrap()).into();
        }),
    ]);
    (cases, (kubectl_proxy, bob))
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn each_gives_the_user_and_namespace_that_kubectl_gets() {
    let server = ApiServer::shared(0).await;
    let (cases, _running) = cases(server).await;
    assert!(cases.len() >= 40);
    let compare = async |case: &Case| {
        let mut setup = Setup::new(&server.url);
        (case.change)(&mut setup);
        assert_eq!(setup.compare(&case.name).await.as_deref(), Some(case.expected), "{}", case.name);
    };
    stream::iter(&cases).for_each_concurrent(3, compare).await;
    println!("{} kubeconfigs", cases.len());
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn so_do_combinations_of_them() {
    let server = ApiServer::shared(0).await;
    let (cases, _running) = cases(server).await;
    let count = std::env::var("COMBINATIONS").map_or(20, |count| count.parse().unwrap());
    let compare = async |seed| {
        let (mut random, mut setup, mut names) =
            (fastrand::Rng::with_seed(seed), Setup::new(&server.url), Vec::new());
        for kind in [Kind::User, Kind::Trust, Kind::Route, Kind::Context, Kind::Merge, Kind::Spelling] {
            let case = random.choice(Vec::from_iter(cases.iter().filter(|case| case.kind == kind))).unwrap();
            if random.u8(..4) > 0 {
                (case.change)(&mut setup);
                names.push(case.name.as_str());
            }
        }
        let name = format!("seed {seed}: {}", names.join("; "));
        assert!(setup.compare(&name).await.is_some(), "{name}");
    };
    stream::iter(0..count).for_each_concurrent(3, compare).await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_server_certificate_that_says_it_is_a_ca_is_verified_like_any_other() {
    let server = ApiServer::shared(0).await;
    for (issuer, name, is_trusted) in
        [(&*SERVERS, "127.0.0.1", true), (&*SERVERS, "other.test", false), (&*USERS, "127.0.0.1", false)]
    {
        let mut params = rcgen::CertificateParams::new([name.into()]).unwrap();
        (params.distinguished_name, params.is_ca) = (
            subject("front", &[]).distinguished_name,
            rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained),
        );
        let dir =
            crate::support::gate::folder_with(&crate::support::gate::config("kubernetes", &[&server.url]));
        issuer.sign(params).write(dir.path(), "server");
        let front = crate::support::gate::Gate::serve(dir, "--config gate.json".into()).await;
        let setup = Setup::new(&front.client.url);
        assert_eq!(setup.compare(name).await.is_some(), is_trusted);
        let (_gate, through) =
            super::serve(&Kubectl::as_user(&front.client.url, json!({"token": "alice-token"}), "default"))
                .await;
        assert_eq!(through.run("get --raw /api").await.code == Some(0), is_trusted);
    }
}
