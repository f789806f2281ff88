//! The recorder's part in a session.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::{STDOUT, tell_of_move};
use crate::cli::args::Output;
use crate::cli::sink::Sink;
use crate::view::Summary;
use engine::report::Report;
use engine::{Placement, Role, Update};
use events::recording::{Keep, Membership, Recorder, RecorderOptions, is_same_output};
use events::select::Selection;
use events::{Entry, Record};

pub struct Recording {
    recorder: Recorder,
    path: PathBuf,
    takes_stdout: bool,
    selection: Selection,
    timeout: Duration,
    slow: Option<Duration>,
    is_subset: bool,
    run: u64,
}

impl Recording {
    pub(super) fn create(
        path: &Path,
        options: RecorderOptions,
        selection: &Selection,
        output: &Output,
    ) -> Result<Self> {
        let takes_stdout = is_same_output(path, STDOUT.as_ref());
        let is_subset =
            options.keep == Keep::FailedFlows || !options.devices.is_empty() || output.narrows();
        let recorder = Recorder::create(path, options).with_context(|| cannot_write(path))?;
        recorder.moved().iter().for_each(tell_of_move);
        Ok(Self {
            takes_stdout,
            is_subset,
            recorder,
            path: path.to_owned(),
            selection: selection.clone(),
            timeout: output.judging.timeout.unwrap_or(engine::DEFAULT_TIMEOUT),
            slow: output.judging.slow,
            run: RandomState::new().hash_one(std::process::id()),
        })
    }

    pub fn takes_stdout(&self) -> bool {
        self.takes_stdout
    }
}

impl Sink for Recording {
    fn entry(&mut self, entry: &Entry, placement: Option<Placement>) -> Result<()> {
        let mut entry = entry.clone();
        // So that reading the file with no options shows what this run shows.
        if let Record::Start(start) = &mut entry.record {
            let is_narrowed = !self.selection.is_default() && self.selection != start.selection;
            if self.is_subset || is_narrowed {
                start.subset = Some(self.run.wrapping_add(start.subset.unwrap_or(0)));
            }
            if is_narrowed {
                start.reselect(self.selection.clone());
            } else if start.selection.is_default() {
                start.selection = self.selection.clone();
            }
            (start.timeout, start.slow) = (Some(self.timeout), self.slow);
        }
        let membership = placement.map(|it| Membership {
            flow: it.flow.0,
            label: it.label.0,
            is_reply: it.role == Role::Reply,
            selected: it.selected,
            has_failed: it.is_decided.then_some(it.is_troubled),
        });
        self.recorder.push(entry, membership).with_context(|| cannot_write(&self.path))
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        if let Update::Early(report) | Update::Final(report) = update
            && let Some(text) = finding_comment(report)
        {
            let noted = self.recorder.annotate(report.id.0, &text, report.culprit.clone());
            noted.with_context(|| cannot_write(&self.path))?;
        }
        match update {
            Update::Early(_) | Update::Waiting(_) | Update::Diagnosed(_) => Ok(()),
            // Its packets cannot be held until its verdict, and it will most likely fail.
            Update::Shelved { flow, is_wanted } => {
                self.recorder.close(flow.0, *is_wanted, *is_wanted)
            }
            // Written in its turn, so that a replay diagnoses the same flow, and finds its facts.
            Update::Witness(id) => {
                self.recorder.keep(id.0);
                Ok(())
            }
            Update::Linked(id) => {
                self.recorder.keep_for_another(id.0, false);
                Ok(())
            }
            Update::Final(report) => {
                let is_troubled = report.verdict.is_troubled();
                report.carrier.inspect(|it| self.recorder.keep_for_another(it.0, is_troubled));
                self.recorder.close(report.id.0, true, is_troubled)
            }
            Update::Unselected(id) => self.recorder.close(id.0, false, false),
        }
        .with_context(|| cannot_write(&self.path))
    }

    fn finish(self: Box<Self>, _: &Summary) -> Result<()> {
        self.recorder.finish().with_context(|| cannot_write(&self.path))
    }
}

pub(super) fn cannot_write(path: &Path) -> String {
    format!("cannot write the recording {}", path.display())
}

/// What Wireshark shows on the packets of a flow with a finding.
pub fn finding_comment(report: &Report) -> Option<String> {
    let finding = report.findings.first()?;
    let (verdict, certainty) =
        (report.verdict.name().to_ascii_uppercase(), finding.certainty.name());
    Some([&verdict, " ", finding.cause, ", ", certainty, ": ", &finding.summary].concat())
}
