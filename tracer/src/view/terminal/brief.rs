//! A flow on one line, and the words for its two ends.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use super::page::{Page, length, verdict_style};
use crate::model::Protocol;
use crate::model::report::{Report, Verdict};
use crate::text::printable;

/// What a line leaves out to fit, the least first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    All,
    /// An end that has a name goes by it alone.
    Names,
    NoBackend,
    AddressesOnly,
    NoClient,
}

pub fn write(
    out: &mut dyn Write,
    page: Page,
    report: &Report,
    remark: Option<&str>,
) -> io::Result<()> {
    use Detail::*;
    let (label, outcome) = (label(report.verdict), outcome(report, remark));
    let line = |detail| {
        let parts = [ends(report, detail), question(report), outcome.clone()];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        printable(&parts.join("  ")).into_owned()
    };
    let margin = 8.max(label.len() + 2);
    let mut lines = [All, Names, NoBackend, AddressesOnly, NoClient].into_iter().map(line);
    let line =
        lines.find(|line| page.fits(margin + length(line))).unwrap_or_else(|| line(NoClient));
    let gap = " ".repeat(margin - label.len());
    writeln!(out, "{}{gap}{line}", page.paint(verdict_style(report.verdict), label))
}

pub fn label(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Failed => "FAILED",
        Verdict::Degraded => "DEGRADED",
        other => other.name(),
    }
}

/// Such as "default/web 10.244.1.3:38443 → kube-system/kube-dns:dns 10.96.0.10:53/udp".
pub fn ends(report: &Report, detail: Detail) -> String {
    let end = |name: Option<&String>, at: SocketAddr, suffix: &str| {
        let at = format!("{}{suffix}", address(report, at));
        match name.filter(|_| detail < Detail::AddressesOnly) {
            Some(name) if detail == Detail::All => format!("{name} {at}"),
            Some(name) => name.clone(),
            None => at,
        }
    };
    let protocol = match report.protocol {
        Protocol::Icmp => " ping".into(),
        other => format!("/{other}"),
    };
    // Without translation, the backend is the target itself.
    let pod = report.backend_name.as_ref().filter(|_| report.backend.is_none());
    let mut text = end(report.service.as_ref().or(pod), report.target, &protocol);
    if detail < Detail::NoClient {
        text = format!("{} → {text}", end(report.client_name.as_ref(), report.client, ""));
    }
    match report.backend.filter(|_| detail < Detail::NoBackend) {
        Some(backend) => format!("{text} via {}", end(report.backend_name.as_ref(), backend, "")),
        None => text,
    }
}

/// A ping has no ports to speak of.
pub fn address(report: &Report, at: SocketAddr) -> String {
    if report.protocol == Protocol::Icmp { at.ip().to_string() } else { at.to_string() }
}

pub fn question(report: &Report) -> String {
    report.dns.as_ref().map(|dns| format!("{} {}", dns.record_type, dns.name)).unwrap_or_default()
}

fn outcome(report: &Report, remark: Option<&str>) -> String {
    let cause = report.findings.first().map(|finding| finding.cause).or(report.note);
    let answer = report.dns.as_ref().and_then(|dns| {
        Some(format!("{}{}", dns.rcode.as_ref()?, if dns.truncated { ", truncated" } else { "" }))
    });
    let parts = match (report.verdict, remark) {
        (Verdict::Failed | Verdict::Unknown, None) => vec![cause.map(String::from)],
        _ => vec![answer, report.latency.map(span), remark.or(cause).map(String::from)],
    };
    parts.into_iter().flatten().collect::<Vec<_>>().join("  ")
}

pub fn span(span: Duration) -> String {
    match span.as_secs_f64() {
        seconds if seconds >= 1.0 => format!("{seconds:.1} s"),
        seconds => format!("{:.1} ms", seconds * 1000.0),
    }
}
