//! The things that can be broken. Each gives `None` where the path has no such thing.

use std::net::{Ipv4Addr, Ipv6Addr};

use nix::sys::signal::Signal::SIGSTOP;

use super::{Fault, Path};
use crate::plan::{Host, Lab, Node, Overlay, Pod, Step};
use crate::server::Server;

type Make = fn(&mut Lab, &Path) -> Option<Fault>;

/// A kind is drawn first, so that each is as likely as the others.
pub const KINDS: [(&str, &[Make]); 11] = [
    ("link", &[veth_down, pod_device_down, bridge_down, tunnel_down]),
    ("master", &[no_master, other_master]),
    ("address", &[server_loses_address, bridge_loses_address, node_takes_address]),
    ("MAC", &[server_changes_mac, gateway_changes_mac, tunnel_changes_mac]),
    ("route", &[route_deleted, refusing_route, route_by_uplink, server_has_no_way_back]),
    ("rule", &[refusing_rule, rule_to_other_table]),
    ("neighbour", &[wrong_neighbour, wrong_gateway_entry, tunnel_neighbour_deleted]),
    ("FDB", &[wrong_bridge_port, peer_deleted, wrong_peer]),
    ("sysctl", &[forwarding_off, device_forwarding_off, bridge_netfilter_off, arp_ignored]),
    ("filter", &[iptables_on_node, iptables_in_pod, nftables_on_node]),
    ("listener", &[server_gone, server_stopped, server_on_localhost, wrong_target_port]),
];

fn fault(step: impl Into<Step>, causes: &'static str, names: &[&dyn ToString]) -> Option<Fault> {
    Some(Fault {
        step: step.into(),
        causes,
        names: names.iter().map(|it| it.to_string()).collect(),
    })
}

fn only_if(condition: bool) -> Option<()> {
    condition.then_some(())
}

impl Path {
    /// The client's end or the server's.
    fn end(&self, lab: &mut Lab) -> (&Node, &Pod) {
        lab.dice.pick(&[(&self.near, &self.client), (&self.far, &self.server)])
    }

    /// One node and the other, if a tunnel joins them.
    fn tunnel(&self, lab: &mut Lab) -> Option<(&Node, &Node)> {
        only_if(lab.layout.overlay == Overlay::Vxlan)?;
        Some(lab.dice.pick(&[(&self.near, &self.far), (&self.far, &self.near)]))
    }
}

fn set_link(host: &Host, device: &str, words: impl std::fmt::Display) -> Step {
    host.ip(format!("link set {device} {words}"))
}

fn rule(lab: &Lab, node: &Node, words: String) -> Step {
    node.run(format!("ip {} rule add {words}", lab.layout.by_family("-4", "-6")))
}

/// The node's device that leads to the pod.
fn way_to<'a>(lab: &Lab, node: &'a Node, pod: &'a Pod) -> &'a str {
    if lab.layout.bridged { &node.bridge } else { &pod.veth }
}

fn veth_down(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, pod) = path.end(lab);
    fault(set_link(node, &pod.veth, "down"), "link-down", &[&pod.veth])
}

fn pod_device_down(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (_, pod) = path.end(lab);
    fault(set_link(pod, &pod.device, "down"), "link-down", &[&pod.netns])
}

fn bridge_down(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, _) = only_if(lab.layout.bridged).map(|()| path.end(lab))?;
    fault(set_link(node, &node.bridge, "down"), "link-down", &[&node.bridge])
}

fn tunnel_down(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, _) = path.tunnel(lab)?;
    fault(
        set_link(node, &node.tunnel, "down"),
        "link-down tunnel-port-mismatch",
        &[&node.tunnel, &"is down"],
    )
}

fn no_master(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, pod) = only_if(lab.layout.bridged).map(|()| path.end(lab))?;
    fault(set_link(node, &pod.veth, "nomaster"), "link-off-bridge", &[&pod.veth])
}

fn other_master(lab: &mut Lab, path: &Path) -> Option<Fault> {
    only_if(lab.layout.bridged)?;
    let ((node, pod), bridge) = (path.end(lab), lab.dice.device(&["br"]));
    let make = node.ip(format!("link add {bridge} up type bridge"));
    let join = set_link(node, &pod.veth, format!("master {bridge}"));
    fault([make, join], "link-off-bridge", &[&pod.veth, &bridge])
}

fn server_loses_address(_: &mut Lab, Path { server, .. }: &Path) -> Option<Fault> {
    let flush = server.ip(format!("address flush dev {} scope global", server.device));
    fault(flush, "address-missing neighbour-unanswered", &[&server.address])
}

fn bridge_loses_address(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, _) = only_if(lab.layout.bridged).map(|()| path.end(lab))?;
    let flush = node.ip(format!("address flush dev {} scope global", node.bridge));
    fault(flush, "address-missing wrong-route", &[&node.bridge])
}

fn node_takes_address(_: &mut Lab, Path { far, server, .. }: &Path) -> Option<Fault> {
    let take = far.ip(format!("address add {} dev lo", server.address));
    fault(take, "duplicate-address", &[&server.address, &server.veth])
}

