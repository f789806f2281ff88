//! `svctrace explain`.

use std::io::{self, Write};

use anyhow::{Result, bail};

use super::{Outcome, unless_unread};
use crate::view::terminal::page::{BOLD, Page};
use engine::{Cause, causes};

#[derive(clap::Args)]
#[group(id = "explain")]
pub struct Args {
    /// A cause's name, as a finding gives it
    cause: Option<String>,
}

pub fn run(args: &Args) -> Result<Outcome> {
    let (page, out) = (Page::of_stdout(), &mut io::stdout().lock());
    unless_unread(match &args.cause {
        Some(name) => describe(out, page, find(name)?),
        None => list(out, page),
    })?;
    Ok(Outcome::NoFailure)
}

fn find(name: &str) -> Result<&'static Cause> {
    let wanted = name.trim_end_matches(',').to_ascii_lowercase().replace('_', "-");
    if let Some(cause) = causes().into_iter().find(|cause| cause.name == wanted) {
        return Ok(cause);
    }
    let shared = |cause: &&Cause| {
        cause.name.split('-').filter(|word| word.len() > 2 && wanted.contains(word)).count()
    };
    let nearest = causes().into_iter().filter(|cause| shared(cause) > 0).max_by_key(shared);
    let hint = nearest.map(|cause| format!(" Did you mean {}?", cause.name)).unwrap_or_default();
    bail!("no cause is named '{name}'.{hint} `svctrace explain` lists them all")
}

fn describe(out: &mut dyn Write, page: Page, cause: &Cause) -> io::Result<()> {
    let lead = format!("{}: ", page.paint(BOLD, cause.name));
    page.wrap(out, &lead, cause.name.len() + 2, cause.title)?;
    for (label, text) in cause.page() {
        writeln!(out, "\n{}", page.paint(BOLD, label))?;
        page.wrap(out, "  ", 2, text)?;
    }
    Ok(())
}

fn list(out: &mut dyn Write, page: Page) -> io::Result<()> {
    let width = causes().into_iter().map(|cause| cause.name.len()).max().unwrap_or(0);
    for family in causes().chunk_by(|a, b| a.family == b.family) {
        writeln!(out, "{}", page.paint(BOLD, family[0].family.name()))?;
        for cause in family {
            page.wrap(out, &format!("  {:width$}  ", cause.name), width + 4, cause.title)?;
        }
    }
    writeln!(out, "\n`svctrace explain CAUSE` says more.")
}
