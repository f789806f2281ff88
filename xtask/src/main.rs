//! Development tasks: `cargo xtask --help`.

mod bpf;
mod command;
mod demo;
mod guest;
mod install;
mod lab;
mod paths;
mod test;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use guest::{Guest, Series};
use lab::Lab;

/// Development tasks for svctrace. Each installs the tools that it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Break a throwaway node, and watch svctrace find the cause
    Demo {
        #[arg(value_enum, default_value_t)]
        name: demo::Demo,
        /// Play it in a guest on this kernel, even if the local one would do
        #[arg(long, value_name = "KERNEL")]
        guest: Option<Series>,
    },
    /// Run every check: format, clippy, tests, and the scenarios here and in both guests
    Test,
    /// Run scenarios on this machine's kernel
    Lab {
        /// Name filters and options, as `cargo xtask lab -- --help` lists them
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Run scenarios in a guest on one of Debian's kernels
    Guest {
        kernel: Series,
        /// Name filters and options, as for `lab`
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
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
        Task::Demo { name, guest } => name.play(guest),
        Task::Test => test::all(),
        Task::Lab { args } => scenarios(None, &args),
        Task::Guest { kernel, args } => scenarios(Some(kernel), &args),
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

fn scenarios(kernel: Option<Series>, args: &[String]) -> Result<()> {
    let (lab, show) = (Lab::build()?, |line: &str| println!("{line}"));
    let status = match kernel {
        None => lab.run_here(args, show)?,
        Some(series) => {
            let save = args.iter().skip_while(|arg| *arg != "--save").nth(1);
            let writable = save.map(|folder| paths::root().join(folder));
            writable.iter().try_for_each(std::fs::create_dir_all)?;
            lab.run_in(&Guest { writable, ..Guest::new(series) }, args, show)?
        }
    };
    ensure!(status == 0, "the lab exited with status {status}");
    Ok(())
}
