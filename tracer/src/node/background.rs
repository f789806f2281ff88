//! Reads the node on a thread of its own, so that a large ruleset cannot stall the ring.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use events::{Fact, Query};
use foldhash::HashSet;

use super::{Namespaces, Node};

/// The rest stay with the analysis, where a flood of them is cut off.
const MOST_PENDING: usize = 64;

pub struct Background {
    queries: Sender<Query>,
    facts: Receiver<(Instant, Fact)>,
    pending: HashSet<Query>,
    progressed_at: Instant,
}

impl Background {
    pub fn start(namespaces: Arc<Namespaces>) -> io::Result<Self> {
        let ((queries, asked), (answered, facts)) = (channel(), channel());
        std::thread::Builder::new().name("facts".into()).spawn(move || {
            let mut node = Node::new(namespaces);
            asked.iter().try_for_each(|query: Query| {
                let (read_at, answer) = (Instant::now(), node.answer(&query));
                answered.send((read_at, Fact { query, answer })).ok()
            })
        })?;
        Ok(Self { queries, facts, pending: HashSet::default(), progressed_at: Instant::now() })
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.pending.len() < MOST_PENDING
    }

    /// For how long it has been at work on its present question.
    pub fn busy_for(&self) -> Duration {
        if self.is_idle() { Duration::ZERO } else { self.progressed_at.elapsed() }
    }

    pub fn ask(&mut self, query: Query) {
        if self.is_idle() {
            self.progressed_at = Instant::now();
        }
        if !self.pending.contains(&query) && self.queries.send(query.clone()).is_ok() {
            self.pending.insert(query);
        }
    }

    /// The next answer, if one comes in time, and when its reading began.
    pub fn next(&mut self, deadline: Instant) -> Option<(Instant, Fact)> {
        let wait = (!self.is_idle()).then(|| deadline.saturating_duration_since(Instant::now()))?;
        let (read_at, fact) = self.facts.recv_timeout(wait).ok()?;
        self.pending.remove(&fact.query);
        self.progressed_at = Instant::now();
        Some((read_at, fact))
    }
}
