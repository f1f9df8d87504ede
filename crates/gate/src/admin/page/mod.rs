//! `/ui`: a read-only page for people. It tells whether anything is wrong, where each cluster lives, and what a move did.
//!
//! The document holds no data. Its script fetches two answers again and again, with the viewer's credential: `gate`, and
//! `migrations` for the `Address` in its URL. Each is HTML that the gate has escaped, of a bounded size however many
//! clusters there are. The script patches each element of an answer into the document's element with the same id.

mod address;
mod cluster;
pub(super) mod gate;
mod overview;
mod parts;
mod timeline;

use address::Address;
use axum::{
    extract::State,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    response::{Html, IntoResponse, Redirect, Response},
    routing::get,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use transport::secret::sha256;
use wire::Status;

use super::AdminState;

/// Idiomorph (0BSD), as npm has it. `scripts/lint-clients` compares it with the version that is pinned there.
const PATCHER: &str = include_str!("vendor/idiomorph.min.js");
const SCRIPT: &str = include_str!("page.js");
const STYLE: &str = include_str!("page.css");

/// The other paths that people type. The targets are relative, for a gate behind a path prefix.
pub(super) fn redirects<S: Clone + Send + Sync + 'static>() -> axum::Router<S> {
    axum::Router::new()
        .route("/", get(async || Redirect::temporary("ui")))
        .route("/ui/", get(async || Redirect::temporary("../ui")))
}

/// A read-only page for people. The page itself prompts for a credential.
#[utoipa::path(get, path = "/ui", operation_id = "getPage", responses(
    (status = 200, description = "It holds no data", body = String, content_type = "text/html"),
))]
pub(super) async fn document() -> Response {
    respond(html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "shardgate" }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    h1 { a href="#" { "shardgate" } }
                    span #probed .muted {}
                    input #find type="search" placeholder="Find a cluster" aria-label="Find a cluster by name, path or host" hidden;
                    button #forget type="button" hidden { "Forget the token" }
                }
                p #notice role="status" hidden {}
                noscript { p { "This page needs JavaScript. " code { "shardgate status" } " shows much the same." } }
                form #login hidden {
                    label for="token" { "Paste the read token, or the admin token. It is kept in this tab only." }
                    input #token type="password" autocomplete="off" required;
                    button { "Show the gate" }
                    p #refusal .bad role="alert" {}
                }
                main hidden { div #health {} div #view {} div #details {} }
                script { (PreEscaped(PATCHER)) }
                script type="module" { (PreEscaped(SCRIPT)) }
            }
        }
    })
}

/// The part of `/ui` about all clusters, or about one. The markup may change.
#[utoipa::path(get, path = "/v1/ui/migrations", operation_id = "getPageOnMigrations", security(("token" = [])),
    params(Address),
    responses(
        (status = 200, description = "A part of the page", body = String, content_type = "text/html"),
        (status = "4XX", description = "A bad token (401) or request (400)", body = Status),
    )
)]
pub(super) async fn view(State(admin): AdminState, address: Address) -> Response {
    let content = match address.cluster.as_str() {
        "" => overview::render(&admin, &address).await,
        _ => cluster::render(&admin, &address).await,
    };
    respond(html! { div #view { (content) } })
}

/// Adds a Content-Security-Policy that allows only the page's own scripts and style, and calls only to the gate.
fn respond(markup: Markup) -> Response {
    let [patcher, script, style] =
        [PATCHER, SCRIPT, STYLE].map(|text| BASE64_STANDARD.encode(sha256(text.as_bytes())));
    let policy = format!(
        "default-src 'none'; script-src 'sha256-{patcher}' 'sha256-{script}'; style-src 'sha256-{style}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let headers = [
        (CONTENT_SECURITY_POLICY, policy.as_str()),
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "no-referrer"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, Html(markup.into_string())).into_response()
}
