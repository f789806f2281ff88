//! Reads everything that the checks look at, so that they can be pure.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::Note;
use crate::node::{Namespaces, Node, bypass};
use events::fact::NeighbourCount;
use events::kernel::LinkKind;
use events::link::{Link, Namespace, Offload, Route, RouteQuery};
use events::rule::Backend;
use events::{Answer, Query};

const SETTINGS: [&str; 6] = [
    "net/bridge/bridge-nf-call-iptables",
    "net/bridge/bridge-nf-call-ip6tables",
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "net/netfilter/nf_conntrack_count",
    "net/netfilter/nf_conntrack_max",
];
const SAMPLED_PODS: usize = 8;
/// Only looked up, to find the default route.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];

/// One namespace that acts as a node. Pairs are for IPv4 and IPv6.
#[derive(Debug, Default)]
pub struct Survey {
    pub namespace: Namespace,
    /// `None` where the kernel has no such setting. One that could not be read is left out.
    pub settings: HashMap<String, Option<String>>,
    pub offloads: HashMap<u32, Offload>,
    /// The device that each tunnel's packets leave by, and whether they are IPv6.
    pub underlays: HashMap<u32, (u32, bool)>,
    pub uplink: Option<u32>,
    /// The accept_ra setting under which turning IPv6 forwarding on would purge the default route.
    pub endangered_route: Option<String>,
    pub backends: [Vec<Backend>; 2],
    pub neighbours: [NeighbourCount; 2],
    pub ipsec_associations: u32,
    pub socket_programs: Vec<String>,
    /// Those on the ingress of the uplink and of a few pods' devices.
    pub tc_programs: Vec<String>,
    /// With them, only XDP hides anything.
    pub has_kprobes: bool,
}

impl Survey {
    pub fn of_nodes(namespaces: &Arc<Namespaces>, unchecked: &mut Vec<String>) -> Vec<Self> {
        let mut node = Node::new(namespaces.clone());
        let (ids, mut surveys) = (namespaces.ids(), Vec::new());
        for &netns in &ids {
            match node.answer(&Query::Namespace { netns }) {
                Answer::Namespace(namespace) => {
                    let mut survey = Self { namespace, ..Self::default() };
                    if survey.namespace.is_host || ids.len() == 1 || survey.is_like_node() {
                        survey.read(&mut node, netns);
                        unchecked.extend(survey.read_privileged(&mut node, namespaces, netns));
                        surveys.push(survey);
                    }
                }
                Answer::Unavailable(why) if netns == ids[0] || namespaces.is_fenced() => {
                    unchecked.push(format!("network namespace {netns}: {why}"));
                }
                _ => {}
            }
        }
        surveys
    }

    fn read(&mut self, node: &mut Node, netns: u32) {
        let per_device = self.routers().map(forwarding_setting);
        for path in SETTINGS.map(String::from).into_iter().chain(per_device).collect::<Vec<_>>() {
            if let Answer::Sysctl(value) = node.answer(&Query::Sysctl { netns, path: path.clone() })
            {
                self.settings.insert(path, value);
            }
        }
        for ipv6 in [false, true] {
            if let Answer::NeighbourCount(count) =
                node.answer(&Query::NeighbourCount { netns, ipv6 })
            {
                self.neighbours[usize::from(ipv6)] = count;
            }
        }
        self.uplink = FAR_AWAY.into_iter().find_map(|far| way_to(node, netns, far));
        self.endangered_route = self.endangered_route(node, netns);
        for link in self.namespace.links.iter().filter(|link| link.up) {
            let device = link.index;
            if (link.tunnel.is_some() || link.kind == LinkKind::Card)
                && let Answer::Offload(offload) = node.answer(&Query::Offload { netns, device })
            {
                self.offloads.insert(device, offload);
            }
            let Some(tunnel) = &link.tunnel else { continue };
            let peer = tunnel.remote.or_else(|| {
                match node.answer(&Query::TunnelPeers { netns, device }) {
                    Answer::TunnelPeers(peers) => peers.first().map(|peer| peer.remote),
                    _ => None,
                }
            });
            let underlay = tunnel.device.or_else(|| way_to(node, netns, peer?)).or(self.uplink);
            let is_ipv6 = peer.or(tunnel.local).is_some_and(|end| end.is_ipv6());
            self.underlays.extend(underlay.map(|underlay| (device, (underlay, is_ipv6))));
        }
    }

