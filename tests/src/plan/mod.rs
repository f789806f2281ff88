//! The description of a cluster. Nothing here touches the machine: it all yields [`Step`]s.

mod dice;
mod host;
mod layout;
mod overlay;
mod proxy;
mod service;
mod step;
mod wiring;

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::server::Server;
pub use dice::Dice;
pub use host::{Host, Node, Pod, nth};
pub use layout::{BRIDGED, Layout, Overlay, Proxy, ROUTED};
pub use overlay::Tunnel;
pub use service::{Port, Protocol, Service};
pub use step::Step;

pub struct Lab {
    pub layout: Layout,
    pub dice: Dice,
    pub nodes: Vec<Node>,
    /// The network between the nodes, and a host on it that is their default router and forwards
    /// nothing. It is never traced.
    pub outside: Host,
    pub tunnel: Tunnel,
    pub cluster_net: IpNet,
    pub service_net: IpNet,
    pub node_net: IpNet,
    /// kube-proxy drops what conntrack calls invalid, as it has since Kubernetes 1.15.
    pub drops_invalid: bool,
    pub pods: Vec<Pod>,
    services: Vec<Service>,
    /// Ends every namespace's name, so that scenarios can run side by side.
    tag: String,
    setup: Vec<Step>,
}

impl Lab {
    pub fn new(layout: Layout, mut dice: Dice, tag: &str) -> Self {
        let [cluster_net, service_net, node_net] = [(); 3].map(|()| dice.network(layout.ipv6));
        let (service_net, node_net) = (dice.subnet(service_net), dice.subnet(node_net));
        let outside = Host {
            netns: format!("outside-{tag}"),
            address: nth(node_net, 1),
            device: "lan".into(),
        };
        let node = |index| {
            let name = format!("node{}", index + 1);
            let host = Host {
                netns: format!("{name}-{tag}"),
                address: dice.address(node_net),
                device: dice.device(&["eth", "ens", "enp0s"]),
            };
            Node {
                host,
                index,
                name,
                pod_net: dice.subnet(cluster_net),
                bridge: dice.device(&["cni", "cbr", "kube-br"]),
                tunnel: dice.device(&["flannel.", "overlay", "tun.cni"]),
                tunnel_mac: dice.mac(),
            }
        };
        let nodes = (0..layout.nodes).map(node).collect();
        let tunnel = Tunnel {
            vni: dice.fresh(1000..5000).into(),
            port: dice.pick(&[4789, 8472, 6081, 14789]),
            outer_checksum: true,
        };
        Self {
            layout,
            dice,
            nodes,
            outside,
            tunnel,
            cluster_net,
            service_net,
            node_net,
            drops_invalid: true,
            pods: Vec::new(),
            services: Vec::new(),
            tag: tag.into(),
            setup: Vec::new(),
        }
    }

    pub fn first_node(&self) -> Node {
        self.nodes[0].clone()
    }

    /// The second node, or the only one.
    pub fn last_node(&self) -> Node {
        self.nodes[self.nodes.len() - 1].clone()
    }

    /// Adds a step to the healthy set-up.
    pub fn given(&mut self, step: impl Into<Step>) {
        self.setup.push(step.into());
    }

    /// A pod that is described but not created: [`Self::start_pod`] does that.
    pub fn future_pod(&mut self, node: &Node, name: &str) -> Pod {
        let host = Host {
            netns: format!("{name}-{}", self.tag),
            address: self.dice.address(node.pod_net),
            device: "eth0".into(),
        };
        let veth = self.dice.device(if self.layout.bridged { &["veth"] } else { &["cali", "lxc"] });
        Pod { host, node: node.index, veth, port: self.dice.port() }
    }

    pub fn pod(&mut self, node: &Node, name: &str) -> Pod {
        let pod = self.future_pod(node, name);
        self.pods.push(pod.clone());
        pod
    }

