//! The questions that flows are waiting on, each once, in the order in which they came up.

use std::collections::VecDeque;

use foldhash::HashSet;

use events::{NodeId, Query};

/// In a flood of failures the rest go unasked, and their flows get lesser findings. In a replay
/// nobody takes them at all.
const MOST_WAITING: usize = 1024;

#[derive(Default)]
pub struct Queries {
    order: VecDeque<(NodeId, Query)>,
    waiting: HashSet<(NodeId, Query)>,
}

impl Queries {
    pub fn ask(&mut self, query: (NodeId, Query)) {
        if self.order.len() < MOST_WAITING && self.waiting.insert(query.clone()) {
            self.order.push_back(query);
        }
    }

    pub fn answered(&mut self, node: NodeId, query: &Query) {
        self.waiting.remove(&(node, query.clone()));
    }

    pub fn any(&self, is_it: impl Fn(&Query) -> bool) -> bool {
        self.waiting.iter().any(|(_, query)| is_it(query))
    }

    pub fn next(&mut self) -> Option<(NodeId, Query)> {
        std::iter::from_fn(|| self.order.pop_front()).find(|query| self.waiting.remove(query))
    }
}
