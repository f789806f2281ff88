//! A netfilter rule or policy stops the packet.

use std::time::{Duration, Instant};

use anyhow::ensure;

use super::prelude::*;
use crate::stage::queue::{self, Queue};
use crate::stage::sys;

pub fn add(all: &mut Catalogue) {
    let back_ends = [ROUTED, BRIDGED.legacy(), ROUTED.nftables()];
    all.add("filter/drop", &back_ends, |lab| dropped(lab, 37));
    all.add("filter/drop", &back_ends.map(Layout::ipv6), |lab| dropped(lab, 37));
    all.add("filter/drop-among-50000", &back_ends[..2], among_many);
    all.add("filter/reject", &back_ends, |lab| rejected(lab, "REJECT", "reject"));
    all.add("filter/reject-with-reset", &[ROUTED.ipv6(), ROUTED.nftables()], |lab| {
        rejected(lab, "REJECT --reject-with tcp-reset", "reject with tcp reset")
    });
    all.add("filter/reset-skips-nat", &[BRIDGED], reset_skips_nat);
    all.add("filter/proxy-is-down", &[ROUTED, ROUTED.legacy().ipv6()], proxy_is_down);
    all.add("filter/redirect-without-address", &[ROUTED], redirect_without_address);
    all.add("filter/policy", &back_ends, policy);
    all.add("filter/both-back-ends", &[BRIDGED], both_back_ends);
    all.add("filter/verdict-map", &[ROUTED], verdict_map);
    all.add("filter/inside-pod", &[BRIDGED], inside_pod);
    all.add("filter/reply-dropped", &[ROUTED], reply_dropped);
    all.add("filter/open-connection", &[ROUTED], open_connection);
    all.add("filter/rules-rewritten", &back_ends, rules_rewritten);
    all.add("filter/retry-gets-through", &[ROUTED], retry_gets_through);
    all.add("filter/two-suspects", &[ROUTED.legacy()], two_suspects);
    all.add("filter/queue-denies", &back_ends, queue_denies);
    all.add("filter/queue-unread", &[BRIDGED.ipv6(), ROUTED.nftables()], queue_unread);
}

/// A NetworkPolicy's chain, whose last rule stops what goes to one pod.
pub struct Policy {
    pub install: Step,
    pub remove: Step,
    pub expect: Expect,
}

impl Policy {
    pub fn dropping(lab: &mut Lab, pod: &Pod, innocent_rules: usize) -> Self {
        Self::new(lab, pod, innocent_rules, "rule-drop", ("DROP", "drop"))
    }

    /// `verdict` is in the words of iptables, and of nftables.
    fn new(
        lab: &mut Lab,
        pod: &Pod,
        innocent_rules: usize,
        cause: &'static str,
        verdict: (&str, &str),
    ) -> Self {
        let (node, address) = (lab.nodes[pod.node].clone(), pod.address);
        let chain = format!("POD-FW-{}", lab.dice.port());
        let comment = format!("policy deny-{}", lab.dice.port());
        let innocent = 1..=innocent_rules;
        let only_tcp = verdict.0.contains("tcp");
        let expect = Expect::failed(cause)
            .naming(&[&chain, &comment, &(innocent_rules + 1)])
            .advising(&[&chain]);
        // A legacy rule's counter and its refusal confirm it as well as a kprobe would.
        let is_counted = cause == "rule-reject" && lab.layout.proxy == Proxy::IptablesLegacy;
        let expect = if is_counted { expect } else { expect.likely_without_kprobes() };
        if lab.layout.proxy == Proxy::Nftables {
            let (ip, table) = (lab.layout.nft_family(), "inet screening");
            let innocent: String = innocent
                .map(|n| format!("add rule {table} {chain} meta mark {n} drop\n"))
                .collect();
            let script = format!(
                "add table {table}\n\
                 add chain {table} forward {{ type filter hook forward priority 10; }}\n\
                 add chain {table} {chain}\n\
                 add rule {table} forward jump {chain}\n{innocent}\
                 add rule {table} {chain} {ip} daddr {address} {} comment \"{comment}\"",
                verdict.1
            );
            // The two chains and the jump took the first handles.
            let handle = innocent_rules + 4;
            return Self {
                install: node.nft(script),
                remove: node.nft(format!("delete table {table}")),
                expect: expect.naming(&[&"screening", &"handle", &handle]).advising(&[&"nft"]),
            };
        }
        let innocent: String =
            innocent.map(|n| format!("-A {chain} -i idle{n} -j DROP\n")).collect();
        let rules = format!(
            ":{chain} - [0:0]\n-I FORWARD -j {chain}\n{innocent}\
             -A {chain} -d {address} {} -m comment --comment \"{comment}\" -j {}",
            if only_tcp { "-p tcp" } else { "" },
            verdict.0
        );
        let back_end = if lab.layout.proxy == Proxy::IptablesLegacy { "legacy" } else { "nft" };
        Self {
            install: lab.iptables(&node, "filter", rules),
            remove: lab.iptables(&node, "filter", format!("-D FORWARD -j {chain}")),
            expect: expect.naming(&[&"filter", &back_end]),
        }
    }
}

