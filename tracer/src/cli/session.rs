//! Takes a stream through the analysis to every output that was asked for.

use std::io::{self, Write};

use anyhow::Result;
use engine::{Analysis, DEFAULT_TIMEOUT, Options, Update};
use events::blind_spot::BlindSpot;
use events::select::Selection;
use events::{Entry, Record, Start};

use super::args::Output;
use super::printer::Printer;
use super::record::Recording;
use super::report::HtmlReport;
use super::sink::Sink;
use super::{Outcome, say};
use crate::view::{Counts, Inconclusive, StatusLine, Summary};

/// A share of flows without a verdict, or of events lost, that could hide an outage.
const NOTICEABLE_ONE_IN: u64 = 100;

pub struct Session {
    pub analysis: Analysis,
    /// Absent when a recording goes to standard output.
    printer: Option<Box<Printer>>,
    files: Vec<Box<dyn Sink>>,
    owns_stdout: bool,
    status: Option<StatusLine>,
    summary: Summary,
    observations: u64,
    has_selector: bool,
    is_replay: bool,
    /// A COMMAND was run to make the traffic.
    expects_flows: bool,
    /// The nodes' own, for the message that nothing matched.
    blind_spots: Vec<BlindSpot>,
}

impl Session {
    /// `nodes` are those that are known before the stream is read.
    pub fn begin(
        output: &Output,
        selection: Selection,
        recording: Option<Recording>,
        nodes: &[Start],
    ) -> Result<Self> {
        let timeout = output.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let is_piping_recording = recording.as_ref().is_some_and(Recording::takes_stdout);
        let mut files = Vec::from_iter(recording.map(|it| Box::new(it) as Box<dyn Sink>));
        if let Some(path) = &output.html {
            files.push(Box::new(HtmlReport::create(path, output.failed)?));
        }
        let printer = (!is_piping_recording).then(|| Printer::begin(output, nodes)).transpose()?;
        let mut session = Self {
            has_selector: !selection.is_default(),
            analysis: Analysis::new(Options {
                selection,
                timeout,
                slow: output.slow,
                ..Options::default()
            }),
            printer: printer.map(Box::new),
            files,
            owns_stdout: output.json || is_piping_recording,
            is_replay: false,
            expects_flows: false,
            blind_spots: Vec::new(),
            status: None,
            summary: Summary::default(),
            observations: 0,
        };
        session.spare_timelines();
        Ok(session)
    }

    fn sinks(&mut self) -> impl Iterator<Item = &mut (dyn Sink + 'static)> {
        let printer = self.printer.as_deref_mut().map(|it| it as &mut dyn Sink);
        self.files.iter_mut().map(Box::as_mut).chain(printer)
    }

    fn spare_timelines(&mut self) {
        if !self.sinks().any(|sink| sink.wants_healthy_timelines()) {
            self.analysis.stop_healthy_timelines();
        }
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
        self.printer.as_ref().is_some_and(|printer| printer.is_unread)
    }

    pub fn warn(&mut self, warning: &str) {
        self.note(&format!("warning: {warning}"));
        self.sinks().for_each(|sink| sink.warn(warning));
    }

    /// Writes a line to standard error.
    pub fn note(&mut self, line: &str) {
        self.status.iter_mut().for_each(StatusLine::wipe);
        say(line);
    }

    /// Puts a command's own results among the flows.
    pub fn insert(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.printer.as_mut().map_or(Ok(()), |printer| printer.show(|_, out| write(out)))
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        match &entry.record {
            Record::Observation(_) | Record::Call(_) => self.observations += 1,
            Record::Loss(loss) => {
                self.summary.lost_events = self.summary.lost_events.saturating_add(loss.events);
                self.summary.missed_probes =
                    self.summary.missed_probes.saturating_add(loss.missed_probes);
            }
            Record::Start(start) => self.blind_spots.extend(start.coverage.blind_spots.clone()),
            _ => {}
        }
        let placement = self.analysis.push(&entry);
        self.sinks().try_for_each(|sink| sink.entry(&entry, placement))?;
        while let Some(update) = self.analysis.next_update() {
            self.sinks().try_for_each(|sink| sink.update(&update))?;
            if let Update::Final(report) = &update {
                self.summary.add(report);
                self.spare_timelines();
            }
        }
        Ok(())
    }

    /// For a live stream: shows what has been concluded so far.
    pub fn flush(&mut self) -> Result<()> {
        if self.printer.as_ref().is_some_and(|printer| printer.has_unflushed()) {
            self.status.iter_mut().for_each(StatusLine::make_way);
            self.insert(|out| out.flush())?;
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
        summary.close();
        summary.unjudged = self.analysis.tally().unjudged;
        summary.inconclusive = self.why_inconclusive(&summary);
        let is_unread = self.is_unread();
        let printed = self.printer.take().map_or(Ok(()), |printer| printer.finish(&summary));
        if summary.counts.flows == 0 && !is_unread {
            say(self.why_no_flows());
            if let Some(blind) = BlindSpot::in_words(&self.blind_spots) {
                say(format_args!("The trace was {blind}."));
            }
        }
        // Each is finished, whatever became of the others.
        self.files.into_iter().map(|file| file.finish(&summary)).fold(printed, Result::and)?;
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
