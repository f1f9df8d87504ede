//! Runs a kubeconfig's credential plugin. Its standard output is never quoted, because it holds the credential.

use std::{
    io::{ErrorKind, IsTerminal, stdin},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use kube::config::ExecInteractiveMode;
use rustix::fs::{Access, access};
use serde::Deserialize;
use serde_json::json;
use tokio::{io::AsyncReadExt, process::Command, time::timeout};

use super::Grant;
use crate::{http::tls::KeyPair, kubeconfig::Plugin, secret};

/// Long enough for a login in a browser.
const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

pub(super) async fn run(plugin: &Plugin) -> anyhow::Result<Grant> {
    let ran = timeout(TIMEOUT, output(plugin))
        .await
        .unwrap_or_else(|_| Err(anyhow!("it has not ended within {TIMEOUT:?}")));
    ran.and_then(|output| parse(&output))
        .with_context(|| format!("the credential plugin {:?} failed", plugin.command))
}

async fn output(plugin: &Plugin) -> anyhow::Result<Vec<u8>> {
    let is_interactive = plugin.interactive_mode != ExecInteractiveMode::Never && stdin().is_terminal();
    ensure!(
        is_interactive || plugin.interactive_mode != ExecInteractiveMode::Always,
        "it has interactiveMode: Always, and standard input is not a terminal"
    );
    let mut info = json!({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": {"interactive": is_interactive}});
    if let Some(cluster) = &plugin.cluster {
        info["spec"]["cluster"] = cluster.clone();
    }
    // Look the command up in this process's PATH, even if the plugin's `env` sets another.
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&folders)
        .map(|folder| folder.join(&plugin.command))
        .find(|path| access(path, Access::EXEC_OK).is_ok() && path.is_file());
    let mut command = Command::new(found.as_ref().unwrap_or(&plugin.command));
    command
        .args(&plugin.arguments)
        .envs(plugin.environment.iter().cloned())
        .env("KUBERNETES_EXEC_INFO", info.to_string());
    // Standard error is inherited, since that is where a plugin prompts for a login.
    command.stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() }).stdout(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            let hint = plugin.install_hint.as_deref().unwrap_or("install it, or correct the user's exec");
            anyhow!("it was not found; {}", hint.trim().replace(char::is_control, " "))
        }
        _ => anyhow!("it cannot be started: {error}"),
    })?;
    let mut output = Vec::new();
    child.stdout.take().context("it has no output")?.take(MAX_OUTPUT_BYTES).read_to_end(&mut output).await?;
    ensure!((output.len() as u64) < MAX_OUTPUT_BYTES, "it has printed over a megabyte");
    let status = child.wait().await?;
    ensure!(status.success(), "{status}; run it by hand to see why");
    Ok(output)
}

fn parse(output: &[u8]) -> anyhow::Result<Grant> {
    // client-go takes YAML as well as JSON.
    let ExecCredential { status } =
        serde_saphyr::from_slice(output).map_err(|_| anyhow!("it printed no ExecCredential"))?;
    let [token, certificate, key] = [status.token, status.client_certificate_data, status.client_key_data]
        .map(|field| field.filter(|text| !text.is_empty()));
    let certificate = match (certificate, key) {
        (Some(certificate), Some(key)) => {
            Some(KeyPair::from_pem(certificate.as_bytes(), key.as_bytes(), "its clientKeyData")?)
        }
        (None, None) if token.is_some() => None,
        _ => bail!("it printed no ExecCredential with a token, or with both a certificate and its key"),
    };
    // Go prints a time that was never set as the year 1.
    let expires =
        status.expiration_timestamp.filter(|at| *at > Timestamp::UNIX_EPOCH - SignedDuration::from_hours(24));
    Ok(Grant {
        authorization: token.map(|token| secret::authorization("Bearer", &token)).transpose()?,
        expires: expires.into_iter().chain(certificate.as_ref().and_then(KeyPair::not_after)).min(),
        certificate,
    })
}
