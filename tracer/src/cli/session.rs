//! Takes a stream through the analysis to every output that was asked for.

use std::io::{self, BufWriter, Stdout, Write};

use anyhow::Result;

use super::args::Output;
use super::record::Recording;
use super::report::HtmlReport;
use super::{Outcome, say, unless_unread};
use engine::{self, Analysis, DEFAULT_TIMEOUT, Update};
use events::blind_spot::BlindSpot;
use events::select::Selection;
use events::{Entry, Record, Start};
use crate::view::terminal::Page;
use crate::view::{Counts, Inconclusive, Json, StatusLine, Summary, Terminal, View};

/// A share of flows without a verdict, or of events lost, that could hide an outage.
const NOTICEABLE_ONE_IN: u64 = 100;

pub struct Session {
    pub analysis: Analysis,
    /// Absent when a recording goes to standard output, and once its reader has gone.
    view: Option<Box<dyn View>>,
    out: BufWriter<Stdout>,
    is_unread: bool,
    owns_stdout: bool,
    recording: Option<Recording>,
    html: Option<HtmlReport>,
    hides_healthy: bool,
    /// Healthy flows' timelines are printed, whatever the page needs.
    shows_timelines: bool,
    status: Option<StatusLine>,
    summary: Summary,
    observations: u64,
    has_selector: bool,
    is_replay: bool,
    /// A COMMAND was run to make the traffic.
    expects_flows: bool,
    /// The nodes' own, for the message that nothing matched.
    blind_spots: Vec<BlindSpot>,
    /// How many more nodes that start in the stream were named at the beginning.
    announced: usize,
}

impl Session {
    /// `nodes` are those that are known before the stream is read.
    pub fn begin(
        output: &Output,
        selection: Selection,
        recording: Option<Recording>,
        nodes: &[Start],
    ) -> Result<Self> {
        let view: Box<dyn View> = match output.json {
            true => Box::new(Json { hide_healthy: output.failed }),
            false => Box::new(Terminal::new(Page::of_stdout(), output.timelines, output.failed)),
        };
        let timeout = output.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let shows_timelines = (output.json || output.timelines) && !output.failed;
        let timelines = shows_timelines || (output.html.is_some() && !output.failed);
        let is_piping_recording = recording.as_ref().is_some_and(Recording::takes_stdout);
        let mut session = Self {
            has_selector: !selection.is_default(),
            analysis: Analysis::new(analysis::Options { selection, timeout, timelines }),
            view: (!is_piping_recording).then_some(view),
            out: BufWriter::with_capacity(1 << 16, io::stdout()),
            is_unread: false,
            owns_stdout: output.json || is_piping_recording,
            is_replay: false,
            expects_flows: false,
            blind_spots: Vec::new(),
            recording,
            html: output.html.as_deref().map(HtmlReport::create).transpose()?,
            hides_healthy: output.failed,
            shows_timelines,
            status: None,
            summary: Summary::default(),
            observations: 0,
            announced: nodes.len(),
        };
        session.show(|view, out| view.begin(out, nodes))?;
        Ok(session)
    }

    /// A run with no flow has then not done its job.
    pub fn expect_flows(&mut self) {
        self.expects_flows = true;
    }

    pub fn show_status(&mut self) {
        self.status = StatusLine::new();
    }

    /// Says that the stream is a replay, and how to tell how far it has got.
    pub fn show_progress(&mut self, progress: impl Fn() -> String + Send + 'static) {
        self.is_replay = true;
        self.status = StatusLine::new().map(|status| status.with_progress(progress));
    }

    /// Standard output is for a program to read, so nothing else may be written to it.
    pub fn owns_stdout(&self) -> bool {
        self.owns_stdout
    }

    /// Nobody reads the results any more.
    pub fn is_unread(&self) -> bool {
        self.is_unread
    }

    pub fn warn(&mut self, warning: &str) {
        self.note(&format!("warning: {warning}"));
        self.html.iter_mut().for_each(|html| html.digest.warn(warning));
    }

    /// Writes a line to standard error.
    pub fn note(&mut self, line: &str) {
        self.status.iter_mut().for_each(StatusLine::wipe);
        say(line);
    }

    /// Puts a command's own results among the flows.
    pub fn insert(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.show(|_, out| write(out))
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        match &entry.record {
            Record::Observation(_) => self.observations += 1,
            Record::Loss(loss) => {
                self.summary.lost_events = self.summary.lost_events.saturating_add(loss.events);
                self.summary.missed_probes =
                    self.summary.missed_probes.saturating_add(loss.missed_probes);
            }
            Record::Start(start) => {
                self.blind_spots.extend(start.coverage.blind_spots.iter().cloned());
                match self.announced.checked_sub(1) {
                    Some(left) => self.announced = left,
                    None => self.show(|view, out| view.add_node(out, start))?,
                }
            }
            _ => {}
        }
        self.html.iter_mut().for_each(|html| html.digest.note(&entry));
        let placement = self.analysis.push(&entry);
        if let Some(recording) = &mut self.recording {
            recording.push(entry, placement)?;
        }
        while let Some(update) = self.analysis.next_update() {
            self.take(&update)?;
        }
        Ok(())
    }

