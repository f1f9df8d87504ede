//! Finds the commit that `shardgate --version` names.

use std::{env, fs, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=SHARDGATE_COMMIT");
    let given = env::var("SHARDGATE_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(of_package).or_else(of_checkout);
    println!("cargo::rustc-env=BUILT_FROM={}", commit.as_deref().unwrap_or("unknown commit"));
}

/// `cargo package` notes the commit in this file.
fn of_package() -> Option<String> {
    let note = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    note.split_once(r#""sha1": ""#)?.1.get(..12).map(Into::into)
}

fn of_checkout() -> Option<String> {
    // Without this check, git would name the commit of any repository around the source.
    Path::new(".git").exists().then_some(())?;
    // This file grows with each commit and checkout.
    println!("cargo::rerun-if-changed={}", git(&["rev-parse", "--git-path", "logs/HEAD"])?);
    git(&["rev-parse", "--short=12", "HEAD"])
}

fn git(arguments: &[&str]) -> Option<String> {
    let output =
        Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}
