//! The flags by which a command finds a running gate.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use api::{Advice, Client};
use config::{ADMIN_TOKEN_FILE, AdminAccess, DEFAULT_ADMIN_ADDRESS};
use transport::{
    http::{
        connect::Connector,
        tls::{self, Authorities, KeyPair},
    },
    secret::Token,
};

use super::{DEFAULT_STATE_DIR, output::Format};

#[derive(clap::Args)]
#[command(next_help_heading = "Gate")]
pub(super) struct GateFlags {
    /// The admin API [env: SHARDGATE_ADMIN] [default: http://127.0.0.1:9443]
    #[arg(long, value_name = "URL")]
    admin: Option<String>,
    /// The admin token, or the read token [env: SHARDGATE_TOKEN_FILE] [default: .shardgate/admin.token]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The CA of an https admin API [env: SHARDGATE_CA_FILE] [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A client certificate, in place of a token [env: SHARDGATE_CERT_FILE]
    #[arg(long, value_name = "FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// Its key [env: SHARDGATE_KEY_FILE]
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// Take the address, the admin token and the CA from the gate's config
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// How to print the result
    #[arg(short, long, value_enum, default_value_t, help_heading = None)]
    pub(super) output: Format,
}

impl GateFlags {
    /// Whether `--config` or `--admin` was given.
    pub(super) fn is_named(&self) -> bool {
        self.config.is_some() || self.admin.is_some()
    }

    /// Builds the admin client. A flag overrides `--config`, and `--config` overrides the environment, whose variables
    /// may be left over from another gate.
    pub(super) fn client(&self) -> anyhow::Result<Client> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let base = match &self.config {
            Some(config) => AdminAccess::from_config(config)?,
            None => AdminAccess {
                url: variable("SHARDGATE_ADMIN").unwrap_or_else(|| DEFAULT_ADMIN_ADDRESS.to_string()),
                token_file: Some(
                    variable("SHARDGATE_TOKEN_FILE")
                        .map_or_else(|| Path::new(DEFAULT_STATE_DIR).join(ADMIN_TOKEN_FILE), PathBuf::from),
                ),
                client_pair: None,
                certificate: variable("SHARDGATE_CA_FILE").map(PathBuf::from),
            },
        };
        // A config names no client certificate, so the environment's certificate applies even with `--config`.
        let from_environment = || match ["SHARDGATE_CERT_FILE", "SHARDGATE_KEY_FILE"].map(variable) {
            _ if self.token_file.is_some() => Ok(None),
            [Some(cert_file), Some(key_file)] => Ok(Some((cert_file.into(), key_file.into()))),
            [None, None] => Ok(None),
            _ => Err(anyhow!("set both SHARDGATE_CERT_FILE and SHARDGATE_KEY_FILE, or neither")),
        };
        let client_pair = self
            .cert_file
            .clone()
            .zip(self.key_file.clone())
            .map_or_else(from_environment, |pair| Ok(Some(pair)))?;
        let url = self.admin.clone().unwrap_or(base.url);
        connect(AdminAccess {
            url: match (url.contains("://"), &client_pair) {
                (true, _) => url,
                (false, Some(_)) => format!("https://{url}"),
                (false, None) => format!("http://{url}"),
            },
            token_file: self.token_file.clone().or(base.token_file.filter(|_| client_pair.is_none())),
            client_pair,
            certificate: self.ca_file.clone().or(base.certificate),
        })
    }
}

/// Reads the files that `access` names, and makes a client whose errors name the flags to check.
pub(super) fn connect(access: AdminAccess) -> anyhow::Result<Client> {
    let AdminAccess { url, token_file, certificate, client_pair } = access;
    let origin = url.parse().context("bad admin URL")?;
    ensure!(
        client_pair.is_none() || url.starts_with("https://"),
        "a client certificate needs https, but the admin API is {url}; check --admin"
    );
    let pair = client_pair
        .map(|(cert_file, key_file)| KeyPair::read(tls::read_certificates(&cert_file)?, &key_file))
        .transpose()?;
    let tls = || tls::client_config(certificate.as_deref().map(Authorities::read).transpose()?, pair.clone());
    let token = token_file.as_deref().map(Token::read).transpose().map_err(|cause| {
        anyhow!("{cause:#}; name the gate's admin token with --token-file, or its config with --config")
    })?;
    let credential = match token_file {
        Some(file) => format!("the token in {}; check --admin and --token-file", file.display()),
        None => "the certificate; check --cert-file against the gate's admin.clientCAFile".into(),
    };
    let advice =
        Advice { address: "name its admin API with --admin (and --ca-file), or --config", credential };
    Ok(Client::new(Connector::new(origin, None, tls)?, token.map(Into::into), advice))
}