fn server_changes_mac(lab: &mut Lab, Path { far, server, .. }: &Path) -> Option<Fault> {
    let (old, new) = (lab.dice.mac(), lab.dice.mac());
    let way = way_to(lab, far, server);
    let learnt =
        format!("neighbour replace {} dev {way} lladdr {old} nud reachable", server.address);
    let change = set_link(server, &server.device, format!("address {new}"));
    fault([change, far.ip(learnt)], "neighbour-stale", &[&old, &new])
}

fn gateway_changes_mac(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let ((node, pod), mac) = (path.end(lab), lab.dice.mac());
    only_if(!lab.layout.bridged)?;
    fault(set_link(node, &pod.veth, format!("address {mac}")), "neighbour-stale", &[&mac])
}

fn tunnel_changes_mac(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let ((node, peer), mac) = (path.tunnel(lab)?, lab.dice.mac());
    let (address, own) = (peer.tunnel_address(), &node.tunnel);
    let kept = node.ip(format!("neighbour replace {address} lladdr {} dev {own}", peer.tunnel_mac));
    fault([set_link(node, own, format!("address {mac}")), kept], "tunnel-stale-mac", &[&mac])
}

fn route_deleted(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, pod) = path.end(lab);
    let prefix = if lab.layout.bridged { node.pod_net } else { pod.address.into() };
    let delete = node.ip(format!("route del {prefix} dev {}", way_to(lab, node, pod)));
    fault(delete, "no-route wrong-route", &[&way_to(lab, node, pod)])
}

fn refusing_route(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, server) = (lab.dice.pick(&[&path.near, &path.far]), path.server.address);
    let kind = lab.dice.pick(&["blackhole", "unreachable", "prohibit"]);
    fault(node.ip(format!("route replace {kind} {server}")), "no-route", &[&kind, &server])
}

fn route_by_uplink(lab: &mut Lab, Path { far, server, .. }: &Path) -> Option<Fault> {
    let route = far.ip(format!("route replace {} via {}", server.address, lab.outside.address));
    fault(route, "wrong-route", &[&server.address, &far.device])
}

fn server_has_no_way_back(lab: &mut Lab, Path { server, .. }: &Path) -> Option<Fault> {
    only_if(!lab.layout.bridged || lab.layout.nodes > 1)?;
    let delete = server.ip(format!("route del {}", lab.layout.by_family("0.0.0.0/0", "::/0")));
    fault(delete, "no-route", &[&server.netns])
}

fn refusing_rule(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, priority) = (lab.dice.pick(&[&path.near, &path.far]), lab.dice.port());
    let kind = lab.dice.pick(&["blackhole", "unreachable", "prohibit"]);
    let words = format!("priority {priority} to {} {kind}", path.server.address);
    fault(rule(lab, node, words), "no-route", &[&priority])
}

fn rule_to_other_table(lab: &mut Lab, Path { far, server, .. }: &Path) -> Option<Fault> {
    let (priority, table) = (lab.dice.port(), lab.dice.fresh(300..900));
    let route = far.ip(format!("route add default via {} table {table}", lab.outside.address));
    let words = format!("priority {priority} to {} lookup {table}", server.address);
    fault([route, rule(lab, far, words)], "wrong-route", &[&priority, &table])
}

fn wrong_neighbour(lab: &mut Lab, Path { far, server, .. }: &Path) -> Option<Fault> {
    let mac = lab.dice.mac();
    let entry = format!(
        "neighbour replace {} dev {} lladdr {mac}",
        server.address,
        way_to(lab, far, server)
    );
    fault(far.ip(entry), "neighbour-stale", &[&mac, &server.address])
}

fn wrong_gateway_entry(lab: &mut Lab, Path { near, client, .. }: &Path) -> Option<Fault> {
    // Bridge netfilter gives the frame a new MAC address after DNAT.
    only_if(!lab.layout.bridged)?;
    let (mac, gateway) = (lab.dice.mac(), lab.gateway(near));
    let entry = format!("neighbour replace {gateway} dev {} lladdr {mac}", client.device);
    fault(client.ip(entry), "neighbour-stale", &[&mac, &gateway])
}

fn tunnel_neighbour_deleted(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, peer) = path.tunnel(lab)?;
    let delete = node.ip(format!("neighbour del {} dev {}", peer.tunnel_address(), node.tunnel));
    fault(delete, "neighbour-unanswered", &[&peer.tunnel_address(), &node.tunnel])
}

fn wrong_bridge_port(lab: &mut Lab, Path { far, server, other, .. }: &Path) -> Option<Fault> {
    let mac = only_if(lab.layout.bridged).map(|()| lab.dice.mac())?;
    let steps = [
        set_link(server, &server.device, format!("address {mac}")),
        far.ip(format!("neighbour replace {} dev {} lladdr {mac}", server.address, far.bridge)),
        far.bridge_tool(format!("fdb replace {mac} dev {} master static sticky", other.veth)),
    ];
    fault(steps, "forwarding-entry-wrong", &[&mac, &other.veth])
}