    fn endangered_route(&self, node: &mut Node, netns: u32) -> Option<String> {
        let route =
            route_to(node, netns, FAR_AWAY[1]).filter(|it| it.is_advertised == Some(true))?;
        let path = format!("net/ipv6/conf/{}/accept_ra", self.namespace.link(route.device?)?.name);
        let value = node.answer(&Query::Sysctl { netns, path: path.clone() });
        (value == Answer::Sysctl(Some("1".into()))).then_some(path)
    }

    /// Gives what could not be read.
    fn read_privileged(&mut self, node: &mut Node, all: &Namespaces, netns: u32) -> Vec<String> {
        (self.socket_programs, self.has_kprobes) =
            (bypass::socket_programs(), crate::capture::has_kprobes());
        let devices: Vec<_> =
            self.pod_links().take(SAMPLED_PODS).map(|link| link.index).chain(self.uplink).collect();
        for device in devices {
            if let Answer::TcFilters(filters) =
                node.answer(&Query::TcFilters { netns, device, egress: false })
            {
                self.tc_programs.extend(filters.into_iter().filter_map(|it| it.program_name));
            }
        }
        let backends = [false, true].map(|ipv6| node.backends(netns, ipv6));
        let ipsec = all.enter(netns, bypass::ipsec_associations).flatten();
        let failures =
            [("netfilter rules", backends[0].as_ref().err()), ("IPsec", ipsec.as_ref().err())];
        let name = &self.namespace.name;
        let failures =
            failures.iter().filter_map(|(what, e)| Some(format!("{what} in {name}: {}", (*e)?)));
        let failures = failures.collect();
        self.backends = backends.map(Result::unwrap_or_default);
        self.ipsec_associations = ipsec.unwrap_or(0);
        failures
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> + Clone {
        self.namespace.links.iter().filter(|link| link.up && link.kind != LinkKind::Loopback)
    }

    /// The node's ends of pods' devices. Where the node is a container, its uplink is a veth too.
    pub fn pod_links(&self) -> impl Iterator<Item = &Link> + Clone {
        let is_pair = |link: &&Link| matches!(link.kind, LinkKind::Veth | LinkKind::Netkit);
        self.links().filter(is_pair).filter(|link| Some(link.index) != self.uplink)
    }

    fn is_like_node(&self) -> bool {
        !self.namespace.is_pod && self.namespace.is_node()
    }

    pub fn has_pods(&self) -> bool {
        self.is_like_node() && self.pod_links().next().is_some()
    }

    /// The devices on which packets come in to be routed.
    pub fn routers(&self) -> impl Iterator<Item = &Link> {
        self.links().filter(|link| link.master.is_none() && link.kind != LinkKind::Dummy)
    }

    pub fn setting(&self, path: &str) -> Option<&str> {
        self.settings.get(path)?.as_deref()
    }

    pub fn note(&self, name: &'static str, summary: String, advice: String) -> Note {
        Note {
            name,
            namespace: self.namespace.name.clone(),
            summary,
            advice: advice + ".",
            commands: Vec::new(),
        }
    }

    /// A command as it must be typed to run in this namespace.
    pub fn command(&self, command: &str) -> String {
        format!("{}{command}", self.namespace.entrance)
    }
}

pub fn forwarding_setting(link: &Link) -> String {
    format!("net/ipv4/conf/{}/forwarding", link.name)
}

fn way_to(node: &mut Node, netns: u32, dst: IpAddr) -> Option<u32> {
    route_to(node, netns, dst)?.device
}

fn route_to(node: &mut Node, netns: u32, dst: IpAddr) -> Option<Route> {
    match node.answer(&Query::Route(RouteQuery { netns, dst, src: None, input: None, mark: 0 })) {
        Answer::Route(route) => Some(route),
        _ => None,
    }
}
