//! Applies the options that go by a flow's report: `--cause`, `--since`, `--until`, `-c` and `--until-failure`.

use engine::report::{Report, Verdict};
use engine::{FlowId, Update};
use events::Timestamp;
use events::incident::{Share, Tally};
use foldhash::HashSet;

use super::args::Output;

pub struct Gate {
    options: Output,
    /// How many more flows may be shown.
    left: Option<u64>,
    /// They have been shown as failed so far, so their final reports are shown too.
    shown: HashSet<FlowId>,
    /// Those of them that are worth waiting for.
    awaited: HashSet<FlowId>,
    has_failed: bool,
}

impl Gate {
    /// `None` if it would let everything pass.
    pub fn new(options: &Output) -> Option<Self> {
        (options.narrows() || options.count.is_some() || options.until_failure).then(|| {
            let (shown, awaited) = Default::default();
            Self {
                options: options.clone(),
                left: options.count,
                shown,
                awaited,
                has_failed: false,
            }
        })
    }

    /// All that was asked for has been shown.
    pub fn is_closed(&self) -> bool {
        self.left == Some(0) && self.awaited.is_empty()
            || self.options.until_failure && self.has_failed
    }

    pub fn narrows(&self) -> bool {
        self.options.narrows()
    }

    /// `time` is its entry's.
    pub fn share_of(&self, time: Timestamp, tally: &Tally) -> Share {
        let share =
            self.options.span.as_ref().map_or(Share::All, |span| tally.share_in(time, span));
        match self.options.count {
            _ if !self.has_cause(&tally.cause) => Share::None,
            Some(_) => share.min(Share::Unknown),
            None => share,
        }
    }

    fn has_cause(&self, cause: &str) -> bool {
        self.options.cause.is_empty() || self.options.cause.contains(&cause)
    }

    fn wants(&self, report: &Report) -> bool {
        self.left != Some(0)
            && self.has_cause(report.findings.first().map_or("", |finding| finding.cause))
            && self.options.span.as_ref().is_none_or(|span| span.contains(&report.time))
    }

    pub fn pass(&mut self, update: Update) -> Option<Update> {
        let report = match &update {
            Update::Early(report) | Update::Waiting(report) | Update::Final(report) => report,
            Update::Unselected(id) => {
                self.shown.remove(id);
                self.awaited.remove(id);
                return Some(update);
            }
            _ => return Some(update),
        };
        let (id, is_early) = (report.id, matches!(update, Update::Early(_)));
        let is_final = matches!(update, Update::Final(_));
        if !self.shown.contains(&id) {
            if !self.wants(report) {
                return is_final.then_some(Update::Unselected(id));
            }
            if report.verdict.is_troubled() || is_final && !self.options.failed {
                self.left = self.left.map(|left| left - 1);
                self.shown.insert(id);
                self.awaited.insert(id);
            }
        }
        // One that is past its timeout may take minutes more to give up.
        if !is_early {
            self.awaited.remove(&id);
            self.has_failed |= report.verdict == Verdict::Failed;
        }
        if is_final {
            self.shown.remove(&id);
        }
        Some(update)
    }
}
