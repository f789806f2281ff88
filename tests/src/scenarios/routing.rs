//! The node will not forward the packet, or sends it where no answer comes from.

use std::ops::Range;

use super::prelude::*;

pub fn add(all: &mut Catalogue) {
    all.add("routing/forwarding-off", &[ROUTED, ROUTED.ipv6()], forwarding_off);
    all.add("routing/forwarding-off-on-device", &[ROUTED], forwarding_off_on_device);
    all.add("routing/reverse-path-filter", &[ROUTED.vxlan()], reverse_path_filter);
    all.add("routing/no-route", &[ROUTED.two_nodes(), BRIDGED.two_nodes().ipv6()], no_route);
    all.add("routing/blackhole-route", &[ROUTED], blackhole_route);
    all.add("routing/mark-selects-wrong-table", &[ROUTED, ROUTED.ipv6()], mark_selects_wrong_table);
    all.add("routing/not-masqueraded", &[BRIDGED, ROUTED.ipv6()], not_masqueraded);
    all.add("routing/no-neighbour", &[BRIDGED, BRIDGED.ipv6()], no_neighbour);
    all.add("routing/stale-neighbour", &[BRIDGED], stale_neighbour);
    all.add("routing/port-left-bridge", &[BRIDGED], port_left_bridge);
    all.add("routing/no-neighbour-for-reply", &[BRIDGED], no_neighbour_for_reply);
    all.add("routing/no-next-hop", &[ROUTED.two_nodes()], no_next_hop);
    all.add("routing/neighbour-table-full", &[ROUTED, ROUTED.ipv6()], neighbour_table_full);
    all.add("routing/ping-to-service", &[BRIDGED], ping_to_service);
    all.add("routing/bridge-down", &[BRIDGED], bridge_down);
    all.add("routing/left-unanswered", &[BRIDGED, ROUTED.ipv6()], left_unanswered);
}

fn forwarding_off(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let key = lab.layout.by_family("ipv4/ip_forward", "ipv6/conf/all/forwarding");
    let expect = Expect::failed("forwarding-disabled").naming(&[&key.replace('/', ".")]);
    Case::fault(node.sysctl(key, 0))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .printed_fix(node.sysctl(key, 1))
}

fn forwarding_off_on_device(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, app) = lab.app(&node);
    let set = |value| node.sysctl(format!("ipv4/conf/{}/forwarding", web.veth), value);
    let expect =
        Expect::failed("forwarding-disabled").naming(&[&format!("{}.forwarding", web.veth)]);
    Case::fault(set(0)).attempt(web.get(app.target()), TimesOut, expect).printed_fix(set(1))
}

/// Requests arrive by the tunnel, while the way back is by the uplink.
fn reverse_path_filter(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (_, dns) = lab.dns(&far);
    lab.given(far.ip(format!("route replace {} via {}", near.pod_net, near.address)));
    let set = |value| far.sysctl("ipv4/conf/all/rp_filter", value);
    let expect =
        Expect::failed("reverse-path-filter").naming(&[&"rp_filter", &far.tunnel, &far.device]);
    Case::fault(set(1))
        .attempt(web.lookup(dns.target()), TimesOut, expect.clone())
        .alone(&far, expect)
        .printed_fix(set(2))
}

fn no_route(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (pod, app) = lab.app(&far);
    let route = format!("{} via {}", far.pod_net, far.address);
    lab.given(near.ip(format!("route del default via {}", lab.outside.address)));
    let expect = Expect::failed("no-route").naming(&[&pod.address]);
    // Bridge netfilter looks the route up itself after DNAT, and sends no ICMP error.
    let symptom = if lab.layout.bridged { TimesOut } else { Unreachable };
    Case::fault(near.ip(format!("route del {route}")))
        .attempt(web.get(app.target()), symptom, expect.clone())
        .alone(&near, expect)
        .fix(near.ip(format!("route add {route}")))
}

