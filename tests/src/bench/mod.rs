//! What tracing costs, beside no tracer and tcpdump. docs/performance.md has the method.

mod clock;
mod instructions;
mod rig;

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::stage::Process;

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

/// The heap and stacks, the BPF maps and programs, and the whole executable.
pub fn megabytes(tracer: &Process) -> Result<u64> {
    let sum = |text: &str, key: &str| -> u64 {
        let values = text.lines().filter_map(|line| line.strip_prefix(key));
        values.filter_map(|value| value.trim_end_matches("kB").trim().parse::<u64>().ok()).sum()
    };
    let folder = Path::new("/proc").join(tracer.id().to_string());
    let descriptors = fs::read_dir(folder.join("fdinfo"))?.flatten();
    let details: String = descriptors.filter_map(|it| fs::read_to_string(it.path()).ok()).collect();
    let heap = 1024 * sum(&fs::read_to_string(folder.join("status"))?, "RssAnon:");
    Ok((heap + sum(&details, "memlock:") + folder.join("exe").metadata()?.len()) / 1_000_000)
}
