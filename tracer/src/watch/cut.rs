//! Chooses what an incident holds, by replaying it: the facts that its flows ask for, and as many
//! of the flows around them as it takes to give the same finding.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::report::Report;
use engine::{Analysis, DEFAULT_TIMEOUT, Options, Update};
use events::recording::Membership;
use events::recording::incident::Kept;
use events::text::printable;
use events::{Entry, Fact, NodeId, Query, Record, Timestamp};

use super::ledger::Example;
use super::reel::{Reel, Take, describes_node};

const TICK: Duration = Duration::from_millis(100);
/// After each entry come so many ticks that are one, ten and a hundred steps apart.
const TICKS_AFTER: u64 = 12;
/// And before it so many that are ten apart, for an idle flow to end and be forgotten first.
const TICKS_BEFORE: u64 = 4;
/// A replay asks for a fact this long after the live run did, at most, or this long before.
const ASKS_LATER: Duration = Duration::from_millis(1200);
const ASKS_SOONER: Duration = Duration::from_secs(3);
const MOST_ROUNDS: usize = 64;
/// Of the same client or target, and of any.
const NEIGHBOURS: [usize; 2] = [6, 3];
/// No cause looks further for the flows of another client or target.
const AROUND: Duration = Duration::from_secs(60);
/// The trace's start stays at least this far from the first flow, so that it looks as old as it was.
const LEAD_IN: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Breadth {
    OneExample,
    Neighbours,
    /// With the open and the troubled flows of the same client or target.
    Related,
    Everything,
}

pub struct Cut {
    entries: Vec<(Entry, Option<Membership>)>,
    /// The packets' comments, by flow.
    findings: Vec<(u64, String)>,
}

impl Cut {
    /// The narrowest that replays to the first example's finding, or else the one that comes nearest.
    pub fn of(reel: &Reel, examples: &[Example]) -> Self {
        let mut best: Option<(u8, Self)> = None;
        for breadth in [Breadth::Neighbours, Breadth::Related, Breadth::Everything] {
            let (cut, reports) = Self::with(reel, examples, breadth);
            let likeness = likeness(&examples[0].report, &reports);
            if best.as_ref().is_none_or(|(known, _)| *known < likeness) {
                best = Some((likeness, cut));
            }
            if likeness == 2 {
                break;
            }
        }
        best.expect("some breadth was tried").1
    }

    /// Also gives what it replays to.
    pub fn with(reel: &Reel, examples: &[Example], breadth: Breadth) -> (Self, Vec<Report>) {
        let examples = if breadth == Breadth::OneExample { &examples[..1] } else { examples };
        let (mut takes, healthy) = choose_flows(reel, examples, breadth);
        let mut facts = node_facts(reel, examples[0].report.time);
        let findings =
            examples.iter().filter_map(|it| Some((it.report.id.0, comment(&it.report)?))).collect();
        let mut cut = Self { entries: Vec::new(), findings };
        for round in 1.. {
            cut.entries = arrange(reel, &takes, &facts);
            let (reports, asked) = cut.replay(reel);
            let count = facts.len();
            add_facts(reel, asked, &mut facts);
            // A healthy flow that does not replay as one, for what was cut from it, would be a false alarm.
            let is_false = |it: &Arc<Take>| {
                healthy.contains(&it.id.0)
                    && reports.iter().any(|own| own.label == it.label && own.verdict.is_troubled())
            };
            let has_changed =
                takes.extract_if(.., |it| is_false(it)).count() > 0 || facts.len() > count;
            if !has_changed || round == MOST_ROUNDS {
                return (cut, reports);
            }
        }
        unreachable!("the rounds are bounded")
    }

