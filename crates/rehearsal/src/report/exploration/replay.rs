//! The shell commands that replay a finding, for a reader who has only the report.

use std::path::Path;

use crate::{
    explore::{Cause, Exploration, Replay},
    report::without_credentials,
    workload::Secrets,
};

pub(super) fn commands(found: &Exploration, Cause { plan, learnt, .. }: &Cause) -> String {
    let workload = &learnt.workload;
    let files = Replay::in_folder(Path::new(""), plan, workload);
    let write = |file: &Path, yaml: anyhow::Result<String>| {
        format!("cat >{} <<'EOF'\n{}EOF\n", file.display(), yaml.unwrap_or_default())
    };
    let mut commands = write(&files.plan, plan.to_yaml(workload));
    commands.extend(
        files.workload.as_ref().map(|file| write(file, workload.to_yaml(Path::new("."), Secrets::Hidden))),
    );
    let file = files.workload.as_ref().or(found.workload_file.as_ref());
    let mut words =
        Vec::from_iter(file.into_iter().flat_map(|file| ["--workload".into(), file.display().to_string()]));
    words.extend(without_credentials(&found.words));
    let words = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    format!("{commands}shardgate explore --replay {} {words}", files.plan.display())
}
