//! What one context of a kubeconfig means, by the rules of client-go: where to connect, and as whom.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue};
use kube::config::{AuthInfo, AuthProviderConfig, Cluster, ExecConfig, ExecInteractiveMode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::file::Chosen;
use crate::{
    files,
    http::{connect::Origin, proxy::Proxy},
    secret::{self, Token},
};

const SERVICE_ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The cluster's extension that is passed on to a plugin.
const PLUGIN_EXTENSION: &str = "client.authentication.k8s.io/exec";
const NOT_IN_HEADER_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A context, with the contents of the files that it names. Not `Debug`, because it holds credentials.
#[derive(Clone, PartialEq)]
pub(crate) struct Profile {
    pub(crate) context: String,
    pub(crate) namespace: String,
    pub(crate) server: Origin,
    pub(crate) proxy: Proxy,
    /// The proxy for an OIDC issuer, to which `proxy-url` does not apply.
    pub(crate) issuer_proxy: Proxy,
    pub(crate) tls: TlsFiles,
    pub(crate) login: Login,
    pub(crate) impersonation: HeaderMap,
    /// Warnings about settings that may not do what the kubeconfig's author expects.
    pub(crate) warnings: Vec<&'static str>,
    /// Every file that the profile was read from, to detect changes.
    pub(crate) files: Vec<PathBuf>,
}

/// A context's TLS settings, with certificates and keys in PEM.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsFiles {
    pub(crate) authorities: Option<Vec<u8>>,
    pub(crate) is_insecure: bool,
    pub(crate) server_name: Option<String>,
    /// The client's certificate and key.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// Where the `Authorization` header comes from.
#[derive(Clone, PartialEq)]
pub(crate) enum Login {
    Fixed(Option<HeaderValue>),
    Plugin(Plugin),
    Oidc(Oidc),
}

/// A user's `exec`.
#[derive(Clone, PartialEq)]
pub(crate) struct Plugin {
    pub(crate) command: PathBuf,
    pub(crate) arguments: Vec<String>,
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) api_version: String,
    pub(crate) interactive_mode: ExecInteractiveMode,
    pub(crate) install_hint: Option<String>,
    /// `spec.cluster`, if the plugin asks for it.
    pub(crate) cluster: Option<Value>,
}

/// A user's `auth-provider: oidc`.
#[derive(Clone, PartialEq)]
pub(crate) struct Oidc {
    pub(crate) settings: BTreeMap<String, String>,
    /// The kubeconfig that has the user, where new tokens are saved.
    pub(crate) file: PathBuf,
}

