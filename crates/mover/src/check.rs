//! The preflight checks of both shards before a move. They change no key.

use anyhow::{Context, bail, ensure};
use futures_util::{StreamExt, stream};
use memchr::memmem;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    MoveEnd, MoveRequest,
    api_server::{ApiServer, LISTS_AT_ONCE, name_of},
    compare::{Change, ChangeKind, Size, compare},
    keys,
    raise::{MIN_MARGIN, USUAL_RATE, ensure_in_reach},
    storage::Storage,
};

/// Cautious estimates for the margin: objects copied and verified per second, and seconds for all other steps.
const OBJECTS_PER_SECOND: f64 = 1000.0;
const OTHER_SECONDS: f64 = 30.0;
/// The space that a revision takes in etcd, in addition to its key and value.
const BYTES_PER_REVISION: u64 = 100;
/// etcd's database may leave up to a page unused after each value.
const PAGE_BYTES: u64 = 4096;
/// How many of the destination's existing objects an error lists.
const EXAMPLES: usize = 3;

pub(super) struct CheckedMove {
    /// The UID of the cluster's namespace `kube-system`.
    pub(super) cluster_uid: String,
    pub(super) size: Size,
    /// How many revisions the origin may still add before the close.
    pub(super) margin: i64,
    /// The floor if the move began now. `gap` is how many revisions the destination is below it.
    pub(super) floor: i64,
    pub(super) gap: i64,
    /// The URLs at which the gate reaches the destination.
    pub(super) destination_urls: Vec<String>,
}

/// Fails with every problem that it finds, and adds to `warnings` even then. `urls` has the gate's URLs for the origin
/// and for the destination.
pub(super) async fn check(
    request: &MoveRequest,
    origin: &MoveEnd,
    destination: &MoveEnd,
    urls: [Vec<String>; 2],
    warnings: &mut Vec<String>,
) -> anyhow::Result<CheckedMove> {
    let from = &origin.storage;
    let to = &destination.storage;
    let began = Instant::now();
    let first_revision = from.etcd.revision().await?;
    ensure!(
        !from.etcd.is_same_as(&to.etcd).await?,
        "shards \"{}\" and \"{}\" {}; the destination needs an etcd of its own",
        from.shard,
        to.shard,
        match from.prefix == to.prefix {
            true => "are on the same data, with one etcd and one prefix",
            false => "have the same etcd, so one's revision cannot be raised above the other's",
        }
    );
    let (cluster_uid, _) = tokio::try_join!(identify(origin, &urls[0]), identify(destination, &urls[1]))?;

    let mut problems = Vec::new();
    let (kept_by_origin, kept_by_destination) =
        tokio::try_join!(kept_elsewhere(origin), kept_elsewhere(destination))?;
    problems.extend(kept_by_origin.into_iter().chain(kept_by_destination));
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
    warnings.extend(refused_tokens(origin, destination).await);

    let unfinished = to.unfinished().await?.filter(|note| note.is_of(&request.cluster, &cluster_uid));
    if unfinished.is_none() && !request.overwrite {
        problems.extend(data_in_the_way(to).await?);
    }
    let mut to_put = Size::default();
    let kept_floor = unfinished.map(|note| note.floor).filter(|floor| *floor > first_revision);
    let size = compare(
        (from, first_revision),
        (to, kept_floor.unwrap_or(i64::MAX)),
        async |changes: Vec<Change>, _| {
            let puts = changes.iter().filter(|change| matches!(change.kind, ChangeKind::Put { .. }));
            puts.for_each(|put| to_put.add(put.bytes()));
            Ok(())
        },
    );
    let size = size.await?;

    let (revision, destination_revision) = tokio::try_join!(from.etcd.revision(), to.etcd.revision())?;
    let rate = (revision - first_revision) as f64 / began.elapsed().as_secs_f64().max(1.0);
    let margin = MIN_MARGIN + (rate * (OTHER_SECONDS + size.objects as f64 / OBJECTS_PER_SECOND)) as i64;
    let gap = (revision + margin - destination_revision).max(0);
    match ensure_in_reach(to, gap, USUAL_RATE) {
        Ok(()) => check_room(to, to_put, gap, &mut problems, warnings).await?,
        Err(problem) => problems.push(problem.to_string()),
    }
    let [_, destination_urls] = urls;
    match problems.as_slice() {
        [] => Ok(CheckedMove {
            cluster_uid,
            size,
            margin,
            floor: destination_revision + gap,
            gap,
            destination_urls,
        }),
        [problem] => bail!("{problem}"),
        _ => {
            bail!("the cluster cannot be moved, for {} reasons:\n- {}", problems.len(), problems.join("\n- "))
        }
    }
}

/// Checks that the shard's etcd is the one behind its kubeconfig's server, and behind the gate's `urls` for it. Otherwise
/// the copy could overwrite live data. Returns the UID of the shard's `kube-system`.
async fn identify(MoveEnd { storage, api }: &MoveEnd, urls: &[String]) -> anyhow::Result<String> {
    let Storage { shard, prefix, .. } = storage;
    let uid = uid_if_backed_by(storage, api).await?.with_context(|| {
        format!(
            "the etcd of shard \"{shard}\" does not hold under {prefix} what its API server serves. Make `etcd` in the config \
             match that server's --etcd-servers and --etcd-prefix, and let `lookupKubeconfig` name that server and not the gate"
        )
    })?;
    for url in urls {
        let other_server = || {
            format!(
                "the gate has shard \"{shard}\" at {url}, and its `etcd` and `lookupKubeconfig` must be that server's"
            )
        };
        let at_url = uid_if_backed_by(storage, &api.at(url)).await.with_context(other_server)?;
        ensure!(at_url.is_some(), "{}, but they are another's; correct them in the config", other_server());
    }
    Ok(uid)
}

