//! `svctrace explain`.

use std::io::{self, Write};

use anyhow::{Result, anyhow};

use super::{Outcome, symptoms, unless_unread};
use crate::view::terminal::page::{BOLD, Page};
use engine::{Cause, causes};

#[derive(clap::Args)]
#[group(id = "explain")]
pub struct Args {
    /// A cause's name, a symptom such as servfail or timeout, or a kernel drop reason such as NO_SOCKET
    #[arg(value_name = "CAUSE|SYMPTOM")]
    words: Vec<String>,
}

pub fn run(args: &Args) -> Result<Outcome> {
    let (page, out, asked) = (Page::of_stdout(), &mut io::stdout().lock(), args.words.join(" "));
    let wanted = asked.trim().trim_end_matches(',').to_ascii_lowercase().replace(['_', ' '], "-");
    unless_unread(match causes().into_iter().find(|cause| cause.name == wanted) {
        _ if asked.is_empty() => list(out, page),
        Some(cause) => describe(out, page, cause),
        None => suggest(
            out,
            page,
            &symptoms::search(&wanted).ok_or_else(|| not_found(&asked, &wanted))?,
        ),
    })?;
    Ok(Outcome::NoFailure)
}

fn suggest(out: &mut dyn Write, page: Page, found: &symptoms::Found) -> io::Result<()> {
    if let Some((reason, (meaning, check))) = &found.drop_reason {
        page.wrap(
            out,
            "",
            0,
            &format!(
                "The kernel drops a packet with {reason} when {meaning}. To look further, {check}."
            ),
        )?;
        writeln!(out)?;
    }
    let width = found.causes.iter().map(|cause| cause.name.len()).max().unwrap_or(0);
    for cause in &found.causes {
        page.wrap(out, &format!("  {:width$}  ", cause.name), width + 4, cause.title)?;
    }
    writeln!(
        out,
        "\n`svctrace explain CAUSE` says more, and `sudo svctrace trace` finds which it is."
    )
}

fn not_found(name: &str, wanted: &str) -> anyhow::Error {
    let shared = |cause: &&Cause| {
        cause.name.split('-').filter(|word| word.len() > 2 && wanted.contains(word)).count()
    };
    let nearest = causes().into_iter().filter(|cause| shared(cause) > 0).max_by_key(shared);
    let hint = nearest.map(|cause| format!(" Did you mean {}?", cause.name)).unwrap_or_default();
    anyhow!("no cause is named '{name}'.{hint} `svctrace explain` lists them all")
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
