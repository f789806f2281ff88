//! Keeps a recording of failures from growing while nothing fails.
//!
//! Healthy flows have their facts read again and again, which would push the one failure of the
//! day out of a rotated file. So between failures only the latest answers are held, in memory.

use std::time::Duration;

use foldhash::HashMap;

use crate::{Answer, Entry, NodeId, Query, Record, Timestamp};

/// No flow uses a fact that is further from its packets than this and the timeout.
const RELEVANT: Duration = Duration::from_secs(120);
const TICK_EVERY: Duration = Duration::from_secs(60);
const MOST_FACTS: usize = 4096;

pub struct IdleFilter {
    relevant: Duration,
    last_packet: Timestamp,
    last_tick: HashMap<NodeId, Timestamp>,
    facts: HashMap<(NodeId, Query), Entry>,
}

impl IdleFilter {
    pub fn new(timeout: Duration) -> Self {
        Self {
            relevant: timeout.saturating_add(RELEVANT),
            last_packet: Timestamp(0),
            last_tick: HashMap::default(),
            facts: HashMap::default(),
        }
    }

    /// Whether an entry that is no packet should be written now.
    pub fn lets_through(&mut self, entry: &Entry) -> bool {
        match &entry.record {
            _ if entry.time - self.last_packet < self.relevant => true,
            Record::Tick => {
                let last = self.last_tick.entry(entry.node).or_default();
                let is_due = entry.time - *last >= TICK_EVERY;
                *last = if is_due { entry.time } else { *last };
                is_due
            }
            Record::Fact(fact) => {
                if self.facts.len() >= MOST_FACTS {
                    let mut times: Vec<_> = self.facts.values().map(|held| held.time).collect();
                    let middle = *times.select_nth_unstable(MOST_FACTS / 2).1;
                    self.facts.retain(|_, held| held.time > middle || describes_node(held));
                }
                self.facts.insert((entry.node, fact.query.clone()), entry.clone());
                false
            }
            _ => true,
        }
    }

    /// A packet is about to be written. Returns the facts to write before it.
    pub fn end(&mut self, time: Timestamp) -> Vec<Entry> {
        self.last_packet = self.last_packet.max(time);
        let held = std::mem::take(&mut self.facts).into_values();
        let is_relevant = |held: &Entry| time - held.time < self.relevant || describes_node(held);
        let mut facts: Vec<_> = held.filter(is_relevant).collect();
        facts.sort_by_key(|fact| (fact.time, fact.node));
        facts
    }
}

fn describes_node(entry: &Entry) -> bool {
    let Record::Fact(fact) = &entry.record else { return false };
    matches!(&fact.answer, Answer::Namespace(found) if found.is_host || found.is_node())
}
