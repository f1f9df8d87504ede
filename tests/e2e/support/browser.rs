//! Headless Chromium, driven over its DevTools protocol.

use std::{
    net::TcpStream,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;
use tungstenite::{WebSocket, stream::MaybeTlsStream};

use super::{PATIENCE, http::Client, process::Background, until};

/// A browser that calls no host by itself, with its profile in `dir`.
pub(crate) fn chromium(dir: &Path) -> Command {
    let dirs: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect();
    let on_path = ["chromium", "chromium-browser", "google-chrome"]
        .into_iter()
        .flat_map(|name| dirs.iter().map(move |dir| dir.join(name)));
    let mut candidates = std::env::var_os("CHROMIUM").map(PathBuf::from).into_iter().chain(on_path);
    let program = candidates
        .find(|path| path.is_file())
        .expect("Chromium is missing; install it, or name it in CHROMIUM");
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync";
    let mut command = Command::new(program);
    command
        .args(flags.split_whitespace())
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    command.arg(format!("--user-data-dir={}", dir.display()));
    command
}

/// One tab. Its calls block, so a test that uses it needs a runtime with several threads.
pub(crate) struct Browser {
    socket: WebSocket<MaybeTlsStream<TcpStream>>,
    calls: u64,
    /// The events that the browser has sent so far.
    pub(crate) events: Vec<Value>,
    _process: Background,
    _dir: TempDir,
}

impl Browser {
    pub(crate) async fn start() -> Self {
        let dir = TempDir::new().unwrap();
        let mut command = chromium(dir.path());
        command.args(["--remote-debugging-port=0", "about:blank"]);
        let mut process = Background::start(&mut command, dir.path().join("log"));
        let address =
            process.line_with("DevTools listening on ws://").await.split('/').nth(2).unwrap().to_owned();
        let tab = Client::new(&format!("http://{address}")).http1().send("PUT", "/json/new", "").await.ok();
        let (socket, _) =
            tungstenite::connect(format!("ws://{address}/devtools/page/{}", tab["id"].as_str().unwrap()))
                .unwrap();
        if let MaybeTlsStream::Plain(stream) = socket.get_ref() {
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
        }
        Self { socket, calls: 0, events: Vec::new(), _process: process, _dir: dir }
    }

    pub(crate) fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        self.socket
            .send(json!({"id": self.calls, "method": method, "params": params}).to_string().into())
            .unwrap();
        loop {
            let mut message: Value =
                serde_json::from_slice(&self.socket.read().unwrap().into_data()).unwrap();
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    /// The value of a JavaScript expression, or null if it throws.
    pub(crate) fn evaluate(&mut self, expression: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}))["result"]["value"].take()
    }

    /// The visible text of an element, with single spaces. Empty if there is none.
    pub(crate) fn text(&mut self, selector: &str) -> String {
        let found = format!("document.querySelector({})", json!(selector));
        let text = self.evaluate(&format!("{found}.checkVisibility() ? {found}.innerText : ''"));
        Vec::from_iter(text.as_str().unwrap_or_default().split_whitespace()).join(" ")
    }

    pub(crate) async fn until_it_shows(&mut self, selector: &str, text: &str) {
        until(&format!("{text:?} in {selector}"), async || self.text(selector).contains(text)).await;
    }

    /// Types into an element, and presses Enter.
    pub(crate) fn enter(&mut self, selector: &str, text: &str) {
        self.evaluate(&format!("document.querySelector({}).select()", json!(selector)));
        self.call("Input.insertText", json!({"text": text}));
        self.call("Input.dispatchKeyEvent", json!({"type": "keyDown", "key": "Enter", "text": "\r"}));
    }
}

/// Chromium's own child processes would outlive a kill.
impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.socket.send(json!({"id": 0, "method": "Browser.close"}).to_string().into());
        for _ in 0..1000 {
            if self.socket.read().is_err() {
                break;
            }
        }
    }
}
