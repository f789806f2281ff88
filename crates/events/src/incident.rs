//! What `svctrace watch` counted of one kind of failure, of which it stored a few flows.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::select::{Selection, means};
use crate::{Protocol, Timestamp};

/// With so many, a tally fits the room that an incident's file has for it.
const MOST_BACKENDS: usize = 32;
const MOST_CLIENTS: usize = 8;
const LONGEST_CLIENT_NAME: usize = 128;

/// It includes the flows that are stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    /// The name that its file was given. Under any other, the file is the user's.
    pub file: String,
    pub cause: String,
    /// A digest of the rule at fault, where there is one.
    pub rule: Option<u64>,
    /// Absent where the cause had too many targets for each to get an incident.
    pub target: Option<(Protocol, SocketAddr)>,
    pub service: Option<String>,
    /// When the first and the last flow began, in nanoseconds after the entry's time.
    pub span: [i64; 2],
    /// No address stands for the flows that were not translated.
    pub backends: Vec<(Option<SocketAddr>, Flows)>,
    /// Those of further backends.
    pub unlisted: Flows,
    /// The first that had the trouble, one for each workload.
    pub clients: Vec<Client>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Client {
    pub address: IpAddr,
    pub name: Option<String>,
    /// The node's device that its packets came in by.
    pub device: Option<String>,
}

/// How many of a tally's flows a selection takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Share {
    None,
    /// Only the flows themselves could tell.
    Unknown,
    All,
}

impl Client {
    /// Or another pod of the same Deployment, DaemonSet or StatefulSet.
    pub fn is_same(&self, other: &Self) -> bool {
        match self.name.as_deref().zip(other.name.as_deref()) {
            Some((own, theirs)) => workload(own) == workload(theirs),
            None => self.address == other.address,
        }
    }
}

