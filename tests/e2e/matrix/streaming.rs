//! Real kubectl's exec, attach, port-forward and logs, through the gate and a real API server, to a stand-in for
//! a kubelet that is built on Kubernetes' streaming libraries.

use std::process::Stdio;

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
};

use super::client::launcher;
use crate::support::{
    assert_contains,
    kube::{Site, named},
    pki::SERVERS,
    process::{Background, free_port, run},
    soon, until,
};

async fn start_pod(site: &Site, port: u16) {
    let (root, space) = (&site.a.root, format!("/api/v1/namespaces/{}", site.namespace));
    let status = json!({"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}], "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
    root.send("POST", "/api/v1/nodes", json!({"metadata": {"name": site.namespace}, "status": status}))
        .await
        .ok();
    root.send("POST", &format!("{space}/serviceaccounts"), named("default")).await.ok();
    let spec =
        json!({"nodeName": site.namespace, "containers": [{"name": "main", "image": "none", "stdin": true}]});
    root.send("POST", &format!("{space}/pods"), json!({"metadata": {"name": "pod"}, "spec": spec}))
        .await
        .ok();
    root.merge_patch(&format!("{space}/pods/pod/status"), json!({"status": {"phase": "Running"}})).await;
}

#[tokio::test]
#[ignore = "needs the clients; run scripts/matrix"]
async fn kubectl_streams_over_spdy_and_websocket() {
    let (site, port) = (Site::new().await, free_port());
    let kubectl = site.kubectl(&site.gate.client.token("root-token"));
    SERVERS.server().write(&kubectl.path(""), "kubelet");
    let mut kubelet = Command::new(launcher("kubelet"));
    kubelet
        .arg(format!("127.0.0.1:{port}"))
        .args(["kubelet.crt", "kubelet.key"].map(|file| kubectl.path(file)));
    let mut kubelet = Background::start(&mut kubelet, kubectl.path("kubelet.log"));
    kubelet.line_with("serving").await;
    start_pod(&site, port).await;
    let released =
        async |what: &str, count| until(what, async || kubelet.output().matches(what).count() == count).await;
    let input: String = (0..200_000).map(|n| format!("{n}\n")).collect();
    std::fs::write(kubectl.path("input"), &input).unwrap();

    for (round, (websockets, verb)) in [("false", "POST"), ("true", "GET")].into_iter().enumerate() {
        let command = |arguments: &str| {
            let mut command = kubectl.command(arguments);
            command.envs(
                ["KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS"]
                    .map(|name| (name, websockets)),
            );
            command
        };
        // kubectl falls back to SPDY silently, so its log must show which protocol it used.
        let assert_protocol = |log: &str| {
            assert_contains(
                log.lines().find(|line| line.contains("101 Switching")).unwrap(),
                &format!("verb=\"{verb}\""),
            );
        };
        for arguments in ["exec -v=6 -i pod -- cat", "attach -v=6 -i -q pod"] {
            let stdin = Stdio::from(std::fs::File::open(kubectl.path("input")).unwrap());
            let output =
                soon(arguments, command(arguments).stdin(stdin).kill_on_drop(true).output()).await.unwrap();
            assert_protocol(&String::from_utf8_lossy(&output.stderr));
            assert!(
                output.status.success() && output.stdout == input.as_bytes(),
                "{arguments}: {} bytes",
                output.stdout.len()
            );
        }
        let failed = run(&mut command("exec pod -- fail 7")).await;
        assert_eq!((failed.code, failed.stderr.starts_with("failing")), (Some(7), true));
        assert_eq!(run(&mut command("exec pod -- bytes 8000000")).await.ok().len(), 8_000_000);
        assert_contains(&run(command("exec --as nobody pod -- cat").arg("")).await.error(), "Forbidden");

        let local = free_port();
        let forward = format!("port-forward -v=6 --address 127.0.0.1 pod {local}:80");
        let mut forward = Background::start(&mut command(&forward), kubectl.path("forward.log"));
        forward.line_with("Forwarding from").await;
        assert_protocol(&forward.output());
        let (mut from_pod, mut to_pod) = TcpStream::connect(("127.0.0.1", local)).await.unwrap().into_split();
        let mut echoed = String::new();
        let send = async { to_pod.write_all(input.as_bytes()).await.and(to_pod.shutdown().await) };
        soon("the echo", async { tokio::try_join!(send, from_pod.read_to_string(&mut echoed)) })
            .await
            .unwrap();
        assert!(echoed == format!("{input}bye\n"), "{} bytes", echoed.len());

        // Killing the client releases the pod's side, and so does a migration.
        for (arguments, first, release) in
            [("exec pod -- wait", "waiting", "released exec"), ("logs -f pod", "first", "released logs")]
        {
            let [mut killed, mut migrated] =
                ["one", "two"].map(|log| Background::start(&mut command(arguments), kubectl.path(log)));
            tokio::join!(killed.line_with(first), migrated.line_with(first));
            killed.child.kill().await.unwrap();
            released(release, 2 * round + 1).await;
            site.gate.reopen("team").await;
            released(release, 2 * round + 2).await;
            migrated.exit_code().await;
        }
    }
}
