//! Which flows the user asked for.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::filter::Filter;
use super::{Protocol, Start};

/// The values of one selector are alternatives; different selectors must all hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub hosts: Vec<IpNet>,
    pub ports: Vec<u16>,
    pub protocols: Vec<Protocol>,
    /// Globs with `*` and `?`.
    pub dns_names: Vec<String>,
    /// `namespace/name` globs.
    pub pods: Vec<String>,
    /// The same, with `:port` if only that port is meant.
    pub services: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<Filter>,
    /// Not a selector: ranges that count as Service addresses.
    pub service_cidrs: Vec<IpNet>,
}

impl Selection {
    /// No selector was given, so the default choice of flows applies.
    pub fn is_default(&self) -> bool {
        self.hosts.is_empty()
            && self.ports.is_empty()
            && self.protocols.is_empty()
            && self.dns_names.is_empty()
            && self.filter.is_none()
            && !self.has_names()
    }

    /// With no selector, a replay shows the flows that its live runs showed.
    pub fn for_replay_of(self, nodes: &[Start]) -> Self {
        let mut ranges = self.service_cidrs.clone();
        for range in nodes.iter().flat_map(|node| &node.selection.service_cidrs) {
            if !ranges.contains(range) {
                ranges.push(*range);
            }
        }
        let recorded = nodes.first().map(|first| &first.selection);
        let shared = recorded.filter(|&first| nodes.iter().all(|node| node.selection == *first));
        let chosen = shared.filter(|_| self.is_default()).cloned().unwrap_or(self);
        Self { service_cidrs: ranges, ..chosen }
    }

    pub fn has_names(&self) -> bool {
        !self.pods.is_empty() || !self.services.is_empty()
    }
}

/// Whether a `--pod` or `--service` value means this `namespace/name[:port]`.
pub fn means(pattern: &str, name: &str) -> bool {
    let without_port = name.split_once(':').filter(|_| !pattern.contains(':'));
    WildMatch::new(pattern).matches(without_port.map_or(name, |(name, _)| name))
}
