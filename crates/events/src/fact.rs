//! Questions about a node, and the answers that enter the stream.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::Protocol;
use super::cluster::{Holder, ServiceSpec};
use super::link::{
    Namespace, Neighbour, Offload, Route, RouteQuery, RoutingRule, TcFilter, TunnelPeer,
};
use super::rule::{RuleQuery, RuleSearch, ServiceRules};
use super::socket::Socket;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fact {
    pub query: Query,
    pub answer: Answer,
}

/// Each is answered by the [`Answer`] of the same name, or by [`Answer::Unavailable`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Query {
    Namespace {
        netns: u32,
    },
    /// `path` is relative to /proc/sys, with slashes, as device names may hold dots.
    Sysctl {
        netns: u32,
        path: String,
    },
    Offload {
        netns: u32,
        device: u32,
    },
    Route(RouteQuery),
    RoutingRules {
        netns: u32,
        ipv6: bool,
    },
    Neighbours {
        netns: u32,
        address: IpAddr,
    },
    /// How many entries the machine-wide ARP or ND table holds.
    NeighbourCount {
        netns: u32,
        ipv6: bool,
    },
    TunnelPeers {
        netns: u32,
        device: u32,
    },
    TcFilters {
        netns: u32,
        device: u32,
        egress: bool,
    },
    /// Every listener and unconnected UDP socket, and the connected sockets with this local port.
    Sockets {
        netns: u32,
        port: u16,
    },
    Rule(Box<RuleQuery>),
    Service {
        netns: u32,
        protocol: Protocol,
        address: SocketAddr,
    },
    /// This one and the next are for the Kubernetes API. `port` is given for a destination.
    Holder {
        address: IpAddr,
        port: Option<(Protocol, u16)>,
    },
    ServiceSpec {
        protocol: Protocol,
        address: SocketAddr,
    },
}

impl Query {
    pub fn is_for_api(&self) -> bool {
        matches!(self, Self::Holder { .. } | Self::ServiceSpec { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// Why the node could not say.
    Unavailable(String),
    Namespace(Namespace),
    /// Absent when the kernel has no such setting, as before its module is loaded.
    Sysctl(Option<String>),
    Offload(Offload),
    Route(Route),
    RoutingRules(Vec<RoutingRule>),
    Neighbours(Vec<Neighbour>),
    NeighbourCount(NeighbourCount),
    TunnelPeers(Vec<TunnelPeer>),
    /// In the order in which they run.
    TcFilters(Vec<TcFilter>),
    Sockets(Vec<Socket>),
    Rule(RuleSearch),
    Service(ServiceRules),
    Holder(Option<Holder>),
    ServiceSpec(Option<Box<ServiceSpec>>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NeighbourCount {
    pub entries: u32,
    /// `gc_thresh3`.
    pub limit: u32,
    /// How often an entry could not be made since boot.
    pub overflows: u64,
}
