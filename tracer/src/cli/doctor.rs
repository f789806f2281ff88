//! `svctrace doctor`.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::Result;

use super::live::{self, Live};
use super::{Outcome, unless_unread};
use crate::node::Namespaces;
use crate::view::doctor::Account;
use crate::view::terminal::Page;
use crate::{capture, doctor};
use engine::DEFAULT_TIMEOUT;

const EXAMPLES: &str = "\
It attaches the probes for a moment, and changes nothing. A risk is a setting that is known to
break Services, not proof that one is broken, so it leaves the exit status at 0.

Examples:
  sudo svctrace doctor
  sudo svctrace doctor --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Attach and read in these network namespaces only; may repeat
    #[arg(long, value_name = "NAME|PATH|PID")]
    netns: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Where tracing is impossible, the settings are still checked.
pub fn run(args: &Args) -> Result<Outcome> {
    let namespaces = Arc::new(Namespaces::discover(&args.netns)?);
    let options =
        capture::Options { verbose: log::log_enabled!(log::Level::Debug), ..Default::default() };
    let coverage = Live::attach(namespaces.clone(), &options, DEFAULT_TIMEOUT, None)
        .map(|live| live.start().coverage.clone());
    let (node, kernel) = live::this_node()?;
    let account = Account {
        node,
        kernel,
        can_trace: coverage.is_ok(),
        coverage: coverage.as_ref().ok().cloned().unwrap_or_default(),
        has_drop_reasons: capture::has_drop_reasons(),
        obstacle: coverage.as_ref().err().map(|error| format!("{error:#}")),
        checkup: doctor::examine(&namespaces),
    };
    let mut out = io::stdout().lock();
    let written = match args.json {
        true => crate::view::json::write_line(&mut out, &account),
        false => account.write(&mut out, Page::of_stdout()),
    };
    unless_unread(written.and_then(|()| out.flush()))?;
    coverage.map(|_| Outcome::NoFailure)
}
