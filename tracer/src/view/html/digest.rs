//! What a page needs of a trace of any length, beside its totals: a few examples of each outcome.

use std::collections::BTreeMap;

use engine::report::{Report, Verdict};
use events::{Entry, NodeId, Record, Start, Timestamp};

/// Examples of each outcome that are taken as they come.
const FIRST_EXAMPLES: usize = 3;
/// Later ones are taken only for another culprit, Service or backend.
const MOST_EXAMPLES: usize = 8;
/// Healthy examples come from the first flows, since a timeline for each would slow a trace.
const HEALTHY_CANDIDATES: u64 = 1000;
const MOST_WARNINGS: usize = 20;

#[derive(Default)]
pub struct Digest {
    pub(super) nodes: BTreeMap<NodeId, Start>,
    pub(super) span: Option<(Timestamp, Timestamp)>,
    pub(super) warnings: Vec<String>,
    /// By verdict and root cause.
    pub(super) examples: BTreeMap<(Verdict, Option<&'static str>), Vec<Report>>,
    pub(super) course: super::times::Course,
    healthy: u64,
}

impl Digest {
    /// Takes every entry of the stream.
    pub fn note(&mut self, entry: &Entry) {
        match &entry.record {
            Record::Observation(_) | Record::Call(_) | Record::Fact(_) | Record::Loss(_) => return,
            Record::Start(start) => _ = self.nodes.insert(entry.node, (**start).clone()),
            Record::Tick | Record::End | Record::Tally(_) => {}
        }
        let (first, last) = self.span.get_or_insert((entry.time, entry.time));
        (*first, *last) = (entry.time.min(*first), entry.time.max(*last));
    }

    /// What a reader of the page should know about its inputs.
    pub fn warn(&mut self, warning: &str) {
        if self.warnings.len() < MOST_WARNINGS {
            self.warnings.push(warning.to_owned());
        }
    }

    pub fn wants_healthy_timelines(&self) -> bool {
        self.healthy < HEALTHY_CANDIDATES
    }

    /// Takes a flow's final report.
    pub fn add(&mut self, report: &Report) {
        self.course.add(report);
        self.healthy += u64::from(report.verdict == Verdict::Ok);
        if report.verdict == Verdict::Ok && report.timeline.is_empty() {
            return;
        }
        let cause = report.findings.first().map(|finding| finding.cause);
        let examples = self.examples.entry((report.verdict, cause)).or_default();
        let is_new = || examples.iter().all(|example| kind(example) != kind(report));
        if examples.len() < FIRST_EXAMPLES || (examples.len() < MOST_EXAMPLES && is_new()) {
            examples.push(report.clone());
        }
    }
}

fn kind(report: &Report) -> impl PartialEq + '_ {
    let headline = report.findings.first().map(|finding| &finding.headline);
    (headline, report.note, report.target, report.protocol, report.backend)
}
