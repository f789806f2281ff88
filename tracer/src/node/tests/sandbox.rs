//! A fresh network namespace, and a `Node` fenced to it.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::node::{Namespaces, Node};
use events::link::{Link, Namespace};
use events::{Answer, Query};

/// Asks a query of a sandbox, and unwraps the answer of the same name.
macro_rules! ask {
    ($sandbox:expr, $kind:ident { $($fields:tt)* }) => {
        match $sandbox.answer(events::Query::$kind { netns: $sandbox.netns, $($fields)* }) {
            events::Answer::$kind(answer) => answer,
            other => panic!("unexpected answer: {other:?}"),
        }
    };
}
pub(crate) use ask;

pub struct Sandbox {
    pub name: String,
    pub netns: u32,
    pub namespaces: Arc<Namespaces>,
}

impl Sandbox {
    /// Runs each line of `script` in it.
    pub fn new(script: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name =
            format!("facts-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        run(Command::new("ip").args(["netns", "add", &name]));
        let namespaces = Arc::new(Namespaces::discover(std::slice::from_ref(&name)).unwrap());
        let sandbox = Self { name, netns: namespaces.ids()[0], namespaces };
        sandbox.run("ip link set lo up");
        sandbox.run(script);
        sandbox
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]);
        command
    }

    pub fn run(&self, script: &str) -> String {
        run(self.command().args(["sh", "-ec", script]))
    }

    pub fn enter<T>(&self, f: impl FnOnce() -> T) -> T {
        self.namespaces.enter(self.netns, f).unwrap()
    }

    pub fn answer(&self, query: Query) -> Answer {
        Node::new(self.namespaces.clone()).answer(&query)
    }

    pub fn namespace(&self) -> Namespace {
        ask!(self, Namespace {})
    }

    pub fn link(&self, name: &str) -> Link {
        self.namespace().links.into_iter().find(|link| link.name == name).unwrap()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.name]).output();
    }
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed (these tests need root): {complaint}");
    String::from_utf8(output.stdout).unwrap()
}
