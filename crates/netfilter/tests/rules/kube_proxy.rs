//! The same Services in each of kube-proxy's rule-based modes.

use std::net::IpAddr;

use events::Protocol::{Tcp, Udp};
use events::rule::{Action, Backend, Hook, NoEndpoints};

use crate::lab::*;

const IPTABLES_MODE: &str = r#"*filter
:KUBE-SERVICES -
:KUBE-EXTERNAL-SERVICES -
-A INPUT -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
-A FORWARD -m conntrack --ctstate NEW -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.10/32 -p udp -m comment --comment "infra/dns:dns has no endpoints" -m udp --dport 53 -j REJECT
-A KUBE-EXTERNAL-SERVICES -p tcp -m comment --comment "shop/edge has no local endpoints" -m addrtype --dst-type LOCAL -m tcp --dport 30001 -j DROP
COMMIT
*nat
:KUBE-SERVICES -
:KUBE-NODEPORTS -
:KUBE-MARK-MASQ -
:KUBE-EXT-DNS -
:KUBE-SVC-DNS -
:KUBE-SVC-WEB -
:KUBE-SEP-A -
:KUBE-SEP-B -
:KUBE-SEP-GONE -
:KUBE-SEP-WEB -
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A KUBE-SERVICES -d 10.96.0.10/32 -p tcp -m comment --comment "infra/dns:dns-tcp cluster IP" -m tcp --dport 53 -j KUBE-SVC-DNS
-A KUBE-SERVICES -d 10.96.3.3/32 -p tcp -m comment --comment "shop/web cluster IP" -m tcp --dport 80 -j KUBE-SVC-WEB
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
-A KUBE-NODEPORTS -p tcp -m comment --comment "infra/dns:dns-tcp" -m tcp --dport 30053 -j KUBE-EXT-DNS
-A KUBE-EXT-DNS -j KUBE-MARK-MASQ
-A KUBE-EXT-DNS -j KUBE-SVC-DNS
-A KUBE-SVC-DNS ! -s 10.244.0.0/16 -j KUBE-MARK-MASQ
-A KUBE-SVC-DNS -m statistic --mode random --probability 0.5 -j KUBE-SEP-A
-A KUBE-SVC-DNS -j KUBE-SEP-B
-A KUBE-SVC-WEB -j KUBE-SEP-WEB
-A KUBE-SEP-A -s 10.244.1.2/32 -j KUBE-MARK-MASQ
-A KUBE-SEP-A -p tcp -m tcp -j DNAT --to-destination 10.244.1.2:5353
-A KUBE-SEP-B -p tcp -m tcp -j DNAT --to-destination 10.244.2.2:5353
-A KUBE-SEP-GONE -p tcp -m tcp -j DNAT --to-destination 10.244.9.9:5353
-A KUBE-SEP-WEB -p tcp -m tcp -j DNAT --to-destination 10.244.1.5:8080
COMMIT"#;

