//! What is unhealthy about a gate. `shardgate status --check` fails on it, and the page shows it first.

use crate::{EndpointStatus, FollowerStatus, GateStatus, RouteProblemKind, listed};

pub struct Problem {
    /// The unhealthy part in a few words, such as `shard a`.
    pub part: String,
    /// The part and the cause.
    pub message: String,
}

impl GateStatus {
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut add = |part: String, message: String| problems.push(Problem { part, message });
        for shard in self.shards.iter().chain(&self.gates) {
            let name = &shard.name;
            for endpoint in &shard.endpoints {
                if let Some(cause) = &endpoint.problem {
                    add(
                        format!("shard {name}"),
                        format!("shard \"{name}\" at {}: {cause}", endpoint.place()),
                    );
                }
            }
        }
        for route in self.routes.iter().filter(|route| route.kind != RouteProblemKind::ConfigOutOfDate) {
            add(format!("cluster {}", route.cluster), route.message.clone());
        }
        for replica in self.replicas.iter().filter(|replica| !replica.reachable) {
            let name = &replica.name;
            add(
                format!("replica {name}"),
                format!("replica \"{name}\": {}", replica.trouble().unwrap_or_default()),
            );
        }
        for task in self.store.iter().flat_map(|store| &store.tasks) {
            if let Some(cause) = &task.problem {
                add("the store".into(), format!("the store's task {}: {cause}", task.name));
            }
        }
        if let Some(cause) = self.follower.as_ref().and_then(FollowerStatus::trouble) {
            add("the follower".into(), format!("the follower: {cause}"));
        }
        for cause in &self.reload_problems {
            add("a reload".into(), format!("a changed file is not in force: {cause}"));
        }
        problems
    }
}

impl EndpointStatus {
    pub fn place(&self) -> String {
        self.address.iter().fold(self.url.clone(), |url, address| format!("{url} ({address})"))
    }
}

impl FollowerStatus {
    pub fn trouble(&self) -> Option<String> {
        match (&self.problem, self.abandoned_clusters.as_slice()) {
            (Some(problem), _) => Some(problem.clone()),
            _ if !self.synced => Some("has not reached kcp yet".into()),
            (None, []) => None,
            (None, abandoned) => Some(format!(
                "keeps {} closed, because the LogicalClusterMigration was deleted on the way",
                listed(abandoned)
            )),
        }
    }
}
