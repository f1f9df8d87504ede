//! Whether the destination's API server is set up like the origin's.

use anyhow::bail;
use api::ClientList;
use futures_util::{StreamExt, stream};

use crate::{
    api_server::{LISTS_AT_ONCE, name_of},
    end::MoveEnd,
    enforcement::{own_rules, uses_rbac},
};

/// Both groups serve the same objects.
const EVENTS: [&str; 2] = ["events", "events.events.k8s.io"];

/// Returns what rules the move out, and adds lesser differences to `warnings`.
pub(super) async fn problems(
    origin: &MoveEnd,
    destination: &MoveEnd,
    clients: &ClientList,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<String>> {
    let to = &destination.storage;
    let mut problems = Vec::new();
    let versions = tokio::try_join!(version(origin), version(destination))?;
    match versions {
        (ours, theirs) if theirs < ours => problems.push(format!(
            "shard \"{}\" runs Kubernetes 1.{theirs}, and may drop fields that the origin's 1.{ours} has stored; upgrade it",
            to.shard
        )),
        (ours, theirs) if theirs > ours => warnings.push(format!(
            "shard \"{}\" runs a later Kubernetes, 1.{theirs}, and the copy replaces its default roles with those of \
             1.{ours}; restart its API servers after the move, one by one, to bring them up to date",
            to.shard
        )),
        _ => {}
    }
    problems.extend(other_service_range(origin, destination).await?);
    problems.extend(weaker_authorization(origin, destination).await?);
    let has_service_accounts = clients.items.iter().any(|client| {
        client.name.user.as_ref().is_some_and(|user| user.starts_with("system:serviceaccount:"))
    });
    match refused_tokens(origin, destination).await {
        Some(Tokens::Refused(problem)) if has_service_accounts => problems.push(problem),
        Some(Tokens::Refused(warning) | Tokens::InDoubt(warning)) => warnings.push(warning),
        None => {}
    }
    Ok(problems)
}

/// The resources of Events if either shard keeps them in another etcd. Any other resource there is a problem.
pub(super) async fn left_behind(
    shards: [&MoveEnd; 2],
    problems: &mut Vec<String>,
) -> anyhow::Result<Vec<String>> {
    let (ours, theirs) = tokio::try_join!(kept_elsewhere(shards[0]), kept_elsewhere(shards[1]))?;
    let mut has_events_elsewhere = false;
    for (shard, elsewhere) in shards.into_iter().zip([ours, theirs]) {
        let (events, others): (Vec<_>, _) = elsewhere.into_iter().partition(|name| EVENTS.contains(&&**name));
        has_events_elsewhere |= !events.is_empty();
        if !others.is_empty() {
            problems.push(format!(
                "shard \"{}\" keeps {} in another etcd, which a move does not copy; leave only Events in its API servers' \
                 --etcd-servers-overrides, or move the cluster by hand",
                shard.storage.shard,
                others.join(", ")
            ));
        }
    }
    Ok(if has_events_elsewhere { EVENTS.map(String::from).into() } else { Vec::new() })
}

/// Finds resources that `--etcd-servers-overrides` has put in another etcd. A consistent list has the revision of the
/// etcd that it was read from, so this finds them even while they are empty.
async fn kept_elsewhere(MoveEnd { storage, api, .. }: &MoveEnd) -> anyhow::Result<Vec<String>> {
    let mut built_in = api.stored_resources().await?;
    built_in.retain(|resource| !resource.group.contains('.') || resource.group.ends_with(".k8s.io"));
    let before = storage.etcd.revision().await?;
    let pages = stream::iter(&built_in).map(|resource| api.peek(resource)).buffered(LISTS_AT_ONCE);
    let pages: Vec<_> = pages.collect().await;
    let here = before..=storage.etcd.revision().await?;
    let mut elsewhere = Vec::new();
    for (resource, page) in built_in.iter().zip(pages) {
        match page {
            Ok(page) if page.revision().is_some_and(|listed| !here.contains(&listed)) => {
                elsewhere.push(name_of(resource))
            }
            Err(error) if matches!(error.code, None | Some(401 | 403)) => bail!(error),
            // Other errors can wait: `verify` lists every resource again, once the destination holds the copy.
            _ => {}
        }
    }
    elsewhere.sort();
    Ok(elsewhere)
}

/// The minor version of Kubernetes that the server behaves as.
async fn version(shard: &MoveEnd) -> anyhow::Result<u32> {
    let version = shard.api.get("/version").await?;
    let minor = ["emulationMinor", "minor"]
        .into_iter()
        .find_map(|key| version[key].as_str()?.trim_end_matches(|c: char| !c.is_ascii_digit()).parse().ok());
    minor.ok_or_else(|| anyhow::anyhow!("shard \"{}\" gives no version at /version", shard.storage.shard))
}

/// Reports differing service CIDRs. Before Kubernetes 1.33 a server does not publish its range, so only the first
/// address, that of the Service `kubernetes`, can be compared.
async fn other_service_range(origin: &MoveEnd, destination: &MoveEnd) -> anyhow::Result<Option<String>> {
    for (path, field) in [
        ("/apis/networking.k8s.io/v1/servicecidrs/kubernetes", "cidrs"),
        ("/api/v1/namespaces/default/services/kubernetes", "clusterIPs"),
    ] {
        if let (Some(ours), Some(theirs)) =
            tokio::try_join!(origin.api.find(path), destination.api.find(path))?
        {
            let ours = &ours["spec"][field];
            let theirs = &theirs["spec"][field];
            return Ok((ours != theirs).then(|| {
                format!(
                    "the service CIDR of shard \"{}\" differs from the origin's ({field} {theirs}, not {ours}), so \
                     Services would lose their addresses; set it up anew with the origin's --service-cluster-ip-range",
                    destination.storage.shard
                )
            }));
        }
    }
    Ok(None)
}

/// Reports a destination that would not enforce the cluster's RBAC.
async fn weaker_authorization(origin: &MoveEnd, destination: &MoveEnd) -> anyhow::Result<Option<String>> {
    let (ours, theirs) = tokio::try_join!(own_rules(&origin.api), own_rules(&destination.api))?;
    Ok((uses_rbac(&ours) && !uses_rbac(&theirs)).then(|| {
        format!(
            "shard \"{}\" would not enforce the cluster's RBAC; give its API servers the origin's --authorization-mode",
            destination.storage.shard
        )
    }))
}

/// What the destination will do with the origin's service-account tokens.
enum Tokens {
    Refused(String),
    /// Further issuers are not published, so another issuer proves nothing.
    InDoubt(String),
}

async fn refused_tokens(origin: &MoveEnd, destination: &MoveEnd) -> Option<Tokens> {
    let published = async |shard: &MoveEnd| {
        let issuer = shard.api.get("/.well-known/openid-configuration").await.ok()?["issuer"].take();
        let keys = shard.api.get("/openid/v1/jwks").await.ok()?;
        Some((issuer, Vec::from_iter(keys["keys"].as_array()?.iter().map(|key| key["kid"].clone()))))
    };
    let (kind, cause): (fn(String) -> Tokens, _) =
        match tokio::join!(published(origin), published(destination)) {
            (Some((_, ours)), Some((_, theirs))) if ours.iter().any(|key| !theirs.contains(key)) => {
                (Tokens::Refused, "it lacks a signing key")
            }
            (Some((ours, _)), Some((theirs, _))) if ours != theirs => {
                (Tokens::InDoubt, "it has another issuer")
            }
            (Some(_), Some(_)) => return None,
            _ => {
                return Some(Tokens::InDoubt(
                    "the shards' service-account keys could not be compared; let each lookupKubeconfig get \
                 /.well-known/openid-configuration and /openid/v1/jwks"
                        .into(),
                ));
            }
        };
    Some(kind(format!(
        "shard \"{}\" may refuse the origin's service-account tokens, because {cause}; give it the origin's \
         --service-account-key-file and --service-account-issuer",
        destination.storage.shard
    )))
}
