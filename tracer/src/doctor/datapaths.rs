//! What carries a node's traffic, and so which probes a trace will use.

use std::collections::BTreeSet;

use super::survey::Survey;
use events::kernel::LinkKind;

/// Stable names.
pub fn of(node: &Survey) -> BTreeSet<&'static str> {
    let has_link = |kind| node.namespace.links.iter().any(|link| link.kind == kind);
    let programs = || node.socket_programs.iter().chain(&node.tc_programs);
    let is_vendors =
        |starts: [&str; 2]| programs().any(|name| starts.iter().any(|it| name.starts_with(it)));
    let found = [
        ("netfilter", node.backends.iter().any(|it| !it.is_empty())),
        ("socket-balancing", !node.socket_programs.is_empty()),
        ("tc-programs", !node.tc_programs.is_empty()),
        ("cilium", is_vendors(["cil_", "cilium_"])),
        ("calico-ebpf", is_vendors(["cali_", "calico_"])),
        ("netkit", has_link(LinkKind::Netkit)),
        ("xdp", node.links().any(|link| link.has_xdp)),
        ("openvswitch", has_link(LinkKind::OpenVswitch)),
        ("wireguard", has_link(LinkKind::Wireguard)),
        ("ipsec", node.ipsec_associations > 0),
    ];
    found.into_iter().filter_map(|(name, is_there)| is_there.then_some(name)).collect()
}
