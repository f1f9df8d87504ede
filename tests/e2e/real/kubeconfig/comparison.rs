//! Asks the real kubectl who and where it is, with the same kubeconfigs directly and under `shardgate test`.

use std::{ffi::OsString, os::unix::fs::PermissionsExt, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::credential;
use crate::support::{
    gate::shardgate,
    kube::path_with_tools,
    pki::{SERVERS, USERS},
    process::run,
};

/// Prints the user, and the namespace that kubectl would create an object in.
const QUESTION: &str = "kubectl auth whoami -o json >\"$0\" && \
    kubectl create configmap x --dry-run=server -o jsonpath='{.metadata.namespace}' >\"$0.namespace\"";

/// Kubeconfigs, with what they need around them.
#[derive(Clone)]
pub(super) struct Setup {
    /// In the order of `KUBECONFIG`. The last begins as one that works.
    pub(super) kubeconfigs: Vec<Value>,
    /// Beside each kubeconfig. All are executable.
    pub(super) files: Vec<(String, String)>,
    pub(super) variables: Vec<(&'static str, String)>,
    /// How a kubeconfig is saved.
    pub(super) spell: fn(&Value) -> Vec<u8>,
}

pub(super) fn base64(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

impl Setup {
    pub(super) fn new(url: &str) -> Self {
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "main",
            "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority-data": base64(&SERVERS.pem())}}],
            "users": [{"name": "u", "user": {"token": "alice-token"}}],
            "contexts": [{"name": "main", "context": {"cluster": "c", "user": "u"}}],
        });
        let carol = USERS.client("carol", &["devs"]);
        let files = [
            ("ca.crt", SERVERS.pem()),
            ("bob.token", "bob-token\n".into()),
            ("empty.token", String::new()),
            ("carol.crt", carol.certificate),
            ("carol.key", carol.key),
            ("plugin", format!("#!/bin/sh\necho '{}'", credential(json!({"token": "client1-token"})))),
        ];
        let files = files.map(|(name, text)| (name.into(), text)).into();
        Self {
            kubeconfigs: vec![kubeconfig],
            files,
            variables: Vec::new(),
            spell: |tree| format!("{tree:#}").into(),
        }
    }

    pub(super) fn main(&mut self) -> &mut Value {
        self.kubeconfigs.last_mut().unwrap()
    }

    pub(super) fn cluster(&mut self) -> &mut Value {
        &mut self.main()["clusters"][0]["cluster"]
    }

    pub(super) fn user(&mut self) -> &mut Value {
        &mut self.main()["users"][0]["user"]
    }

    pub(super) fn context(&mut self) -> &mut Value {
        &mut self.main()["contexts"][0]["context"]
    }

    /// Each kubeconfig has a folder of its own, and only the last has the files.
    fn write(&self, dir: &Path) -> OsString {
        let paths = self.kubeconfigs.iter().enumerate().map(|(index, kubeconfig)| {
            let folder = dir.join(format!("folder {index}"));
            std::fs::create_dir(&folder).unwrap();
            std::fs::write(folder.join("config"), (self.spell)(kubeconfig)).unwrap();
            for (name, text) in self.files.iter().filter(|_| index + 1 == self.kubeconfigs.len()) {
                std::fs::write(folder.join(name), text).unwrap();
                std::fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o700)).unwrap();
            }
            folder.join("config")
        });
        std::env::join_paths(["absent".into()].into_iter().chain(paths)).unwrap()
    }

    /// Asserts that the gate gives kubectl's answer, and returns it as `<user> <namespace>`. `None` if kubectl refuses.
    pub(super) async fn compare(&self, name: &str) -> Option<String> {
        let dir = TempDir::new().unwrap();
        let list = self.write(dir.path());
        std::fs::write(
            dir.path().join("idle.yaml"),
            "version: 1\nsteps: [{check: {run: [test, -s, through.namespace], within: 50s}}]",
        )
        .unwrap();
        let ask = async |mut command: Command, answer: &str| {
            for name in ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "KUBERNETES_SERVICE_HOST"] {
                command.env_remove(name).env_remove(name.to_lowercase());
            }
            command
                .current_dir(&dir)
                .env("HOME", dir.path())
                .env("PATH", path_with_tools())
                .env("KUBECONFIG", &list);
            let finished = run(command.envs(self.variables.clone())).await;
            let read = |ending| {
                std::fs::read_to_string(dir.path().join(format!("{answer}{ending}"))).unwrap_or_default()
            };
            let user = serde_json::from_str::<Value>(&read(""))
                .map(|mut review| review["status"]["userInfo"].take());
            (user.ok().map(|user| (user, read(".namespace"))), finished)
        };
        let mut direct = Command::new("sh");
        direct.args(["-c", QUESTION, "direct"]);
        let (expected, by_kubectl) = ask(direct, "direct").await;
        let mut through = shardgate(dir.path(), "test --scenario idle.yaml -- sh -c");
        through.args([&format!("{QUESTION} && sleep 60"), "through"]);
        let (actual, by_gate) = ask(through, "through").await;

        let output = format!("{}{}", by_gate.stdout, by_gate.stderr);
        let leaks = ["alice-token", "bob-token", "client1-token", "PRIVATE KEY", "p%40ss", "panicked"];
        assert!(!leaks.iter().any(|leak| output.contains(leak)), "{name}: {output}");
        if expected.is_none() {
            println!("{name}: kubectl refuses it: {}", by_kubectl.stderr.trim());
        }
        let (user, namespace) = expected?;
        assert_eq!(actual, Some((user.clone(), namespace.clone())), "{name}: {output}");
        Some(format!("{} {namespace}", user["username"].as_str().unwrap()))
    }
}