    /// A pod that runs `server` on its [`Pod::port`].
    pub fn server_pod(&mut self, node: &Node, name: &str, server: Server) -> Pod {
        let mut pod = self.pod(node, name);
        if server.speaks_dns() {
            pod.port = 53;
        }
        self.given(pod.serve(server, pod.port));
        pod
    }

    /// The cluster's DNS Service, in front of one dnsmasq pod.
    pub fn dns(&mut self, node: &Node) -> (Pod, Service) {
        let pod = self.server_pod(node, "dns", Server::Dnsmasq);
        let service = self.dns_service(&[&pod]);
        (pod, service)
    }

    pub fn dns_service(&mut self, pods: &[&Pod]) -> Service {
        let ports = [("dns", Protocol::Udp), ("dns-tcp", Protocol::Tcp)];
        self.service("kube-system/kube-dns", 53, &ports, pods)
    }

    /// A Service with a NodePort, in front of one pod that serves HTTP and echoes UDP.
    pub fn app(&mut self, node: &Node) -> (Pod, Service) {
        let pod = self.server_pod(node, "app", Server::App);
        let service = self.app_service(&[&pod]);
        (pod, service)
    }

    pub fn app_service(&mut self, pods: &[&Pod]) -> Service {
        let name = self.dice.pick(&["shop/cart", "billing/ledger", "default/api", "media/thumbs"]);
        let port = self.dice.port();
        self.service(name, port, &[("http", Protocol::Tcp), ("echo", Protocol::Udp)], pods)
    }

    pub fn service(
        &mut self,
        name: &str,
        port: u16,
        ports: &[(&'static str, Protocol)],
        pods: &[&Pod],
    ) -> Service {
        let port_of = |&(name, protocol)| Port { name, protocol, endpoints: Vec::new() };
        let service = Service {
            name: name.into(),
            address: self.dice.address(self.service_net),
            port,
            node_port: (port != 53).then(|| self.dice.fresh(30_000..32_768)),
            ports: ports.iter().map(port_of).collect(),
            local_only: false,
        };
        self.services.push(service.backed_by(pods));
        service.backed_by(pods)
    }

    pub fn node_port(&self, node: &Node, service: &Service) -> SocketAddr {
        node.at(service.node_port.expect("the Service has a NodePort"))
    }

    /// Has every node's kube-proxy rewrite its rules, with `changed` in place of its namesake.
    pub fn sync(&self, changed: &Service) -> Step {
        let current = |service: &Service| match service.address == changed.address {
            true => changed.clone(),
            false => service.clone(),
        };
        let services: Vec<_> = self.services.iter().map(current).collect();
        self.nodes.iter().map(|node| proxy::sync(self, node, &services)).collect()
    }

    /// Applies `iptables-restore` lines with this cluster's back end and family.
    pub fn iptables(&self, host: &Host, table: &str, rules: impl AsRef<str>) -> Step {
        host.restore(self.layout.iptables(), table, rules)
    }

    /// An address that nothing in the lab has.
    pub fn far_address(&mut self) -> IpAddr {
        let network = self.dice.network(self.layout.ipv6);
        self.dice.address(network)
    }

    /// The namespaces that a tracer on this node is fenced to.
    pub fn namespaces_of(&self, node: &Node) -> Vec<String> {
        let pods = self.pods.iter().filter(|pod| pod.node == node.index);
        std::iter::once(&node.netns).chain(pods.map(|pod| &pod.netns)).cloned().collect()
    }

    /// Everything that makes the healthy cluster.
    pub fn build(&self) -> Step {
        let rules = |node| proxy::install(self, node).then(proxy::sync(self, node, &self.services));
        Step::from([
            self.wire_nodes(),
            self.pods.iter().map(|pod| self.start_pod(pod)).collect(),
            self.nodes.iter().map(rules).collect(),
            self.await_links(),
            Step::All(self.setup.clone()),
        ])
    }
}
