//! What a cause needed to know, and the trace does not hold.

use events::{NodeId, Query};

use super::case::{Case, sysctl_name};
use crate::report::Rival;
use crate::track::sighting::Place;

pub enum Gap {
    Fact(NodeId, Query),
    /// So many flows have come since that those of the time are forgotten.
    History,
}

impl Gap {
    pub fn as_rival(&self, case: &Case, cause: Option<&'static str>) -> Rival {
        let Self::Fact(node, query) = self else {
            let why = "the node is so busy that the flows around this one are forgotten".into();
            return Rival { cause, why, check: "Trace again with --host or --dns-name.".into() };
        };
        let (what, command) = subject(query);
        let place = query.netns().map(|netns| Place { node: *node, netns });
        let there = place.map(|place| format!(" in {}", case.place(place))).unwrap_or_default();
        Rival {
            cause,
            why: format!("the trace does not hold {what}{there}"),
            check: format!(
                "Look with `{}`.",
                place.map_or(command.clone(), |it| case.command(it, command))
            ),
        }
    }
}

/// What the query is about, and the command that shows the same.
fn subject(query: &Query) -> (&'static str, String) {
    let word = |text: &str| events::text::shell_word(text).into_owned();
    match query {
        Query::Snapshot { .. } => ("the settings", "sysctl net".into()),
        Query::Namespace { .. } => ("the devices", "ip -d address".into()),
        Query::Sysctl { path, .. } => ("a setting", format!("sysctl {}", word(&sysctl_name(path)))),
        Query::Offload { .. } => ("the offload settings", "ethtool -k DEVICE".into()),
        Query::Route(route) => ("a route", format!("ip route get {}", route.dst)),
        Query::RoutingRules { .. } => ("the policy rules", "ip rule".into()),
        Query::Neighbours { .. } | Query::NeighbourCount { .. } => {
            ("the neighbour table", "ip neigh".into())
        }
        Query::Holders { .. } => ("who has an address", "ip -all netns exec ip address".into()),
        Query::Routes { dst, .. } => ("the routes", format!("ip route show table all match {dst}")),
        Query::IpvsConnections { .. } => ("IPVS's connections", "ipvsadm -Lnc".into()),
        Query::TunnelPeers { .. } | Query::Forwarding { .. } => {
            ("the forwarding entries", "bridge fdb".into())
        }
        Query::WireguardPeers { .. } => ("WireGuard's peers", "wg show".into()),
        Query::SocketTarget { .. } => {
            ("what a socket asked for", "cilium-dbg bpf socknat list".into())
        }
        Query::Qdiscs { .. } => ("the queues", "tc -s qdisc".into()),
        Query::TcFilters { .. } => ("the tc programs", "bpftool net".into()),
        Query::Sockets { .. } | Query::SocketsMeanwhile { .. } | Query::PortUse { .. } => {
            ("the sockets", "ss -antup".into())
        }
        Query::Rule(_) | Query::Service { .. } => ("the rules", "nft list ruleset".into()),
        Query::Holder { .. } | Query::ServiceSpec { .. } => {
            ("the word of the Kubernetes API", "kubectl get services,endpointslices -A".into())
        }
    }
}
