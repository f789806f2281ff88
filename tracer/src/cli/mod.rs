//! The command line: each command wires a source of entries to a [`session::Session`].

mod args;
mod child;
mod explain;
mod live;
mod read;
mod record;
mod report;
mod session;
mod trace;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::text::printable;

const EXAMPLES: &str = "\
Examples:
  sudo svctrace trace --port 53                  watch DNS while you repeat the failure
  sudo svctrace trace -w node1.pcapng            record it for a bug report
  svctrace read node1.pcapng node2.pcapng        replay two nodes as one timeline
  svctrace explain reply-bridged-past-nat        read about a cause

Exit status: 0 no flow failed, 1 some flow failed, 2 svctrace could not do its job.";

/// Names the cause when DNS or Service traffic fails on a Kubernetes node
#[derive(Parser)]
#[command(name = "svctrace", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print diagnostics of svctrace itself, the kernel programs' included
    #[arg(short, long, global = true, help_heading = "Troubleshooting")]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Trace this node live
    Trace(trace::Args),
    /// Replay and merge recordings and plain captures
    Read(read::Args),
    /// Describe a cause, or list them all
    Explain(explain::Args),
}

/// How a command that did its job ended.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    NoFailure,
    SomeFlowFailed,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    if cli.verbose && log::set_logger(&Diagnostics).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
    let result = match cli.command {
        Command::Trace(args) => trace::run(args),
        Command::Read(args) => read::run(args),
        Command::Explain(args) => explain::run(&args),
    };
    match result {
        Ok(Outcome::NoFailure) => ExitCode::SUCCESS,
        Ok(Outcome::SomeFlowFailed) => ExitCode::FAILURE,
        Err(error) => {
            say(format_args!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic once that is closed.
fn say(message: impl Display) {
    let line = format!("{}\n", printable(&message.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// A reader that has gone away, as `head` does, has had all that it wanted.
fn unless_unread(written: io::Result<()>) -> anyhow::Result<()> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::from(error).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}

struct Diagnostics;

impl log::Log for Diagnostics {
    fn enabled(&self, about: &log::Metadata) -> bool {
        about.target().starts_with("svctrace") || about.level() <= log::Level::Warn
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            record.args().to_string().lines().for_each(|line| say(format_args!("debug: {line}")));
        }
    }

    fn flush(&self) {}
}
