//! What `svctrace probe` tried, and how each attempt went.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use super::json::write_line;
use super::terminal::Page;
use super::terminal::page::{BOLD, FAINT, length, verdict_style};
use crate::probe::{Attempt, Outcome, Results, Round, Row};
use engine::report::Verdict;
use events::Protocol;
use events::text::printable;

/// Wide enough for `not permitted` and for `NXDOMAIN 12 ms`.
const CELL: usize = 16;

/// `why` says what failed, if the target was not reached.
pub fn write(
    out: &mut dyn Write,
    page: Page,
    from: &str,
    results: &Results,
    why: Option<&str>,
) -> io::Result<()> {
    for round in &results.rounds {
        writeln!(out)?;
        if !round.lookup.is_empty() {
            writeln!(out, "{}", page.paint(BOLD, format_args!("Lookup from {}", printable(from))))?;
            round.lookup.iter().try_for_each(|attempt| question(out, page, attempt))?;
            writeln!(out)?;
        }
        table(out, page, from, round)?;
        round.reading().iter().try_for_each(|reading| page.wrap(out, "", 0, reading))?;
    }
    why.iter().try_for_each(|why| page.wrap_styled(out, "", 0, why, BOLD))?;
    writeln!(out)
}

pub fn write_markdown(
    out: &mut dyn Write,
    from: &str,
    results: &Results,
    why: Option<&str>,
) -> io::Result<()> {
    let mut text = Vec::new();
    write(&mut text, Page::default(), from, results, why)?;
    super::markdown::block(out, String::from_utf8_lossy(&text).trim_start_matches('\n'))?;
    writeln!(out)
}

fn question(out: &mut dyn Write, page: Page, attempt: &Attempt) -> io::Result<()> {
    let Attempt { name, to, protocol, outcome, .. } = attempt;
    let mut text = format!("{} at {}/{protocol}", name.as_deref().unwrap_or_default(), to);
    for (number, address) in outcome.addresses().iter().enumerate() {
        text += &format!("{} {address}", if number == 0 { " is" } else { "," });
    }
    page.wrap(out, &format!("  {} ", cell(page, attempt)), CELL + 3, &text)
}

fn table(out: &mut dyn Write, page: Page, from: &str, round: &Round) -> io::Result<()> {
    let is_tried =
        |protocol: &Protocol| round.rows.iter().any(|row| attempt_by(row, *protocol).is_some());
    let columns: Vec<_> =
        [Protocol::Udp, Protocol::Tcp, Protocol::Icmp].into_iter().filter(is_tried).collect();
    let heading = |protocol: &Protocol| match protocol {
        Protocol::Icmp => format!("{:CELL$} ", "ping"),
        other => format!("{:CELL$} ", other.name().to_uppercase()),
    };
    let headings: String = columns.iter().map(heading).collect();
    writeln!(out, "{}", page.paint(BOLD, format_args!("  {headings}from {} to", printable(from))))?;
    for row in &round.rows {
        let blank = || page.paint(FAINT, format_args!("{:CELL$}", "-"));
        let cells = columns
            .iter()
            .map(|&it| attempt_by(row, it).map_or_else(blank, |it| cell(page, it)) + " ");
        let to = row.attempts[0].to;
        let address = if to.port() == 0 { to.ip().to_string() } else { to.to_string() };
        let name = row.name.as_deref().unwrap_or(if row.is_backend { "backend" } else { "" });
        let lead = format!("  {}", cells.collect::<String>());
        page.wrap(out, &lead, 2 + length(&headings), format!("{address} {name}").trim_end())?;
    }
    match round.backends_left_out {
        0 => Ok(()),
        more => writeln!(out, "  {more} more backends were not tried."),
    }
}

fn attempt_by(row: &Row, protocol: Protocol) -> Option<&Attempt> {
    row.attempts.iter().find(|attempt| attempt.protocol == protocol)
}

fn cell(page: Page, Attempt { outcome, took, .. }: &Attempt) -> String {
    let (verdict, text) = match outcome {
        Outcome::Sent => (Verdict::Unknown, outcome.word()),
        _ if outcome.is_good() => {
            let millis = took.as_secs_f64() * 1000.0;
            (Verdict::Ok, format!("{} {millis:.*} ms", outcome.word(), usize::from(millis < 9.95)))
        }
        _ => (Verdict::Failed, format!("✗ {}", outcome.word())),
    };
    page.paint(verdict_style(verdict), format_args!("{text:CELL$}"))
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "probe")]
struct Line<'a> {
    from: &'a str,
    reached: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    why: Option<&'a str>,
    attempts: Vec<Tried<'a>>,
    backends_left_out: usize,
    readings: Vec<String>,
}

#[derive(Serialize)]
struct Tried<'a> {
    /// `lookup`, `target` or `backend`.
    role: &'static str,
    protocol: Protocol,
    to: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    question: Option<&'a str>,
    ok: bool,
    result: String,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    addresses: &'a [IpAddr],
    ms: f64,
}

impl<'a> Tried<'a> {
    fn new(role: &'static str, name: Option<&'a str>, attempt: &'a Attempt) -> Self {
        Self {
            role,
            protocol: attempt.protocol,
            to: attempt.to,
            name,
            question: attempt.name.as_deref(),
            ok: attempt.outcome.is_good(),
            result: attempt.outcome.word(),
            addresses: attempt.outcome.addresses(),
            ms: attempt.took.as_micros() as f64 / 1000.0,
        }
    }
}

pub fn write_json(
    out: &mut dyn Write,
    from: &str,
    results: &Results,
    why: Option<&str>,
) -> io::Result<()> {
    let mut attempts = Vec::new();
    for round in &results.rounds {
        attempts.extend(round.lookup.iter().map(|attempt| Tried::new("lookup", None, attempt)));
        for row in &round.rows {
            let role = if row.is_backend { "backend" } else { "target" };
            attempts
                .extend(row.attempts.iter().map(|it| Tried::new(role, row.name.as_deref(), it)));
        }
    }
    let line = Line {
        from,
        reached: why.is_none(),
        why,
        attempts,
        backends_left_out: results.rounds.iter().map(|round| round.backends_left_out).sum(),
        readings: results.rounds.iter().filter_map(Round::reading).collect(),
    };
    write_line(out, &line)
}