fn peer_deleted(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, peer) = path.tunnel(lab)?;
    let delete = node.bridge_tool(format!("fdb del {} dev {}", peer.tunnel_mac, node.tunnel));
    fault(delete, "forwarding-entry-wrong", &[&peer.tunnel_mac, &node.tunnel])
}

fn wrong_peer(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let ((node, peer), old) = (path.tunnel(lab)?, lab.dice.address(lab.node_net));
    let entry =
        node.bridge_tool(format!("fdb replace {} dev {} dst {old}", peer.tunnel_mac, node.tunnel));
    fault(entry, "forwarding-entry-wrong tunnel-wrong-peer", &[&old, &node.tunnel])
}

fn forwarding_off(lab: &mut Lab, path: &Path) -> Option<Fault> {
    only_if(!lab.layout.bridged || lab.layout.nodes > 1)?;
    let key = lab.layout.by_family("ipv4/ip_forward", "ipv6/conf/all/forwarding");
    fault(path.end(lab).0.sysctl(key, 0), "forwarding-disabled", &[&key.replace('/', ".")])
}

fn device_forwarding_off(lab: &mut Lab, path: &Path) -> Option<Fault> {
    only_if(!lab.layout.ipv6 && (!lab.layout.bridged || lab.layout.nodes > 1))?;
    let (node, pod) = path.end(lab);
    let device = way_to(lab, node, pod);
    fault(
        node.sysctl(format!("ipv4/conf/{device}/forwarding"), 0),
        "forwarding-disabled",
        &[&device],
    )
}

fn bridge_netfilter_off(lab: &mut Lab, path: &Path) -> Option<Fault> {
    only_if(lab.layout.bridged && lab.layout.nodes == 1)?;
    let name = lab.bridge_netfilter_setting();
    fault(path.near.sysctl(format!("bridge/{name}"), 0), "reply-bridged-past-nat", &[&name])
}

fn arp_ignored(lab: &mut Lab, Path { far, server, .. }: &Path) -> Option<Fault> {
    only_if(!lab.layout.ipv6)?;
    let forget = |host: &Host| host.ip("neighbour flush all");
    let steps = [server.sysctl("ipv4/conf/all/arp_ignore", 8), forget(server), forget(far)];
    fault(steps, "neighbour-unanswered", &[&"arp_ignore", &server.netns])
}

fn iptables(lab: &mut Lab, host: &Host, chain: &str, pod: &Pod) -> Option<Fault> {
    let (verdict, side) = (lab.dice.pick(&["DROP", "REJECT"]), lab.dice.pick(&["-s", "-d"]));
    let chain = if chain == "INPUT" && side == "-s" { "OUTPUT" } else { chain };
    let label = lab.dice.device(&["guard-"]);
    let rule =
        format!("-I {chain} {side} {} -m comment --comment {label} -j {verdict}", pod.address);
    fault(lab.iptables(host, "filter", rule), "rule-drop rule-reject", &[&label])
}

fn iptables_on_node(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (node, _) = path.end(lab);
    iptables(lab, node, "FORWARD", &path.server)
}

fn iptables_in_pod(lab: &mut Lab, path: &Path) -> Option<Fault> {
    iptables(lab, &path.server, "INPUT", &path.server)
}

fn nftables_on_node(lab: &mut Lab, path: &Path) -> Option<Fault> {
    let (table, hook) =
        (lab.dice.device(&["guard"]), lab.dice.pick(&["prerouting", "forward", "postrouting"]));
    let rule = format!("{} saddr {} drop", lab.layout.nft_family(), path.client.address);
    let script = format!(
        "table inet {table} {{ chain c {{ type filter hook {hook} priority 0; {rule}; }}; }}"
    );
    fault(path.end(lab).0.nft(script), "rule-drop", &[&table])
}

fn server_gone(_: &mut Lab, Path { server, .. }: &Path) -> Option<Fault> {
    fault(server.stop_servers(), "nothing-listens", &[&server.endpoint()])
}

fn server_stopped(_: &mut Lab, Path { server, .. }: &Path) -> Option<Fault> {
    fault(server.signal_server(server.port, SIGSTOP), "server-silent", &[&server.netns])
}

fn server_on_localhost(lab: &mut Lab, Path { server, .. }: &Path) -> Option<Fault> {
    let loopback = lab.layout.by_family(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
    let restart = [server.stop_servers(), server.serve(Server::AppOn(loopback), server.port)];
    fault(restart, "listens-on-localhost", &[&loopback])
}

fn wrong_target_port(lab: &mut Lab, Path { server, service, .. }: &Path) -> Option<Fault> {
    let mistaken = Pod { port: lab.dice.port(), ..server.clone() };
    fault(
        lab.sync(&service.backed_by(&[&mistaken])),
        "nothing-listens",
        &[&mistaken.port, &server.port],
    )
}
