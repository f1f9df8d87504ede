//! `auth-provider: oidc`: uses the kubeconfig's id token, and trades its refresh token for a new one when that has expired.

use std::{fs, io::Write, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use http::{
    HeaderValue, Method, StatusCode, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT},
};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::{task::spawn_blocking, time::timeout};
use tracing::warn;

use super::{Grant, client_config};
use crate::{
    files,
    http::{
        MAX_BODY_BYTES, OWN_USER_AGENT, Request,
        connect::{Connector, Origin},
        proxy::Proxy,
        read_body,
    },
    kubeconfig::{Oidc, TlsFiles, decode_base64},
    pool::{ConnectionClass, Pool},
    secret,
};

/// A token counts as expired this many seconds early, so that it does not expire in flight.
const EXPIRY_MARGIN: i64 = 10;
const TIMEOUT: Duration = Duration::from_secs(30);
const NOT_IN_FORMS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Returns the id token, refreshed if it has expired. New tokens are stored in `oidc` and in its kubeconfig.
pub(super) async fn id_token(oidc: &mut Oidc, proxy: &Proxy) -> anyhow::Result<Grant> {
    if let Some(token) = oidc.settings.get("id-token") {
        let grant = grant(token)?;
        if grant.expires > Some(Timestamp::now()) {
            return Ok(grant);
        }
    }
    let refreshed = timeout(TIMEOUT, refresh(oidc, proxy)).await;
    let answer = refreshed.unwrap_or_else(|_| Err(anyhow!("the issuer has not answered within {TIMEOUT:?}")));
    let answer = answer.context("cannot refresh the OIDC id-token")?;
    let grant = grant(answer["id_token"].as_str().context("the OIDC issuer's answer has no id_token")?)?;
    let mut changes = Vec::new();
    for (key, field) in [("id-token", "id_token"), ("refresh-token", "refresh_token")] {
        if let Some((old, new)) =
            oidc.settings.get_mut(key).zip(answer[field].as_str().filter(|new| !new.is_empty()))
        {
            changes.push((key, std::mem::replace(old, new.into()), new.to_owned()));
        }
    }
    let file = oidc.file.clone();
    if let Err(error) = spawn_blocking(move || save(&file, &changes)).await? {
        warn!(
            error = format!("{error:#}"),
            "cannot save the new OIDC tokens, so kubectl may need a new login"
        );
    }
    Ok(grant)
}

