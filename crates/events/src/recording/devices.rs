//! Chooses what a capture on some devices would have held.
//!
//! Every pod has an `eth0`, so a bare name means a device of a node, and a pod's is `POD:NAME`.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::format::MOST_INTERFACES;
use crate::{Answer, Entry, Event, NodeId, Observation, Query, Record};

const MOST_LISTED: usize = 24;

pub struct DeviceChoice {
    /// As the user gave them, and whether each has had a packet.
    wanted: Vec<(String, bool)>,
    nodes: HashMap<NodeId, String>,
    /// Their names, and whether each is a node's own.
    namespaces: HashMap<(NodeId, u32), (String, bool)>,
    others: BTreeSet<String>,
}

impl DeviceChoice {
    /// Each is `DEVICE`, or `PLACE:DEVICE` with the name of a node, pod or namespace.
    pub fn new(wanted: &[String]) -> Self {
        Self {
            wanted: wanted.iter().map(|name| (name.clone(), false)).collect(),
            nodes: HashMap::default(),
            namespaces: HashMap::default(),
            others: BTreeSet::new(),
        }
    }

    pub fn learn_names(&mut self, entry: &Entry) {
        match &entry.record {
            Record::Start(start) => _ = self.nodes.insert(entry.node, start.node.clone()),
            Record::Fact(fact) => {
                if let (Query::Namespace { netns }, Answer::Namespace(found)) =
                    (&fact.query, &fact.answer)
                    && self.namespaces.len() < MOST_INTERFACES
                {
                    let is_node = found.is_host || (found.is_node() && !found.is_pod);
                    self.namespaces.insert((entry.node, *netns), (found.name.clone(), is_node));
                }
            }
            _ => {}
        }
    }

    pub fn takes(&mut self, node: NodeId, seen: &Observation) -> bool {
        if !matches!(seen.event, Event::Seen | Event::Receive | Event::Transmit) {
            return false;
        }
        let node_name = self.nodes.get(&node).map_or("", String::as_str);
        // A trace starts with its nodes' own namespaces, so one that is not known is a pod's.
        let (place, is_node) = match self.namespaces.get(&(node, seen.netns)) {
            Some((name, is_node)) => (name.as_str(), *is_node),
            None => ("", seen.is_plain()),
        };
        let device = seen.device.name.as_str();
        let mut is_taken = false;
        for (wanted, has_packet) in &mut self.wanted {
            let fits = match wanted.strip_suffix(device).map(|rest| rest.strip_suffix(':')) {
                Some(Some(given)) => given == place || (is_node && given == node_name),
                _ => is_node && wanted == device,
            };
            *has_packet |= fits;
            is_taken |= fits;
        }
        if self.others.len() < MOST_LISTED && !device.is_empty() && (is_node || !place.is_empty()) {
            self.others.insert(if is_node { device.into() } else { format!("{place}:{device}") });
        }
        is_taken
    }

    /// Says so if a device had no packet, with those that had.
    pub fn complaint(&self) -> Option<String> {
        let (missing, _) = self.wanted.iter().find(|(_, has_packet)| !has_packet)?;
        let others: Vec<&str> = self.others.iter().map(String::as_str).collect();
        Some(match others[..] {
            [] => format!("no packet was on {missing}; none of them names its device"),
            _ => format!("no packet was on {missing}; there are some on {}", others.join(", ")),
        })
    }
}
