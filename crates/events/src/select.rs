//! Which flows the user asked for.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::Protocol;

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
            && !self.has_names()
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
