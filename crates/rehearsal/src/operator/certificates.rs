//! Does cert-manager's part for an operator's manifests: a Secret for each Certificate, and its CA in each webhook,
//! CRD and APIService that asks for it. One CA stands for every issuer.

use std::collections::HashMap;

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use transport::http::tls::issue::Issued;

use super::{items, text};
use crate::manifest::Manifest;

const FROM_CERTIFICATE: &str = "cert-manager.io/inject-ca-from";
const FROM_SECRET: &str = "cert-manager.io/inject-ca-from-secret";

/// Replaces cert-manager's objects with their effects.
pub(super) fn issue(objects: Vec<Manifest>) -> anyhow::Result<Vec<Manifest>> {
    let (own, mut others): (Vec<_>, Vec<_>) =
        objects.into_iter().partition(|object| object.api_version.starts_with("cert-manager.io/"));
    let authority = Issued::authority("shardgate issuer")?;
    let bundle = Value::from(BASE64_STANDARD.encode(&authority.certificate));
    // The CA that each injecting annotation stands for, by its key and its value.
    let mut bundles = HashMap::new();
    for certificate in own.iter().filter(|object| object.kind == "Certificate") {
        bundles.insert((FROM_CERTIFICATE, qualified_name(certificate)), bundle.clone());
        others.push(secret_for(certificate, &authority).with_context(|| certificate.title())?);
    }
    for secret in others.iter().filter(|object| object.kind == "Secret") {
        bundles.insert((FROM_SECRET, qualified_name(secret)), secret.value()?["data"]["ca.crt"].clone());
    }
    let inject = |manifest: Manifest| {
        let mut object = manifest.value()?;
        let asked = |key| bundles.get(&(key, text(&object["metadata"]["annotations"][key]).to_owned()));
        let Some(bundle) = asked(FROM_CERTIFICATE).or(asked(FROM_SECRET)) else { return Ok(manifest) };
        for config in client_configs(&manifest.kind, &mut object).into_iter().filter_map(Value::as_object_mut)
        {
            config.insert("caBundle".into(), bundle.clone());
        }
        Manifest::new(object)
    };
    others.into_iter().map(inject).collect()
}

/// The parts of an object that tell the API server whom to call. Each has a `service` or a `url`, and a `caBundle`.
pub(super) fn client_configs<'a>(kind: &str, object: &'a mut Value) -> Vec<&'a mut Value> {
    match kind {
        "CustomResourceDefinition" => {
            Vec::from_iter(object.pointer_mut("/spec/conversion/webhook/clientConfig"))
        }
        "APIService" => Vec::from_iter(object.get_mut("spec")),
        _ => {
            let webhooks = object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten();
            webhooks.filter_map(|webhook| webhook.get_mut("clientConfig")).collect()
        }
    }
}

fn qualified_name(object: &Manifest) -> String {
    format!("{}/{}", object.namespace.as_deref().unwrap_or("default"), object.name)
}

fn secret_for(certificate: &Manifest, authority: &Issued) -> anyhow::Result<Manifest> {
    let spec = &certificate.value()?["spec"];
    let hosts = items(&spec["dnsNames"]).chain(items(&spec["ipAddresses"])).map(|host| text(host).into());
    let common_name = spec["commonName"].as_str().unwrap_or(&certificate.name);
    let is_rsa = spec["privateKey"]["algorithm"].as_str().is_none_or(|algorithm| algorithm == "RSA");
    let leaf =
        (spec["isCA"] != true).then(|| authority.peer(common_name, hosts.collect(), is_rsa)).transpose()?;
    let issued = leaf.as_ref().unwrap_or(authority);
    let [authority, chain, key] = [&*authority.certificate, &*issued.certificate, issued.expose_key()]
        .map(|pem| BASE64_STANDARD.encode(pem));
    Manifest::new(json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "kubernetes.io/tls",
        "metadata": {
            "name": spec["secretName"].as_str().context("spec.secretName is missing")?,
            "namespace": certificate.namespace,
            "labels": spec["secretTemplate"]["labels"],
            "annotations": spec["secretTemplate"]["annotations"],
        },
        "data": {"ca.crt": authority, "tls.crt": chain, "tls.key": key},
    }))
}
