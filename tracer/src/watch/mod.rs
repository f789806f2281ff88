//! The flight recorder: counts every flow, and keeps a few of each kind of failure.
//!
//! The stream's thread only counts and remembers. Whatever can block (the disk, a scraper, a
//! command, the API) has a thread of its own behind a bounded queue.

mod allowance;
mod cut;
mod folder;
mod keeper;
mod ledger;
mod metrics;
mod notice;
mod outlet;
mod pod_events;
mod reel;
mod serve;

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use engine::report::Report;
use engine::{Placement, Update};
use events::stream::Coverage;
use events::{Entry, Record, Timestamp};

pub use self::folder::{Folder, incident_files};
use self::keeper::{Keeper, News, Order};
use self::ledger::Ledger;
pub use self::metrics::Metrics;
use self::notice::Notice;
pub use self::notice::{Hook, printer};
use self::outlet::Outlet;
pub use self::pod_events::PodEvents;
use self::reel::Reel;
pub use self::serve::serve;
use crate::cli::{Sink, say};
use crate::view::Summary;

/// Incidents are cut, and their counts written, this often.
const ROUND: Duration = Duration::from_millis(500);
const COMPLAIN_EVERY: Duration = Duration::from_secs(600);
/// At the end, for what is still to be told.
const LAST_WORDS: Duration = Duration::from_secs(3);

pub struct Watcher {
    reel: Reel,
    ledger: Ledger,
    keeper: Keeper,
    folder: PathBuf,
    metrics: Metrics,
    printer: Outlet<Notice>,
    hook: Option<Outlet<Notice>>,
    events: Option<PodEvents>,
    last_round: Timestamp,
    complained_at: Option<Instant>,
}

impl Watcher {
    pub fn start(
        folder: Folder,
        metrics: Metrics,
        printer: Outlet<Notice>,
        hook: Option<Hook>,
        events: Option<PodEvents>,
    ) -> Result<Self> {
        Ok(Self {
            reel: Reel::new(RandomState::new().hash_one(std::process::id())),
            ledger: Ledger::resume(folder.tallies()),
            folder: folder.path().into(),
            keeper: Keeper::start(folder)?,
            metrics,
            printer,
            hook: hook.map(Hook::start).transpose()?,
            events,
            last_round: Timestamp::default(),
            complained_at: None,
        })
    }

    fn round(&mut self, is_last: bool) {
        let now = self.reel.now;
        self.hear_keeper();
        if self.keeper.has_room() || is_last {
            let cases = self.ledger.take_due(now, is_last);
            let counts = self.ledger.take_counts();
            let reel = (!cases.is_empty()).then(|| self.reel.clone());
            if reel.is_some() || !counts.is_empty() {
                self.keeper.order(Order { reel, cases, counts });
            }
        }
        self.ledger.close_quiet(now);
        self.reel.forget_old();
        self.metrics.forget_old(now);
        self.events.iter_mut().for_each(|events| events.forget_old(now));
    }

    fn hear_keeper(&mut self) {
        while let Some(news) = self.keeper.next_news() {
            match news {
                News::Kept { kind, file, time, example } => {
                    self.metrics.incidents.inc();
                    if self.ledger.kept(kind, file, time) {
                        self.announce(example, true);
                    }
                }
                News::NotKept { kind, error, example } => {
                    self.metrics.incident_errors.inc();
                    if self.complained_at.is_none_or(|at| at.elapsed() > COMPLAIN_EVERY) {
                        self.complained_at = Some(Instant::now());
                        let folder = self.folder.display();
                        say(format_args!(
                            "warning: cannot write an incident to {folder}: {error}. Failures are still counted."
                        ));
                    }
                    if self.ledger.not_kept(kind, self.reel.now) {
                        self.announce(example, true);
                    }
                }
                News::Gone(file) => self.ledger.forget(&file),
            }
        }
    }

    /// One that is not new is a reminder, for the command alone.
    fn announce(&mut self, report: Arc<Report>, is_new: bool) {
        let Some(tally) = self.ledger.tally_of(&report) else { return };
        let file = Some(&tally.file).filter(|it| !it.is_empty()).map(|it| self.folder.join(it));
        let flows = tally.total().troubled().max(1);
        let notice = Notice { node: self.reel.node().into(), file, flows, report };
        let outlets = is_new.then_some(&self.printer).into_iter().chain(&self.hook);
        let unsent = outlets.filter(|outlet| !outlet.offer(notice.clone())).count();
        self.metrics.unsent_notices.inc_by(unsent as u64);
    }

    fn conclude(&mut self, report: &Report) {
        let now = self.reel.now;
        self.metrics.count(report, now);
        self.ledger.offer(report, &self.reel);
        if self.ledger.count(report, now) {
            self.announce(Arc::new(report.clone()), false);
        }
        self.tell_pod(report, true);
    }

    fn tell_pod(&mut self, report: &Report, is_final: bool) {
        if let Some(events) = &mut self.events
            && !events.note(report, is_final, self.reel.node(), self.reel.now)
        {
            self.metrics.unsent_notices.inc();
        }
    }
}

impl Sink for Watcher {
    fn entry(&mut self, entry: &Entry, placement: Option<Placement>) -> Result<()> {
        self.reel.push(entry, placement);
        match &entry.record {
            Record::Start(start) => self.coverage(&start.coverage),
            Record::Loss(loss) => self.metrics.lose(loss),
            Record::Tick if entry.time - self.last_round >= ROUND => {
                self.last_round = entry.time;
                self.round(false);
            }
            _ => {}
        }
        Ok(())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        match update {
            Update::Final(report) => self.conclude(report),
            // Their clients may take minutes to give up or to finish.
            Update::Waiting(report) | Update::Diagnosed(report) => {
                self.ledger.offer(report, &self.reel);
                self.tell_pod(report, false);
            }
            _ => {}
        }
        self.reel.update(update);
        Ok(())
    }

    fn coverage(&mut self, coverage: &Coverage) {
        self.metrics.cover(coverage);
    }

    fn finish(mut self: Box<Self>, _: &Summary) -> Result<()> {
        // The second has the counts of the incidents that the first has written.
        for _ in 0..2 {
            self.round(true);
            self.keeper.await_orders();
        }
        self.hear_keeper();
        let deadline = Instant::now() + LAST_WORDS;
        self.events.into_iter().for_each(|events| events.close(deadline));
        self.hook.into_iter().chain([self.printer]).for_each(|outlet| outlet.close(deadline));
        Ok(())
    }
}

#[cfg(test)]
mod tests;
