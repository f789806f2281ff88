//! What tracing costs, beside no tracer and tcpdump. docs/performance.md has the method.

mod clock;
mod instructions;
mod rig;

use std::path::Path;

use anyhow::Result;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Bench {
    /// Costs per packet, in a one-processor guest whose clock counts instructions
    Instructions,
    /// Start and exit times, the highest rate, and memory, with 250 pods on this kernel
    Clock,
}

impl Bench {
    pub fn run(self, svctrace: &Path) -> Result<()> {
        match self {
            Self::Instructions => instructions::run(svctrace),
            Self::Clock => clock::run(svctrace),
        }
    }
}

/// The ways to run svctrace that are measured. Each also writes a recording.
const SELECTIONS: [(&str, &[&str]); 2] =
    [("svctrace --port 53", &["--port", "53"]), ("svctrace, no selector", &[])];
