//! The open incidents: what each has counted, and which are due to be written.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use engine::report::{Report, Verdict};
use events::incident::{Flows, Tally};
use events::{Protocol, Timestamp};
use foldhash::HashMap;

use super::allowance::Allowance;
use super::reel::{Reel, Take};

const MOST_EXAMPLES: usize = 3;
/// How long an incident waits for more examples, and for the flows that follow them.
const GATHERING: Duration = Duration::from_millis(800);
const RETRY: Duration = Duration::from_secs(10);
/// A failure that comes back after this long may have another root, so it is a new incident.
const QUIET: Duration = Duration::from_secs(3600);
const REMIND_EVERY: Duration = Duration::from_secs(600);
/// For each cause: so many at once, and then one in this long. A scan would otherwise push out every other incident.
const NEW_TARGETS: (u32, Duration) = (200, Duration::from_secs(60));
const MOST_TARGETS: usize = 2048;
const LONGEST_SERVICE_NAME: usize = 200;

type Target = Option<(Protocol, SocketAddr)>;

#[derive(Clone, Copy)]
pub struct Kind {
    pub cause: &'static str,
    pub target: Target,
    /// Another rule's drops are another failure. A flow whose rule was not found joins the first.
    pub rule: Option<u64>,
}

impl Kind {
    /// `None` for a flow with no finding.
    fn of(report: &Report) -> Option<Self> {
        let finding = report.findings.first()?;
        let target = Some((report.protocol, report.target));
        Some(Self { cause: finding.cause, target, rule: finding.rule_digest() })
    }

    /// For when it may have no incident of its own.
    fn shared(self) -> Self {
        Self { target: None, rule: None, ..self }
    }

    fn position_in(self, all: &[Incident]) -> Option<usize> {
        let exact = all.iter().position(|it| (it.cause, it.tally.rule) == (self.cause, self.rule));
        exact.or_else(|| all.iter().position(|it| it.cause == self.cause && self.rule.is_none()))
    }
}

#[derive(Clone)]
pub struct Example {
    pub report: Arc<Report>,
    /// Its own, and those of the flows that its finding tells of.
    pub takes: Vec<Arc<Take>>,
}

/// An incident that is to be written.
pub struct Case {
    pub kind: Kind,
    /// Never empty.
    pub examples: Vec<Example>,
    pub tally: Tally,
    pub times: [Timestamp; 2],
}

enum Stage {
    /// Until that time, once it has an example.
    Gathering(Timestamp),
    Writing,
    /// With the time of its tally's entry.
    Kept(Timestamp),
}

struct Incident {
    cause: &'static str,
    stage: Stage,
    examples: Vec<Example>,
    tally: Tally,
    times: [Timestamp; 2],
    /// When it was last counted.
    active_at: Timestamp,
    /// They count only if the failure goes on.
    healthy_since: Tally,
    has_new_counts: bool,
    announced_at: Option<Timestamp>,
}

#[derive(Default)]
pub struct Ledger {
    incidents: HashMap<Target, Vec<Incident>>,
    allowances: HashMap<&'static str, Allowance>,
}

impl Incident {
    fn new(Kind { cause, target, rule }: Kind, began: Timestamp, now: Timestamp) -> Self {
        Self {
            cause,
            stage: Stage::Gathering(now + GATHERING),
            examples: Vec::new(),
            tally: Tally { cause: cause.into(), target, rule, ..Tally::default() },
            times: [began; 2],
            active_at: now,
            healthy_since: Tally::default(),
            has_new_counts: false,
            announced_at: None,
        }
    }
}

impl Ledger {
    /// Goes on with an earlier run's, of which the latest of a kind comes last.
    pub fn resume(earlier: Vec<(Timestamp, Tally)>) -> Self {
        let (mut ledger, causes) = (Self::default(), engine::causes());
        for (time, tally) in earlier {
            let Some(cause) = causes.iter().find(|it| it.name == tally.cause) else { continue };
            let (kind, times) = (
                Kind { cause: cause.name, target: tally.target, rule: tally.rule },
                tally.times(time),
            );
            let all = ledger.incidents.entry(kind.target).or_default();
            all.retain(|it| (it.cause, it.tally.rule) != (kind.cause, kind.rule));
            let new = Incident::new(kind, times[0], times[1]);
            all.push(Incident {
                stage: Stage::Kept(time),
                tally,
                times,
                announced_at: Some(times[1]),
                ..new
            });
        }
        ledger
    }

    fn find(&mut self, kind: Kind) -> Option<&mut Incident> {
        let all = self.incidents.get_mut(&kind.target)?;
        kind.position_in(all).map(|position| &mut all[position])
    }

    /// `None` for a flow with no finding.
    fn incident_of(&mut self, report: &Report, now: Timestamp) -> Option<&mut Incident> {
        let mut kind = Kind::of(report)?;
        if self.find(kind).is_none() {
            let allowance = self
                .allowances
                .entry(kind.cause)
                .or_insert_with(|| Allowance::new(NEW_TARGETS.0, NEW_TARGETS.1));
            if self.incidents.len() >= MOST_TARGETS || !allowance.take(now) {
                kind = kind.shared();
            }
        }
        let all = self.incidents.entry(kind.target).or_default();
        Some(match kind.position_in(all) {
            Some(position) => &mut all[position],
            None => all.push_mut(Incident::new(kind, report.time, now)),
        })
    }

