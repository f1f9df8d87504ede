//! Headless Chromium, driven over its DevTools protocol.

use std::{
    net::TcpStream,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;
use tungstenite::{WebSocket, stream::MaybeTlsStream};

use super::{
    PATIENCE,
    gate::Gate,
    http::Client,
    pki::{Leaf, SERVERS},
    process::{Background, run},
    until,
};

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
        Self::start_in(TempDir::new().unwrap()).await
    }

    /// A tab that shows the gate's page at this address, after logging in with the admin token.
    pub(crate) async fn on_page(gate: &Gate, address: &str) -> Self {
        let mut tab = Self::start().await;
        tab.call("Security.setIgnoreCertificateErrors", json!({"ignore": true}));
        tab.go_to(&format!("{}/ui{address}", gate.admin.url));
        tab.until_it_shows("#login", "Paste the read token").await;
        tab.enter("#token", std::fs::read_to_string(gate.path("state/admin.token")).unwrap().trim());
        tab
    }

    /// A browser that trusts the tests' servers, and presents this certificate without asking.
    pub(crate) async fn with_certificate(leaf: &Leaf) -> Self {
        let dir = TempDir::new().unwrap();
        leaf.write(dir.path(), "user");
        std::fs::write(dir.path().join("ca.crt"), SERVERS.pem()).unwrap();
        let script = "mkdir -p .pki/nssdb Default
            certutil -d sql:.pki/nssdb -N --empty-password
            certutil -d sql:.pki/nssdb -A -n servers -t C,, -i ca.crt
            openssl pkcs12 -export -in user.crt -inkey user.key -passout pass: -out user.p12
            pk12util -d sql:.pki/nssdb -i user.p12 -W ''";
        run(Command::new("sh").args(["-ec", script]).current_dir(dir.path())).await.ok();
        let choice = json!({"auto_select_certificate": {"*,*": {"setting": {"filters": [{}]}}}});
        let preferences = json!({"profile": {"content_settings": {"exceptions": choice}}});
        std::fs::write(dir.path().join("Default/Preferences"), preferences.to_string()).unwrap();
        Self::start_in(dir).await
    }

    async fn start_in(dir: TempDir) -> Self {
        let mut command = chromium(dir.path());
        command.env("HOME", dir.path());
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
            let frame = match self.socket.read() {
                // A signal, such as for another test's child process, interrupts a read that has a timeout.
                Err(tungstenite::Error::Io(error)) if error.kind() == std::io::ErrorKind::Interrupted => {
                    continue;
                }
                read => read.unwrap(),
            };
            let mut message: Value = serde_json::from_slice(&frame.into_data()).unwrap();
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
        let mut last = String::new();
        until(&format!("{text:?} in {selector}"), async || {
            let shown = self.text(selector);
            // A test that fails shows this.
            if shown != last {
                println!("{selector}: {shown}");
            }
            last = shown;
            last.contains(text)
        })
        .await;
    }

    pub(crate) async fn until_title_is(&mut self, title: &str) {
        until(title, async || self.evaluate("document.title") == format!("{title} · shardgate")).await;
    }

    pub(crate) fn go_to(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
    }

    /// Moves the mouse to the first element that matches, and presses its button. `release` ends the click there.
    pub(crate) fn press(&mut self, selector: &str) -> Value {
        let mut mouse = self.evaluate(&format!(
            "{{ const found = document.querySelector({}); found.scrollIntoView({{block: 'nearest'}});
                const box = found.getClientRects()[0]; ({{x: box.x + 4, y: box.y + box.height / 2, button: 'left', clickCount: 1}}) }}",
            json!(selector)
        ));
        mouse["type"] = "mousePressed".into();
        self.call("Input.dispatchMouseEvent", mouse.clone());
        mouse
    }

    pub(crate) fn release(&mut self, mut mouse: Value) {
        mouse["type"] = "mouseReleased".into();
        self.call("Input.dispatchMouseEvent", mouse);
    }

    pub(crate) fn click(&mut self, selector: &str) {
        let mouse = self.press(selector);
        self.release(mouse);
    }

    pub(crate) fn press_enter(&mut self) {
        let key = json!({"type": "keyDown", "key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13});
        self.call("Input.dispatchKeyEvent", key);
    }

    pub(crate) fn resize(&mut self, width: u32, height: u32) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    /// Types into an element, and presses Enter.
    pub(crate) fn enter(&mut self, selector: &str, text: &str) {
        self.evaluate(&format!("document.querySelector({}).select()", json!(selector)));
        self.call("Input.insertText", json!({"text": text}));
        self.press_enter();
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
