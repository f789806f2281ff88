//! Results for a person: the verdict first, and one line for whatever is not news.

mod finding;
pub mod one_line;
pub mod page;
pub mod timeline;
pub mod totals;

use std::hash::BuildHasher;
use std::io::{self, Write};

use foldhash::{HashMap, HashSet};
pub use one_line::span;
pub use page::Page;

use super::{Summary, View};
use engine::FlowId;
use engine::report::{Finding, Report, Verdict};
use events::Start;

/// A scan would otherwise fill the screen with one explanation for each port.
const MOST_OF_A_CAUSE: u32 = 20;

pub struct Terminal {
    page: Page,
    timelines: bool,
    hide_healthy: bool,
    explained: HashSet<u64>,
    /// Those of them that were shown at the end of a chain.
    roots: HashSet<u64>,
    times_explained: HashMap<&'static str, u32>,
    /// The open flows that have been shown as failed, with the cause that was given.
    shown_early: HashMap<FlowId, Option<&'static str>>,
    /// What was written last, if anything: whether it was a block of several lines.
    after_block: Option<bool>,
    /// How many flows were left out because another's finding tells of them.
    folded: u64,
}

impl Terminal {
    pub fn new(page: Page, timelines: bool, hide_healthy: bool) -> Self {
        Self {
            page,
            timelines,
            hide_healthy,
            explained: HashSet::default(),
            roots: HashSet::default(),
            times_explained: HashMap::default(),
            shown_early: HashMap::default(),
            after_block: None,
            folded: 0,
        }
    }

    /// Sets a block off with empty lines.
    fn separate(&mut self, out: &mut dyn Write, is_block: bool) -> io::Result<()> {
        match self.after_block.replace(is_block) {
            Some(was_block) if was_block || is_block => writeln!(out),
            _ => Ok(()),
        }
    }

    /// One outage is one report, however many clients, resolvers and retries it touches.
    fn is_folded(&self, report: &Report) -> bool {
        let is_repeat =
            report.findings.first().is_some_and(|it| self.roots.contains(&kind(report, it)));
        !self.timelines && (report.part_of.is_some() || is_repeat)
    }

    fn is_news(&mut self, report: &Report) -> bool {
        let Some(finding) = report.findings.first() else { return false };
        let times = self.times_explained.entry(finding.cause).or_default();
        let kind = kind(report, finding);
        let is_news = *times < MOST_OF_A_CAUSE
            && (!finding.chain.is_empty() && self.roots.insert(kind)) | self.explained.insert(kind);
        *times += u32::from(is_news);
        is_news
    }

    fn show(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()> {
        let is_news = self.is_news(report);
        self.separate(out, is_news || self.timelines)?;
        if is_news {
            return finding::write(out, self.page, report, self.timelines);
        }
        one_line::write(out, self.page, report, None)?;
        if self.timelines { timeline::write(out, self.page, report, true) } else { Ok(()) }
    }
}

/// The same for flows that have one root cause in one place.
fn kind(report: &Report, finding: &Finding) -> u64 {
    let place = match finding.chain.last() {
        Some(root) => (root.target, root.protocol, root.backend),
        None => (report.target, report.protocol, report.backend),
    };
    foldhash::quality::FixedState::default().hash_one((finding.cause, &finding.headline, place))
}

impl View for Terminal {
    fn begin(&mut self, out: &mut dyn Write, nodes: &[Start]) -> io::Result<()> {
        for statement in super::clock::statements(nodes) {
            self.page.wrap(out, "", 0, &statement)?;
            self.after_block = Some(true);
        }
        Ok(())
    }

    fn add_node(&mut self, _: &mut dyn Write, _: &Start) -> io::Result<()> {
        Ok(())
    }

    fn early(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()> {
        if self.is_folded(report) {
            return Ok(());
        }
        self.shown_early.insert(report.id, report.findings.first().map(|finding| finding.cause));
        self.show(out, report)
    }

    fn waiting(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()> {
        // One that has failed so far is shown as that.
        if self.hide_healthy || report.verdict.is_troubled() {
            return Ok(());
        }
        self.separate(out, false)?;
        one_line::write_waiting(out, self.page, report)
    }

    fn withdraw(&mut self, id: FlowId) {
        self.shown_early.remove(&id);
    }

    fn flow(&mut self, out: &mut dyn Write, report: &Report) -> io::Result<()> {
        let cause = report.findings.first().map(|finding| finding.cause);
        match (self.shown_early.remove(&report.id), report.verdict) {
            (Some(shown), Verdict::Failed) if shown == cause => Ok(()),
            (Some(shown), Verdict::Ok | Verdict::Degraded) if cause.is_none() || cause == shown => {
                self.separate(out, false)?;
                let remark =
                    if report.retries > 0 { "a retry got through" } else { "it worked after all" };
                one_line::write(out, self.page, report, Some(remark))
            }
            (None, Verdict::Ok | Verdict::Unknown) if self.hide_healthy => Ok(()),
            _ if self.is_folded(report) => {
                self.folded += 1;
                Ok(())
            }
            _ => self.show(out, report),
        }
    }

    fn end(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
        self.separate(out, true)?;
        totals::write(out, self.page, summary, self.folded)
    }
}
