//! The keys of the `admin` section that grant access without the admin token.

use transport::{http::tls::Authorities, secret::Token};

use crate::{resolve::Key, schema};

/// Whose client certificates the admin API accepts. The default is nobody's.
#[derive(Default)]
pub struct AdminCertificates {
    pub authorities: Option<Authorities>,
    pub operators: Names,
    pub viewers: Names,
}

/// Users and groups. `user:NAME` and `group:NAME` match only their own kind, and a plain name matches both.
#[derive(Default)]
pub struct Names(Vec<String>);

impl Names {
    pub fn include(&self, user: &str, groups: &[String]) -> bool {
        let is_group = |name: &str| groups.iter().any(|group| group == name);
        // Trimming is safe, because no name in an accepted certificate has white space around it.
        self.0.iter().map(|name| name.trim()).any(|name| match name.split_once(':') {
            Some(("user" | "User", name)) => name.trim() == user,
            Some(("group" | "Group", name)) => is_group(name.trim()),
            _ => name == user || is_group(name),
        })
    }
}

pub(super) fn certificates(root: &Key<'_>, admin: &schema::Admin) -> anyhow::Result<AdminCertificates> {
    let key = root.child("admin.clientCAFile");
    let [operators, viewers] =
        [("operators", &admin.operators), ("viewers", &admin.viewers)].map(|(list, names)| {
            let list = root.child("admin").child(list);
            list.ensure(names.is_empty() || admin.client_ca_file.is_some(), {
                "these are names in client certificates; set admin.clientCAFile to the CA that issues them"
            })?;
            for (index, name) in names.iter().enumerate() {
                list.item(index)
                    .ensure(!matches!(name.trim(), "" | "user:" | "group:"), "name a user or a group")?;
            }
            anyhow::Ok(Names(names.clone()))
        });
    let operators = operators?;
    let viewers = viewers?;
    let Some(file) = &admin.client_ca_file else { return Ok(AdminCertificates::default()) };
    key.ensure(
        admin.cert_file.is_some(),
        "client certificates need TLS; give `admin` a certFile and a keyFile",
    )?;
    key.ensure(!operators.0.is_empty() || !viewers.0.is_empty(), {
        "a certificate alone allows nothing; name users or groups in admin.operators or admin.viewers"
    })?;
    Ok(AdminCertificates { authorities: Some(key.read(file, Authorities::read)?), operators, viewers })
}

/// Reads `admin.readTokenFile`, which must differ from `admin_token`. That is `None` if it is yet to be generated.
pub(super) fn read_token(
    root: &Key<'_>,
    admin: &schema::Admin,
    admin_token: Option<&Token>,
) -> anyhow::Result<Option<Token>> {
    let (key, Some(file)) = (root.child("admin.readTokenFile"), &admin.read_token_file) else {
        return Ok(None);
    };
    let token = key.read(file, Token::read)?;
    key.ensure(admin_token.is_none_or(|other| other.expose() != token.expose()), {
        "this is the admin token, which can change everything; make another, as with `openssl rand -hex 32`"
    })?;
    Ok(Some(token))
}