impl Profile {
    pub(super) fn of(chosen: Chosen, reads_environment: bool) -> anyhow::Result<Self> {
        let Chosen { context, namespace, cluster, cluster_file, user } = chosen;
        let server =
            server(cluster.server.as_deref().context("its cluster has no server")?).context("server")?;
        let issuer_proxy = if reads_environment { Proxy::FromEnvironment } else { Proxy::None };
        let proxy =
            cluster.proxy_url.as_deref().map_or(Ok(issuer_proxy.clone()), Proxy::at).context("proxy-url")?;
        let (user, user_file) = match user {
            Err(name) if server.is_tls() => bail!("it has no user {name:?}, which context {context:?} names"),
            user => user.unwrap_or_default(),
        };
        let namespace = namespace.or_else(|| pod_namespace().filter(|_| reads_environment));
        let mut this = Self {
            context,
            namespace: namespace.unwrap_or_else(|| "default".into()),
            server,
            proxy,
            issuer_proxy,
            warnings: Vec::new(),
            tls: TlsFiles::default(),
            login: Login::Fixed(None),
            impersonation: impersonation(&user)?,
            files: Vec::new(),
        };
        let has_login = user.token.is_some()
            || user.token_file.is_some()
            || user.username.is_some()
            || user.exec.is_some()
            || user.auth_provider.is_some();
        if this.server.is_tls() {
            this.tls = this.read_tls((&cluster, &cluster_file), (&user, &user_file))?;
            this.login = this.read_login(&cluster, user, &user_file)?;
        }
        let is_tls = this.server.is_tls();
        let tls = &this.tls;
        let warnings = [
            (
                !is_tls && has_login,
                "the kubeconfig's server is plain HTTP, so its user's credential is not sent; use https",
            ),
            (
                is_tls && !has_login && tls.identity.is_none(),
                "the kubeconfig's user has no credential, so its requests are anonymous",
            ),
            (
                tls.is_insecure && tls.authorities.is_some(),
                "the kubeconfig has insecure-skip-tls-verify, so its CA is not used",
            ),
        ];
        this.warnings =
            warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning)).collect();
        Ok(this)
    }

    /// The Pod's service account.
    pub(crate) fn in_cluster() -> anyhow::Result<Self> {
        let config = kube::Config::incluster()
            .map_err(|error| anyhow!("{error}; outside a Pod, name a kubeconfig"))?;
        let server = Some(config.cluster_url.to_string());
        let cluster = Cluster { server, certificate_authority: Some("ca.crt".into()), ..Cluster::default() };
        let user = AuthInfo { token_file: Some("token".into()), ..AuthInfo::default() };
        let namespace = Some(config.default_namespace);
        let file = Path::new(SERVICE_ACCOUNT_DIR).join("token");
        Self::of(
            Chosen {
                context: String::new(),
                namespace,
                cluster,
                cluster_file: file.clone(),
                user: Ok((user, file)),
            },
            false,
        )
    }

    /// Resolves a path from the kubeconfig `within`, and adds it to `files`.
    fn path(&mut self, within: &Path, path: &str) -> PathBuf {
        self.files.push(beside(within, path));
        beside(within, path)
    }

    /// The value of `<key>-data`, or else the file that `key` names.
    fn data_or_file(
        &mut self,
        key: &str,
        data: Option<&str>,
        path: &Option<String>,
        within: &Path,
    ) -> anyhow::Result<Option<Vec<u8>>> {
        if let Some(data) = data {
            return decode_base64(data).map(Some).with_context(|| format!("{key}-data is not base64"));
        }
        // The path is not shown, because it may be a key that was pasted in the wrong place.
        let read = |path: &String| {
            files::read(&self.path(within, path)).with_context(|| format!("cannot read the file in {key}"))
        };
        path.as_ref().map(read).transpose()
    }

    fn read_tls(
        &mut self,
        (cluster, cluster_file): (&Cluster, &Path),
        (user, user_file): (&AuthInfo, &Path),
    ) -> anyhow::Result<TlsFiles> {
        let data = cluster.certificate_authority_data.as_deref();
        let authorities =
            self.data_or_file("certificate-authority", data, &cluster.certificate_authority, cluster_file)?;
        let data = user.client_certificate_data.as_deref();
        let identity =
            match self.data_or_file("client-certificate", data, &user.client_certificate, user_file)? {
                Some(certificate) => {
                    let data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
                    let key = self.data_or_file("client-key", data, &user.client_key, user_file)?;
                    Some((certificate, key.context("its user has a client-certificate, and no client-key")?))
                }
                None => None,
            };
        let is_insecure = cluster.insecure_skip_tls_verify == Some(true);
        Ok(TlsFiles { authorities, is_insecure, server_name: cluster.tls_server_name.clone(), identity })
    }

    /// A token or a password takes precedence over an `auth-provider`. A plugin is used only without other credentials.
    fn read_login(&mut self, cluster: &Cluster, user: AuthInfo, file: &Path) -> anyhow::Result<Login> {
        ensure!(
            user.exec.is_none() || user.auth_provider.is_none(),
            "its user has both exec and auth-provider; remove one"
        );
        let inline = user.token.as_ref().map(|token| token.expose_secret().to_owned());
        let token = match user.token_file.as_ref().map(|path| self.path(file, path)) {
            // As in client-go, `tokenFile` wins over `token`, unless the file is missing or empty.
            Some(path)
                if inline.is_none()
                    || files::read(&path).is_ok_and(|bytes| !bytes.trim_ascii().is_empty()) =>
            {
                ensure!(path.exists(), "the file in tokenFile does not exist");
                Some(Token::read(&path).context("tokenFile")?.expose().into())
            }
            _ => inline,
        };
        let password = user.password.as_ref().map(ExposeSecret::expose_secret).unwrap_or_default();
        let basic = user.username.as_ref().map(|name| BASE64_STANDARD.encode(format!("{name}:{password}")));
        Ok(match (token, basic, user.auth_provider, user.exec) {
            (Some(_), Some(_), ..) => bail!("its user has both a token and a username; remove one"),
            (Some(token), ..) => Login::Fixed(Some(secret::authorization("Bearer", &token)?)),
            (_, Some(basic), ..) => Login::Fixed(Some(secret::authorization("Basic", &basic)?)),
            (.., Some(provider), _) => Login::Oidc(oidc(provider, file)?),
            (.., Some(exec)) if self.tls.identity.is_none() => {
                Login::Plugin(self.plugin(cluster, exec, file)?)
            }
            _ => Login::Fixed(None),
        })
    }

    fn plugin(&self, cluster: &Cluster, exec: ExecConfig, file: &Path) -> anyhow::Result<Plugin> {
        let command = exec.command.context("its user's exec has no command")?;
        let variables = exec.env.into_iter().flatten().map(|mut variable| {
            let name = variable.remove("name").context("a variable in its user's exec has no name")?;
            anyhow::Ok((name, variable.remove("value").unwrap_or_default()))
        });
        let extension =
            cluster.extensions.iter().flatten().find(|extension| extension.name == PLUGIN_EXTENSION);
        let fields = [
            ("server", json!(cluster.server)),
            ("tls-server-name", json!(cluster.tls_server_name)),
            ("insecure-skip-tls-verify", json!(self.tls.is_insecure.then_some(true))),
            (
                "certificate-authority-data",
                json!(self.tls.authorities.as_ref().map(|pem| BASE64_STANDARD.encode(pem))),
            ),
            ("proxy-url", json!(cluster.proxy_url)),
            ("disable-compression", json!(cluster.disable_compression.filter(|is_disabled| *is_disabled))),
        ];
        let given = fields.into_iter().filter(|(_, value)| !value.is_null());
        let described =
            Value::from_iter(given.chain([("config", json!(extension.map(|named| &named.extension)))]));
        Ok(Plugin {
            // A bare name is looked up in PATH.
            command: if command.contains('/') { beside(file, &command) } else { command.into() },
            arguments: exec.args.unwrap_or_default(),
            environment: variables.collect::<anyhow::Result<_>>()?,
            api_version: exec.api_version.context("its user's exec has no apiVersion")?,
            interactive_mode: exec.interactive_mode.unwrap_or(ExecInteractiveMode::IfAvailable),
            install_hint: exec.install_hint,
            cluster: exec.provide_cluster_info.then_some(described),
        })
    }
}

