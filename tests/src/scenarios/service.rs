//! The Service itself is at fault: its endpoints, its rules, or an entry that outlived them.

use super::prelude::*;
use crate::client::Symptom;

pub fn add(all: &mut Catalogue) {
    let modes = [BRIDGED, BRIDGED.legacy(), BRIDGED.nftables(), BRIDGED.ipvs()];
    all.add("service/no-udp-endpoints", &modes, no_udp_endpoints);
    all.add(
        "service/no-udp-endpoints",
        &[ROUTED.ipv6(), ROUTED.ipv6().nftables()],
        no_udp_endpoints,
    );
    all.add("service/no-endpoints", &[ROUTED.nftables(), ROUTED.ipv6().ipvs()], no_endpoints);
    all.add("service/no-endpoints-burst", &[ROUTED], no_endpoints_burst);
    let remote = [ROUTED.two_nodes(), BRIDGED.two_nodes().nftables()];
    all.add("service/no-local-endpoints", &remote, no_local_endpoints);
    all.add("service/rules-missing", &[ROUTED, BRIDGED.ipv6().nftables()], rules_missing);
    all.add("service/request-untracked", &[ROUTED], request_untracked);
    all.add("service/stale-entry", &[BRIDGED, ROUTED.nftables(), BRIDGED.ipv6()], stale_entry);
    all.add("service/stale-entry", &[BRIDGED.ipvs()], stale_entry);
    all.add("service/entry-predates-service", &[BRIDGED, ROUTED.ipv6()], entry_predates_service);
    all.add("service/entry-predates-one-way-udp", &[ROUTED], entry_predates_one_way_udp);
    all.add("service/hairpin-disabled", &[BRIDGED, BRIDGED.ipv6()], hairpin_disabled);
    all.add(
        "service/hairpin-not-masqueraded",
        &[BRIDGED, ROUTED, ROUTED.ipv6()],
        hairpin_not_masqueraded,
    );
}

pub fn without_endpoints(lab: &Lab, service: &Service) -> Expect {
    let expect = Expect::failed("service-no-endpoints").likely_without_kprobes();
    match lab.layout.proxy {
        // A virtual server has no name.
        Proxy::Ipvs => expect.naming(&[&service.address, &"IPVS"]),
        Proxy::Nftables => expect.naming(&[&service.name, &"no-endpoint-services"]),
        _ => expect.naming(&[&service.name, &"KUBE-SERVICES"]),
    }
}

/// The UDP port's `targetPort` names a TCP port of the pods, so it alone has no endpoints.
fn no_udp_endpoints(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    Case::fault(lab.sync(&dns.without_endpoints(Udp)))
        .attempt(web.dig(dns.target()), Refused, without_endpoints(lab, &dns).naming(&[&"TCP"]))
        .works(web.dig_tcp(dns.target()))
        .fix(lab.sync(&dns))
}

fn no_endpoints(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, app) = lab.app(&node);
    Case::fault(lab.sync(&app.backed_by(&[])))
        .attempt(web.curl(app.target()), Refused, without_endpoints(lab, &app))
        .fix(lab.sync(&app))
}

/// ICMP is rate-limited, so some of these are refused and the rest time out. It is one cause.
fn no_endpoints_burst(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let (target, lookup) = (dns.target(), web.lookup(dns.target()));
    let burst = Client::new(&web, Udp, target, "20 quick lookups", move |turn: Turn| {
        let symptom = lookup.run(turn)?;
        for _ in 1..20 {
            match symptom {
                Works => drop(lookup.run(turn)?),
                _ => drop(
                    udp_socket(target, 0, turn.patience)?
                        .send_to(&dns::query(dns::NAME, dns::A), target)?,
                ),
            }
        }
        Ok(symptom)
    });
    Case::fault(lab.sync(&dns.backed_by(&[])))
        .attempt(burst, Refused, without_endpoints(lab, &dns))
        .fix(lab.sync(&dns))
}

fn no_local_endpoints(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (_, app) = lab.app(&far);
    let expect =
        Expect::failed("service-no-local-endpoints").likely_without_kprobes().naming(&[&app.name]);
    Case::fault(lab.sync(&app.local_only()))
        .attempt(web.get(app.target()), TimesOut, expect.clone())
        .alone(&near, expect)
        .fix(lab.sync(&app))
}

