//! Decides how many runs go on at once.

use std::{num::NonZeroUsize, thread::available_parallelism};

use crate::{FirstCluster, RunContext};

/// A job mostly waits for its cluster to settle.
const JOBS_PER_CORE: usize = 4;
const MAX_DEFAULT_JOBS: usize = 32;
/// A sandbox and a COMMAND take about half of this. The rest is for the runs that confirm findings.
const BYTES_PER_JOB: u64 = 1 << 30;
/// Assumed where the system does not tell.
const USUAL_MEMORY: u64 = 4 << 30;

/// `asked` is the value of `--jobs`. Runs that would share a cluster or COMMAND's ports never overlap. Nor do they by
/// default if the workload runs programs, or a scenario does, since those may use files or services that all runs share.
pub(crate) fn count(
    context: &RunContext,
    asked: Option<NonZeroUsize>,
    scenario_runs_programs: bool,
) -> usize {
    let shares_cluster = matches!(context.first, FirstCluster::Existing(_)) || !context.others.is_empty();
    let shares_ports = context.operator.as_ref().is_some_and(|operator| !operator.has_own_ports());
    match asked {
        _ if shares_cluster || shares_ports => 1,
        Some(jobs) => jobs.get(),
        None if scenario_runs_programs => 1,
        None if context.workload.as_ref().is_some_and(|workload| workload.runs_programs()) => 1,
        None => default_jobs(),
    }
}

fn default_jobs() -> usize {
    let by_cores = JOBS_PER_CORE * available_parallelism().map_or(1, NonZeroUsize::get);
    by_cores.min((free_memory() / BYTES_PER_JOB) as usize).clamp(1, MAX_DEFAULT_JOBS)
}

/// What the machine has available, within a container's limit.
fn free_memory() -> u64 {
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let kib = read("/proc/meminfo").lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?.trim_end_matches("kB").trim().parse::<u64>().ok()
    });
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.into_iter().filter_map(|file| read(file).trim().parse().ok());
    limits.fold(kib.map_or(USUAL_MEMORY, |kib| kib << 10), u64::min)
}
