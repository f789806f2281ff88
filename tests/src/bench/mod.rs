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

/// The heap and stacks, the BPF maps and programs, and the whole executable.
pub fn megabytes(tracer: &Process) -> Result<u64> {
    let folder = Path::new("/proc").join(tracer.id().to_string());
    let descriptors = fs::read_dir(folder.join("fdinfo"))?.flatten();
    let details: String = descriptors.filter_map(|it| fs::read_to_string(it.path()).ok()).collect();
    let locked = details.lines().filter_map(|line| line.strip_prefix("memlock:"));
    let bpf: u64 = locked.filter_map(|bytes| bytes.trim().parse::<u64>().ok()).sum();
    Ok((tracer.anonymous_memory()? + bpf + folder.join("exe").metadata()?.len()) / 1_000_000)
}
