//! Running the svctrace binary under test.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::judge::Trace;
use crate::stage::{Process, sys};

/// The namespaces that one tracer watches, and the name of its node.
#[derive(Clone)]
pub struct Fence {
    pub node: String,
    pub namespaces: Vec<String>,
}

impl Fence {
    pub fn options(&self) -> impl Iterator<Item = &str> {
        self.namespaces.iter().flat_map(|netns| ["--netns", netns])
    }

    /// `svctrace trace`, fenced, on a machine that has the node's name.
    pub fn command(&self, svctrace: &Path) -> Command {
        self.subcommand(svctrace, "trace")
    }

    pub fn subcommand(&self, svctrace: &Path, name: &str) -> Command {
        let mut command = Command::new(svctrace);
        command.arg(name).args(self.options());
        // The lab's cluster has no API server, and the developer's own must not be asked.
        command.env_remove("KUBECONFIG").env_remove("KUBERNETES_SERVICE_HOST");
        command.env("HOME", sys::SCRATCH);
        sys::set_host_name(&mut command, self.node.clone());
        command
    }
}

/// Ends a tracer's arguments, so that it runs until its input is closed and then, as after any
/// command, waits for what is still unanswered.
pub const UNTIL_INPUT_ENDS: [&str; 2] = ["--", "cat"];

impl Process {
    pub fn await_tracing(&self) -> Result<()> {
        let ready = self.stderr.await_line(|line| line.starts_with("Tracing"));
        ready.map(drop).context("svctrace did not start")
    }

    /// Waits for a tracer with `--json` to exit.
    pub fn trace(&mut self) -> Result<Trace> {
        let status = self.wait()?;
        Trace::parse(&self.stdout.text(), status.code())
            .with_context(|| format!("svctrace ended badly ({status}):\n{}", self.stderr.text()))
    }
}
