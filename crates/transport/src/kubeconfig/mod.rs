//! Reads kubeconfigs as kubectl does. Nothing here contacts a server or runs a credential plugin.
//!
//! `file` parses and merges the files, and `profile` works out what one context means.

mod file;
mod profile;

use std::path::{Path, PathBuf};

use anyhow::Context;
pub(crate) use profile::{Login, Oidc, Plugin, Profile, TlsFiles, decode_base64};

/// Kubeconfigs, and the context to use if not the current one.
#[derive(Clone)]
pub struct KubeconfigSource {
    pub files: Vec<PathBuf>,
    pub context: Option<String>,
    /// Whether to honour the proxy variables and fall back to the Pod's namespace, as kubectl does.
    pub reads_environment: bool,
}

impl KubeconfigSource {
    /// Uses the current context of `file`, and ignores the environment.
    pub fn file(file: &Path) -> Self {
        Self { files: vec![file.into()], context: None, reads_environment: false }
    }

    /// Like `file`, and parses the file now, so that a bad kubeconfig is reported at start-up. The files that the
    /// kubeconfig names need not exist yet.
    pub fn checked(file: &Path) -> anyhow::Result<Self> {
        let source = Self::file(file);
        source.choose()?;
        Ok(source)
    }

    /// Sets `reads_environment`, so that a command behaves like kubectl in the same shell.
    pub fn with_environment(self) -> Self {
        Self { reads_environment: true, ..self }
    }

    /// The URL of the context's server, as it is written.
    pub fn server(&self) -> anyhow::Result<String> {
        Ok(self.choose()?.cluster.server.unwrap_or_default())
    }

    /// The prefix of error messages about these kubeconfigs.
    pub(crate) fn error_context(&self) -> String {
        unusable(&self.files)
    }

    /// Reads the kubeconfigs, and the files that the context names.
    pub(crate) fn read(&self) -> anyhow::Result<Profile> {
        let mut profile =
            Profile::of(self.choose()?, self.reads_environment).with_context(|| self.error_context())?;
        profile.files.splice(..0, self.files.iter().cloned());
        Ok(profile)
    }

    fn choose(&self) -> anyhow::Result<file::Chosen> {
        let files = self.files.chunks(1).map(|path| file::read(&path[0]).with_context(|| unusable(path)));
        let files = files.collect::<anyhow::Result<Vec<_>>>()?;
        file::choose(&files, self.context.as_deref()).with_context(|| self.error_context())
    }
}

fn unusable(files: &[PathBuf]) -> String {
    format!(
        "cannot use {}",
        files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(":")
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::proxy::Proxy;

    const GOOD: &str = "current-context: c
contexts: [{name: c, context: {cluster: k, user: u, namespace: n}}]
clusters:
- name: k
  cluster: {server: 'https://api.test:6443', certificate-authority-data: aHVudGVyMg==}
users:
- name: u
  user:
    token: hunter2hunter2
    client-certificate-data: aHVudGVyMg==
    client-key-data: aHVudGVyMmh1bnRlcjI=
    exec: {apiVersion: v, command: c, args: [hunter2], env: [{name: A, value: hunter2}]}
";

    #[test]
    fn only_a_command_reads_the_proxy_variables() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, GOOD).unwrap();
        let source = KubeconfigSource::checked(file.path()).unwrap();
        assert!(source.read().unwrap().proxy == Proxy::None);
        assert!(source.with_environment().read().unwrap().proxy == Proxy::FromEnvironment);
    }

    #[test]
    fn no_damage_makes_it_panic_or_quote_a_credential() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut random = fastrand::Rng::with_seed(410);
        let mut refused = 0;
        for _ in 0..2000 {
            let mut text = GOOD.as_bytes().to_vec();
            for _ in 0..random.u8(1..4) {
                let at = random.usize(..text.len());
                let inserted =
                    (0..random.u8(..3)).map(|_| *random.choice(b" \n\t:-[]{},'\"&*!|>#%0\xff\0").unwrap());
                let inserted = Vec::from_iter(inserted);
                text.splice(at..text.len().min(at + random.usize(..6)), inserted);
            }
            std::fs::write(&file, &text).unwrap();
            if let Err(error) = KubeconfigSource::checked(file.path()).and_then(|source| source.read()) {
                let message = format!("{error:#}");
                assert!(!message.contains("hunter2") && !message.contains("aHVudG"), "{message}");
                refused += 1;
            }
        }
        assert!((500..1900).contains(&refused), "{refused}");
    }
}
