//! A rule reads as its own tool prints it, and its commands work. Only a rule that picks out an
//! address or a port has one that removes it.

use events::Protocol;
use events::rule::{Action, Backend, Hook, PacketState, RuleQuery};

use crate::lab::*;

fn packet(v6: bool, rule: &str) -> RuleQuery {
    let (from, to) =
        if v6 { ("[fd00:1::7]:4000", "[fd00:2::9]:53") } else { ("10.1.0.7:4000", "10.2.0.9:53") };
    let mut query = RuleQuery { mark: Some(0x4000), ..udp(from, to, Hook::Forward) };
    if rule.contains("tcp") {
        (query.protocol, query.tcp_flags) = (Protocol::Tcp, Some(2));
    } else if rule.contains("-type 8") || rule.contains("echo-request") {
        (query.protocol, query.icmp_type) = (Protocol::Icmp, Some(8));
    }
    query
}

/// Each rule, with a piece of it and the replacement that makes it miss the packet.
#[test]
#[ignore = "needs root"]
fn nftables_rules() {
    let mut lab = Lab::new();
    for (rule, piece, miss) in [
        ("ip saddr 10.1.0.7 ip daddr 10.2.0.9 drop", "0.9", "0.8"),
        ("ip saddr 10.0.0.0/8 ip daddr != 10.3.0.0/20 counter drop", "10.3.", "10.2."),
        ("ip daddr 10.2.0.5-10.2.0.20 drop", "0.5-", "0.10-"),
        (
            "ip6 saddr fd00:1::/64 ip6 daddr fd00:2::9 reject with icmpv6 admin-prohibited",
            ":1:",
            ":3:",
        ),
        ("udp sport 4000 udp dport 53 reject", "53", "54"),
        ("udp dport 50-60 drop", "50", "54"),
        ("udp dport != 1-52 drop", "52", "53"),
        ("tcp dport { 22, 53, 8000-8080 } reject with tcp reset", "53", "54"),
        ("tcp flags syn / syn,ack drop", "syn /", "ack /"),
        ("meta l4proto { tcp, udp } th dport 53 drop", "53", "54"),
        ("ip protocol udp drop", "udp", "gre"),
        ("icmp type echo-request limit rate over 10/second drop", "request", "reply"),
        ("iifname \"pod*\" oifname != \"lo\" drop", "pod*", "pod"),
        ("iif \"pod0\" oifname { \"eth9\", \"uplink\" } drop", "uplink", "eth8"),
        ("ct state related,new drop", "new", "untracked"),
        ("ct original ip daddr 10.2.0.9 drop", "0.9", "0.8"),
        ("meta mark & 0x00004000 == 0x00004000 drop", "==", "!="),
        ("meta mark 0x00003000-0x00005000 drop", "3000", "4001"),
        ("meta length 40-100 drop", "40", "61"),
        (
            "fib daddr type != local log prefix \"gone: \" drop comment \"it's $(not) here\"",
            "!= ",
            "",
        ),
        ("ip saddr . udp dport { 10.1.0.0/16 . 50-60, 10.9.0.1 . 53 } drop", "50-", "54-"),
        ("ip saddr { 10.0.0.0/24, 10.1.0.0/24 } meta skuid 7 drop", "10.1.0.0", "10.1.1.0"),
    ] {
        let load = |rule: &str| {
            nft(&format!(
                "flush ruleset\ntable inet t {{\nchain c {{\ntype filter hook forward priority 0\n{rule}\n}}\n}}"
            ));
        };
        let query = packet(rule.contains("ip6"), rule);
        load(&rule.replacen(piece, miss, 1));
        assert_eq!(lab.texts(&query), [""; 0], "{rule} with {miss}");
        load(rule);
        let found = lab.only(&query);
        assert_eq!((found.backend, &*found.text), (Backend::Nftables, rule));
        let handle = format!("# handle {}", found.handle.unwrap());
        match ["ip saddr", "ip6 saddr", "ip daddr", "port 5", "dport {"]
            .iter()
            .any(|it| rule.contains(it))
        {
            true => lab.remove(&query, &found, &handle),
            false => kept(&found, &handle),
        }
    }
}