/// One Service has a chain for each endpoint, and the other a map, as newer releases write it.
const NFTABLES_MODE: &str = r#"table ip kube-proxy {
    chain reject-chain { reject; }
    chain endpoint-A-infra/dns/tcp/dns-tcp__10.244.1.2/5353 { meta l4proto tcp dnat to 10.244.1.2:5353; }
    chain endpoint-B-infra/dns/tcp/dns-tcp__10.244.2.2/5353 { meta l4proto tcp dnat to 10.244.2.2:5353; }
    chain endpoint-GONE-infra/dns/udp/dns__10.244.9.9/5353 { }
    chain service-D-infra/dns/tcp/dns-tcp {
        ip saddr != 10.244.0.0/16 meta mark set meta mark | 0x4000
        numgen random mod 2 vmap {
            0 : goto endpoint-A-infra/dns/tcp/dns-tcp__10.244.1.2/5353,
            1 : goto endpoint-B-infra/dns/tcp/dns-tcp__10.244.2.2/5353 }
    }
    chain external-D-infra/dns/tcp/dns-tcp { goto service-D-infra/dns/tcp/dns-tcp; }
    chain service-W-shop/web/tcp/ {
        meta l4proto tcp dnat ip addr . port to numgen random mod 1 map { 0 : 10.244.1.5 . 8080 }
    }
    set nodeport-ips { type ipv4_addr; elements = { 192.0.2.1 }; }
    map service-ips {
        type ipv4_addr . inet_proto . inet_service : verdict
        elements = { 10.96.0.10 . tcp . 53 : goto service-D-infra/dns/tcp/dns-tcp,
            10.96.3.3 . tcp . 80 : goto service-W-shop/web/tcp/ }
    }
    map service-nodeports {
        type inet_proto . inet_service : verdict
        elements = { tcp . 30053 : goto external-D-infra/dns/tcp/dns-tcp }
    }
    map no-endpoint-services {
        type ipv4_addr . inet_proto . inet_service : verdict
        elements = { 10.96.0.10 . udp . 53 comment "infra/dns:dns" : goto reject-chain }
    }
    map no-endpoint-nodeports {
        type inet_proto . inet_service : verdict
        elements = { tcp . 30001 comment "shop/edge" : drop }
    }
    chain services {
        ip daddr . meta l4proto . th dport vmap @service-ips
        ip daddr @nodeport-ips meta l4proto . th dport vmap @service-nodeports
    }
    chain service-endpoints-check { ip daddr . meta l4proto . th dport vmap @no-endpoint-services; }
    chain nodeport-endpoints-check { ip daddr @nodeport-ips meta l4proto . th dport vmap @no-endpoint-nodeports; }
    chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
    chain nat-output { type nat hook output priority -100; jump services; }
    chain filter-input { type filter hook input priority 0; ct state new jump nodeport-endpoints-check; }
    chain filter-forward { type filter hook forward priority 0; ct state new jump service-endpoints-check; }
}"#;

const CLIENT: &str = "10.244.1.7:4000";
const DNS_TCP: &str = "infra/dns:dns-tcp 53/tcp [10.244.1.2:5353, 10.244.2.2:5353]";

fn in_each_mode(check: impl Fn(&mut Lab, Backend)) {
    for backend in [Backend::Nftables, Backend::IptablesNft, Backend::IptablesLegacy] {
        let mut lab = Lab::new();
        match backend {
            Backend::Nftables => nft(NFTABLES_MODE),
            _ => restore_used(backend, false, IPTABLES_MODE),
        }
        check(&mut lab, backend);
    }
}

