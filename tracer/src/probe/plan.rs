//! The contrasts that an expert would try: the other protocol, a ping, and each backend directly.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::kube::Cluster;
use crate::node::{Namespaces, Node};
use events::Protocol::{self, Icmp, Tcp, Udp};
use events::cluster::Holder;
use events::packet::DNS_PORT;
use events::{Answer, Query};

pub const MOST_BACKENDS: usize = 8;

/// One destination, and what to send it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Destination {
    pub name: Option<String>,
    pub is_backend: bool,
    pub sends: Vec<(Protocol, SocketAddr)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The target first.
    pub destinations: Vec<Destination>,
    pub backends_left_out: usize,
}

/// What the node's rules and the API know about one address, port and protocol.
#[derive(Clone, Debug, Default)]
pub struct Known {
    pub is_service: bool,
    pub name: Option<String>,
    pub backends: Vec<SocketAddr>,
}

pub struct Planner {
    pub namespaces: Arc<Namespaces>,
    /// The namespace that sends.
    pub origin: u32,
    pub cluster: Option<Cluster>,
}

impl Planner {
    pub fn plan(&self, protocol: Protocol, address: SocketAddr) -> Plan {
        let other = if protocol == Tcp { Udp } else { Tcp };
        let known = [protocol, other].map(|protocol| (protocol, self.known(protocol, address)));
        let mut plan = contrasts(address, known);
        for destination in plan.destinations.iter_mut().filter(|to| to.name.is_none()) {
            destination.name = self.name(destination.sends[0].1.ip());
        }
        plan
    }

    pub fn name(&self, address: IpAddr) -> Option<String> {
        let (Holder::Pod(name) | Holder::Service(name) | Holder::Node(name)) =
            self.cluster.as_ref()?.read(|index| index.holder(address, None))?;
        Some(name)
    }

    /// Where the rules send traffic counts as well as where they should: the two may differ.
    fn known(&self, protocol: Protocol, address: SocketAddr) -> Known {
        let mut known = Known::default();
        let mut node = Node::new(self.namespaces.clone());
        // Another pod's rules, such as those for Docker's DNS server, do not act on this one.
        let mut on_the_way = self.namespaces.ids().into_iter().collect::<Vec<_>>();
        on_the_way.retain(|&netns| {
            !address.ip().is_loopback()
                && matches!(node.answer(&Query::Namespace { netns }), Answer::Namespace(it) if it.is_host || it.is_node())
        });
        for netns in [self.origin].into_iter().chain(on_the_way) {
            if let Answer::Service(rules) =
                node.answer(&Query::Service { netns, protocol, address })
                && let Some(port) = rules.port
            {
                let backends = port.endpoints.iter().map(|endpoint| endpoint.address).collect();
                known = Known { is_service: true, name: port.name, backends };
                break;
            }
        }
        let spec = self.cluster.as_ref().and_then(|c| c.read(|i| i.service_at(protocol, address)));
        if let Some(spec) = spec.filter(|spec| spec.port.is_some()) {
            known.is_service = true;
            known.name = Some(spec.to_string());
            // kube-proxy falls back to terminating endpoints only where none is ready.
            let has_ready = spec.endpoints.iter().any(|it| it.ready);
            let in_use =
                spec.endpoints.iter().filter(|it| if has_ready { it.ready } else { it.serving });
            known.backends.extend(in_use.map(|endpoint| endpoint.address));
        }
        known
    }
}

/// `known` has the target's own protocol first. The other is tried only where something should
/// take it, as a refusal by a port that never did would be noise.
fn contrasts(address: SocketAddr, known: [(Protocol, Known); 2]) -> Plan {
    let is_tried = |position: usize| {
        position == 0 || known[position].1.is_service || address.port() == DNS_PORT
    };
    let tried = || known.iter().enumerate().filter(|(at, _)| is_tried(*at)).map(|(_, item)| item);
    let mut backends: BTreeMap<IpAddr, u16> = BTreeMap::new();
    for backend in known.iter().flat_map(|(_, known)| &known.backends) {
        backends.entry(backend.ip()).or_insert(backend.port());
    }
    // A Service address answers no ping.
    let ping = |ip| (Icmp, SocketAddr::new(ip, 0));
    let is_service = known.iter().any(|(_, known)| known.is_service);
    let sends = tried().map(|&(protocol, _)| (protocol, address));
    let target = Destination {
        name: known.iter().find_map(|(_, known)| known.name.clone()),
        is_backend: false,
        sends: sends.chain((!is_service).then(|| ping(address.ip()))).collect(),
    };
    let direct = backends.iter().take(MOST_BACKENDS).map(|(&ip, &any_port)| {
        let sends = tried().map(|(protocol, known)| {
            let own = known.backends.iter().find(|backend| backend.ip() == ip);
            (*protocol, own.copied().unwrap_or(SocketAddr::new(ip, any_port)))
        });
        Destination { name: None, is_backend: true, sends: sends.chain([ping(ip)]).collect() }
    });
    Plan {
        destinations: [target].into_iter().chain(direct).collect(),
        backends_left_out: backends.len().saturating_sub(MOST_BACKENDS),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sends(plan: &Plan) -> Vec<String> {
        let all = plan.destinations.iter().flat_map(|destination| &destination.sends);
        all.map(|(protocol, to)| format!("{protocol} {to}")).collect()
    }

    fn service(backends: impl IntoIterator<Item = SocketAddr>) -> Known {
        Known { is_service: true, name: None, backends: backends.into_iter().collect() }
    }

    #[test]
    fn a_port_without_endpoints_borrows_its_siblings_backends() {
        let known = [(Udp, service([])), (Tcp, service("10.0.0.2:5353".parse()))];
        let expected = [
            "udp 10.96.0.1:53",
            "tcp 10.96.0.1:53",
            "udp 10.0.0.2:5353",
            "tcp 10.0.0.2:5353",
            "icmp 10.0.0.2:0",
        ];
        assert_eq!(sends(&contrasts("10.96.0.1:53".parse().unwrap(), known)), expected);
    }

    #[test]
    fn a_plain_address_gets_its_own_protocol_and_a_ping() {
        let known = [(Tcp, Known::default()), (Udp, Known::default())];
        let plan = contrasts("10.0.0.2:80".parse().unwrap(), known);
        assert_eq!(sends(&plan), ["tcp 10.0.0.2:80", "icmp 10.0.0.2:0"]);
    }

    #[test]
    fn a_large_service_is_sampled() {
        let backends = (0..200).map(|n| SocketAddr::from(([10, 0, 0, n], 80)));
        let known = [(Tcp, service(backends)), (Udp, Known::default())];
        let plan = contrasts("10.96.0.1:80".parse().unwrap(), known);
        assert_eq!((sends(&plan).len(), plan.backends_left_out), (1 + 2 * MOST_BACKENDS, 192));
    }
}
