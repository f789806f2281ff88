//! `svctrace diff`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use engine::{Analysis, DEFAULT_TIMEOUT, Options, Update};
use events::incident::Share;
use events::recording::{Progress, Replay};
use events::select::Selection;
use events::{Protocol, Record};

use super::args::{Judging, Select};
use super::disguise::Disguise;
use super::{Outcome, read, say, unless_unread};
use crate::diff::{self, Side};
use crate::view::diff::{Conclusion, Diff};
use crate::view::terminal::Page;

const EXAMPLES: &str = "\
Exit status: 0 what failed now works and nothing new fails, 1 something fails in AFTER, 2 AFTER never tried what failed.

Example:
  sudo svctrace trace -w before.pcapng -- ./repro.sh
  sudo svctrace trace -w after.pcapng -- ./repro.sh
  svctrace diff before.pcapng after.pcapng";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(id = "diff")]
pub struct Args {
    /// A recording, a plain capture, or a folder of them
    before: PathBuf,
    /// The same, from after the fix or the upgrade
    after: PathBuf,
    #[command(flatten)]
    select: Select,
    /// Print one JSON object a line
    #[arg(long, help_heading = "Output")]
    json: bool,
    #[command(flatten)]
    judging: Judging,
}

pub fn run(args: &Args) -> Result<Outcome> {
    let mut disguise =
        args.judging.redact.then(|| Disguise::new(&args.select.selection())).transpose()?;
    let (before, after) =
        (args.side(&args.before, &mut disguise)?, args.side(&args.after, &mut disguise)?);
    let targets = diff::compare(&before, &after);
    let has = |outcome| targets.iter().any(|it| it.outcome == outcome);
    let conclusion = match () {
        () if has(diff::Outcome::StillFails) || has(diff::Outcome::NewlyFails) => Conclusion::Fails,
        () if has(diff::Outcome::NotTried) || after.lacks_failures => Conclusion::NotTried,
        () if after.is_overloaded => Conclusion::Overload,
        () if after.targets.values().all(|it| it.counts.flows == it.counts.unknown) => {
            Conclusion::NoFlows
        }
        () if has(diff::Outcome::Fixed) => Conclusion::Fixed,
        () => Conclusion::NoFailure,
    };
    let diff = Diff { targets: &targets, kernels: [&before.kernels, &after.kernels], conclusion };
    let mut out = BufWriter::new(io::stdout().lock());
    let written =
        if args.json { diff.write_json(&mut out) } else { diff.write(&mut out, Page::of_stdout()) };
    unless_unread(written.and_then(|()| out.flush()))?;
    Ok(match conclusion {
        Conclusion::Fails => Outcome::SomeFlowFailed,
        Conclusion::Fixed | Conclusion::NoFailure => Outcome::NoFailure,
        _ => Outcome::Inconclusive(
            "AFTER does not show that all is well; record it again, with what failed",
        ),
    })
}

impl Args {
    fn side(&self, path: &Path, disguise: &mut Option<Disguise>) -> Result<Side> {
        let mut replay = Replay::open(&read::files_among(&[path.into()])?, &Progress::default())?;
        let nodes = replay.starts().to_vec();
        let mut selection = self.select.selection().for_replay_of(&nodes);
        let is_narrowed = selection != Selection::default().for_replay_of(&nodes);
        // By default a pod's own address is shown only while it fails, and here its cure must show too.
        if selection.is_default() {
            selection = Selection { protocols: Protocol::ALL.into(), ..selection };
        }
        disguise.iter_mut().for_each(|it| selection = it.redactor.copy(&selection));
        let narrowed_to = if is_narrowed { selection.clone() } else { Selection::default() };
        let timeout = self.judging.timeout.or(nodes.iter().filter_map(|node| node.timeout).max());
        let mut analysis = Analysis::new(Options {
            selection,
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            slow: self.judging.slow.or(nodes.iter().filter_map(|node| node.slow).max()),
            stages: true,
            ..Options::default()
        });
        let (mut side, mut observations, mut lost) = (Side::default(), 0, 0u64);
        for entry in replay.by_ref() {
            let mut entry = entry?;
            disguise.iter_mut().for_each(|it| it.entry(&mut entry));
            match &entry.record {
                Record::Observation(_) => observations += 1,
                Record::Loss(loss) => lost = lost.saturating_add(loss.events),
                Record::Tally(tally) => match tally.share_of(&narrowed_to) {
                    Share::All => side.note(&entry),
                    Share::Unknown => side.lacks_failures = true,
                    Share::None => {}
                },
                _ => side.note(&entry),
            }
            analysis.push(&entry);
            while let Some(update) = analysis.next_update() {
                if let Update::Final(report) = update {
                    side.add(&report);
                }
            }
        }
        replay.take_warnings().iter().for_each(|warning| say(format_args!("warning: {warning}")));
        if side.lacks_failures {
            say(format_args!(
                "warning: {}: with these selectors, only an incident's stored flows count",
                path.display()
            ));
        }
        side.is_overloaded = analysis.tally().is_overloaded(lost, observations);
        side.close();
        Ok(side)
    }
}
