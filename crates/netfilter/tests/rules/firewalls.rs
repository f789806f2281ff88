//! Rulesets shaped like those of common firewalls, searched without the kprobes' help.

use events::observation::ConntrackState;
use events::rule::{Action, Backend, Hook, PacketState, RuleQuery};

use crate::lab::*;

const ZONES: &str = r#"table inet zones {
    set blocked { type ipv4_addr; flags interval; elements = { 198.51.100.0/25, 198.51.100.128/26 } }
    chain input {
        type filter hook input priority 10
        ct state vmap { established : accept, related : accept, invalid : drop }
        ct status dnat accept
        iifname vmap { "uplink" : goto in_public, "lo" : accept, * : goto in_trusted }
    }
    chain in_trusted { accept; }
    chain in_public {
        jump in_public_deny
        jump in_public_allow
        reject with icmpx admin-prohibited
    }
    chain in_public_deny { ip saddr @blocked drop; }
    chain in_public_allow { tcp dport 22 ct state { new, untracked } accept; }
}"#;

fn from_outside(from: &str, to: &str) -> RuleQuery {
    RuleQuery { input: Some("uplink".into()), status: Some(0), ..syn(from, to, Hook::Input) }
}

#[test]
#[ignore = "needs root"]
fn zones_as_firewalld_has_them() {
    let mut lab = Lab::new();
    nft(ZONES);
    for (from, to) in
        [("198.51.100.192:4000", "192.0.2.1:80"), ("[2001:db8::7]:4000", "[2001:db8::1]:80")]
    {
        let rule = lab.only(&from_outside(from, to));
        assert_eq!((rule.action, &*rule.family, rule.position), (Action::Reject, "inet", Some(3)));
        assert_eq!((rule.path, rule.element), (vec!["input".into(), "in_public".into()], None));
    }
    assert_eq!(
        lab.texts(&from_outside("198.51.100.191:4000", "192.0.2.1:22")),
        ["ip saddr @blocked drop"]
    );
    assert_eq!(lab.texts(&from_outside("198.51.100.192:4000", "192.0.2.1:22")), [""; 0]);
    assert_eq!(
        lab.texts(&RuleQuery {
            status: Some(0),
            ..syn("10.1.0.7:4000", "192.0.2.1:80", Hook::Input)
        }),
        [""; 0]
    );
}

#[test]
#[ignore = "needs root"]
fn an_element_of_an_inline_map_is_named() {
    let mut lab = Lab::new();
    nft(ZONES);
    let query = RuleQuery {
        state: Some(PacketState::Invalid),
        ..from_outside("10.1.0.7:4000", "192.0.2.1:80")
    };
    let rule = lab.only(&query);
    assert!(rule.matches_invalid);
    assert_eq!(rule.element.as_ref().unwrap().text, "invalid : drop");
    kept(&rule, "invalid : drop");
}

#[test]
#[ignore = "needs root"]
fn chains_as_ufw_has_them() {
    for backend in IPTABLES {
        let mut lab = Lab::new();
        restore_used(
            backend,
            false,
            "*filter
            :INPUT DROP
            :FORWARD DROP
            :before -
            :not-local -
            :logging -
            -A INPUT -j before
            -A INPUT -j logging
            -A FORWARD -i pod0 -j ACCEPT
            -A before -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
            -A before -m conntrack --ctstate INVALID -j DROP
            -A before -g not-local
            -A before -j REJECT
            -A not-local
            -A not-local -m addrtype --dst-type LOCAL -j RETURN
            -A not-local -j DROP
            -A logging -m limit --limit 3/min -j LOG
            COMMIT",
        );
        let routed = |query| RuleQuery {
            hooks: vec![Hook::Prerouting, Hook::Input, Hook::Forward],
            ..query
        };
        let query = routed(from_outside("10.1.0.7:4000", "192.0.2.1:80"));
        let policy = lab.only(&query);
        assert_eq!(
            (&*policy.chain, policy.position, &*policy.text),
            ("INPUT", None, "policy drop")
        );
        assert_eq!(
            lab.only(&routed(from_outside("10.1.0.7:4000", "10.2.0.9:80"))).chain,
            "FORWARD"
        );
        assert_eq!(lab.texts(&routed(syn("10.1.0.7:4000", "10.2.0.9:80", Hook::Forward))), [""; 0]);

        let in_state = |state| RuleQuery { state, ..query.clone() };
        let invalid = lab.only(&in_state(Some(PacketState::Invalid)));
        assert_eq!(
            (invalid.position, invalid.matches_invalid, policy.matches_invalid),
            (Some(2), true, false)
        );
        assert_eq!(
            lab.texts(&in_state(Some(PacketState::Tracked(ConntrackState::Established)))),
            [""; 0]
        );
        assert_eq!(lab.texts(&in_state(None)).len(), 2);
        kept(&policy, "policy DROP");
    }
}