    pub fn kept(&self) -> impl Iterator<Item = Kept<'_>> + Clone {
        self.entries.iter().map(|(entry, membership)| {
            let finding = self
                .findings
                .iter()
                .find(|(flow, _)| membership.is_some_and(|it| it.flow == *flow));
            (entry, *membership, finding.map(|(_, text)| &**text))
        })
    }

    /// Gives the reports, and each question with the time at which it was asked.
    fn replay(&self, reel: &Reel) -> (Vec<Report>, Vec<(Query, Timestamp)>) {
        let mut analysis = Analysis::new(Options {
            selection: reel.start.selection.clone(),
            timeout: reel.start.timeout.unwrap_or(DEFAULT_TIMEOUT),
            slow: reel.start.slow,
            timelines: false,
            snapshots: true,
            ..Options::default()
        });
        let (mut reports, mut asked) = (Vec::new(), Vec::new());
        let end = Entry { node: NodeId(0), time: reel.now, record: Record::End };
        for entry in self.entries.iter().map(|(entry, _)| entry).chain([&end]) {
            if entry.record == Record::End {
                analysis.prepare_to_end(entry.node, entry.time);
            }
            analysis.push(entry);
            while let Some(update) = analysis.next_update() {
                reports.extend(if let Update::Final(report) = update {
                    Some(*report)
                } else {
                    None
                });
            }
            while let Some((_, query)) =
                analysis.next_query().or_else(|| analysis.next_spare_query())
            {
                asked.push((query, entry.time));
            }
        }
        (reports, asked)
    }
}

/// 1 for the same cause, and 2 if it is as sure.
fn likeness(example: &Report, reports: &[Report]) -> u8 {
    let replayed =
        reports.iter().find(|it| it.label == example.label).and_then(|it| it.findings.first());
    let same = replayed.zip(example.findings.first()).filter(|(a, b)| a.cause == b.cause);
    same.map_or(0, |(a, b)| 1 + u8::from(a.certainty == b.certainty))
}

fn comment(report: &Report) -> Option<String> {
    Some(printable(&crate::cli::finding_comment(report)?).into())
}

/// Also tells which of them ended as healthy.
fn choose_flows(
    reel: &Reel,
    examples: &[Example],
    breadth: Breadth,
) -> (Vec<Arc<Take>>, HashSet<u64>) {
    let first = &examples[0].report;
    let own = examples.iter().flat_map(|it| &it.takes);
    let mut takes: Vec<_> = own.map(|it| reel.take(it.id).unwrap_or_else(|| it.clone())).collect();
    let servers = [Some(first.target), first.backend].map(|it| it.map(|it| it.ip()));
    let is_related = |it: &Take| {
        it.ends().is_some_and(|(client, _, to)| {
            client == first.client.ip() || servers.contains(&Some(to.ip()))
        })
    };
    let distance = |it: &Take| Duration::from_nanos(it.began().0.abs_diff(first.time.0));
    let mut healthy: Vec<_> = reel.healthy().cloned().collect();
    healthy.sort_by_key(|it| (distance(it), it.id));
    healthy.dedup_by_key(|it| it.id);
    let room = match breadth {
        Breadth::OneExample => [0, 0],
        Breadth::Neighbours => NEIGHBOURS,
        Breadth::Related => [64, NEIGHBOURS[1]],
        Breadth::Everything => [usize::MAX; 2],
    };
    let (mut related, others): (Vec<_>, Vec<_>) =
        healthy.into_iter().partition(|it| is_related(it));
    // One of each client and target first: a ping that works says more than a sixth lookup.
    let mut known = HashSet::new();
    related.sort_by_cached_key(|it| !known.insert(it.ends()));
    let healthy: Vec<_> =
        related.into_iter().take(room[0]).chain(others.into_iter().take(room[1])).collect();
    let ids = healthy
        .iter()
        .map(|it| it.id.0)
        .filter(|id| takes.iter().all(|it| it.id.0 != *id))
        .collect();
    takes.extend(healthy);
    if breadth >= Breadth::Related {
        let is_traced =
            |it: &&Take| it.is_selected || it.is_protected || reel.start.selection.is_default();
        let all = reel.open.values().filter(is_traced).chain(reel.troubled.iter().map(Arc::as_ref));
        let mut near: Vec<_> = all
            .filter(|it| {
                it.ends() == Some((first.client.ip(), first.protocol, first.target))
                    || distance(it) <= AROUND && (breadth == Breadth::Everything || is_related(it))
            })
            .collect();
        near.sort_by_key(|it| (distance(it), it.id));
        takes.extend(near.into_iter().take(room[0].min(512)).cloned().map(Arc::new));
    }
    takes.sort_by_key(|it| it.id);
    takes.dedup_by_key(|it| it.id);
    (takes, ids)
}