    fn take(&mut self, update: &Update) -> Result<()> {
        if let Some(recording) = &mut self.recording {
            recording.take(update)?;
        }
        match update {
            Update::Early(report) => self.show(|view, out| view.early(out, report)),
            Update::Final(report) => {
                self.summary.add(report);
                if let Some(HtmlReport { digest, .. }) = &mut self.html
                    && (report.verdict.is_troubled() || !self.hides_healthy)
                {
                    digest.add(report);
                    if !digest.wants_healthy_timelines() && !self.shows_timelines {
                        self.analysis.stop_healthy_timelines();
                    }
                }
                self.show(|view, out| view.flow(out, report))
            }
            Update::Waiting(report) => self.show(|view, out| view.waiting(out, report)),
            Update::Shelved { .. } | Update::Witness(_) => Ok(()),
            Update::Unselected(id) => {
                self.view.iter_mut().for_each(|view| view.withdraw(*id));
                Ok(())
            }
        }
    }

    /// For a live stream: shows what has been concluded so far.
    pub fn flush(&mut self) -> Result<()> {
        if !self.out.buffer().is_empty() {
            self.status.iter_mut().for_each(StatusLine::make_way);
            self.show(|_, out| out.flush())?;
        }
        if let Some(status) = &mut self.status {
            status.draw(self.observations, &self.summary.counts);
        }
        Ok(())
    }

    /// What was concluded before an error in `streamed` is still written, and that error is returned.
    pub fn finish(self, streamed: Result<()>) -> Result<Outcome> {
        let outcome = self.write_ending();
        streamed.and(outcome)
    }

    fn write_ending(mut self) -> Result<Outcome> {
        self.status = None;
        let mut summary = std::mem::take(&mut self.summary);
        summary.unjudged = self.analysis.tally().unjudged;
        summary.inconclusive = self.why_inconclusive(&summary);
        self.show(|view, out| view.end(out, &summary).and_then(|()| out.flush()))?;
        if summary.counts.flows == 0 && !self.is_unread {
            say(self.why_no_flows());
            if let Some(blind) = BlindSpot::in_words(&self.blind_spots) {
                say(format_args!("The trace was {blind}."));
            }
        }
        let recorded = self.recording.map_or(Ok(()), Recording::finish);
        self.html.map_or(Ok(()), |html| html.finish(&summary)).and(recorded)?;
        Ok(match summary.inconclusive {
            Some(why) => Outcome::Inconclusive(why),
            None if summary.counts.failed > 0 => Outcome::SomeFlowFailed,
            None => Outcome::NoFailure,
        })
    }

    /// Why a run in which nothing failed cannot say that nothing was wrong.
    fn why_inconclusive(&self, summary: &Summary) -> Option<Inconclusive> {
        let is_noticeable = |part: u64, whole: u64| part > 0 && part >= whole / NOTICEABLE_ONE_IN;
        let (tally, lost) = (self.analysis.tally(), summary.lost_events);
        let is_overloaded = is_noticeable(tally.unjudged, tally.concluded)
            || is_noticeable(lost, lost.saturating_add(self.observations));
        match summary.counts {
            Counts { failed: 1.., .. } => None,
            _ if is_overloaded => Some(Inconclusive::Overload),
            Counts { flows: 0, .. } if self.expects_flows => Some(Inconclusive::NoFlows),
            _ => None,
        }
    }

    fn show(
        &mut self,
        write: impl FnOnce(&mut dyn View, &mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let Some(view) = &mut self.view else { return Ok(()) };
        let written = write(view.as_mut(), &mut self.out);
        if written.is_err() {
            (self.view, self.is_unread) = (None, true);
        }
        unless_unread(written)
    }

    fn why_no_flows(&self) -> &'static str {
        match (self.observations, self.has_selector) {
            (0, _) if self.is_replay => "The input holds no TCP, UDP or ping packet.",
            (_, true) if self.is_replay => {
                "Nothing matched the selectors, of which different ones must all hold. With none \
                 given, those of the recording apply."
            }
            (_, true) => {
                "Nothing matched. Repeat the failure while tracing on the client's node, and check \
                 the selectors: different ones must all hold. `svctrace doctor` says what this node hides."
            }
            (0, false) => {
                "No packet was seen. Repeat the failure while tracing on the client's node, and \
                 check that --netns, if given, includes the node's own namespace."
            }
            (_, false) => {
                "There were packets, but no DNS, no Service traffic and no failure. Add --host, \
                 --port or --proto to see other healthy flows."
            }
        }
    }
}
