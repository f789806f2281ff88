//! The closing summary.

use std::io::{self, Write};
use std::time::Duration;

use super::one_line::span;
use super::page::Page;
use crate::view::search_path::Waste;
use crate::view::summary::{Blame, Share};
use crate::view::{Summary, counted};
use events::Protocol;

const MOST_LINES: usize = 20;
const MOST_BACKENDS: usize = 4;

pub fn write(out: &mut dyn Write, page: Page, summary: &Summary) -> io::Result<()> {
    let counts = &summary.counts;
    let verdicts = [
        (counts.ok, "ok"),
        (counts.degraded, "degraded"),
        (counts.failed, "failed"),
        (counts.unknown, "unknown"),
    ];
    let verdicts = verdicts.iter().filter(|(count, _)| *count > 0);
    let verdicts: Vec<_> = verdicts.map(|(count, name)| format!("{count} {name}")).collect();
    let flows = match counts.flows {
        0 => "No flows".into(),
        flows => format!("{}: {}", counted(flows, "flow"), verdicts.join(", ")),
    };
    let losses = match summary.lost_events {
        0 => "No events lost".into(),
        lost => format!("{} lost; narrow the trace with --port or --host", counted(lost, "event")),
    };
    let misses = match summary.missed_probes {
        0 => String::new(),
        missed => format!(" The kernel skipped {}.", counted(missed, "probe hit")),
    };
    let unjudged = match summary.unjudged {
        0 => String::new(),
        count => format!(" Overload left {} unjudged.", counted(count, "flow")),
    };
    page.wrap(out, "", 0, &format!("{flows}. {losses}.{unjudged}{misses}"))?;

    let blames = summary.blames();
    let shown = &blames[..blames.len().min(MOST_LINES)];
    let digits = shown.first().map_or(0, |most| most.flows.to_string().len()).max(2);
    for blame in shown {
        let lead = format!("  {:digits$}  ", blame.flows);
        page.wrap(out, &lead, lead.len(), &format!("{}  {}", blame.cause, whereabouts(blame)))?;
    }
    if blames.len() > shown.len() {
        writeln!(out, "  and {} more; --json lists them all", blames.len() - shown.len())?;
    }
    summary.search_paths.waste().map_or(Ok(()), |waste| page.wrap(out, "", 0, &search_path(waste)))
}

fn whereabouts(blame: &Blame) -> String {
    let target = match (&blame.service, blame.target.zip(blame.protocol)) {
        (Some(service), _) => service.clone(),
        (_, Some((target, Protocol::Icmp))) => format!("{} ping", target.ip()),
        (_, Some((target, protocol))) => format!("{target}/{protocol}"),
        (_, None) => return "other targets".into(),
    };
    let share = |share: &Share| {
        let way = share.backend.map_or(" untranslated".into(), |backend| format!(" via {backend}"));
        let is_plain = share.backend.is_none() && blame.backends.len() == 1;
        format!("{} of {}{}", share.flows, share.of, if is_plain { "" } else { &way })
    };
    let mut shares: Vec<_> = blame.backends.iter().take(MOST_BACKENDS).map(share).collect();
    if let Some(more) = blame.backends.len().checked_sub(MOST_BACKENDS).filter(|&more| more > 0) {
        shares.push(counted(more as u64, "more backend"));
    }
    format!("{target} ({})", shares.join("; "))
}

fn search_path(waste: &Waste) -> String {
    let each = |total: f64| total / waste.lookups as f64;
    format!(
        "Search path: {}, such as {}, took {:.1} queries and lost {} each to search domains. \
         That is no failure; a dot at the name's end, or a lower ndots, avoids it.",
        counted(waste.lookups, "lookup"),
        waste.example,
        each(waste.queries as f64),
        span(Duration::from_secs_f64(each(waste.time_lost_ms) / 1000.0)),
    )
}