/// The pod's own route is gone, which leaves the blackhole that covers the node's block.
fn blackhole_route(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let route = format!("{} dev {}", pod.address, pod.veth);
    let expect = Expect::failed("no-route").naming(&[&pod.address, &"blackhole"]);
    Case::fault(node.ip(format!("route del {route}")))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .fix(node.ip(format!("route add {route}")))
}

/// A VPN's rule claims a mark that the CNI also uses, and sends the packet out of the uplink.
fn mark_selects_wrong_table(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let (mark, table) = (format!("{:#x}", 1 << lab.dice.fresh(16..28)), lab.dice.fresh(300..900));
    lab.given([
        lab.iptables(
            &node,
            "mangle",
            format!("-A PREROUTING -i {} -j MARK --or-mark {mark}", web.veth),
        ),
        node.ip(format!("route add default via {} table {table}", lab.outside.address)),
    ]);
    let family = lab.layout.by_family("-4", "-6");
    let rule =
        |verb| node.run(format!("ip {family} rule {verb} fwmark {mark}/{mark} lookup {table}"));
    let expect = Expect::failed("mark-selects-wrong-table").naming(&[&mark, &table, &node.device]);
    Case::fault(rule("add")).attempt(web.lookup(dns.target()), TimesOut, expect).fix(rule("del"))
}

/// The upstream resolver has no route back to a pod's address.
fn not_masqueraded(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    lab.given(lab.outside.serve(Server::Dnsmasq, 53));
    let expect = Expect::failed("pod-address-not-masqueraded")
        .likely()
        .naming(&[&web.address, &node.device]);
    Case::fault(lab.iptables(&node, "nat", "-D POSTROUTING -j CNI-MASQ"))
        .attempt(web.lookup(lab.outside.at(53)), TimesOut, expect)
        .fix(lab.iptables(&node, "nat", "-A POSTROUTING -j CNI-MASQ"))
}

/// The endpoint's pod is not there.
fn no_neighbour(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, absent) = (lab.pod(&node, "web"), lab.future_pod(&node, "app"));
    let app = lab.app_service(&[&absent]);
    let expect = Expect::failed("neighbour-unanswered").naming(&[&absent.address, &node.bridge]);
    Case::healthy().attempt(web.get(app.target()), Unreachable, expect).fix([
        lab.start_pod(&absent),
        lab.await_path(&node, &absent),
        absent.serve(Server::App, absent.port),
    ])
}

/// A new pod has the address of an old one, and the node still has the old one's MAC address.
fn stale_neighbour(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((pod, dns), old) = (lab.dns(&node), lab.dice.mac());
    let entry = format!("{} dev {}", pod.address, node.bridge);
    let expect = Expect::failed("neighbour-stale").naming(&[&old, &pod.address, &node.bridge]);
    Case::fault(node.ip(format!("neighbour replace {entry} lladdr {old}")))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .printed_fix(node.ip(format!("neighbour del {entry}")))
}

/// The pod's neighbour entry is right, so it may not be called stale.
fn port_left_bridge(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((_, dns), mac) = (lab.dns(&node), lab.dice.mac());
    let set = |master: &str| node.ip(format!("link set {} {master}", web.veth));
    let expect = Expect::failed("link-off-bridge").naming(&[&web.veth, &node.bridge]);
    Case::fault([
        node.ip(format!("link set {} address {mac}", node.bridge)),
        web.ip(format!("neighbour replace {} dev {} lladdr {mac}", node.gateway(), web.device)),
        set("nomaster"),
    ])
    .attempt(web.lookup(dns.target()), TimesOut, expect)
    .printed_fix(set(&format!("master {}", node.bridge)))
}

/// The server does answer, but the trace ends while its reply still waits for a MAC address.
fn no_neighbour_for_reply(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, nobody) = (lab.pod(&node, "web"), lab.future_pod(&node, "gone").address);
    let (pod, dns) = lab.dns(&node);
    let route = |verb| pod.ip(format!("route {verb} {} via {nobody}", web.address));
    let expect = Expect::failed("neighbour-unanswered").naming(&[&nobody, &pod.netns]);
    Case::fault([pod.sysctl(format!("ipv4/neigh/{}/mcast_solicit", pod.device), 600), route("add")])
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .fix(route("del"))
}

