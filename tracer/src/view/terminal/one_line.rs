//! A flow on one line, and the words for its two ends.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use super::page::{Page, length, verdict_style};
use crate::view::time::push_time_of_day;
use engine::report::{Report, Verdict};
use events::Protocol;
use events::text::{printable, push_address};

/// What a line leaves out to fit, the least first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    /// With a DNS answer's records, the process and the flow's id.
    Everything,
    All,
    /// An end that has a name goes by it alone.
    Names,
    NoBackend,
    AddressesOnly,
    NoClient,
    /// Nor a DNS question.
    TargetOnly,
}

pub fn write(
    out: &mut dyn Write,
    page: Page,
    report: &Report,
    remark: Option<&str>,
) -> io::Result<()> {
    write_labelled(out, page, report, label(report.verdict), remark)
}

pub fn write_waiting(out: &mut dyn Write, page: Page, report: &Report) -> io::Result<()> {
    let report =
        Report { note: Some("no answer yet, and the client has not given up"), ..report.clone() };
    write_labelled(out, page, &report, "waiting", None)
}

fn write_labelled(
    out: &mut dyn Write,
    page: Page,
    report: &Report,
    label: &str,
    remark: Option<&str>,
) -> io::Result<()> {
    use Detail::*;
    let margin = 8.max(label.len() + 2);
    // Built in one buffer, since a replay spends much of its time here.
    let mut line = String::with_capacity(256);
    for detail in [Everything, All, Names, NoBackend, AddressesOnly, NoClient, TargetOnly] {
        line.clear();
        push_time_of_day(&mut line, report.time);
        line.push_str("  ");
        push_ends(&mut line, report, detail);
        if let Some(dns) = report.dns.as_ref().filter(|_| detail < TargetOnly) {
            line.extend(["  ", &dns.record_type, " ", &dns.name]);
        }
        push_outcome(&mut line, report, remark, detail);
        if page.columns.is_none() || page.fits(margin + length(&printable(&line))) {
            break;
        }
    }
    let painted = page.has_colour.then(|| page.paint(verdict_style(report.verdict), label));
    let gap = &"        "[..margin - label.len()];
    let parts = [painted.as_deref().unwrap_or(label), gap, &printable(&line), "\n"];
    out.write_all(parts.concat().as_bytes())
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
    let mut text = String::new();
    push_ends(&mut text, report, detail);
    text
}

fn push_ends(text: &mut String, report: &Report, detail: Detail) {
    let end = |text: &mut String, name: Option<&String>, at: SocketAddr, suffix: &str| {
        match name.filter(|_| detail < Detail::AddressesOnly) {
            Some(name) if detail <= Detail::All => text.extend([name, " "]),
            Some(name) => return text.push_str(name),
            None => {}
        }
        match report.protocol {
            Protocol::Icmp => text.push_str(&address(report, at)),
            _ => push_address(text, at),
        }
        text.push_str(suffix);
    };
    if detail < Detail::NoClient {
        end(text, report.client_name.as_ref(), report.client, "");
        text.push_str(" → ");
    }
    let protocol = match report.protocol {
        Protocol::Icmp => " ping",
        Protocol::Tcp => "/tcp",
        Protocol::Udp => "/udp",
        Protocol::Sctp => "/sctp",
    };
    // Without translation, the backend is the target itself.
    let pod = report.backend_name.as_ref().filter(|_| report.backend.is_none());
    end(text, report.service.as_ref().or(pod), report.target, protocol);
    if let Some(backend) = report.backend.filter(|_| detail < Detail::NoBackend) {
        text.push_str(" via ");
        end(text, report.backend_name.as_ref(), backend, "");
    }
}

/// A ping has no ports to speak of.
pub fn address(report: &Report, at: SocketAddr) -> String {
    if report.protocol == Protocol::Icmp { at.ip().to_string() } else { at.to_string() }
}

pub fn question(report: &Report) -> String {
    report.dns.as_ref().map(|dns| format!("{} {}", dns.record_type, dns.name)).unwrap_or_default()
}

fn push_outcome(text: &mut String, report: &Report, remark: Option<&str>, detail: Detail) {
    if remark.is_some() || matches!(report.verdict, Verdict::Ok | Verdict::Degraded) {
        if let Some(dns) = &report.dns
            && let Some(rcode) = &dns.rcode
        {
            let rcode = if dns.nodata { "NODATA" } else { rcode };
            text.extend(["  ", rcode, if dns.truncated { ", truncated" } else { "" }]);
            if detail == Detail::Everything {
                dns.cnames.last().inspect(|name| text.extend([" CNAME ", name]));
                dns.addresses.first().inspect(|address| _ = write!(text, " {address}"));
                text.push_str(if dns.addresses.len() > 1 { " …" } else { "" });
            }
        }
        if let Some(latency) = report.latency {
            text.push_str("  ");
            push_span(text, latency);
        }
        if let Some(wait) = report.connection.slowest_answer.filter(|_| report.dns.is_none()) {
            match report.connection.http.as_ref().and_then(|it| it.status) {
                Some(status) => _ = write!(text, ", HTTP {status} in "),
                None => text.push_str(", answered in "),
            }
            push_span(text, wait);
        }
    }
    let cause = report.findings.first().map(|finding| finding.cause).or(report.note);
    if let Some(last) = remark.or(cause) {
        text.extend(["  ", last]);
    }
    if detail == Detail::Everything {
        report.process.as_ref().inspect(|it| text.extend(["  by ", &it.name]));
        _ = write!(text, "  flow {}", report.label);
    }
}

pub fn span(span: Duration) -> String {
    let mut text = String::new();
    push_span(&mut text, span);
    text
}

fn push_span(text: &mut String, span: Duration) {
    let (tenth, unit) = if span.as_secs() >= 1 { (100_000, " s") } else { (100, " ms") };
    let tenths = (span.as_micros() as u64).saturating_add(tenth / 2) / tenth;
    let (mut whole, mut part) = (itoa::Buffer::new(), itoa::Buffer::new());
    text.extend([whole.format(tenths / 10), ".", part.format(tenths % 10), unit]);
}
