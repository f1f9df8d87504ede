//! Failures that other proxies have had in front of an API server.

use std::{sync::Arc, time::Duration};

use rustls::{
    ClientConfig, HandshakeKind,
    crypto::{
        CryptoProvider,
        aws_lc_rs::{
            default_provider,
            kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768},
        },
    },
};
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
};
use tokio_rustls::TlsConnector;

use super::{PODS, WATCH, gate_with};
use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::End,
    link::{Line, Link},
    mock::{JSON, Mock},
    pki,
    process::run,
    soon, until,
};

#[tokio::test]
async fn a_quiet_stream_outlasts_every_timeout() {
    let keys = ["handshakeTimeout", "headerTimeout", "idleTimeout", "answerTimeout", "pingInterval"];
    let (mock, _gate, client) = gate_with("limits", keys.into_iter().map(|key| (key, "2s")).collect()).await;
    let mut streams = Vec::new();
    for client in [client.clone(), client.http1()] {
        for target in [WATCH, "/clusters/team/api/v1/namespaces/n/pods/p/log?follow=1"] {
            streams.push(mock.open(&client, target, JSON).await);
        }
    }
    let (upgrading, exec) = (client.upgrading("SPDY/3.1").header("manual", "1"), format!("{PODS}/p/exec"));
    let (mut near, mut far) = tokio::join!(upgrading.tunnel("POST", &exec), async {
        mock.next_call().await.switch_protocols().await
    });
    near.write_all(b"no head").await.unwrap();
    tokio::time::sleep(Duration::from_secs(5)).await;
    for (stream, feed) in &mut streams {
        feed.send("x").await;
        assert_eq!(stream.bytes(1).await.unwrap(), "x");
    }
    let mut received = [0u8; 7];
    soon("the client's bytes", far.read_exact(&mut received)).await.unwrap();
    assert_eq!(&received, b"no head");
    far.write_u8(7).await.unwrap();
    assert_eq!(soon("a byte", near.read_u8()).await.unwrap(), 7);
}

#[tokio::test]
async fn a_long_token_and_hundreds_of_headers_pass_both_ways() {
    for protocol in ["h2", "http/1.1"] {
        let mock = Mock::start_with("a", &[protocol], 100).await;
        let gate = Gate::start(&config("kcp", &[&mock.url])).await;
        let (token, warning) = ("t".repeat(20_000), "w".repeat(200));
        let client =
            (0..500).fold(gate.client.token(&token), |c, n| c.header("impersonate-group", &n.to_string()));
        for client in [client.clone(), client.http1()] {
            let echo = client.get(PODS).await.ok()["headers"].take();
            assert_eq!(echo["authorization"][0], format!("Bearer {token}"));
            assert_eq!(echo["impersonate-group"].as_array().unwrap().len(), 500);
            let (stream, _feed) = mock.open(&client, PODS, &[("warning", warning.as_str()); 500]).await;
            assert_eq!(stream.headers.get_all("warning").iter().count(), 500);
        }
    }
}