/// The route to the other node's pods goes by an address that nobody has.
fn no_next_hop(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (_, app) = lab.app(&far);
    let nobody = lab.dice.address(lab.node_net);
    let via = |hop| near.ip(format!("route replace {} via {hop}", far.pod_net));
    let expect = Expect::failed("neighbour-unanswered").naming(&[&nobody, &near.device]);
    Case::fault(via(nobody))
        .attempt(web.get(app.target()), Unreachable, expect.clone())
        .alone(&near, expect)
        .fix(via(far.address))
}

/// Entries that are still reachable fill it, since any other would be collected to make room.
fn neighbour_table_full(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let (family, limit) = (lab.layout.by_family("ipv4", "ipv6"), lab.dice.fresh(40..90));
    let crowd = lab.dice.network(lab.layout.ipv6);
    let entries = |numbers: Range<u16>, device: &str, state| {
        let entry = |address| {
            format!("neighbour add {address} lladdr 02:00:00:00:00:02 dev {device} nud {state}")
        };
        Vec::from_iter(numbers.map(|n| entry(nth(crowd, n)))).join("\n")
    };
    let hosts = [&*node, &*web, &*pod, &lab.outside];
    let flush = |states| hosts.map(|host| host.ip(format!("neighbour flush all {states}"))).into();
    // Below gc_thresh2 a collection looks at one entry only, and leaves the rest for later.
    let set = |limit| {
        let key = |number| format!("{family}/neigh/default/gc_thresh{number}");
        Step::machine_sysctl(key(2), limit / 2).then(Step::machine_sysctl(key(3), limit))
    };
    let expect =
        Expect::failed("neighbour-table-full").naming(&[&"gc_thresh3", &pod.address, &pod.veth]);
    Case::fault([
        node.sysctl(format!("{family}/neigh/{}/base_reachable_time_ms", node.device), 1_200_000),
        flush("nud reachable"),
        // All namespaces share the table, so these alone must overfill it.
        node.ip(entries(0..limit + 20, &node.device, "reachable")),
        set(limit.into()),
        flush("nud noarp nud stale nud delay nud probe nud incomplete nud failed"),
        // One entry that can be collected, in any namespace, still lets one more in. Use those up.
        node.shell(format!(
            "echo '{}' | ip -force -batch - || true",
            entries(limit + 20..limit + 80, &node.device, "reachable")
        )),
    ])
    .attempt(web.lookup(dns.target()), TimesOut, expect)
    .printed_fix(set(1024))
    .machine_wide(set(1024))
}

fn left_unanswered(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let upstream = std::net::SocketAddr::new(lab.far_address(), 53);
    let expect =
        Expect::failed("left-node-unanswered").likely().naming(&[&node.device, &upstream.ip()]);
    Case::healthy().attempt(web.lookup(upstream), TimesOut, expect).fix([
        lab.outside.ip(format!("address add {} dev lo", upstream.ip())),
        lab.outside.serve(Server::Dnsmasq, 53),
    ])
}

/// Nothing is broken, so there is no fix: only the Service's ports have rules.
fn ping_to_service(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, app) = lab.app(&node);
    let expect = Expect::failed("left-node-unanswered")
        .likely()
        .advising(&[&"does not answer ping", &app.target()]);
    Case::healthy().attempt(web.ping(app.address), TimesOut, expect)
}

/// The pods' route goes with their bridge, so the node's own request takes the default route.
fn bridge_down(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (pod, dns) = lab.dns(&node);
    let set = |state| node.ip(format!("link set {} {state}", node.bridge));
    let expect = Expect::failed("link-down").naming(&[&node.bridge]);
    Case::fault(set("down"))
        .attempt(node.lookup(dns.target()), TimesOut, expect)
        .fix([set("up"), lab.await_path(&node, &pod)])
}
