//! The recent past, in memory: the open flows' packets, some flows that have ended, and the facts.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use engine::report::{Label, Verdict};
use engine::{FlowId, Placement, Role, Update};
use events::{Answer, Entry, Event, Fact, Protocol, Query, Record, Start, Timestamp};
use foldhash::HashMap;

/// A long flow keeps its opening and its latest packets.
const OPENING: usize = 64;
const MOST_OF_A_FLOW: usize = 320;
/// Of all open flows, about what the analysis itself holds.
const MOST_HELD: usize = 48_000;
const MOST_ENDED: usize = 128;
const MOST_PATHS: usize = 256;
const MOST_LOOSE: usize = 256;
const MOST_QUERIES: usize = 8192;
const MOST_VERSIONS: usize = 64;
/// An answer that has not changed is remembered no more often than this.
const VERSION_EVERY: Duration = Duration::from_millis(250);
/// For a query's earlier answers, and for its latest.
const FACT_LIFETIMES: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(900)];

/// One flow's entries.
#[derive(Clone)]
pub struct Take {
    pub id: FlowId,
    pub label: Label,
    /// With whether each is of a reply.
    pub entries: Vec<(Entry, bool)>,
    /// It is, or may be, part of a finding.
    pub is_protected: bool,
    pub is_selected: bool,
}

impl Take {
    pub fn began(&self) -> Timestamp {
        self.entries[0].0.time
    }

    /// Its client and its target.
    pub fn ends(&self) -> Option<(IpAddr, Protocol, SocketAddr)> {
        let (entry, is_reply) = &self.entries[0];
        let (protocol, tuple) = match &entry.record {
            Record::Call(call) => (call.protocol, call.tuple),
            Record::Observation(seen) => seen.packet().map(|it| (it.protocol, it.tuple))?,
            _ => return None,
        };
        let tuple = if *is_reply { tuple.reversed() } else { tuple };
        Some((tuple.src.ip(), protocol, tuple.dst))
    }
}

pub type Versions = VecDeque<(Timestamp, Arc<Fact>)>;

#[derive(Clone, Default)]
pub struct Reel {
    pub start: Start,
    pub began: Timestamp,
    pub now: Timestamp,
    pub open: HashMap<FlowId, Take>,
    held: usize,
    pub troubled: VecDeque<Arc<Take>>,
    healthy: VecDeque<Arc<Take>>,
    /// The latest healthy flow of each client and target.
    paths: HashMap<(IpAddr, Protocol, SocketAddr), Arc<Take>>,
    /// Losses, and drops of packets that belong to no flow.
    pub loose: VecDeque<Entry>,
    pub facts: HashMap<Query, Versions>,
    facts_pruned_at: Timestamp,
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    queue.drain(..(queue.len() + 1).saturating_sub(most));
    queue.push_back(item);
}

/// Leaves the newer half.
fn halve<K, V>(map: &mut HashMap<K, V>, time: impl Fn(&V) -> Option<Timestamp>) {
    let mut times: Vec<_> = map.values().filter_map(&time).collect();
    times.sort_unstable();
    let middle = times.get(times.len() / 2).copied();
    map.retain(|_, it| time(it).is_none_or(|time| Some(time) > middle));
}

/// Any flow may need it, and it is read only when the trace begins or something fails.
pub fn describes_node(fact: &Fact) -> bool {
    match &fact.answer {
        Answer::Namespace(found) => found.is_host || found.is_node(),
        other => matches!(other, Answer::Offload(_)),
    }
}

impl Reel {
    /// `run` marks the incidents as a subset, so that a merge takes no absence for evidence.
    pub fn new(run: u64) -> Self {
        Self { start: Start { subset: Some(run), ..Start::default() }, ..Self::default() }
    }

    pub fn node(&self) -> &str {
        &self.start.node
    }

    pub fn push(&mut self, entry: &Entry, placement: Option<Placement>) {
        match (&entry.record, placement) {
            (_, Some(placement)) if placement.is_decided => {}
            (_, Some(placement)) => self.add_to_flow(entry, placement),
            (Record::Start(start), _) => {
                self.start = Start { subset: self.start.subset, ..(**start).clone() };
                (self.began, self.now) = (entry.time, entry.time);
            }
            (Record::Tick | Record::End, _) => self.now = self.now.max(entry.time),
            (Record::Fact(fact), _) => self.add_fact(entry.time, fact),
            (Record::Loss(_), _) => push_bounded(&mut self.loose, entry.clone(), MOST_LOOSE),
            _ => {}
        }
        if let Record::Observation(seen) = &entry.record
            && matches!(seen.event, Event::Drop(_))
            && seen.packet().is_some_and(|it| it.seal.is_some())
        {
            push_bounded(&mut self.loose, entry.clone(), MOST_LOOSE);
        }
    }

