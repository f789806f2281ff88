//! How a node reaches the pods of the other node.

use super::{Lab, Node, Overlay, Step};

#[derive(Clone, Copy)]
pub struct Tunnel {
    pub vni: u32,
    pub port: u16,
    /// The outer UDP header carries a checksum.
    pub outer_checksum: bool,
}

impl Lab {
    /// Replaces the node's tunnel device with one that has other settings.
    pub fn rebuild_tunnel(&self, node: &Node, tunnel: Tunnel) -> Step {
        node.ip(format!("link del {}", node.tunnel)).then(self.join_overlay(node, tunnel))
    }

    pub(super) fn join_overlay(&self, node: &Node, tunnel: Tunnel) -> Step {
        let Some(peer) = self.nodes.iter().find(|other| other.index != node.index) else {
            return Step::NOTHING;
        };
        let (device, local, remote) = (&node.tunnel, node.address, peer.address);
        let Tunnel { vni, port, outer_checksum } = tunnel;
        let checksum = if outer_checksum { "udpcsum" } else { "noudpcsum" };
        let ethernet = format!("address {}", node.tunnel_mac);
        let (kind, next_hop) = match self.layout.overlay {
            Overlay::None => return node.ip(format!("route add {} via {remote}", peer.pod_net)),
            Overlay::Ipip => (format!("type ipip local {local}"), remote),
            Overlay::Vxlan => (
                format!(
                    "{ethernet} type vxlan id {vni} dstport {port} local {local} dev {} nolearning {checksum}",
                    node.device
                ),
                peer.tunnel_address(),
            ),
            Overlay::Geneve => (
                format!(
                    "{ethernet} type geneve id {vni} dstport {port} remote {remote} {checksum}"
                ),
                peer.tunnel_address(),
            ),
        };
        let link = format!(
            "link add {device} mtu {} up {kind}\n\
             address add {} dev {device}\n\
             route add {} via {next_hop} dev {device} onlink",
            self.pod_mtu(),
            node.tunnel_address(),
            peer.pod_net
        );
        let mac = &peer.tunnel_mac;
        Step::from([
            node.ip(link),
            node.ip(format!("neighbour add {next_hop} lladdr {mac} dev {device}"))
                .only_if(self.layout.overlay != Overlay::Ipip),
            node.bridge_tool(format!("fdb add {mac} dev {device} dst {remote}"))
                .only_if(self.layout.overlay == Overlay::Vxlan),
        ])
    }
}
