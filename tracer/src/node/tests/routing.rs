use events::link::{Route, RouteQuery};
use events::observation::Mac;
use events::{Answer, Query};

use super::sandbox::{Sandbox, ask};

const NODE: &str = "
    ip link add left up type veth peer right
    ip link set right up
    ip address add 10.1.0.1/24 dev left
    ip address add 10.2.0.1/24 dev right
    ip address add fd01::1/64 dev left nodad
    echo 0 > /proc/sys/net/ipv4/ip_forward
    ip route add 10.9.0.0/16 via 10.1.0.9
    ip route add fd09::/32 via fd01::9
    ip route add default via 10.2.0.9 table 700
    ip rule add priority 9 fwmark 0x200/0xf00 lookup 700
    ip rule add priority 10 not from 10.1.0.0/24 to 10.3.0.3 iif right ipproto udp dport 53 prohibit";

fn route(sandbox: &Sandbox, dst: &str, adjust: impl FnOnce(&mut RouteQuery)) -> Route {
    let dst = dst.parse().unwrap();
    let mut query = RouteQuery { netns: sandbox.netns, dst, src: None, input: None, mark: 0 };
    adjust(&mut query);
    match sandbox.answer(Query::Route(query)) {
        Answer::Route(route) => route,
        other => panic!("unexpected answer: {other:?}"),
    }
}

#[test]
#[ignore = "needs root"]
fn a_lookup_names_the_table_and_the_route_that_matched() {
    let sandbox = Sandbox::new(NODE);
    sandbox.run("ip rule delete priority 10");
    let via = |device, gateway: &str, table, prefix: &str| Route {
        device: Some(sandbox.link(device).index),
        gateway: gateway.parse().ok(),
        table,
        prefix: prefix.parse().ok(),
        is_advertised: Some(false),
        ..Route::default()
    };
    assert_eq!(route(&sandbox, "10.9.3.3", |_| ()), via("left", "10.1.0.9", 254, "10.9.0.0/16"));
    assert_eq!(route(&sandbox, "fd09::3", |_| ()), via("left", "fd01::9", 254, "fd09::/32"));
    let marked = route(&sandbox, "10.9.3.3", |query| query.mark = 0x1200);
    assert_eq!(marked, via("right", "10.2.0.9", 700, "0.0.0.0/0"));
    assert!(route(&sandbox, "10.2.0.1", |_| ()).is_local);
    assert_eq!(route(&sandbox, "192.0.2.1", |_| ()).error, Some(libc::ENETUNREACH));

    let forwarded = |query: &mut RouteQuery| {
        (query.src, query.input) = ("10.2.0.5".parse().ok(), Some(sandbox.link("right").index));
    };
    assert_eq!(route(&sandbox, "10.9.3.3", forwarded).error, Some(libc::EHOSTUNREACH));
    sandbox.run("echo 1 > /proc/sys/net/ipv4/ip_forward");
    assert_eq!(route(&sandbox, "10.9.3.3", forwarded), via("left", "10.1.0.9", 254, "10.9.0.0/16"));
}

#[test]
#[ignore = "needs root"]
fn rules_read_as_ip_prints_them() {
    let sandbox = Sandbox::new(NODE);
    for (ipv6, command) in [(false, "ip -4 rule"), (true, "ip -6 rule")] {
        let printed = sandbox.run(command).replace('\t', " ").replace("ipproto 17", "ipproto udp");
        let rules = ask!(sandbox, RoutingRules { ipv6 });
        let texts: Vec<_> = rules.iter().map(|rule| rule.text.as_str()).collect();
        assert_eq!(texts, printed.lines().map(str::trim).collect::<Vec<_>>());
    }
    let rule = &ask!(sandbox, RoutingRules { ipv6: false })[1];
    assert_eq!((rule.priority, rule.mark, rule.table), (9, Some((0x200, 0xf00)), 700));
}

#[test]
#[ignore = "needs root"]
fn neighbours_have_their_state() {
    let sandbox = Sandbox::new(NODE);
    sandbox.run(
        "ip neighbour add 10.1.0.9 dev left lladdr 02:00:00:00:00:09 nud permanent
         ip neighbour add 10.1.0.8 dev left lladdr 02:00:00:00:00:08 nud stale
         ip neighbour add fd01::9 dev left nud failed",
    );
    let entries = |address: &str| {
        let found = ask!(sandbox, Neighbours { address: address.parse().unwrap() });
        found.into_iter().map(|entry| (entry.device, entry.mac, entry.state)).collect::<Vec<_>>()
    };
    let device = sandbox.link("left").index;
    assert_eq!(entries("10.1.0.9"), [(device, Some(Mac([2, 0, 0, 0, 0, 9])), "PERMANENT".into())]);
    assert_eq!(entries("fd01::9"), [(device, None, "FAILED".into())]);
    assert_eq!(entries("10.1.0.7"), []);

    let count = ask!(sandbox, NeighbourCount { ipv6: false });
    let printed = sandbox.run("ip -4 ntable show name arp_cache");
    assert!(printed.contains(&format!("thresh3 {} ", count.limit)), "{count:?} {printed}");
    assert!(count.entries >= 2);
}
