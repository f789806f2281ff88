//! The checks that the lab cannot stage: they need a certain card, CNI or kernel.

use super::survey::Survey;
use super::{Note, blind_spots, mtu, risks};
use events::link::{Link, Offload, TunnelConfig};

fn link(index: u32, name: &str, kind: &str, mtu: u32) -> Link {
    Link { index, name: name.into(), kind: kind.into(), mtu, up: true, ..Link::default() }
}

fn calico_on(driver: &str) -> Survey {
    let tunnel = Some(TunnelConfig { vni: Some(4096), ..TunnelConfig::default() });
    let offload = |driver: &str| Offload {
        driver: driver.into(),
        checksum_features: vec!["tx-checksum-ip-generic".into()],
    };
    let mut node = Survey { uplink: Some(2), ..Survey::default() };
    node.namespace.links = vec![
        link(2, "ens192", "", 1500),
        Link { tunnel, ..link(3, "vxlan.calico", "vxlan", 1450) },
        link(4, "cali1", "veth", 1450),
    ];
    node.offloads = [(2, offload(driver)), (3, offload("vxlan"))].into();
    node.underlays = [(3, (2, false))].into();
    node
}

fn notes(node: &Survey) -> Vec<Note> {
    let hidden = blind_spots::on_devices(node).chain(blind_spots::socket_balancing(node));
    let risks = risks::all(node).chain(risks::neighbour_tables(node));
    risks.chain(mtu::mismatches(node)).chain(hidden).collect()
}

fn names(node: &Survey) -> Vec<&'static str> {
    notes(node).iter().map(|note| note.name).collect()
}

#[test]
fn tunnel_offload_is_a_risk_only_on_a_card_known_for_it() {
    assert_eq!(notes(&calico_on("virtio_net")), []);
    let mut node = calico_on("vmxnet3");
    let [note] = &notes(&node)[..] else { panic!() };
    assert_eq!(note.commands, ["ethtool -K vxlan.calico tx-checksum-ip-generic off"]);
    node.offloads.get_mut(&3).unwrap().checksum_features.clear();
    assert_eq!(notes(&node), []);
}

#[test]
fn an_ipv6_underlay_needs_more_room() {
    let mut node = calico_on("ena");
    node.underlays.insert(3, (2, true));
    assert_eq!(notes(&node)[0].commands, ["ip link set vxlan.calico mtu 1430"]);
}

#[test]
fn tables_are_a_risk_from_four_fifths_full() {
    for (count, expected) in
        [(799, &[][..]), (800, &["conntrack-nearly-full", "neighbours-nearly-full"])]
    {
        let mut node = calico_on("ena");
        node.settings.insert("net/netfilter/nf_conntrack_max".into(), Some("1000".into()));
        node.settings.insert("net/netfilter/nf_conntrack_count".into(), Some(count.to_string()));
        (node.neighbours[1].entries, node.neighbours[1].limit) = (count, 1000);
        assert_eq!(names(&node), expected);
    }
}

#[test]
fn what_hides_the_path_is_named() {
    let mut node = calico_on("ena");
    node.socket_programs.push("cil_sock4_connect".into());
    node.namespace.links[0].has_xdp = true;
    node.namespace
        .links
        .extend([link(5, "lxc1", "netkit", 1450), link(6, "wg0", "wireguard", 1420)]);
    assert_eq!(names(&node), ["netkit", "xdp", "encrypted-overlay", "socket-load-balancing"]);
    node.has_kprobes = true;
    assert_eq!(names(&node), ["xdp"]);
    let datapaths = Vec::from_iter(super::datapaths::of(&node));
    assert_eq!(datapaths, ["cilium", "netkit", "socket-balancing", "wireguard", "xdp"]);
}
