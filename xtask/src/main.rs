//! Development tasks: `cargo xtask --help`.

mod bpf;
mod command;
mod install;
mod paths;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks for svctrace. Each installs the tools that it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed BPF objects from their source
    Bpf {
        /// Change nothing, and fail if a committed object differs from its source
        #[arg(long)]
        check: bool,
        /// Run clippy on the BPF crates instead of building them
        #[arg(long, conflicts_with = "check")]
        clippy: bool,
    },
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Bpf { clippy: true, .. } => bpf::clippy(),
        Task::Bpf { check: true, .. } => bpf::check(),
        Task::Bpf { .. } => bpf::rebuild(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
