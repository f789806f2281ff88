//! One JSON object a line. docs/json.md describes the fields.

use std::io::{self, Write};
use std::net::SocketAddr;

use serde::Serialize;

use super::summary::{Blame, Counts, Inconclusive};
use super::{Summary, View, search_path};
use engine::report::{Label, Report, Verdict, as_date};
use events::stream::Coverage;
use events::text::{has_active, is_active};
use events::{Protocol, Start, Timestamp};

/// Fields are added without a new version.
const JSON_VERSION: u32 = 1;

pub struct Json {
    pub hide_healthy: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Line<'a> {
    Start {
        version: u32,
        svctrace: &'static str,
        #[serde(flatten)]
        first: Node<'a>,
        nodes: Vec<Node<'a>>,
    },
    Node(Node<'a>),
    /// It has no `verdict`, by which scripts pick out flows.
    Waiting {
        id: Label,
        #[serde(serialize_with = "as_date")]
        time: Timestamp,
        protocol: Protocol,
        client: SocketAddr,
        target: SocketAddr,
        backend: Option<SocketAddr>,
    },
    Flow(&'a Report),
    Summary {
        #[serde(flatten)]
        counts: &'a Counts,
        lost_events: u64,
        missed_probes: u64,
        unjudged: u64,
        inconclusive: Option<Inconclusive>,
        #[serde(skip_serializing_if = "Option::is_none")]
        unstored: Option<u64>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        partial: bool,
        causes: Vec<Blame>,
        #[serde(skip_serializing_if = "Option::is_none")]
        search_path: Option<&'a search_path::Waste>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        not_found: Vec<search_path::NotFound<'a>>,
        latency: Vec<super::latency::OfTarget>,
    },
}

#[derive(Serialize)]
struct Node<'a> {
    node: &'a str,
    kernel: Option<&'a str>,
    coverage: &'a Coverage,
    #[serde(skip_serializing_if = "Option::is_none")]
    clock_offset_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    clock_packets: Option<u32>,
}

impl<'a> From<&'a Start> for Node<'a> {
    fn from(start: &'a Start) -> Self {
        Self {
            node: &start.node,
            kernel: start.kernel.as_deref(),
            coverage: &start.coverage,
            clock_offset_ms: start.clock.map(|shift| (shift.nanos / 1000) as f64 / 1000.0),
            clock_packets: start.clock.map(|shift| shift.packets),
        }
    }
}

impl View for Json {
    fn begin(&mut self, out: &mut dyn Write, nodes: &[Start]) -> io::Result<()> {
        let nobody = Start::default();
        let first = nodes.first().unwrap_or(&nobody).into();
        let nodes = nodes.iter().map(Node::from).collect();
        let svctrace = env!("CARGO_PKG_VERSION");
        write_line(out, &Line::Start { version: JSON_VERSION, svctrace, first, nodes })
    }

    fn add_node(&mut self, out: &mut dyn Write, node: &Start) -> io::Result<()> {
        write_line(out, &Line::Node(node.into()))
    }

    fn early(&mut self, _: &mut dyn Write, _: &Report) -> io::Result<()> {
        Ok(())
    }

    fn waiting(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()> {
        if self.hide_healthy && !report.verdict.is_troubled() {
            return Ok(());
        }
        let Report { label: id, time, protocol, client, target, backend, .. } = *report;
        write_line(out, &Line::Waiting { id, time, protocol, client, target, backend })
    }

    fn flow(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()> {
        if self.hide_healthy && matches!(report.verdict, Verdict::Ok | Verdict::Unknown) {
            return Ok(());
        }
        write_line(out, &Line::Flow(report))
    }

    fn end(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
        let line = Line::Summary {
            counts: &summary.counts,
            lost_events: summary.lost_events,
            missed_probes: summary.missed_probes,
            unjudged: summary.unjudged,
            inconclusive: summary.inconclusive,
            unstored: Some(summary.unstored).filter(|&count| count > 0),
            partial: summary.is_partial,
            causes: summary.blames(),
            search_path: summary.search_paths.waste(),
            not_found: summary.search_paths.not_found(),
            latency: summary.latencies(),
        };
        write_line(out, &line)
    }
}

/// JSON itself escapes only the control characters below the space, and a terminal acts on more.
pub fn write_line(out: &mut dyn Write, object: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_string(object)?;
    if has_active(&line) {
        let escape = |c| if is_active(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
        line = line.chars().map(escape).collect();
    }
    line.push('\n');
    out.write_all(line.as_bytes())
}

#[cfg(test)]
mod tests {
    #[test]
    fn characters_that_a_terminal_acts_on_are_escaped_and_read_back_unchanged() {
        for text in ["\x1b[2J", "\x7f", "\u{9b}0m → é", "\u{202e}", "\u{2066}"] {
            let mut line = Vec::new();
            super::write_line(&mut line, &text).unwrap();
            let line = String::from_utf8(line).unwrap();
            assert_eq!(events::text::printable(line.trim_end()), line.trim_end());
            assert_eq!(serde_json::from_str::<String>(&line).unwrap(), text);
        }
    }
}