/// The UID of the server's `kube-system`, if the server keeps its objects in `storage`.
async fn uid_if_backed_by(storage: &Storage, api: &ApiServer) -> anyhow::Result<Option<String>> {
    let before = storage.etcd.revision().await?;
    let list = api.get("/api/v1/namespaces?fieldSelector=metadata.name%3Dkube-system").await?;
    let stored = storage.etcd.get(storage.absolute(b"namespaces/kube-system")).await?;
    let after = storage.etcd.revision().await?;
    let namespace = &list["items"][0];
    let revision = |of: &Value| of["metadata"]["resourceVersion"].as_str()?.parse().ok();
    let uid = namespace["metadata"]["uid"].as_str().unwrap_or_default();
    let is_that_object = stored.is_some_and(|stored| {
        let has_uid =
            stored.value.starts_with(b"k8s:enc:") || memmem::find(&stored.value, uid.as_bytes()).is_some();
        has_uid && revision(namespace) == Some(stored.mod_revision)
    });
    // An etcd restored from this one's snapshot has the same object, but its current revision will have diverged.
    let is_that_revision = revision(&list).is_some_and(|listed: i64| (before..=after).contains(&listed));
    Ok((is_that_object && is_that_revision).then(|| uid.into()))
}

/// Finds resources that `--etcd-servers-overrides` has put in another etcd. A consistent list has the revision of the
/// etcd that it was read from, so this finds them even while they are empty.
async fn kept_elsewhere(MoveEnd { storage, api }: &MoveEnd) -> anyhow::Result<Option<String>> {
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
    Ok((!elsewhere.is_empty()).then(|| {
        format!(
            "shard \"{}\" keeps {} in another etcd, which a move does not copy; run its API servers without \
             --etcd-servers-overrides, or move the cluster by hand",
            storage.shard,
            elsewhere.join(", ")
        )
    }))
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

/// Warns if the destination may refuse service-account tokens. Not an error, since extra issuers are not published.
async fn refused_tokens(origin: &MoveEnd, destination: &MoveEnd) -> Option<String> {
    let published = async |shard: &MoveEnd| {
        let issuer = shard.api.get("/.well-known/openid-configuration").await.ok()?["issuer"].take();
        let keys = shard.api.get("/openid/v1/jwks").await.ok()?;
        Some((issuer, Vec::from_iter(keys["keys"].as_array()?.iter().map(|key| key["kid"].clone()))))
    };
    let cause = match tokio::join!(published(origin), published(destination)) {
        (Some((_, ours)), Some((_, theirs))) if ours.iter().any(|key| !theirs.contains(key)) => {
            "it lacks a signing key"
        }
        (Some((ours, _)), Some((theirs, _))) if ours != theirs => "it has another issuer",
        (Some(_), Some(_)) => return None,
        _ => {
            return Some(
                "the shards' service-account keys could not be compared; let each lookupKubeconfig get \
                 /.well-known/openid-configuration and /openid/v1/jwks"
                    .into(),
            );
        }
    };
    Some(format!(
        "shard \"{}\" may refuse the origin's service-account tokens, because {cause}; give it the origin's \
         --service-account-key-file and --service-account-issuer",
        destination.storage.shard
    ))
}

async fn data_in_the_way(destination: &Storage) -> anyhow::Result<Option<String>> {
    let mut scan = destination.scan(&Default::default(), None);
    let mut examples = Vec::new();
    while examples.len() < EXAMPLES
        && let Some(stored) = scan.next().await?
    {
        let key = destination.relative(&stored.key).filter(|key| !keys::is_default(key, &stored.value));
        examples.extend(key.map(|key| destination.show(key)));
    }
    Ok((!examples.is_empty()).then(|| {
        format!(
            "shard \"{}\" holds objects beyond a new server's own, such as {}; if they may be replaced or deleted, as an \
             old copy may, use --overwrite",
            destination.shard,
            examples.join(", ")
        )
    }))
}

async fn check_room(
    destination: &Storage,
    to_put: Size,
    gap: i64,
    problems: &mut Vec<String>,
    warnings: &mut Vec<String>,
) -> anyhow::Result<()> {
    let unused = to_put.bytes.min(to_put.objects * PAGE_BYTES);
    let needed = to_put.bytes + unused + (to_put.objects + gap.unsigned_abs()) * BYTES_PER_REVISION;
    let shard = &destination.shard;
    let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    match destination.etcd.free_bytes().await? {
        Some(free) if free < needed => problems.push(format!(
            "the etcd of shard \"{shard}\" has room for {}, and the copy may need {}; raise its --quota-backend-bytes, or \
             compact and defragment it and disarm any alarm",
            mib(free),
            mib(needed)
        )),
        Some(_) => {}
        None => warnings.push(format!(
            "the etcd of shard \"{shard}\" does not show its quota at /metrics; the copy may need {}",
            mib(needed)
        )),
    }
    Ok(())
}
