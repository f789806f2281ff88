//! The page: the totals, the causes, then the flows.

use std::time::{Duration, UNIX_EPOCH};

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::digest::Digest;
use super::{causes, flow, text, verdict};
use crate::view::summary::Counts;
use crate::view::{Summary, clock, counted};
use engine::report::{Report, Verdict};
use events::blind_spot::BlindSpot;
use events::{Start, Timestamp};

const WORST_FIRST: [Verdict; 4] =
    [Verdict::Failed, Verdict::Degraded, Verdict::Unknown, Verdict::Ok];
const POLICY: &str =
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

pub fn page(digest: &Digest, summary: &Summary) -> String {
    let mut examples: Vec<&Report> = digest.examples.values().flatten().collect();
    examples.sort_by_key(|it| WORST_FIRST.iter().position(|own| *own == it.verdict));
    let causes = causes::gather(summary, &examples);
    let troubled = causes.iter().flat_map(|cause| cause.examples.iter().enumerate());
    let others = examples.iter().filter(|it| it.findings.is_empty()).enumerate();
    let flows = (troubled.map(|(number, report)| flow::flow(report, number == 0)))
        .chain(others.map(|(number, report)| flow::flow(report, number == 0 && causes.is_empty())));
    let (total, title) = (summary.counts.flows, title(&summary.counts));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "svctrace: " (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                (header(digest, summary, &title))
                main {
                    @if !causes.is_empty() { h2 { "Causes" } }
                    @for cause in &causes { (cause.section()) }
                    (digest.course.charts())
                    (super::times::table(summary))
                    @if !examples.is_empty() {
                        h2 { "Flows" }
                        @if total > examples.len() as u64 {
                            p.faint {
                                "Examples: " (examples.len()) " of the " (total) " flows. "
                                code { "--json" } " lists them all."
                            }
                        }
                    }
                    (filters())
                    @for flow in flows { (flow) }
                }
                script { (PreEscaped(include_str!("script.js"))) }
            }
        }
    };
    page.into_string()
}

fn title(counts: &Counts) -> String {
    let flows = counted(counts.flows, "flow");
    match (counts.failed, counts.degraded) {
        _ if counts.flows == 0 => "No flow was seen".into(),
        (0, 0) => format!("No failure in {flows}"),
        (0, degraded) => format!("{degraded} of {flows} degraded"),
        (failed, _) => format!("{failed} of {flows} failed"),
    }
}

fn date(time: Timestamp) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(time.0)).to_string()
}

fn header(digest: &Digest, summary: &Summary, title: &str) -> Markup {
    let Counts { failed, degraded, unknown, ok, .. } = summary.counts;
    html! {
        header {
            h1 { (title) }
            p {
                @for (own, count) in WORST_FIRST.into_iter().zip([failed, degraded, unknown, ok]) {
                    @if count > 0 { (count) " " (verdict(own)) " " }
                }
                @match summary.lost_events {
                    0 => "No events lost.",
                    lost => strong { (counted(lost, "event")) " lost." },
                }
            }
            p.faint {
                "svctrace " (env!("CARGO_PKG_VERSION"))
                @if let Some((first, last)) = digest.span {
                    ", " (format!("{:.1}", (last - first).as_secs_f64())) " s from " (date(first))
                }
            }
            @for start in digest.nodes.values() { (node(start)) }
            @for line in clock::statements(digest.nodes.values()) { div.faint { (text(&line)) } }
            @for warning in &digest.warnings { p { strong { "Warning: " } (text(warning)) } }
        }
    }
}

fn node(start: &Start) -> Markup {
    let missing = &start.coverage.missing;
    let blind = BlindSpot::in_words(&start.coverage.blind_spots);
    let line = html! {
        (text(&start.node)) ": "
        @if let Some(kernel) = &start.kernel { "Linux " (text(kernel)) ", " }
        @if !start.coverage.traced {
            "a plain capture, with no drops, conntrack state or settings"
        } @else if !missing.is_empty() {
            "without " (counted(missing.len() as u64, "probe"))
        } @else if blind.is_none() {
            "full coverage"
        } @else {
            "every probe"
        }
        @if let Some(blind) = &blind { "; " (text(blind)) }
    };
    html! {
        @if missing.is_empty() {
            div.faint { (line) }
        } @else {
            details.faint {
                summary { (line) }
                ul { @for gap in missing {
                    li { code { (text(&gap.probe)) } ": " (text(&gap.why)) }
                } }
            }
        }
    }
}

/// Hidden until the script, which it needs, has run.
fn filters() -> Markup {
    html! {
        form role="search" hidden {
            input type="search" name="search" aria-label="Search flows"
                placeholder="Search names, addresses, devices ( / )";
            fieldset {
                legend { "Verdicts" }
                @for own in WORST_FIRST {
                    label { input type="checkbox" name=(own.name()) checked; " " (verdict(own)) }
                }
            }
            output.faint name="shown" {}
        }
    }
}