fn dropped(lab: &mut Lab, innocent_rules: usize) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((pod, dns), (_, app)) = (lab.dns(&node), lab.app(&node));
    let policy = Policy::dropping(lab, &pod, innocent_rules);
    Case::fault(policy.install)
        .attempt(web.lookup(dns.target()), TimesOut, policy.expect)
        .works(web.get(app.target()))
        .still_blocked(web.dig_tcp(dns.target()), TimesOut)
        .printed_fix(policy.remove)
}

fn among_many(lab: &mut Lab) -> Case {
    // The tracer waits for the rules in real seconds, however slowly an emulated guest reads them.
    let rules = if Feature::Guest.is_present() { 5_000 } else { 50_000 };
    dropped(lab, rules).drill(|play| {
        let recording = play.stage.file("many.pcapng");
        let mut tracer =
            play.start_tracer(&format!("--timeout {}s -w {recording} -- cat", play.timeout()))?;
        let start = Instant::now();
        play.perform(false)?;
        let delay = tracer.stdout.await_line(|line| line.contains("FAILED"))? - start;
        ensure!(delay < play.dilated(Duration::from_secs(2)), "the finding took {delay:?}");
        tracer.close_input();
        tracer.wait()?;
        play.judge().whole(&play.read(&[recording])?)
    })
}

fn rejected(lab: &mut Lab, iptables: &str, nftables: &str) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, app) = lab.app(&node);
    let policy = Policy::new(lab, &pod, 11, "rule-reject", (iptables, nftables));
    Case::fault(policy.install)
        .attempt(web.get(app.target()), Refused, policy.expect)
        .still_blocked(lab.pod(&node, "other").get(app.target()), Refused)
        .printed_fix(policy.remove)
}

/// A bridge sends the rule's reset from the backend's address, so the client ignores it.
fn reset_skips_nat(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, app) = lab.app(&node);
    let policy = Policy::new(lab, &pod, 3, "rule-reject", ("REJECT --reject-with tcp-reset", ""));
    Case::fault(policy.install)
        .attempt(web.get(app.target()), TimesOut, policy.expect)
        .fix(policy.remove)
}

/// DNS is diverted to a CNI's proxy, which is not running.
fn proxy_is_down(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((_, dns), port) = (lab.dns(&node), lab.dice.port());
    let rule = format!("PREROUTING -p udp --dport 53 -j TPROXY --on-port {port}");
    let expect = Expect::failed("rule-drop").likely().naming(&[&"TPROXY", &port, &"mangle"]);
    Case::fault(lab.iptables(&node, "mangle", format!("-A {rule}")))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .fix(lab.iptables(&node, "mangle", format!("-D {rule}")))
}