    /// Keeps the flow if its incident still wants examples.
    pub fn offer(&mut self, report: &Report, reel: &Reel) -> Option<()> {
        let incident = self.incident_of(report, reel.now)?;
        let is_wanted = matches!(incident.stage, Stage::Gathering(_))
            && incident.examples.len() < MOST_EXAMPLES
            && !report.timeline.is_empty();
        is_wanted.then_some(())?;
        let chain = report.findings.iter().flat_map(|it| &it.chain).map(|hop| hop.flow);
        let ids = [report.id].into_iter().chain(report.carrier).chain(chain);
        let takes: Vec<_> = ids.filter_map(|id| reel.take(id)).collect();
        incident.examples.retain(|it| it.report.id != report.id);
        incident.examples.extend(
            (!takes.is_empty()).then(|| Example { report: Arc::new(report.clone()), takes }),
        );
        Some(())
    }

    /// Returns whether it is time for a reminder that the flow's incident goes on.
    pub fn count(&mut self, report: &Report, now: Timestamp) -> bool {
        if report.verdict == Verdict::Ok {
            let all = self
                .incidents
                .get_mut(&Some((report.protocol, report.target)))
                .into_iter()
                .flatten();
            all.for_each(|it| it.healthy_since.via(report.backend).ok += 1);
        }
        let Some(it) = self.incident_of(report, now) else { return false };
        let failed = u64::from(report.verdict == Verdict::Failed);
        let has_target = it.tally.target.is_some();
        it.tally.via(report.backend.filter(|_| has_target)).add(Flows {
            ok: 0,
            degraded: 1 - failed,
            failed,
        });
        for (backend, healthy) in std::mem::take(&mut it.healthy_since).backends {
            it.tally.via(backend).add(healthy);
        }
        if it.tally.service.is_none() && has_target {
            it.tally.service =
                report.service.clone().filter(|name| name.len() <= LONGEST_SERVICE_NAME);
        }
        it.tally.note_client(|| report.client());
        it.times = [it.times[0].min(report.time), it.times[1].max(report.time)];
        (it.active_at, it.has_new_counts) = (now, true);
        it.announced_at
            .as_mut()
            .filter(|at| now - **at >= REMIND_EVERY)
            .map(|at| *at = now)
            .is_some()
    }

    pub fn tally_of(&mut self, report: &Report) -> Option<&Tally> {
        let own = Kind::of(report)?;
        let kind = if self.find(own).is_some() { own } else { own.shared() };
        self.find(kind).map(|it| &it.tally)
    }

    pub fn take_due(&mut self, now: Timestamp, is_last: bool) -> Vec<Case> {
        let is_due = |it: &&mut Incident| {
            matches!(it.stage, Stage::Gathering(until) if until <= now || is_last)
                && !it.examples.is_empty()
        };
        let case = |it: &mut Incident| {
            (it.stage, it.has_new_counts) = (Stage::Writing, false);
            let kind = Kind { cause: it.cause, target: it.tally.target, rule: it.tally.rule };
            Case { kind, examples: it.examples.clone(), tally: it.tally.clone(), times: it.times }
        };
        let mut due: Vec<_> =
            self.incidents.values_mut().flatten().filter(is_due).map(case).collect();
        due.sort_by_key(|case| case.times);
        due
    }

    /// The tallies that have changed since their files were written, each with its entry's time.
    pub fn take_counts(&mut self) -> Vec<(Timestamp, Tally)> {
        let count = |it: &mut Incident| {
            let Stage::Kept(time) = it.stage else { return None };
            it.tally.set_times(time, it.times);
            std::mem::take(&mut it.has_new_counts).then(|| (time, it.tally.clone()))
        };
        self.incidents.values_mut().flatten().filter_map(count).collect()
    }

    /// This and the next return whether the incident is yet to be announced.
    pub fn kept(&mut self, kind: Kind, file: String, time: Timestamp) -> bool {
        let Some(it) = self.find(kind) else { return false };
        (it.stage, it.tally.file, it.examples) = (Stage::Kept(time), file, Vec::new());
        it.announced_at.replace(time).is_none()
    }

    /// It will be tried again, with later examples if there are any.
    pub fn not_kept(&mut self, kind: Kind, now: Timestamp) -> bool {
        let Some(it) = self.find(kind) else { return false };
        it.stage = Stage::Gathering(now + RETRY);
        it.examples.clear();
        let is_new = it.announced_at.is_none();
        it.announced_at.get_or_insert(now);
        is_new
    }

    /// Its file has gone, so the next such failure is a new incident.
    pub fn forget(&mut self, file: &str) {
        self.retain(|it| it.tally.file != file);
    }

    pub fn close_quiet(&mut self, now: Timestamp) {
        self.retain(|it| now - it.active_at < QUIET);
    }

    fn retain(&mut self, stays: impl Fn(&Incident) -> bool) {
        self.incidents.retain(|_, all| {
            all.retain(&stays);
            !all.is_empty()
        });
    }
}
