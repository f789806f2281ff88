//! Questions about a node, and the answers that enter the stream.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::Protocol;
use super::cluster::{Holder, ServiceSpec};
use super::datapath::WireguardPeer;
use super::holding::{ForwardingEntry, Holding, Sought};
use super::link::Routes;
use super::link::{
    Namespace, Neighbour, Offload, Route, RouteQuery, RoutingRule, TcFilter, TunnelPeer,
};
use super::observation::Mac;
use super::rule::IpvsConnections;
use super::rule::{RuleQuery, RuleSearch, ServiceRules};
use super::snapshot::{Setting, Subject};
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
    /// The same, read while a request waits there. Its answer is [`Answer::Sockets`].
    SocketsMeanwhile {
        netns: u32,
        port: u16,
    },
    Rule(Box<RuleQuery>),
    Service {
        netns: u32,
        protocol: Protocol,
        address: SocketAddr,
    },
    /// The devices of all traced namespaces that fit, and how each is attached to this one.
    Holders {
        netns: u32,
        of: Sought,
    },
    /// The routes of every table that cover the address.
    Routes {
        netns: u32,
        dst: IpAddr,
    },
    /// What bridges and tunnels know of a MAC address, and the tunnels' default entries.
    Forwarding {
        netns: u32,
        mac: Mac,
    },
    /// A device's egress qdiscs that can hold a packet.
    Qdiscs {
        netns: u32,
        device: u32,
    },
    /// How many TCP sockets have this peer.
    PortUse {
        netns: u32,
        peer: SocketAddr,
    },
    IpvsConnections {
        netns: u32,
        client: SocketAddr,
    },
    WireguardPeers {
        netns: u32,
        device: u32,
    },
    /// The address that Cilium's map holds as what this connected UDP socket asked for.
    SocketTarget {
        netns: u32,
        socket: super::Tuple,
    },
    Snapshot {
        netns: u32,
        of: Subject,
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
    /// The namespace that it is about. One for the Kubernetes API has none.
    pub fn netns(&self) -> Option<u32> {
        match self {
            Self::Namespace { netns }
            | Self::Sysctl { netns, .. }
            | Self::Offload { netns, .. }
            | Self::Route(RouteQuery { netns, .. })
            | Self::RoutingRules { netns, .. }
            | Self::Neighbours { netns, .. }
            | Self::NeighbourCount { netns, .. }
            | Self::TunnelPeers { netns, .. }
            | Self::TcFilters { netns, .. }
            | Self::Sockets { netns, .. }
            | Self::SocketsMeanwhile { netns, .. }
            | Self::Holders { netns, .. }
            | Self::Routes { netns, .. }
            | Self::Forwarding { netns, .. }
            | Self::PortUse { netns, .. }
            | Self::Qdiscs { netns, .. }
            | Self::IpvsConnections { netns, .. }
            | Self::WireguardPeers { netns, .. }
            | Self::SocketTarget { netns, .. }
            | Self::Snapshot { netns, .. }
            | Self::Service { netns, .. } => Some(*netns),
            Self::Rule(query) => Some(query.netns),
            Self::Holder { .. } | Self::ServiceSpec { .. } => None,
        }
    }

    pub fn is_for_api(&self) -> bool {
        self.netns().is_none()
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
    Holders(Vec<Holding>),
    Routes(Routes),
    Forwarding(Vec<ForwardingEntry>),
    PortUse(PortUse),
    Qdiscs(Vec<Qdisc>),
    IpvsConnections(IpvsConnections),
    WireguardPeers(Vec<WireguardPeer>),
    SocketTarget(Option<SocketAddr>),
    Snapshot(Vec<Setting>),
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortUse {
    pub open: u32,
    pub time_wait: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Qdisc {
    pub kind: String,
    /// What netem adds to every packet.
    pub delay: std::time::Duration,
    pub queued_packets: u32,
}
