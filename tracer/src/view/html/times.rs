//! Failures and answer times as the trace went on, and the times of each target and backend.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::report::{Report, Verdict};
use maud::{Markup, html};

use super::flow::{end, target};
use super::text;
use crate::view::latency::{self, Spread, Times, in_words};
use crate::view::terminal::span;
use crate::view::{Summary, counted};

const MOST_COLUMNS: u64 = 60;
const MOST_TARGETS: usize = 20;
const MOST_BACKENDS: usize = 8;
const HEIGHT: f64 = 100.0;

/// Columns of equal time, which merge in pairs as the trace grows.
#[derive(Default)]
pub struct Course {
    doublings: u32,
    columns: BTreeMap<u64, Column>,
}

#[derive(Default)]
struct Column {
    flows: u64,
    failed: u64,
    degraded: u64,
    times: Times,
}

impl Course {
    fn width(&self) -> u64 {
        100_000_000 << self.doublings
    }

    pub fn add(&mut self, report: &Report) {
        let column = self.columns.entry(report.time.0 / self.width()).or_default();
        column.flows += 1;
        column.failed += u64::from(report.verdict == Verdict::Failed);
        column.degraded += u64::from(report.verdict == Verdict::Degraded);
        latency::of(report).inspect(|&time| column.times.add(time));
        while self.extent().is_some_and(|(first, last)| last - first >= MOST_COLUMNS) {
            self.doublings += 1;
            for (number, part) in std::mem::take(&mut self.columns) {
                let whole = self.columns.entry(number / 2).or_default();
                *whole = Column {
                    flows: whole.flows + part.flows,
                    failed: whole.failed + part.failed,
                    degraded: whole.degraded + part.degraded,
                    times: Times::merged([&whole.times, &part.times].into_iter()),
                };
            }
        }
    }

    fn extent(&self) -> Option<(u64, u64)> {
        self.columns.keys().next().copied().zip(self.columns.keys().next_back().copied())
    }

    /// Nothing, if all the flows began at once.
    pub fn charts(&self) -> Markup {
        let Some((first, last)) = self.extent().filter(|(first, last)| first < last) else {
            return html! {};
        };
        let most = self.columns.values().map(|it| it.flows).max().unwrap_or(1);
        let worst = self
            .columns
            .values()
            .filter_map(|it| it.times.spread())
            .map(|it| it.worst_ms)
            .fold(0.001, f64::max);
        let offset =
            |number: u64| span(Duration::from_nanos((number - first).saturating_mul(self.width())));
        let bar = |number: u64, class: &str, share: f64, words: &str| {
            let height = if share > 0.0 { (share * HEIGHT).max(1.0) } else { 0.0 };
            html! { rect.(class) x=(number - first) y=(format!("{:.1}", HEIGHT - height)) width="0.9" height=(format!("{height:.1}")) {
                title { "From " (offset(number)) ": " (words) }
            } }
        };
        let chart = |caption: String, bars: Markup| {
            html! { figure.course {
                figcaption.faint { (caption) }
                svg role="img" aria-label=(caption) preserveAspectRatio="none" viewBox={ "0 0 " (last - first + 1) " " (HEIGHT) } { (bars) }
                div.faint { span { "0 s" } span { (offset(last + 1)) } }
            } }
        };
        let verdicts = html! { @for (&number, it) in &self.columns {
            @let words = format!("{}, {} failed, {} degraded", counted(it.flows, "flow"), it.failed, it.degraded);
            @for (class, count) in [("all", it.flows), ("degraded", it.degraded + it.failed), ("failed", it.failed)] {
                (bar(number, class, count as f64 / most as f64, &words))
            }
        } };
        let times = html! { @for (&number, it) in &self.columns { @if let Some(spread) = it.times.spread() {
            @let words = format!("p50 {}, worst {}", in_words(spread.p50_ms), in_words(spread.worst_ms));
            (bar(number, "all", spread.worst_ms / worst, &words))
            (bar(number, "median", spread.p50_ms / worst, &words))
        } } };
        html! {
            h2 { "Over time" }
            (chart(format!("Flows, up to {most} a column: failed at the foot, then degraded, then the rest"), verdicts))
            (chart(format!("Time to answer, up to {}: the median at the foot, and the worst", in_words(worst)), times))
        }
    }
}

pub fn table(summary: &Summary) -> Markup {
    let (all, missing) = (summary.latencies(), summary.search_paths.not_found());
    let cells = |it: Spread| html! { td { (it.flows) } @for millis in [it.p50_ms, it.p99_ms, it.worst_ms] { td { (in_words(millis)) } } };
    html! {
        @if !all.is_empty() {
            h2 { "Time to answer" }
            table.counts {
                thead { tr { @for title in ["Service or target", "Flows", "p50", "p99", "Worst"] { th scope="col" { (title) } } } }
                tbody { @for it in all.iter().take(MOST_TARGETS) {
                    tr { td { (target(it.service.as_deref(), it.target, it.protocol)) } (cells(it.spread)) }
                    @for backend in it.backends.iter().take(MOST_BACKENDS) { tr {
                        td {
                            span.faint { "via " } (end(backend.backend_name.as_deref(), backend.backend, it.protocol))
                            @if backend.slower_than_siblings { " " strong { "slower than its siblings" } }
                        }
                        (cells(backend.spread))
                    } }
                } }
            }
        }
        @for it in &missing { p { "Not found under any search domain: " code { (text(it.name)) } " (" (counted(it.lookups, "lookup")) ")" } }
    }
}
