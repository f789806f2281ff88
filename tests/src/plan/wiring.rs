//! Devices, addresses and routes of nodes and pods.

use super::{Host, Lab, Node, Overlay, Pod, Step};
use crate::feature::Feature;

/// A routed pod's gateway, which no device has.
const GATEWAY: (&str, &str) = ("169.254.1.1", "fe80::ecee:eeff:feee:eeee");
const VETH_MAC: &str = "ee:ee:ee:ee:ee:ee";

impl Lab {
    pub fn pod_mtu(&self) -> u32 {
        if self.layout.overlay == Overlay::None { 1500 } else { 1420 }
    }

    /// The gateway of that node's pods.
    pub fn gateway(&self, node: &Node) -> String {
        match self.layout.bridged {
            true => node.gateway().to_string(),
            false => self.layout.by_family(GATEWAY.0, GATEWAY.1).into(),
        }
    }

    pub(super) fn wire_nodes(&self) -> Step {
        let each =
            |step: fn(&Self, &Node) -> Step| self.nodes.iter().map(|n| step(self, n)).collect();
        Step::from([
            self.create_host(&self.outside, false),
            each(|lab, node| lab.create_host(node, true)),
            self.wire_outside(),
            each(Self::wire_node),
        ])
    }

    pub fn start_pod(&self, pod: &Pod) -> Step {
        let (node, mtu) = (&self.nodes[pod.node], self.pod_mtu());
        let Pod { veth, host: Host { netns, address, device }, .. } = pod;
        let pair =
            format!("link add {veth} mtu {mtu} type veth peer {device} mtu {mtu} netns {netns}");
        let pod_up = format!("link set lo up\nlink set {device} up");
        let (on_node, in_pod) = if self.layout.bridged {
            let (bridge, length) = (&node.bridge, node.pod_net.prefix_len());
            (
                format!(
                    "link set {veth} master {bridge} up\nlink set {veth} type bridge_slave hairpin on"
                ),
                format!(
                    "address add {address}/{length} dev {device}\nroute add default via {}",
                    node.gateway()
                ),
            )
        } else {
            let gateway = self.gateway(node);
            (
                format!("link set {veth} address {VETH_MAC} up\nroute add {address} dev {veth}"),
                format!(
                    "address add {address} dev {device}\n\
                     route add {gateway} dev {device}\n\
                     neighbour add {gateway} lladdr {VETH_MAC} dev {device}\n\
                     route add default via {gateway} dev {device}"
                ),
            )
        };
        [
            self.create_host(pod, false),
            node.ip(pair),
            node.ip(on_node),
            pod.ip(pod_up),
            pod.ip(in_pod),
        ]
        .into()
    }

    /// Ends a pod as a runtime does: its server, its veth, then its namespace.
    pub fn delete_pod(&self, pod: &Pod) -> Step {
        let netns = pod.netns.clone();
        Step::from([
            pod.stop_servers(),
            self.nodes[pod.node].ip(format!("link del {}", pod.veth)),
            Step::action(move |stage| stage.delete_namespace(&netns)),
        ])
    }