    fn add_to_flow(
        &mut self,
        entry: &Entry,
        Placement { flow: id, label, role, selected, .. }: Placement,
    ) {
        let new = || Take {
            id,
            label,
            entries: Vec::with_capacity(16),
            is_protected: false,
            is_selected: false,
        };
        let take = self.open.entry(id).or_insert_with(new);
        if take.entries.len() >= MOST_OF_A_FLOW {
            self.held -= take.entries.drain(OPENING..2 * OPENING).count();
        }
        take.entries.push((entry.clone(), role == Role::Reply));
        take.is_selected = selected;
        self.held += 1;
        if self.held > MOST_HELD {
            let spares_some =
                self.open.values().filter(|it| it.is_protected).count() < self.open.len() / 2;
            halve(&mut self.open, |it| {
                it.entries.last().filter(|_| !(spares_some && it.is_protected)).map(|it| it.0.time)
            });
            self.held = self.open.values().map(|it| it.entries.len()).sum();
        }
    }

    fn add_fact(&mut self, time: Timestamp, fact: &Fact) {
        if self.facts.len() >= MOST_QUERIES {
            halve(&mut self.facts, |all| {
                all.back().filter(|(_, it)| !describes_node(it)).map(|it| it.0)
            });
        }
        let versions = self.facts.entry(fact.query.clone()).or_default();
        let same =
            versions.back().filter(|(_, latest)| **latest == *fact).map(|(_, it)| it.clone());
        if same.is_some()
            && versions
                .iter()
                .nth_back(1)
                .is_some_and(|it| time - it.0 < VERSION_EVERY && *it.1 == *fact)
        {
            versions.pop_back();
        }
        push_bounded(
            versions,
            (time, same.unwrap_or_else(|| Arc::new(fact.clone()))),
            MOST_VERSIONS,
        );
    }

    pub fn update(&mut self, update: &Update) {
        let mut protect =
            |id: FlowId| _ = self.open.entry(id).and_modify(|take| take.is_protected = true);
        match update {
            Update::Early(report) | Update::Diagnosed(report) => protect(report.id),
            Update::Witness(id) | Update::Linked(id) => protect(*id),
            Update::Waiting(_) => {}
            Update::Shelved { flow, .. } => drop(self.remove(*flow)),
            Update::Final(report) => self.close(report.id, Some(report.verdict)),
            Update::Unselected(id) => self.close(*id, None),
        }
    }

    fn remove(&mut self, id: FlowId) -> Option<Take> {
        self.open.remove(&id).inspect(|take| self.held -= take.entries.len())
    }

    /// A flow that was not reported has no verdict.
    fn close(&mut self, id: FlowId, verdict: Option<Verdict>) {
        let Some(take) = self.remove(id).map(Arc::new) else { return };
        if take.is_protected || verdict.is_some_and(Verdict::is_troubled) {
            push_bounded(&mut self.troubled, take, MOST_ENDED);
        } else if verdict.is_some() || self.start.selection.is_default() {
            if self.paths.len() >= MOST_PATHS {
                halve(&mut self.paths, |it| Some(it.began()));
            }
            self.paths.extend(take.ends().map(|ends| (ends, take.clone())));
            push_bounded(&mut self.healthy, take, MOST_ENDED);
        }
    }

    pub fn take(&self, id: FlowId) -> Option<Arc<Take>> {
        let ended = || self.troubled.iter().chain(self.healthy()).find(|it| it.id == id).cloned();
        self.open.get(&id).cloned().map(Arc::new).or_else(ended)
    }

    /// Some come twice.
    pub fn healthy(&self) -> impl Iterator<Item = &Arc<Take>> {
        self.healthy.iter().chain(self.paths.values())
    }

    pub fn forget_old(&mut self) {
        let (now, [earlier, latest]) = (self.now, FACT_LIFETIMES);
        if now - self.facts_pruned_at < earlier / 4 {
            return;
        }
        self.facts_pruned_at = now;
        self.facts.retain(|_, versions| {
            while versions.len() > 1 && now - versions[1].0 > earlier {
                versions.pop_front();
            }
            versions.back().is_some_and(|(time, fact)| now - *time < latest || describes_node(fact))
        });
    }
}
