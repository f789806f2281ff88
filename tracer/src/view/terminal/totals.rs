//! The closing summary.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use super::one_line::span;
use super::page::{FAINT, Page};
use crate::view::latency::{Spread, in_words};
use crate::view::search_path::Waste;
use crate::view::summary::{Blame, Share};
use crate::view::time::first_and_last;
use crate::view::{Counts, Summary, counted};
use events::Protocol;

const MOST_LINES: usize = 20;
const MOST_TARGETS: usize = 8;
const MOST_BACKENDS: usize = 4;

/// Such as "3 ok, 1 failed".
pub fn verdicts(counts: &Counts) -> String {
    let verdicts = [
        (counts.ok, "ok"),
        (counts.degraded, "degraded"),
        (counts.failed, "failed"),
        (counts.unknown, "unknown"),
    ];
    let verdicts = verdicts.iter().filter(|(count, _)| *count > 0);
    Vec::from_iter(verdicts.map(|(count, name)| format!("{count} {name}"))).join(", ")
}

pub fn overview(summary: &Summary) -> String {
    let flows = match summary.counts.flows {
        0 => "No flows".into(),
        flows => format!("{}: {}", counted(flows, "flow"), verdicts(&summary.counts)),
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
    let unstored = match summary.unstored {
        0 => String::new(),
        count => format!(" {count} of them were counted and not stored."),
    };
    let so_far = if summary.is_partial { "So far: " } else { "" };
    format!("{so_far}{flows}.{unstored} {losses}.{unjudged}{misses}")
}

pub fn write(out: &mut dyn Write, page: Page, summary: &Summary, folded: u64) -> io::Result<()> {
    page.wrap(out, "", 0, &overview(summary))?;
    let blames = summary.blames();
    let shown = &blames[..blames.len().min(MOST_LINES)];
    let digits = shown.first().map_or(0, |most| most.flows.to_string().len()).max(2);
    for blame in shown {
        let lead = format!("  {:digits$}  ", blame.flows);
        page.wrap(out, &lead, lead.len(), &format!("{}  {}", blame.cause, whereabouts(blame)))?;
        let seen = first_and_last([blame.first_seen, blame.last_seen]);
        page.wrap_styled(out, &" ".repeat(lead.len()), lead.len(), &seen, FAINT)?;
    }
    if blames.len() > shown.len() {
        writeln!(out, "  and {} more; --json lists them all", blames.len() - shown.len())?;
    }
    if folded > 0 {
        page.wrap(
            out,
            "",
            0,
            &format!(
                "Not shown: {} whose root cause is given above.",
                counted(folded, "more flow")
            ),
        )?;
    }
    write_latencies(out, page, summary)?;
    let missing = summary.search_paths.not_found();
    if !missing.is_empty() {
        let names: Vec<_> = missing
            .iter()
            .take(MOST_TARGETS)
            .map(|it| format!("{} ({})", it.name, counted(it.lookups, "lookup")))
            .collect();
        page.wrap(
            out,
            "",
            0,
            &format!("Not found under any search domain: {}.", names.join(", ")),
        )?;
    }
    summary.search_paths.waste().map_or(Ok(()), |waste| page.wrap(out, "", 0, &search_path(waste)))
}

fn write_latencies(out: &mut dyn Write, page: Page, summary: &Summary) -> io::Result<()> {
    let all = summary.latencies();
    if !all.is_empty() {
        writeln!(out, "{:>10}{:>10}{:>10}  Time to answer", "p50", "p99", "worst")?;
    }
    let mut row = |spread: Spread, name: String| {
        let lead: String = [spread.p50_ms, spread.p99_ms, spread.worst_ms]
            .map(|it| format!("{:>10}", in_words(it)))
            .concat()
            + "  ";
        page.wrap(out, &lead, lead.len(), &name)
    };
    for it in all.iter().take(MOST_TARGETS) {
        let name = target_name(it.service.as_ref(), it.target, it.protocol);
        row(it.spread, format!("{name}, {}", counted(it.spread.flows as u64, "flow")))?;
        for backend in it.backends.iter().take(MOST_BACKENDS).filter(|_| it.backends.len() > 1) {
            let remark =
                if backend.slower_than_siblings { ", slower than its siblings" } else { "" };
            row(backend.spread, format!("- via {}{remark}", backend.backend))?;
        }
    }
    Ok(())
}

pub fn target_name(service: Option<&String>, target: SocketAddr, protocol: Protocol) -> String {
    match (service, protocol) {
        (Some(service), _) => service.clone(),
        (_, Protocol::Icmp) => format!("{} ping", target.ip()),
        _ => format!("{target}/{protocol}"),
    }
}

pub fn whereabouts(blame: &Blame) -> String {
    let Some((target, protocol)) = blame.target.zip(blame.protocol) else {
        return "other targets".into();
    };
    let target = target_name(blame.service.as_ref(), target, protocol);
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