/// Resolves `path` against the kubeconfig's folder. As in Go, a leading `..` is resolved without following symlinks.
fn beside(kubeconfig: &Path, path: &str) -> PathBuf {
    let mut folder = files::parent(kubeconfig);
    let mut path = Path::new(path);
    while let (Some(parent), Ok(rest)) = (folder.parent(), path.strip_prefix("..")) {
        folder = parent;
        path = rest;
    }
    folder.join(path)
}

/// Decodes base64, allowing line breaks as Go does. Drops the decoder's error, which could quote a byte of a key.
pub(crate) fn decode_base64(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>()).ok()
}

/// Parses `server`. A URL without a scheme means plain HTTP, even if the cluster has a CA. A query is ignored.
fn server(url: &str) -> anyhow::Result<Origin> {
    let url = url.split(['?', '#']).next().unwrap_or_default();
    Origin::parse_any(&if url.contains("://") { url.into() } else { format!("http://{url}") })
}

/// In a Pod, kubectl falls back to the Pod's namespace.
fn pod_namespace() -> Option<String> {
    let own = kube::Config::incluster().ok()?.default_namespace;
    Some(std::env::var("POD_NAMESPACE").ok().filter(|name| !name.is_empty()).unwrap_or(own.trim().into()))
}

fn impersonation(user: &AuthInfo) -> anyhow::Result<HeaderMap> {
    let named = |name: &str, value: &String| (format!("impersonate-{name}"), value.clone());
    let mut lines = Vec::from_iter(user.impersonate_uid.iter().map(|uid| named("uid", uid)));
    lines.extend(user.impersonate_groups.iter().flatten().map(|group| named("group", group)));
    for (key, values) in user.impersonate_user_extra.iter().flatten() {
        let name = format!("extra-{}", utf8_percent_encode(key, NOT_IN_HEADER_NAMES));
        lines.extend(values.iter().map(|value| named(&name, value)));
    }
    ensure!(
        user.impersonate.is_some() || lines.is_empty(),
        "its user has as-uid, as-groups or as-user-extra, and no `as`"
    );
    lines.extend(user.impersonate.iter().map(|name| named("user", name)));
    let line = |(name, value): (String, String)| {
        let value = HeaderValue::try_from(value)
            .with_context(|| format!("the value for {name} has a control character"))?;
        Ok((HeaderName::try_from(name)?, value))
    };
    lines.into_iter().map(line).collect()
}

fn oidc(provider: AuthProviderConfig, file: &Path) -> anyhow::Result<Oidc> {
    ensure!(
        provider.name == "oidc",
        "kubectl no longer has the auth-provider {:?}; use an `exec` plugin, such as gke-gcloud-auth-plugin or kubelogin",
        provider.name
    );
    Ok(Oidc { settings: provider.config.into_iter().collect(), file: file.into() })
}