fn grant(token: &str) -> anyhow::Result<Grant> {
    let claims = token.split('.').nth(1).and_then(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
    let claims: Value = claims
        .and_then(|json| serde_json::from_slice(&json).ok())
        .context("the OIDC id-token is not a JWT")?;
    let expires = Timestamp::from_second(
        (claims["exp"].as_f64().unwrap_or_default() as i64).saturating_sub(EXPIRY_MARGIN),
    )
    .ok();
    Ok(Grant { authorization: Some(secret::authorization("Bearer", token)?), certificate: None, expires })
}

async fn refresh(Oidc { settings, .. }: &Oidc, proxy: &Proxy) -> anyhow::Result<Value> {
    let required =
        |key| settings.get(key).with_context(|| format!("the auth-provider has no {key}; log in again"));
    let authorities =
        match (settings.get("idp-certificate-authority-data"), settings.get("idp-certificate-authority")) {
            (Some(data), _) => {
                Some(decode_base64(data).context("idp-certificate-authority-data is not base64")?)
            }
            (None, path) => path
                .map(|path| files::read(path.as_ref()))
                .transpose()
                .context("cannot read idp-certificate-authority")?,
        };
    let issuer = Issuer { tls: TlsFiles { authorities, ..TlsFiles::default() }, proxy };
    let escape = |text: &String| utf8_percent_encode(text, NOT_IN_FORMS).to_string();
    let form = format!("grant_type=refresh_token&refresh_token={}", escape(required("refresh-token")?));
    let id = escape(required("client-id")?);
    let secret = settings.get("client-secret").map(escape);

    let discovery =
        format!("{}/.well-known/openid-configuration", required("idp-issuer-url")?.trim_end_matches('/'));
    let (code, document) = issuer.call(&discovery, Request::default()).await?;
    let url = document["token_endpoint"]
        .as_str()
        .with_context(|| format!("the issuer answers {code} and names no token_endpoint"))?;
    // Issuers differ in where they want the client ID and secret. Like Go, try the header first, then the form.
    let basic = BASE64_STANDARD.encode(format!("{id}:{}", secret.as_deref().unwrap_or_default()));
    let mut answer =
        issuer.call(url, post(form.clone(), Some(secret::authorization("Basic", &basic)?))).await?;
    if !answer.0.is_success() {
        let secret = secret.map(|secret| format!("&client_secret={secret}")).unwrap_or_default();
        answer = issuer.call(url, post(format!("{form}&client_id={id}{secret}"), None)).await?;
    }
    let (code, answer) = answer;
    // Only the error's standard code is shown, because its description may repeat the token.
    let cause = answer["error"]
        .as_str()
        .filter(|cause| cause.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_'));
    ensure!(code.is_success(), "the issuer answers {code} {:.40}; log in again", cause.unwrap_or_default());
    Ok(answer)
}

fn post(form: String, authorization: Option<HeaderValue>) -> Request {
    let mut request = Request::new(form.into());
    *request.method_mut() = Method::POST;
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
    request.headers_mut().extend(authorization.map(|value| (AUTHORIZATION, value)));
    request
}

struct Issuer<'a> {
    tls: TlsFiles,
    proxy: &'a Proxy,
}

impl Issuer<'_> {
    /// Returns the status and the JSON body, which is null if the body is not JSON.
    async fn call(&self, url: &str, mut request: Request) -> anyhow::Result<(StatusCode, Value)> {
        let uri: Uri = url.parse().context("the issuer's URL is not valid")?;
        let origin =
            Origin { base_path: String::new(), ..url.split('?').next().unwrap_or_default().parse()? };
        let tls = || client_config(&self.tls, None);
        let pool = Arc::new(Pool::new(Connector::new(origin, None, tls)?.through(self.proxy, tls)?));
        *request.uri_mut() = uri;
        request.headers_mut().insert(USER_AGENT, OWN_USER_AGENT);
        let sent = pool.send(&mut request, ConnectionClass::Exclusive).await;
        let (head, body) = sent.map_err(|error| anyhow!("{} {error}", pool.origin()))?.into_parts();
        let body = read_body(body, MAX_BODY_BYTES).await.map_err(anyhow::Error::from_boxed)?;
        Ok((head.status, serde_json::from_slice(&body).unwrap_or_default()))
    }
}

/// Replaces each key's old value in the kubeconfig, under kubectl's own lock file, and changes no other byte. Many
/// issuers accept a refresh token only once, so the kubeconfig would otherwise stop working.
fn save(path: &Path, changes: &[(&str, String, String)]) -> anyhow::Result<()> {
    let mut lock = path.as_os_str().to_owned();
    lock.push(".lock");
    fs::File::create_new(&lock).with_context(|| format!("cannot create {}", lock.display()))?;
    let edit = || {
        let mut text = files::read_text(path)?;
        for (key, old, new) in changes {
            ensure!(
                new.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~+/=!*$".contains(&byte)),
                "the {key} would need quoting"
            );
            let mut parts = Vec::from_iter(text.split(key).map(String::from));
            let is_value = |part: &&mut String| {
                part.trim_start_matches(|c: char| c.is_whitespace() || "\"':>|-".contains(c))
                    .starts_with(old.trim_start_matches('-'))
            };
            let replaced = parts
                .iter_mut()
                .skip(1)
                .filter(is_value)
                .map(|part| *part = part.replacen(old, new, 1))
                .count();
            ensure!(replaced > 0, "{} no longer has the old {key}", path.display());
            text = parts.join(key);
        }
        // Write in place, as kubectl does, so that the file keeps its owner and can be a bind mount.
        let mut file = fs::File::options().write(true).open(path)?;
        file.write_all(text.as_bytes())?;
        Ok(file.set_len(text.len() as u64)?)
    };
    let edited = edit();
    fs::remove_file(&lock)?;
    edited
}