/// A routed pod's veth has no address on the node for REDIRECT to use.
fn redirect_without_address(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, port) = (lab.pod(&node, "web"), lab.dice.port());
    let target = std::net::SocketAddr::new(lab.far_address(), port);
    lab.given(node.serve(Server::App, port));
    let send_to =
        |to: &str| lab.iptables(&node, "nat", format!("-I PREROUTING -d {} -j {to}", target.ip()));
    let expect = Expect::failed("rule-drop").likely().naming(&[&"REDIRECT", &web.veth]);
    Case::fault(send_to("REDIRECT"))
        .attempt(web.get(target), TimesOut, expect)
        .fix(send_to(&format!("DNAT --to-destination {}", node.address)))
}

pub fn by_policy(chain: &str) -> Expect {
    Expect::failed("chain-policy-drop").likely_without_kprobes().naming(&[&chain, &"policy"])
}

fn policy(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let set = |policy: &str| {
        match lab.layout.proxy {
        Proxy::Nftables => node.nft(format!(
            "add table inet host\nadd chain inet host forward {{ type filter hook forward priority 0; policy {policy}; }}"
        )),
        _ => lab.iptables(&node, "filter", format!(":FORWARD {} [0:0]", policy.to_uppercase())),
    }
    };
    Case::fault(set("drop"))
        .attempt(web.lookup(dns.target()), TimesOut, by_policy("FORWARD"))
        .still_blocked(web.dig_tcp(dns.target()), TimesOut)
        .printed_fix(set("accept"))
}

/// Docker's policy lives in the legacy tables, where the node's `iptables -L` does not look.
fn both_back_ends(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, app) = lab.app(&node);
    let set =
        |policy| node.restore("iptables-legacy", "filter", format!(":FORWARD {policy} [0:0]"));
    Case::fault(set("DROP"))
        .needs([Feature::LegacyIptables])
        .attempt(web.get(app.target()), TimesOut, by_policy("FORWARD").naming(&[&"legacy"]))
        .still_blocked(web.echo(app.target()), TimesOut)
        .printed_fix(set("ACCEPT"))
}

fn verdict_map(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let rules = format!(
        "table ip guard {{
            map quarantine {{ type ipv4_addr : verdict; elements = {{ {} : drop, {} : drop, {} : accept }} }}
            chain screening {{
                type filter hook forward priority 5
                ip daddr vmap @quarantine
            }}
        }}",
        lab.far_address(),
        pod.address,
        web.address
    );
    let expect = dropped_by(&[&"guard", &"screening", &"quarantine", &pod.address]);
    Case::fault(node.nft(rules))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .still_blocked(web.dig_tcp(dns.target()), TimesOut)
        .printed_fix(node.nft(format!("delete element ip guard quarantine {{ {} }}", pod.address)))
}

fn dropped_by(words: &[&dyn ToString]) -> Expect {
    Expect::failed("rule-drop").likely_without_kprobes().naming(words)
}

/// A case whose fault is one rule at the head of a built-in chain.
fn one_rule(lab: &Lab, host: &Host, chain: &str, matching: &str) -> (Case, Expect) {
    let rule = format!("{chain} {matching} -m comment --comment site-deny -j DROP");
    let case = Case::fault(lab.iptables(host, "filter", format!("-I {rule}")))
        .printed_fix(lab.iptables(host, "filter", format!("-D {rule}")));
    (case, dropped_by(&[&chain, &"site-deny"]))
}

fn inside_pod(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, app) = lab.app(&node);
    let (case, expect) = one_rule(lab, &pod, "INPUT", "-p tcp");
    case.attempt(web.get(app.target()), TimesOut, expect.naming(&[&pod.netns]))
}

fn reply_dropped(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let (case, expect) = one_rule(lab, &node, "FORWARD", "-p udp --sport 53");
    case.attempt(web.lookup(dns.target()), TimesOut, expect.naming(&[&"reply"]))
}

/// The connection was made before the rule, and before the trace.
fn open_connection(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, app) = lab.app(&node);
    lab.given(web.open_connection(app.target()));
    let (case, expect) = one_rule(lab, &node, "FORWARD", &format!("-d {}", pod.address));
    case.attempt(web.get_again(app.target(), 5), TimesOut, expect)
}

