//! The right answer among 50,000 rules. `--nocapture` shows how long it took.

use std::fmt::Write;
use std::time::Instant;

use events::Protocol;
use events::rule::{Backend, Hook};
use svctrace_netfilter::Rulesets;

use crate::lab::*;

const RULES: u32 = 50_000;
/// Each has one endpoint, and five rules in iptables mode.
const SERVICES: u32 = RULES / 5;

fn address(prefix: &str, n: u32) -> String {
    format!("{prefix}.{}.{}", n / 256, n % 256)
}

/// Asks twice, first with nothing cached.
fn timed<T: PartialEq + std::fmt::Debug>(
    lab: &mut Lab,
    what: &str,
    ask: impl Fn(&mut Lab) -> T,
) -> T {
    lab.rulesets = Rulesets::default();
    let [(first, cold), (second, warm)] = [(); 2].map(|()| {
        let start = Instant::now();
        (ask(lab), start.elapsed())
    });
    println!("{what}: {cold:.1?}, then {warm:.1?}");
    assert_eq!(first, second);
    first
}

#[test]
#[ignore = "needs root"]
fn the_last_rule_of_one_long_chain() {
    for backend in [Backend::Nftables, Backend::IptablesNft, Backend::IptablesLegacy] {
        let mut lab = Lab::new();
        let each = |rule: fn(String) -> String| {
            (0..RULES).map(|n| rule(address("10.2", n))).collect::<String>()
        };
        if backend == Backend::Nftables {
            let rules =
                each(|to| format!("ip daddr {to} udp dport 53 drop comment \"block {to}\"\n"));
            nft(&format!(
                "table ip t {{\nchain c {{\ntype filter hook forward priority 0\n{rules}}}\n}}"
            ));
        } else {
            let rules = each(|to| {
                format!(
                    "-A FORWARD -d {to} -p udp --dport 53 -m comment --comment \"block {to}\" -j DROP\n"
                )
            });
            restore_used(backend, false, &format!("*filter\n{rules}COMMIT"));
        }
        let query = udp("10.1.0.7:4000", &(address("10.2", RULES - 1) + ":53"), Hook::Forward);
        let rule =
            timed(&mut lab, &format!("{}, one chain", backend.name()), |lab| lab.only(&query));
        assert_eq!(rule.position, Some(RULES));
    }
}

#[test]
#[ignore = "needs root"]
fn the_last_of_many_services() {
    let (mut chains, mut rules) = (String::new(), String::new());
    for n in 0..SERVICES {
        let (ip, pod, name) =
            (address("10.96", n), address("10.244", n), format!("shop/web-{n}:http"));
        writeln!(chains, ":KUBE-SVC-{n} -\n:KUBE-SEP-{n} -").unwrap();
        writeln!(rules, r#"-A KUBE-SERVICES -d {ip} -p tcp -m comment --comment "{name} cluster IP" --dport 80 -j KUBE-SVC-{n}
            -A KUBE-SVC-{n} ! -s 10.244.0.0/16 -d {ip} -p tcp --dport 80 -j KUBE-MARK-MASQ
            -A KUBE-SVC-{n} -m comment --comment "{name} -> {pod}:8080" -j KUBE-SEP-{n}
            -A KUBE-SEP-{n} -s {pod} -j KUBE-MARK-MASQ
            -A KUBE-SEP-{n} -p tcp -j DNAT --to-destination {pod}:8080"#).unwrap();
    }
    let last = SERVICES - 1;
    let (target, pod) = (address("10.96", last) + ":80", address("10.244", last) + ":8080");
    for backend in IPTABLES {
        let mut lab = Lab::new();
        restore_used(
            backend,
            false,
            &format!(
                "*nat\n:KUBE-SERVICES -\n:KUBE-MARK-MASQ -\n{chains}-A PREROUTING -j KUBE-SERVICES\n{rules}COMMIT"
            ),
        );
        let query = dnat(syn("10.244.0.7:4000", &target, Hook::Prerouting), &pod);
        let rule =
            timed(&mut lab, &format!("{}, DNAT rule", backend.name()), |lab| lab.only(&query));
        assert_eq!(rule.chain, format!("KUBE-SEP-{last}"));
        let service = timed(&mut lab, &format!("{}, Service", backend.name()), |lab| {
            lab.service(Protocol::Tcp, &target)
        });
        assert_eq!(summary(&service), format!("shop/web-{last}:http 80/tcp [{pod}]"));
    }
}