    /// The setting that sends bridged packets of this cluster's family through netfilter.
    pub fn bridge_netfilter_setting(&self) -> &'static str {
        self.layout.by_family("bridge-nf-call-iptables", "bridge-nf-call-ip6tables")
    }

    pub fn await_path(&self, from: &Host, to: &Host) -> Step {
        let (from, to) = (from.clone(), to.clone());
        Step::action(move |stage| stage.await_path(&from, &to))
    }

    pub fn await_quiet(&self, host: &Host) -> Step {
        let netns = host.netns.clone();
        Step::action(move |stage| stage.await_quiet(&netns))
    }

    /// Devices take a moment to start passing frames.
    pub(super) fn await_links(&self) -> Step {
        let pods: Vec<_> = self.pods.iter().map(|pod| pod.host.clone()).collect();
        let mut pairs: Vec<_> =
            self.nodes.iter().map(|node| (node.host.clone(), self.outside.clone())).collect();
        for (index, pod) in pods.iter().enumerate() {
            pairs.push((pod.clone(), self.outside.clone()));
            pairs.extend(pods[..index].iter().take(4).map(|other| (pod.clone(), other.clone())));
        }
        Step::action(move |stage| pairs.iter().try_for_each(|(a, b)| stage.await_path(a, b)))
    }

    /// A new namespace copies some settings from the machine, so each is set here.
    fn create_host(&self, host: &Host, is_node: bool) -> Step {
        let mut steps = vec![host.create()];
        for scope in ["all", "default"] {
            steps.extend([
                host.sysctl(format!("ipv4/conf/{scope}/rp_filter"), 0),
                host.sysctl(format!("ipv4/conf/{scope}/forwarding"), u8::from(is_node)),
                host.sysctl(format!("ipv6/conf/{scope}/forwarding"), u8::from(is_node)),
                host.sysctl(format!("ipv6/conf/{scope}/accept_dad"), 0),
                host.sysctl(format!("ipv6/conf/{scope}/disable_ipv6"), u8::from(!self.layout.ipv6)),
            ]);
        }
        let host = host.clone();
        steps.push(Step::action(move |stage| {
            let calls =
                |family| host.sysctl(format!("bridge/bridge-nf-call-{family}"), u8::from(is_node));
            let both = calls("iptables").then(calls("ip6tables"));
            stage.apply(&both.only_if(Feature::BridgeNetfilter.is_present()))
        }));
        Step::All(steps)
    }

    /// The outside end of a node's uplink.
    pub fn switch_port(&self, node: &Node) -> String {
        format!("port{}", node.index)
    }

    fn wire_outside(&self) -> Step {
        let Host { netns, address, device: lan } = self.outside.clone();
        let mut ports: Vec<_> = self.nodes.iter().map(|node| self.switch_port(node)).collect();
        let mut lines = vec![match self.layout.relayed {
            true => format!("link add {lan} type veth peer lan-port\nlink set lan-port arp off up"),
            false => {
                format!("link add {lan} address 02:00:00:00:00:01 type bridge mcast_snooping 0")
            }
        }];
        for (node, port) in self.nodes.iter().zip(&ports) {
            let joined =
                if self.layout.relayed { "arp off".into() } else { format!("master {lan}") };
            lines.push(format!(
                "link add {port} type veth peer {} netns {}",
                node.device, node.netns
            ));
            lines.push(format!("link set {port} {joined} up"));
        }
        lines.push(format!("link set lo up\nlink set {lan} up"));
        lines.push(format!("address add {address}/{} dev {lan}", self.node_net.prefix_len()));
        // With no route at all, IPv6 would answer for the unreachable rest of the world.
        lines.push(format!("route add blackhole {}", self.layout.by_family("0.0.0.0/0", "::/0")));
        ports.push("lan-port".into());
        let relay = Step::action(move |stage| stage.start_relay(&netns, &ports));
        self.outside.ip(lines.join("\n")).then(relay.only_if(self.layout.relayed))
    }

    fn wire_node(&self, node: &Node) -> Step {
        let Node { bridge, host: Host { address, device, .. }, .. } = node;
        let uplink = format!(
            "link set lo up\nlink set {device} up\n\
             address add {address}/{} dev {device}\nroute add default via {}",
            self.node_net.prefix_len(),
            self.outside.address
        );
        let pods = match self.layout.bridged {
            // A bridge with no address of its own would change it as ports come and go.
            true => format!(
                "link add {bridge} address 02:00:00:00:01:0{} up type bridge mcast_snooping 0\n\
                 address add {}/{} dev {bridge}",
                node.index,
                node.gateway(),
                node.pod_net.prefix_len()
            ),
            false => format!("route add blackhole {}", node.pod_net),
        };
        [node.ip(uplink), node.ip(pods), self.join_overlay(node, self.tunnel)].into()
    }
}