/// The second rule comes after the tracer has read the first, and may reuse its handle or place.
fn rules_rewritten(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (early, late) = (lab.pod(&node, "early"), lab.pod(&node, "late"));
    let (pod, dns) = lab.dns(&node);
    let (first, second) = (Policy::dropping(lab, &pod, 20), Policy::dropping(lab, &pod, 20));
    Case::fault(first.install)
        .attempt(early.lookup(dns.target()), TimesOut, first.expect)
        .meanwhile([first.remove, lab.sync(&dns), second.install])
        .attempt(late.lookup(dns.target()), TimesOut, second.expect)
        .fix(second.remove)
}

/// Every other SYN is dropped, so the connection is made a second late.
fn retry_gets_through(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, app) = lab.app(&node);
    let (case, _) = one_rule(
        lab,
        &node,
        "FORWARD",
        "-p tcp --syn -m statistic --mode nth --every 2 --packet 0",
    );
    let expect = Expect::degraded("rule-drop").likely_without_kprobes().naming(&[&"site-deny"]);
    case.attempt(web.get(app.target()).noticing_retries(), Slow, expect)
}

/// iptables-legacy does not say which rule acted, and both of these can have and have before.
fn two_suspects(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let rule = |comment| {
        format!(
            "-A FLAKY -p udp -m statistic --mode random --probability 1 \
             -m comment --comment {comment} --set-counters 3 200 -j DROP"
        )
    };
    let rules =
        format!(":FLAKY - [0:0]\n-I FORWARD -j FLAKY\n{}\n{}", rule("chaos"), rule("canary"));
    let expect = Expect::failed("netfilter-drop").likely().naming(&[&"chaos", &"canary"]);
    Case::fault(lab.iptables(&node, "filter", rules))
        .attempt(web.lookup(dns.target()), TimesOut, expect.advising(&[&"FLAKY"]))
        .fix(lab.iptables(&node, "filter", "-F FLAKY"))
}

/// A case whose fault is `reader` and a rule that queues what goes to one pod.
fn queueing(lab: &Lab, pod: &Pod, reader: Step) -> (Case, Expect) {
    let (node, number) = (&lab.nodes[pod.node], queue::NUMBER);
    let expect = Expect::failed("netfilter-queue-drop").naming(&[&"ask-the-agent"]);
    if lab.layout.proxy == Proxy::Nftables {
        let rule = format!(
            "table inet policies {{\nchain ask {{\ntype filter hook postrouting priority 95\n\
             {} daddr {} queue num {number} comment \"ask-the-agent\"\n}}\n}}",
            lab.layout.nft_family(),
            pod.address
        );
        let case = Case::fault([reader, node.nft(rule)]).needs([Feature::NftQueue]);
        let expect = expect.naming(&[&format!("queue to {number}")]);
        return (case.fix(node.nft("delete table inet policies")), expect);
    }
    let rule = format!(
        "FORWARD -d {} -m comment --comment ask-the-agent -j NFQUEUE --queue-num {number}",
        pod.address
    );
    let change = |verb| lab.iptables(node, "filter", format!("{verb} {rule}"));
    let expect = expect.naming(&[&format!("--queue-num {number}")]);
    (Case::fault([reader, change("-I")]).fix(change("-D")), expect)
}

fn queue_denies(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((pod, dns), (_, app)) = (lab.dns(&node), lab.app(&node));
    let agent = Step::action(move |stage| {
        let queue = sys::within(&node.netns, || Queue::bind(Duration::from_secs(1)))?;
        stage.keep("policy agent", queue.deny_all());
        Ok(())
    });
    let (case, expect) = queueing(lab, &pod, agent);
    case.attempt(web.lookup(dns.target()), TimesOut, expect.likely().naming(&[&"dropped it"]))
        .works(web.get(app.target()))
}

fn queue_unread(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, app) = lab.app(&node);
    let (case, expect) = queueing(lab, &pod, Step::NOTHING);
    case.attempt(web.get(app.target()), TimesOut, expect.naming(&[&"no program reads"]))
}