#[test]
#[ignore = "needs root"]
fn marks_as_calico_uses_them() {
    for backend in IPTABLES {
        let mut lab = Lab::new();
        restore_used(
            backend,
            false,
            r#"*filter
            :from-pod -
            :policy -
            -A FORWARD -i pod+ -g from-pod
            -A from-pod -j MARK --set-xmark 0x0/0x10000
            -A from-pod -j policy
            -A from-pod -m mark --mark 0x10000/0x10000 -j RETURN
            -A from-pod -m comment --comment "cali:x1" -m comment --comment "no policy passed it" -j DROP
            -A policy -p tcp -m multiport --dports 80,443 -j MARK --set-xmark 0x10000/0x10000
            COMMIT"#,
        );
        assert_eq!(lab.texts(&syn("10.1.0.7:4000", "10.2.0.9:443", Hook::Forward)), [""; 0]);
        let query =
            RuleQuery { mark: Some(0x10000), ..syn("10.1.0.7:4000", "10.2.0.9:22", Hook::Forward) };
        let rule = lab.only(&query);
        assert_eq!(
            (rule.position, rule.comment.as_deref()),
            (Some(4), Some("cali:x1; no policy passed it"))
        );
        kept(&rule, "no policy passed it");
    }
}

#[test]
#[ignore = "needs root"]
fn marks_and_dnat_carry_over_to_later_hooks() {
    let mut lab = Lab::new();
    nft("table ip t {
        chain direct { type filter hook prerouting priority raw; ip daddr 10.2.0.9 drop; }
        chain tag { type filter hook prerouting priority mangle; udp dport 53 meta mark set meta mark | 8; }
        chain pre { type nat hook prerouting priority dstnat; ip daddr 10.96.0.10 dnat to 10.2.0.9; }
        chain fw { type filter hook forward priority 0; ip daddr 10.2.0.9 meta mark & 8 == 8 drop; }
    }");
    let before = |to| RuleQuery {
        hooks: vec![Hook::Prerouting, Hook::Forward],
        ..udp("10.1.0.7:4000", to, Hook::Forward)
    };
    assert_eq!(lab.only(&before("10.96.0.10:53")).chain, "fw");
    assert_eq!(lab.texts(&before("10.96.0.10:54")), [""; 0]);
    assert_eq!(lab.only(&before("10.2.0.9:53")).chain, "direct");
    let after = RuleQuery {
        original: before("10.96.0.10:53").original,
        mark: Some(8),
        ..before("10.2.0.9:53")
    };
    assert_eq!(lab.only(&after).chain, "fw");
}

#[test]
#[ignore = "needs root"]
fn counters_tell_undecided_rules_apart() {
    for backend in IPTABLES {
        let mut lab = Lab::new();
        let idle: String = (0..12)
            .map(|n| format!("-A OUTPUT -m owner --uid-owner {} -j DROP\n", 7000 + n))
            .collect();
        restore(
            backend,
            &format!("*filter\n{idle}-A OUTPUT -p udp -m owner --uid-owner 0 -j DROP\nCOMMIT"),
        );
        assert_eq!(lab.texts(&udp("192.0.2.1:4000", "192.0.2.9:53", Hook::Output)), [""; 0]);
        assert_eq!(lab.only(&send("192.0.2.9:53")).position, Some(13));
    }
}

#[test]
#[ignore = "needs root"]
fn with_both_kinds_of_iptables_the_one_that_counted_is_named() {
    let mut lab = Lab::new();
    restore(Backend::IptablesNft, "*filter\n-A OUTPUT -p udp --dport 53 -j DROP\nCOMMIT");
    restore(Backend::IptablesLegacy, "*filter\n:OUTPUT DROP\nCOMMIT");
    let found = lab.find(&send("192.0.2.9:53"));
    assert_eq!((found.backends, found.confirmed), (IPTABLES.to_vec(), false));
    let [rule] = &found.candidates[..] else { panic!("{:#?}", found.candidates) };
    assert!(!run(&listed(rule, "Chain OUTPUT").list_command, "").contains("policy DROP 0 packets"));
    let counted = run(&format!("{}-save -c", rule.backend.name()), "");
    assert!(counted.contains("[1:29]"), "{counted}");
    assert_eq!(lab.only(&send("192.0.2.9:54")).backend, Backend::IptablesLegacy);
}

#[test]
#[ignore = "needs root"]
fn chains_that_the_packet_cannot_meet_are_passed_over() {
    let mut lab = Lab::new();
    nft(
        r#"table ip asleep { flags dormant; chain c { type filter hook prerouting priority 0; drop; }; }
        table ip6 other { chain c { type filter hook prerouting priority 0; drop; }; }
        table bridge unbridged { chain c { type filter hook prerouting priority 0; drop; }; }
        table netdev edge { chain c { type filter hook ingress device "uplink" priority 0; udp dport 53 drop; }; }"#,
    );
    let query = RuleQuery {
        hooks: vec![Hook::Ingress, Hook::Prerouting],
        ..udp("10.1.0.7:4000", "10.2.0.9:53", Hook::Ingress)
    };
    assert_eq!(lab.texts(&query), [""; 0]);
    let query = RuleQuery { input: Some("uplink".into()), ..query };
    let rule = lab.only(&query);
    assert_eq!((&*rule.family, &*rule.table), ("netdev", "edge"));
    lab.remove(&query, &rule, "udp dport 53 drop");
}
