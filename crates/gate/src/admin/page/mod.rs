//! `/ui`: a read-only page for people.
//!
//! The document holds no data. Its script fetches the sections `gate` and `migrations` with the viewer's credential.
//! Each section is HTML that the gate has escaped, and its size is bounded however many clusters there are.

pub(super) mod gate;
pub(super) mod migrations;
mod timeline;

use axum::{
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    response::{Html, IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use transport::secret::sha256;

const SCRIPT: &str = include_str!("page.js");
const STYLE: &str = include_str!("page.css");
const MAX_ROWS: usize = 50;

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
                    input #find type="search" placeholder="Find a cluster" aria-label="Find a cluster" hidden;
                    button #forget type="button" hidden { "Forget the token" }
                }
                p #problem .problem role="alert" hidden {}
                noscript { p { "This page needs JavaScript. " code { "shardgate status" } " shows much the same." } }
                form #login hidden {
                    label for="token" { "Paste the read token, or the admin token. It is kept in this tab only." }
                    input #token type="password" autocomplete="off" required;
                    button { "Show the gate" }
                }
                main { div #migrations {} div #gate {} }
                script type="module" { (PreEscaped(SCRIPT)) }
            }
        }
    })
}

/// Adds a Content-Security-Policy that allows only the page's own script and style, and calls only to the gate.
fn respond(markup: Markup) -> Response {
    let [script, style] = [SCRIPT, STYLE].map(|text| BASE64_STANDARD.encode(sha256(text.as_bytes())));
    let policy = format!(
        "default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let headers = [
        (CONTENT_SECURITY_POLICY, policy.as_str()),
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "no-referrer"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, Html(markup.into_string())).into_response()
}

/// A table of the first `MAX_ROWS` rows. `data-column` labels each cell on a narrow screen, where rows become cards.
fn table<const N: usize>(columns: [&str; N], rows: impl ExactSizeIterator<Item = [Markup; N]>) -> Markup {
    let count = rows.len();
    html! {
        @if count == 0 {
            p .muted { "None." }
        } @else {
            table {
                thead { tr { @for column in columns { th { (column) } } } }
                tbody {
                    @for row in rows.take(MAX_ROWS) {
                        tr { @for (column, cell) in columns.iter().zip(row) { td data-column=(column) { div { (cell) } } } }
                    }
                }
            }
        }
        @if count > MAX_ROWS { p .muted { "And " (count - MAX_ROWS) " more." } }
    }
}

fn text(value: impl ToString) -> Markup {
    html! { (value.to_string()) }
}

/// `ok`, or the problem in the colour of an error.
fn health(problem: Option<&str>) -> Markup {
    html! { span class=(if problem.is_some() { "bad" } else { "good" }) { (problem.unwrap_or("ok")) } }
}

fn warnings<'a>(all: impl IntoIterator<Item = &'a String>) -> Markup {
    html! { @for warning in all { p .warning { (warning) } } }
}
