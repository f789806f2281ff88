use events::link::{TunnelConfig, TunnelPeer};
use events::observation::Mac;
use events::{Answer, Query};

use super::sandbox::{Sandbox, ask};

#[test]
#[ignore = "needs root"]
fn bridges_and_their_ports_are_described() {
    let sandbox = Sandbox::new(
        r#"ip link add br7 type bridge nf_call_ip6tables 1
           ip link add port mtu 1400 address 02:00:00:00:00:07 up type veth peer "$(printf 'b\377')"
           ip link set port master br7
           ip link set port type bridge_slave hairpin on
           ip address add 10.7.0.1/24 dev br7
           ip address add 10.8.0.1 peer 10.8.0.2 dev br7
           ip address add fd07::1/64 dev br7"#,
    );
    let (bridge, port) = (sandbox.link("br7"), sandbox.link("port"));
    let addresses: Vec<_> = bridge.addresses.iter().map(ToString::to_string).collect();
    assert_eq!(addresses, ["10.7.0.1/24", "10.8.0.1/32", "fd07::1/64"]);
    assert_eq!((bridge.kind.name(), bridge.up, bridge.hairpin), ("bridge", false, None));
    assert_eq!((bridge.calls_iptables, bridge.calls_ip6tables), (false, true));
    assert_eq!((port.master, port.hairpin, port.mtu), (Some(bridge.index), Some(true), 1400));
    assert_eq!((port.up, port.carrier, port.promiscuous, port.has_xdp), (true, false, true, false));
    assert_eq!(port.mac, Some(Mac([2, 0, 0, 0, 0, 7])));
    assert_eq!(sandbox.link("b\u{fffd}").kind.name(), "veth");
    assert_eq!(sandbox.link("lo").kind.name(), "loopback");
}

#[test]
#[ignore = "needs root"]
fn a_tunnel_has_its_settings_and_peers() {
    let sandbox = Sandbox::new(
        "ip link add uplink type veth peer other
         ip link add vx type vxlan id 4096 dstport 8472 local 192.0.2.1 dev uplink
         ip link add any type vxlan external dstport 4789
         bridge fdb add 02:00:00:00:00:09 dev vx dst 192.0.2.9
         bridge fdb add 02:00:00:00:00:0a dev any dst 192.0.2.10",
    );
    let tunnel = sandbox.link("vx");
    let expected = TunnelConfig {
        vni: Some(4096),
        port: Some(8472),
        local: "192.0.2.1".parse().ok(),
        remote: None,
        device: Some(sandbox.link("uplink").index),
    };
    assert_eq!(tunnel.tunnel, Some(expected));
    assert_eq!(sandbox.link("any").tunnel.unwrap().vni, None);
    let peer = TunnelPeer { mac: Mac([2, 0, 0, 0, 0, 9]), remote: "192.0.2.9".parse().unwrap() };
    assert_eq!(ask!(sandbox, TunnelPeers { device: tunnel.index }), [peer]);
}

#[test]
#[ignore = "needs root"]
fn offloads_follow_ethtool() {
    let sandbox = Sandbox::new("ip link add vx type vxlan id 1 dstport 4789");
    let device = sandbox.link("vx").index;
    let before = ask!(sandbox, Offload { device });
    assert_eq!(before.driver, "vxlan");
    assert_eq!(before.checksum_features, ["tx-checksum-ip-generic", "rx-checksum"]);
    sandbox.run("ethtool -K vx tx-checksum-ip-generic off");
    assert_eq!(ask!(sandbox, Offload { device }).checksum_features, ["rx-checksum"]);
    let absent = sandbox.answer(Query::Offload { netns: sandbox.netns, device: 999 });
    assert!(matches!(absent, Answer::Unavailable(_)));
}
