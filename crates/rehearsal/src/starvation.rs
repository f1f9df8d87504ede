//! Measures how long a program has waited for a CPU. Its silence during that time does not mean that it has finished or hung.

use std::{fs, time::Duration};

/// The most processes of one program that are looked at.
const MAX_PROCESSES: usize = 64;

/// The time that the threads of this process and its descendants have spent runnable but not running. Only Linux tells.
pub(crate) fn time_starved(pid: u32) -> Duration {
    let mut pending = vec![pid.to_string()];
    let mut nanoseconds = 0;
    for _ in 0..MAX_PROCESSES {
        let Some(pid) = pending.pop() else { break };
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let [times, children] = ["schedstat", "children"]
                .map(|name| fs::read_to_string(thread.path().join(name)).unwrap_or_default());
            nanoseconds += times.split(' ').nth(1).and_then(|waited| waited.parse().ok()).unwrap_or(0);
            pending.extend(children.split_whitespace().map(String::from));
        }
    }
    Duration::from_nanos(nanoseconds)
}