#[tokio::test]
async fn a_shard_that_vanishes_is_found_out_by_pings() {
    let mock = Mock::start("a").await;
    let link = Link::to(&mock.url).await;
    let mut config = config("kcp", &[&link.url]);
    config["limits"] = json!({"pingInterval": "2s"});
    let gate = Gate::start(&config).await;
    let client = gate.client.token("t");
    let (watch, _feed) = mock.open(&client, WATCH, JSON).await;
    link.set(Line::Stalled);
    assert_contains(&client.get(&format!("{PODS}/one")).await.failure(502), r#"shard "a""#);
    assert_eq!(watch.rest().await.1, End::Cut);
    link.set(Line::Open);
    client.get(PODS).await.ok();
}

#[tokio::test]
async fn gzip_members_pass_unchanged_and_at_once() {
    // "{}\n", as a member of its own.
    const MEMBER: &[u8] = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xab\xae\xe5\x02\0\x06\xb0\xa1\xdd\x03\0\0\0";
    let (mock, _gate, client) = Mock::behind_gate().await;
    for client in [client.clone(), client.http1()] {
        let (client, target) =
            (client.header("accept-encoding", "gzip"), format!("{WATCH}&sendInitialEvents=true"));
        let (mut stream, feed) = mock.open(&client, &target, &[JSON[0], ("content-encoding", "gzip")]).await;
        assert_eq!(stream.headers["content-encoding"], "gzip");
        for _ in 0..3 {
            feed.send(MEMBER).await;
            assert_eq!(stream.bytes(MEMBER.len()).await.unwrap(), MEMBER);
        }
    }
}

#[tokio::test]
#[ignore = "needs openssl; run scripts/test"]
async fn keys_and_certificates_as_openssl_makes_them_work_or_are_refused_with_the_cause() {
    let dir = TempDir::new().unwrap();
    pki::write_all(dir.path());
    let script = "set -e
        openssl genrsa -traditional -out pkcs1.key 2048
        openssl ecparam -name prime256v1 -genkey -out sec1.key
        openssl genpkey -algorithm ed25519 -out pkcs8.key
        openssl pkcs8 -topk8 -in sec1.key -passout pass:secret -out locked.key
        openssl genrsa -out short.key 1024
        for name in pkcs1 sec1 pkcs8 short; do
          openssl req -x509 -key $name.key -subj /CN=$name -addext subjectAltName=IP:127.0.0.1 -out $name.crt
        done
        cp sec1.crt locked.crt
        openssl req -new -key sec1.key -subj /CN=old | openssl x509 -req -CA pkcs1.crt -CAkey pkcs1.key -out v1.crt
        openssl x509 -in v1.crt -text | grep -c 'Version: 1'";
    let made = run(Command::new("sh").current_dir(&dir).args(["-c", script])).await;
    // From 3.2 on, OpenSSL no longer makes version 1.
    let has_version_1 = made.stdout.trim() == "1";
    assert!(dir.path().join("v1.crt").exists(), "{made:?}");
    let file = |name: &str, ending: &str| dir.path().join(format!("{name}.{ending}"));

    let mock = Mock::start("a").await;
    for name in ["pkcs1", "sec1", "pkcs8"] {
        // The outer gate trusts the inner one's self-signed leaf.
        let mut inner = config("kcp", &[&mock.url]);
        inner["listen"] =
            json!({"address": "127.0.0.1:0", "certFile": file(name, "crt"), "keyFile": file(name, "key")});
        let inner = Gate::start(&inner).await;
        let mut outer = config("kcp", &[&inner.client.url]);
        outer["shards"][0]["caFile"] = json!(file(name, "crt"));
        outer["authentication"]["clientCAFile"] = json!(file("pkcs1", "crt"));
        let outer = Gate::start(&outer).await;
        outer.client.token("t").get(PODS).await.ok();

        let address = outer.client.url.trim_start_matches("https://");
        let ask = format!(
            "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | openssl s_client -quiet -cert v1.crt -key sec1.key {address}"
        );
        let answer = run(Command::new("sh").current_dir(&dir).args(["-c", &ask])).await.stdout;
        assert_eq!(answer.contains("not X.509 version 3"), has_version_1, "{answer}");
    }
    for (name, cause) in [("locked", "no unencrypted PEM private key"), ("short", "at least 2,048 bits")] {
        let mut config = config("kcp", &[&mock.url]);
        (config["listen"]["certFile"], config["listen"]["keyFile"]) =
            (json!(file(name, "crt")), json!(file(name, "key")));
        std::fs::write(dir.path().join("gate.json"), config.to_string()).unwrap();
        let checked = run(&mut crate::support::gate::shardgate(dir.path(), "check --config gate.json")).await;
        assert_contains(&checked.error(), cause);
    }
}

#[tokio::test]
async fn a_handshake_takes_one_round_trip_whichever_curve_the_client_prefers() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    for kx_groups in [
        vec![X25519, SECP256R1, SECP384R1],
        vec![SECP256R1, SECP384R1],
        vec![SECP384R1, X25519],
        vec![SECP384R1],
        vec![X25519MLKEM768, X25519, SECP384R1],
    ] {
        let (preferred, provider) = (kx_groups[0].name(), CryptoProvider { kx_groups, ..default_provider() });
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(pki::SERVERS.roots())
            .with_no_client_auth();
        let tcp = TcpStream::connect(gate.client.url.trim_start_matches("https://")).await.unwrap();
        let tls =
            TlsConnector::from(Arc::new(config)).connect("127.0.0.1".try_into().unwrap(), tcp).await.unwrap();
        let session = tls.get_ref().1;
        assert_eq!(session.negotiated_key_exchange_group().unwrap().name(), preferred);
        assert_eq!(session.handshake_kind(), Some(HandshakeKind::Full));
    }
}

#[tokio::test]
async fn a_client_that_speaks_no_tls_gets_an_alert_and_the_cause_is_logged() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    let mut tcp = TcpStream::connect(gate.client.url.trim_start_matches("https://")).await.unwrap();
    tcp.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    const ALERT: u8 = 21;
    assert_eq!(soon("an answer", tcp.read_u8()).await.unwrap(), ALERT);
    until("the log line", async || !gate.logged("TLS handshake failed").is_empty()).await;
    assert_contains(gate.logged("TLS handshake failed")[0]["error"].as_str().unwrap(), "InvalidContentType");
}