type Chosen = Vec<(Timestamp, Arc<Fact>)>;

fn node_facts(reel: &Reel, time: Timestamp) -> Chosen {
    let earlier =
        reel.facts.values().filter_map(|all| all.iter().rfind(|it| it.0 <= time).or(all.front()));
    earlier.filter(|(_, fact)| describes_node(fact)).cloned().collect()
}

/// One more answer for each question that has none coming: the one that the live run got, or else the one that it had.
fn add_facts(reel: &Reel, asked: Vec<(Query, Timestamp)>, chosen: &mut Chosen) {
    let mut answered = HashSet::new();
    for (query, time) in asked {
        let Some(versions) = reel.facts.get(&query).filter(|_| !answered.contains(&query)) else {
            continue;
        };
        let have: Vec<_> =
            chosen.iter().filter(|(_, it)| it.query == query).map(|(time, _)| *time).collect();
        if have.iter().any(|it| (time..=time + ASKS_SOONER).contains(it)) {
            continue;
        }
        let near = time.earlier_by(ASKS_LATER)..=time + ASKS_SOONER;
        let fresh = versions.iter().find(|(at, _)| near.contains(at) && !have.contains(at));
        let known =
            || versions.iter().rfind(|(at, _)| *at <= time).filter(|(at, _)| !have.contains(at));
        let later = || versions.iter().find(|(at, _)| *at > time).filter(|_| have.is_empty());
        if let Some(version) = fresh.or_else(known).or_else(later) {
            chosen.push(version.clone());
            answered.insert(query);
        }
    }
}

fn arrange(reel: &Reel, takes: &[Arc<Take>], facts: &Chosen) -> Vec<(Entry, Option<Membership>)> {
    let entry = |time, record| (Entry { node: NodeId(0), time, record }, None);
    let mut all: Vec<_> = Vec::new();
    for take in takes {
        all.extend(take.entries.iter().map(|(entry, is_reply)| {
            let (flow, label, is_reply) = (take.id.0, take.label.0, *is_reply);
            (
                entry.clone(),
                Some(Membership { flow, label, is_reply, selected: true, has_failed: None }),
            )
        }));
    }
    let first = all.iter().map(|(it, _)| it.time).min().unwrap_or(reel.now);
    let loose =
        reel.loose.iter().filter(|it| it.time >= first && all.iter().all(|(own, _)| own != *it));
    let loose: Vec<_> = loose.map(|it| (it.clone(), None)).collect();
    all.extend(loose);
    all.extend(
        facts.iter().map(|(time, fact)| entry(*time, Record::Fact(Box::new((**fact).clone())))),
    );

    let step = TICK.as_nanos() as u64;
    let moments: BTreeSet<_> =
        all.iter().filter(|(it, _)| it.time >= first).map(|(it, _)| it.time.0 / step).collect();
    let after = |at: u64| {
        [1, 10, 100]
            .into_iter()
            .flat_map(move |gap| (0..=TICKS_AFTER).map(move |more| (at / gap + more) * gap))
    };
    let before = |at: u64| (1..=TICKS_BEFORE).map(move |less| (at / 10).saturating_sub(less) * 10);
    let around = |at| after(at).chain(before(at));
    let ticks: BTreeSet<_> =
        moments.into_iter().flat_map(around).filter(|at| *at >= first.0 / step).collect();
    let ticks = ticks.into_iter().map(|at| Timestamp(at * step)).filter(|&time| time < reel.now);
    all.extend(ticks.chain([reel.now]).map(|time| entry(time, Record::Tick)));
    all.retain(|(it, _)| it.time <= reel.now);
    all.sort_by_key(|(it, _)| (it.time, it.record == Record::Tick));

    let began = reel.began.max(first.earlier_by(LEAD_IN));
    all.iter_mut().for_each(|(it, _)| it.time = it.time.max(began));
    all.insert(0, entry(began, Record::Start(Box::new(reel.start.clone()))));
    all
}