/// A pod's name without the ordinal or the hashes that its controller added. Those have no vowels.
pub fn workload(name: &str) -> &str {
    let is_added = |end: &str| {
        end.bytes().all(|it| it.is_ascii_digit())
            || matches!(end.len(), 5 | 8..=10)
                && end.bytes().all(|it| b"bcdfghjklmnpqrstvwxz2456789".contains(&it))
    };
    match name.rsplit_once('-') {
        Some((start, end)) if name.contains('/') && is_added(end) => workload(start),
        _ => name,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flows {
    /// Between the first failure and the last.
    pub ok: u64,
    pub degraded: u64,
    pub failed: u64,
}

impl Flows {
    pub fn troubled(&self) -> u64 {
        self.degraded.saturating_add(self.failed)
    }

    pub fn add(&mut self, other: Self) {
        self.ok = self.ok.saturating_add(other.ok);
        self.degraded = self.degraded.saturating_add(other.degraded);
        self.failed = self.failed.saturating_add(other.failed);
    }
}

impl Tally {
    pub fn via(&mut self, backend: Option<SocketAddr>) -> &mut Flows {
        let known = self.backends.iter().position(|(own, _)| *own == backend);
        match known {
            Some(position) => &mut self.backends[position].1,
            None if self.backends.len() >= MOST_BACKENDS => &mut self.unlisted,
            None => &mut self.backends.push_mut((backend, Flows::default())).1,
        }
    }

    pub fn note_client(&mut self, client: impl FnOnce() -> Client) {
        if self.clients.len() < MOST_CLIENTS {
            let mut client = client();
            client.name.take_if(|it| it.len() > LONGEST_CLIENT_NAME);
            if !self.clients.iter().any(|it| it.is_same(&client)) {
                self.clients.push(client);
            }
        }
    }

    pub fn share_of(&self, selection: &Selection) -> Share {
        let Selection { hosts, ports, protocols, dns_names, pods, services, filter, .. } =
            selection;
        let Some((protocol, target)) = self.target else {
            return if selection.is_default() { Share::All } else { Share::Unknown };
        };
        let all_if = |holds, otherwise| if holds { Share::All } else { otherwise };
        let of_protocols = |wanted: &[Protocol]| {
            all_if(wanted.is_empty() || wanted.contains(&protocol), Share::None)
        };
        let of_ports = |wanted: &[u16]| {
            let mut backends = self.backends.iter().filter_map(|(address, _)| *address);
            let has_backend = backends.any(|it| wanted.contains(&it.port()));
            let otherwise = if has_backend { Share::Unknown } else { Share::None };
            all_if(wanted.is_empty() || wanted.contains(&target.port()), otherwise)
        };
        let of_service = |name: &String| {
            all_if(services.iter().any(|pattern| means(pattern, name)), Share::None)
        };
        let of_filter = |it: &crate::filter::Filter| {
            Share::Unknown.min(of_protocols(&it.protocols())).min(of_ports(&it.ports()))
        };
        let has_host = hosts.is_empty() || hosts.iter().any(|it| it.contains(&target.ip()));
        let shares = [
            of_protocols(protocols),
            of_ports(ports),
            all_if(has_host, Share::Unknown),
            all_if(services.is_empty(), self.service.as_ref().map_or(Share::None, of_service)),
            all_if(pods.is_empty() && dns_names.is_empty(), Share::Unknown),
            filter.as_ref().map_or(Share::All, of_filter),
        ];
        shares.into_iter().fold(Share::All, Share::min)
    }

    /// `time` is its entry's.
    pub fn share_in(&self, time: Timestamp, span: &RangeInclusive<Timestamp>) -> Share {
        match self.times(time) {
            [first, last] if span.contains(&first) && span.contains(&last) => Share::All,
            [first, last] if last < *span.start() || *span.end() < first => Share::None,
            _ => Share::Unknown,
        }
    }

    pub fn total(&self) -> Flows {
        let mut total = self.unlisted;
        self.backends.iter().for_each(|(_, flows)| total.add(*flows));
        total
    }

    /// `time` is its entry's.
    pub fn times(&self, time: Timestamp) -> [Timestamp; 2] {
        self.span.map(|nanos| Timestamp(time.0.saturating_add_signed(nanos)))
    }

    pub fn set_times(&mut self, time: Timestamp, times: [Timestamp; 2]) {
        self.span = times.map(|it| it.0.wrapping_sub(time.0).cast_signed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pods_of_one_controller_have_one_name() {
        let names = ["shop/web-7d9c6b5f4d-x2k9q", "shop/web-0", "shop/web-fz8wn", "shop/web"];
        assert_eq!(names.map(workload), ["shop/web"; 4]);
        assert_eq!(["shop/web-admin", "node-1"].map(workload), ["shop/web-admin", "node-1"]);
    }

    #[test]
    fn a_selection_takes_all_of_a_tally_or_none_only_where_that_is_certain() {
        let mut tally = Tally {
            target: Some((Protocol::Tcp, "10.96.0.1:80".parse().unwrap())),
            span: [0, 10],
            ..Tally::default()
        };
        tally.via("10.0.0.2:8080".parse().ok()).failed = 9;
        let of_port =
            |port| tally.share_of(&Selection { ports: vec![port], ..Selection::default() });
        assert_eq!([80, 8080, 81].map(of_port), [Share::All, Share::Unknown, Share::None]);
        let of_host = |host: &str| {
            tally
                .share_of(&Selection { hosts: vec![host.parse().unwrap()], ..Selection::default() })
        };
        assert_eq!(["10.96.0.0/12", "10.0.0.7/32"].map(of_host), [Share::All, Share::Unknown]);
        let within =
            |[from, to]: [u64; 2]| tally.share_in(Timestamp(5), &(Timestamp(from)..=Timestamp(to)));
        assert_eq!(
            [[5, 15], [7, 9], [16, 20]].map(within),
            [Share::All, Share::Unknown, Share::None]
        );
    }
}