#[test]
#[ignore = "needs root"]
fn a_port_without_endpoints_is_named() {
    in_each_mode(|lab, backend| {
        for (query, action, service, local_only) in [
            (udp(CLIENT, "10.96.0.10:53", Hook::Forward), Action::Reject, "infra/dns:dns", false),
            (syn(CLIENT, "192.0.2.1:30001", Hook::Input), Action::Drop, "shop/edge", true),
        ] {
            let rule = lab.only(&query);
            assert_eq!((rule.backend, rule.action), (backend, action));
            assert_eq!(
                rule.no_endpoints,
                Some(NoEndpoints { service: service.into(), local_only })
            );
            kept(&rule, service);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn the_new_address_picks_the_dnat_rule() {
    in_each_mode(|lab, _| {
        for target in ["10.96.0.10:53", "192.0.2.1:30053"] {
            let query = |to| dnat(syn(CLIENT, target, Hook::Prerouting), to);
            let rule = lab.only(&query("10.244.2.2:5353"));
            assert!(
                rule.chain.contains("-B") && rule.text.ends_with(" 10.244.2.2:5353"),
                "{rule:#?}"
            );
            assert_eq!(lab.texts(&query("10.244.9.9:5353")), [""; 0]);
        }
        let rule = lab.only(&dnat(syn(CLIENT, "10.96.3.3:80", Hook::Output), "10.244.1.5:8080"));
        assert!(rule.text.contains("10.244.1.5"), "{rule:#?}");
    });
}

#[test]
#[ignore = "needs root"]
fn services_are_read_with_their_siblings_and_neighbours() {
    in_each_mode(|lab, backend| {
        let dns = lab.service(Udp, "10.96.0.10:53");
        assert_eq!(summary(&dns), format!("infra/dns:dns 53/udp []; {DNS_TCP}"));
        assert_eq!(dns.port.unwrap().backend, Some(backend));
        assert!(dns.siblings[0].endpoints[1].chain.as_ref().unwrap().contains("-B"));
        for (protocol, address, expected) in [
            (Tcp, "10.96.3.3:80", "shop/web 80/tcp [10.244.1.5:8080]"),
            (Tcp, "10.96.3.3:81", "-; shop/web 80/tcp [10.244.1.5:8080]"),
            (Tcp, "192.0.2.1:30053", &DNS_TCP.replace(" 53/", " 30053/")),
            (Tcp, "192.0.2.1:30001", "shop/edge 30001/tcp []"),
            (Tcp, "192.0.2.1:22", "-"),
            (Tcp, "192.0.2.9:30053", "-"),
            (Udp, "[fd00::a]:53", "-"),
        ] {
            assert_eq!(summary(&lab.service(protocol, address)), expected, "{backend:?} {address}");
        }
        let neighbours = ["10.96.3.3", "10.96.0.10"].map(|ip| ip.parse::<IpAddr>().unwrap());
        assert_eq!(lab.service(Tcp, "10.96.3.9:80").neighbours, neighbours);
    });
}

#[test]
#[ignore = "needs root"]
fn a_changed_endpoint_shows_even_if_the_table_keeps_its_size() {
    in_each_mode(|lab, backend| {
        lab.await_service(Tcp, "10.96.3.3:80", "shop/web 80/tcp [10.244.1.5:8080]");
        match backend {
            Backend::Nftables => {
                nft(&format!("flush ruleset\n{}", NFTABLES_MODE.replace("1.5", "1.6")))
            }
            _ => restore_used(backend, false, &IPTABLES_MODE.replace("1.5:", "1.6:")),
        }
        lab.await_service(Tcp, "10.96.3.3:80", "shop/web 80/tcp [10.244.1.6:8080]");
    });
}

#[test]
#[ignore = "needs root"]
fn plain_dnat_rules_are_services_without_names() {
    let check = |lab: &mut Lab| {
        for (protocol, address, expected) in [
            (Udp, "[fd00:96::a]:53", "? 53/udp [[fd00:244::2]:5353]"),
            (Tcp, "[fd00:96::b]:443", "? 443/tcp [[fd00:244::3]:443]"),
            (
                Tcp,
                "[2001:db8::1]:8443",
                "? 8443/tcp [[fd00:244::4]:443]; ? 8080/tcp [[fd00:244::4]:443]",
            ),
        ] {
            assert_eq!(summary(&lab.service(protocol, address)), expected);
        }
        let query = dnat(
            udp("[fd00:244::7]:4000", "[fd00:96::a]:53", Hook::Prerouting),
            "[fd00:244::2]:5353",
        );
        let rule = lab.only(&query);
        assert!(rule.text.ends_with(" [fd00:244::2]:5353"), "{rule:#?}");
        listed(&rule, "fd00:244::2");
    };
    for backend in IPTABLES {
        let mut lab = Lab::new();
        restore_used(backend, true, "*nat
            -A PREROUTING -d fd00:96::a -p udp --dport 53 -j DNAT --to [fd00:244::2]:5353
            -A PREROUTING -d fd00:96::b -j DNAT --to fd00:244::3
            -A PREROUTING -d 2001:db8::1 -p tcp -m multiport --dports 8080,8443 -j DNAT --to [fd00:244::4]:443
            COMMIT");
        check(&mut lab);
    }
    let mut lab = Lab::new();
    nft("table inet t { chain c { type nat hook prerouting priority dstnat
        ip daddr 10.96.0.10 udp dport 53 dnat ip to 10.244.1.2
        ip6 daddr fd00:96::a udp dport 53 dnat ip6 to [fd00:244::2]:5353
        dnat ip6 to ip6 daddr map { fd00:96::b : fd00:244::3 }
        ip6 daddr 2001:db8::1 tcp dport { 8080, 8443 } dnat ip6 to [fd00:244::4]:443
    }; }");
    check(&mut lab);
}