fn rules_missing(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, app) = lab.app(&node);
    let expect = Expect::failed("service-rules-missing").naming(&[&app.address, &node.device]);
    Case::fault(lab.sync(&app.unknown()))
        .options(format!("--service-cidr {}", lab.service_net))
        .attempt(web.get(app.target()), TimesOut, expect)
        .fix(lab.sync(&app))
}

fn request_untracked(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let rule = "PREROUTING -p udp --dport 53 -m comment --comment fast-dns -j CT --notrack";
    let expect = Expect::failed("request-untracked").naming(&[&dns.address, &"raw", &"fast-dns"]);
    Case::fault(lab.iptables(&node, "raw", format!("-A {rule}")))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .printed_fix(lab.iptables(&node, "raw", format!("-D {rule}")))
}

/// Makes a conntrack entry that lasts until the trace begins, however slow the machine.
fn first_use(node: &Node, client: &Client, symptom: Symptom) -> Step {
    node.sysctl("netfilter/nf_conntrack_udp_timeout", 600).then(client.clone().aside(symptom))
}

/// A client that keeps its port goes on being sent to a pod that was replaced.
fn stale_entry(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let new = lab.server_pod(&node, "dns", Server::Dnsmasq);
    let old = Pod { port: 53, ..lab.future_pod(&node, "old-dns") };
    let dns = lab.dns_service(&[&old]);
    lab.given([lab.start_pod(&old), lab.await_path(&web, &old), old.serve(Server::Dnsmasq, 53)]);
    let client = web.lookup_from(lab.dice.port(), dns.target());
    let ipvsadm = |verb, pod: &Pod, rest| {
        node.run(format!("ipvsadm {verb} -u {} -r {}{rest}", dns.target(), pod.endpoint()))
    };
    let (replace, forget) = match lab.layout.proxy {
        // kube-proxy drains a server by giving it no weight.
        Proxy::Ipvs => (
            ipvsadm("-e", &old, " -m -w 0").then(ipvsadm("-a", &new, " -m")),
            ipvsadm("-d", &old, ""),
        ),
        _ => (
            lab.sync(&dns.backed_by(&[&new])),
            node.run(format!("conntrack -D -p udp --orig-dst {}", dns.address)),
        ),
    };
    let expect = Expect::failed("stale-entry").naming(&[&old.address, &new.address]);
    Case::fault([first_use(&node, &client, Works), lab.delete_pod(&old), replace])
        .attempt(client, TimesOut, expect)
        .printed_fix(forget)
}

fn entry_predates_service(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let client = web.lookup_from(lab.dice.port(), dns.target());
    let expect =
        Expect::failed("entry-predates-service").naming(&[&dns.address, &"conntrack|entry"]);
    Case::fault([lab.sync(&dns.unknown()), first_use(&node, &client, TimesOut), lab.sync(&dns)])
        .attempt(client, TimesOut, expect)
        .printed_fix(node.run(format!("conntrack -D -p udp --orig-dst {}", dns.address)))
}

/// Silence is no failure of plain UDP, but a datagram that provably went astray is.
fn entry_predates_one_way_udp(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, app) = lab.app(&node);
    let client = web.echo_from(lab.dice.port(), app.target(), 40);
    let expect = Expect::failed("entry-predates-service").naming(&[&app.address]);
    Case::fault([lab.sync(&app.unknown()), first_use(&node, &client, TimesOut), lab.sync(&app)])
        .attempt(client, TimesOut, expect)
        .printed_fix(node.run(format!("conntrack -D -p udp --orig-dst {}", app.address)))
}

fn hairpin_disabled(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (pod, app) = lab.app(&node);
    let hairpin = |flag| node.ip(format!("link set {} type bridge_slave hairpin {flag}", pod.veth));
    let expect = Expect::failed("hairpin-disabled").naming(&[&pod.veth, &node.bridge, &"hairpin"]);
    Case::fault(hairpin("off"))
        .attempt(pod.get(app.target()), TimesOut, expect)
        .printed_fix(hairpin("on"))
}

/// The pod gets a packet from its own address. IPv4 drops it, and IPv6 answers it internally.
fn hairpin_not_masqueraded(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (pod, app) = lab.app(&node);
    let expect = Expect::failed("hairpin-not-masqueraded").naming(&[&pod.address, &"masquerad"]);
    Case::fault(lab.iptables(&node, "nat", "-F KUBE-MARK-MASQ"))
        .attempt(pod.get(app.target()), TimesOut, expect)
        .fix(lab.iptables(&node, "nat", "-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000"))
}