#[test]
#[ignore = "needs root"]
fn iptables_rules() {
    let mut lab = Lab::new();
    for (rule, piece, miss) in [
        ("-s 10.1.0.7/32 ! -d 10.3.0.0/20 -j DROP", "10.3.", "10.2."),
        ("-s 10.0.0.0/8 -i pod+ ! -o lo -p udp -j DROP", "pod+", "pod"),
        (
            "-s fd00:1::/64 -d fd00:2::9/128 -o uplink -j REJECT --reject-with icmp6-adm-prohibited",
            ":1:",
            ":3:",
        ),
        ("-d fd00:2::/32 -p udp -m udp --dport 53 -j DROP", "53", "54"),
        (
            "-p udp -m udp --sport 4000 --dport 53 -j REJECT --reject-with icmp-port-unreachable",
            "53",
            "54",
        ),
        ("-p udp -m udp ! --dport 1:52 -j DROP", "52", "53"),
        (
            "-p tcp -m tcp --dport 50:60 --tcp-flags FIN,SYN,RST,ACK SYN -j REJECT --reject-with tcp-reset",
            "ACK SYN",
            "ACK ACK",
        ),
        ("-p udp -m multiport --dports 22,50:60,443 -j DROP", "50:", "54:"),
        ("-p icmp -m icmp --icmp-type 8 -j DROP", "8", "0"),
        ("-p icmp -m icmp --icmp-type 8/0 -j DROP", "8/0", "3/4"),
        ("-m conntrack --ctstate NEW,RELATED --ctorigdstport 53 -j DROP", "53", "54"),
        ("-m conntrack ! --ctstate ESTABLISHED -j DROP", "ESTABLISHED", "NEW"),
        ("-m state --state NEW -j DROP", "NEW", "INVALID"),
        ("-m mark --mark 0x4000/0x4000 -j DROP", "--mark", "! --mark"),
        ("-m addrtype ! --dst-type LOCAL -j DROP", "! ", ""),
        ("-m iprange --dst-range 10.2.0.5-10.2.0.20 -j DROP", "0.5-", "0.10-"),
        ("-m length --length 40:100 -m limit --limit 3/min --limit-burst 10 -j DROP", "40", "61"),
        (
            "-p udp -m comment --comment \"it\\'s \\\"$(x)\\\"; `y` \x1b[2J\" -m udp --dport 53 -j DROP",
            "53",
            "54",
        ),
    ] {
        for backend in IPTABLES {
            let v6 = rule.contains("fd00");
            let load = |rule: &str| {
                restore_used(
                    backend,
                    v6,
                    &format!("*filter\n-A FORWARD -p gre -j DROP\n-A FORWARD {rule}\nCOMMIT"),
                );
            };
            let query = packet(v6, rule);
            load(&rule.replacen(piece, miss, 1));
            assert_eq!(lab.texts(&query), [""; 0], "{backend:?}: {rule} with {miss}");
            load(rule);
            let found = lab.only(&query);
            assert_eq!((found.backend, found.position), (backend, Some(2)));
            assert_eq!(
                found.text,
                run(&format!("{} -S FORWARD 2", tool(backend, v6)), "").trim_end()
            );
            assert_eq!(found.handle.is_some(), backend == Backend::IptablesNft);
            match ["-s ", "-d fd", "port 5", "--dports", "--dst-range"]
                .iter()
                .any(|it| rule.contains(it))
                && !rule.contains("--ctorig")
            {
                true => lab.remove(&query, &found, "\n2 "),
                false => kept(&found, "\n2 "),
            }
            run(&format!("{} -F", tool(backend, v6)), "");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn an_unknown_match_is_named_and_goes_either_way() {
    for backend in IPTABLES {
        let mut lab = Lab::new();
        restore_used(
            backend,
            false,
            "*filter\n:FORWARD DROP\n-A FORWARD -m string --string x --algo bm -j DROP\nCOMMIT",
        );
        let query = packet(false, "");
        let found = lab.find(&query).candidates;
        let texts: Vec<_> = found.iter().map(|rule| &*rule.text).collect();
        assert_eq!(texts, ["-A FORWARD -m string [options] -j DROP", "policy drop"]);
        kept(&found[0], "STRING");
        kept(&found[1], "policy DROP");
    }
}

#[test]
#[ignore = "needs root"]
fn notrack_and_masquerade_rules() {
    let notrack = RuleQuery {
        action: Action::Notrack,
        state: Some(PacketState::Untracked),
        hooks: vec![Hook::Prerouting],
        ..packet(false, "")
    };
    let translated_to = "192.0.2.1:61000".parse().ok();
    let snat = RuleQuery {
        action: Action::Snat,
        translated_to,
        hooks: vec![Hook::Postrouting],
        ..packet(false, "")
    };
    let check = |lab: &mut Lab, expected: [&str; 2]| {
        for (query, text) in [&notrack, &snat].into_iter().zip(expected) {
            let rule = lab.only(query);
            assert_eq!((rule.action, &*rule.text), (query.action, text));
            listed(&rule, &rule.chain);
        }
    };
    for backend in IPTABLES {
        let mut lab = Lab::new();
        let rules = [
            "-A PREROUTING -p udp -m udp --dport 53 -j NOTRACK",
            "-A POSTROUTING -o uplink -j MASQUERADE --random-fully",
        ];
        restore_used(
            backend,
            false,
            &format!(
                "*raw\n{}\nCOMMIT\n*nat\n-A POSTROUTING -j SNAT --to 192.0.2.9 -o lo\n{}\nCOMMIT",
                rules[0], rules[1]
            ),
        );
        check(&mut lab, rules);
    }
    let mut lab = Lab::new();
    nft("table ip t {
        chain early { type filter hook prerouting priority raw; udp dport 53 notrack; }
        chain late { type nat hook postrouting priority srcnat; oifname uplink masquerade fully-random; }
    }");
    check(&mut lab, ["udp dport 53 notrack", "oifname \"uplink\" masquerade fully-random"]);
}

#[test]
#[ignore = "needs root"]
fn a_name_that_nft_would_parse_is_never_pasted_into_its_command() {
    let mut lab = Lab::new();
    let place = r#""family": "ip", "table": "t; flush ruleset""#;
    run(
        "nft -j -f /dev/stdin",
        &format!(
            r#"{{"nftables": [
        {{"table": {{"family": "ip", "name": "bystander"}}}},
        {{"table": {{"family": "ip", "name": "t; flush ruleset"}}}},
        {{"chain": {{{place}, "name": "it's", "type": "filter", "hook": "forward", "prio": 0, "policy": "drop"}}}},
        {{"rule": {{{place}, "chain": "it's", "expr": [{{"drop": null}}]}}}}]}}"#
        ),
    );
    let query = packet(false, "");
    kept(&lab.only(&query), "it's");
    assert!(run("nft list tables", "").contains("bystander"));
}
