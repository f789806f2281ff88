//! Headless Chromium, driven through its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

const OPTIONS: &str = "--headless --disable-gpu --disable-dev-shm-usage \
    --remote-debugging-pipe --disable-background-networking --disable-component-update \
    --no-proxy-server '--host-resolver-rules=MAP * ~NOTFOUND' --window-size=1300,900";

pub struct Browser {
    child: Child,
    replies: BufReader<ChildStdout>,
    session: Value,
    calls: u64,
    /// All that the page has done unasked, such as requests and exceptions.
    pub events: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn showing(page: &Path) -> Self {
        let profile = tempfile::tempdir().unwrap();
        // Chromium refuses to use its sandbox as root.
        let sandbox = if nix::unistd::geteuid().is_root() { "--no-sandbox" } else { "" };
        let script = format!(
            "exec chromium {OPTIONS} {sandbox} --user-data-dir=\"$0\" 3<&0 4>&1 >/dev/null 2>&1"
        );
        let mut command = Command::new("sh");
        command.args(["-c", &script]).arg(profile.path());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Self {
            child,
            replies,
            session: Value::Null,
            calls: 0,
            events: vec![],
            _profile: profile,
        };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", attach)["sessionId"].clone();
        for domain in ["Network", "Runtime", "Log", "Page"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        browser.call("Page.navigate", json!({"url": format!("file://{}", page.display())}));
        while browser.evaluate("location.protocol + document.readyState") != "file:complete" {}
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": params});
        if !self.session.is_null() {
            call["sessionId"] = self.session.clone();
        }
        let sent = self.child.stdin.as_mut().unwrap().write_all(format!("{call}\0").as_bytes());
        loop {
            let mut bytes = Vec::new();
            self.replies.read_until(0, &mut bytes).unwrap();
            assert!(
                sent.is_ok() && bytes.pop().is_some(),
                "no Chromium; `cargo xtask test` installs it"
            );
            let message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                return message["result"].clone();
            }
            self.events.push(message);
        }
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let result =
            self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}));
        assert!(result["exceptionDetails"].is_null(), "{expression}: {result}");
        result["result"]["value"].clone()
    }

    /// A character, `Tab` or `Enter`.
    pub fn press(&mut self, key: &str) {
        let (text, code) = match key {
            "Tab" => ("", 9),
            "Enter" => ("\r", 13),
            " " => (key, 32),
            _ => (key, 0),
        };
        for kind in ["keyDown", "keyUp"] {
            let event =
                json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code});
            self.call("Input.dispatchKeyEvent", event);
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium ends when its pipe closes.
        self.child.stdin.take();
        _ = self.child.wait();
    }
}
