//! kube-proxy's rules in each of its modes, with its chain names and comments.

mod iptables;
mod ipvs;
mod nftables;

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Lab, Node, Pod, Port, Proxy, Service, Step};

/// What is set up once: the hooks, and the CNI's masquerade of traffic that leaves the cluster.
pub fn install(lab: &Lab, node: &Node) -> Step {
    match lab.layout.proxy {
        Proxy::IptablesNft | Proxy::IptablesLegacy => iptables::install(lab, node),
        Proxy::Nftables => nftables::install(lab, node),
        Proxy::Ipvs => iptables::install(lab, node).then(ipvs::install(lab, node)),
    }
}

/// Rewrites all Service rules.
pub fn sync(lab: &Lab, node: &Node, services: &[Service]) -> Step {
    let ports = services.iter().flat_map(|service| {
        service.ports.iter().map(move |port| {
            let usable = |pod: &&Pod| !service.local_only || pod.node == node.index;
            ServicePort { service, port, endpoints: port.endpoints.iter().filter(usable).collect() }
        })
    });
    let ports: Vec<_> = ports.collect();
    match lab.layout.proxy {
        Proxy::IptablesNft | Proxy::IptablesLegacy => iptables::sync(lab, node, &ports),
        Proxy::Nftables => nftables::sync(lab, node, &ports),
        Proxy::Ipvs => ipvs::sync(lab, node, &ports),
    }
}

struct ServicePort<'a> {
    service: &'a Service,
    port: &'a Port,
    /// Those that this node may use.
    endpoints: Vec<&'a Pod>,
}

impl ServicePort<'_> {
    /// Such as `kube-system/kube-dns:dns`.
    fn name(&self) -> String {
        format!("{}:{}", self.service.name, self.port.name)
    }

    /// The base-32 digest in a chain's name.
    fn digest(&self, endpoint: Option<&Pod>, length: usize) -> String {
        let letter = |position: usize| {
            let mut hasher = DefaultHasher::new();
            (self.name(), endpoint.map(Pod::endpoint), position).hash(&mut hasher);
            char::from(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"[hasher.finish() as usize % 32])
        };
        (0..length).map(letter).collect()
    }
}
