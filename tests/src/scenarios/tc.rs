//! Someone else's tc program or filter takes the packet.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::prelude::*;
use crate::stage::tc::{Hook, TcProgram};

pub fn add(all: &mut Catalogue) {
    for (name, hook) in [("clsact", Hook::Clsact(1)), ("tcx", Hook::Tcx)] {
        let mut add = |what: &str, describe: fn(&mut Lab, Hook) -> Case| {
            all.add(&format!("{what}-{name}"), &[ROUTED], move |lab| {
                describe(lab, hook).needs((hook == Hook::Tcx).then_some(Feature::Tcx))
            });
        };
        add("tc/node-local-dns-dropped", node_local_dropped);
        add("tc/node-local-dns-redirected", node_local_redirected);
        add("tc/one-of-several", one_of_several);
        add("tc/egress", egress);
        add("healthy/tc-redirect", healthy_redirect);
    }
    all.add("tc/handed-to-host-then-dropped", &[ROUTED], handed_to_host);
    all.add("tc/u32-drop", &[BRIDGED], u32_drop);
    all.add("tc/u32-redirect", &[ROUTED], u32_redirect);
    all.add("tc/taken-from-pod-on-egress", &[ROUTED, BRIDGED], |lab| taken_from_pod(lab, true));
    all.add("tc/taken-from-pod-on-ingress", &[ROUTED], |lab| taken_from_pod(lab, false));
    all.add("healthy/mirrored-uplink", &[ROUTED, BRIDGED], mirrored_uplink);
    all.add("healthy/node-local-dns", &[ROUTED, BRIDGED.ipvs()], |lab| {
        let cache = NodeLocalDns::new(lab);
        Case::healthy().works(cache.web.dig(cache.target)).works(cache.web.dig_tcp(cache.target))
    });
}

/// A DNS cache on the node, at a link-local address on a device that is down, with NOTRACK rules.
struct NodeLocalDns {
    node: Node,
    web: Pod,
    target: SocketAddr,
    device: String,
}

impl NodeLocalDns {
    fn new(lab: &mut Lab) -> Self {
        let node = lab.first_node();
        let web = lab.pod(&node, "web");
        let address = IpAddr::from(Ipv4Addr::new(169, 254, 20, lab.dice.fresh(2..250) as u8));
        let device = lab.dice.device(&["nodelocal", "dnscache"]);
        let (host, name) = (node.clone(), device.clone());
        let idle_device = Step::action(move |stage| {
            // A bridge with no ports is as idle as a dummy.
            let kind = if Feature::Dummy.is_present() { "dummy" } else { "bridge" };
            stage.apply(
                &host.ip(format!("link add {name} type {kind}\naddress add {address} dev {name}")),
            )
        });
        let notrack = ["udp", "tcp"].map(|protocol| {
            format!(
                "-A PREROUTING -d {address} -p {protocol} --dport 53 -j CT --notrack\n\
                 -A OUTPUT -s {address} -p {protocol} --sport 53 -j CT --notrack\n"
            )
        });
        lab.given([
            idle_device,
            lab.iptables(&node, "raw", notrack.concat()),
            node.serve(Server::DnsmasqOn(address), 53),
        ]);
        Self { node, web, target: SocketAddr::new(address, 53), device }
    }

    fn expect(&self, cause: &'static str, program: &TcProgram) -> Expect {
        let place: [&dyn ToString; 3] = [&program.name, &self.web.veth, &"ingress"];
        Expect::failed(cause).naming(&place).naming(&[&self.target.ip(), &self.device, &"down"])
    }
}

/// The program does not know the cache's address as local, so its route lookup fails.
fn node_local_dropped(lab: &mut Lab, hook: Hook) -> Case {
    let cache = NodeLocalDns::new(lab);
    let old = TcProgram::on_ingress("route_from_pod", hook, &cache.web.veth, cache.node.address);
    let upgraded = TcProgram { address: cache.target.ip(), ..old.clone() };
    Case::fault(old.attach(&cache.node))
        .attempt(cache.web.dig(cache.target), TimesOut, cache.expect("tc-drop", &old))
        .fix([old.detach(&cache.node), upgraded.attach(&cache.node)])
}

fn node_local_redirected(lab: &mut Lab, hook: Hook) -> Case {
    let cache = NodeLocalDns::new(lab);
    let program = TcProgram {
        divert_to: Some(cache.node.device.clone()),
        ..TcProgram::on_ingress("divert_address", hook, &cache.web.veth, cache.target.ip())
    };
    let expect = cache.expect("tc-redirect", &program).naming(&[&cache.node.device]);
    Case::fault(program.attach(&cache.node))
        .attempt(cache.web.dig(cache.target), TimesOut, expect)
        .fix(program.detach(&cache.node))
}

/// One program before the culprit lets the packet by, and one after it never sees it.
fn one_of_several(lab: &mut Lab, hook: Hook) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((_, dns), (_, app)) = (lab.dns(&node), lab.app(&node));
    let elsewhere = lab.far_address();
    let programs = [
        (1, "bystander", elsewhere),
        (2, "deny_address", dns.address),
        (3, "divert_address", elsewhere),
    ];
    let programs = programs.map(|(priority, name, address)| {
        let hook = if hook == Hook::Tcx { hook } else { Hook::Clsact(priority * 10) };
        TcProgram::on_ingress(name, hook, &web.veth, address)
    });
    let expect = Expect::failed("tc-drop")
        .naming(&[&"deny_address", &web.veth, &"ingress"])
        .not_blaming(&[&"bystander", &"divert_address"]);
    let expect = if hook == Hook::Tcx { expect } else { expect.likely_without_kprobes() };
    Case::fault(programs.iter().map(|program| program.attach(&node)).collect::<Step>())
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .works(web.get(app.target()))
        .fix(programs[1].detach(&node))
}

fn egress(lab: &mut Lab, hook: Hook) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, app) = lab.app(&node);
    let program = TcProgram {
        egress: true,
        ..TcProgram::on_ingress("deny_address", hook, &pod.veth, pod.address)
    };
    let expect = Expect::failed("tc-drop").naming(&[&program.name, &pod.veth, &"egress"]);
    Case::fault(program.attach(&node))
        .attempt(web.get(app.target()), TimesOut, expect)
        .fix(program.detach(&node))
}

/// Both pods' packets go from veth to veth, and the node's stack never sees them.
fn healthy_redirect(lab: &mut Lab, hook: Hook) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, _) = lab.dns(&node);
    for veth in [&web.veth, &pod.veth] {
        lab.given(TcProgram::on_ingress("route_from_pod", hook, veth, node.address).attach(&node));
    }
    // With this rule in place, only the programs can be what carries the traffic.
    lab.given(lab.iptables(&node, "filter", "-I FORWARD -j DROP"));
    Case::healthy().works(web.lookup(pod.endpoint())).works(web.dig_tcp(pod.endpoint()))
}

/// A classic filter on an `ingress` qdisc, which the tracer's own clsact cannot sit beside.
fn u32_filter(lab: &mut Lab, action: impl Fn(&Node) -> String, expect: Expect) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let (veth, action) = (&web.veth, action(&node));
    Case::fault(node.tc(format!(
        "qdisc add dev {veth} ingress\n\
         filter add dev {veth} ingress protocol ip pref 1 u32 match ip dst {} action {action}",
        dns.address
    )))
    .attempt(web.lookup(dns.target()), TimesOut, expect.naming(&[veth, &"u32", &"ingress"]))
    .fix(node.tc(format!("qdisc del dev {veth} ingress")))
}

fn u32_drop(lab: &mut Lab) -> Case {
    u32_filter(lab, |_| "drop".into(), Expect::failed("tc-drop")).needs([Feature::TcActions])
}

fn u32_redirect(lab: &mut Lab) -> Case {
    let expect = Expect::failed("tc-redirect").naming(&[&lab.first_node().device]);
    u32_filter(lab, |node| format!("mirred egress redirect dev {}", node.device), expect)
}

/// What is meant for a pod of this node is sent out of the uplink.
fn taken_from_pod(lab: &mut Lab, egress: bool) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, _) = lab.dns(&node);
    let (veth, hook) = if egress { (&pod.veth, "egress") } else { (&web.veth, "ingress") };
    let expect = Expect::failed("tc-redirect").naming(&[veth, &hook, &node.device, &pod.veth]);
    Case::fault(node.tc(format!(
        "qdisc add dev {veth} clsact\n\
         filter add dev {veth} {hook} protocol ip pref 9 u32 match ip dst {} \
         action mirred egress redirect dev {}",
        pod.address, node.device
    )))
    .attempt(web.lookup(pod.endpoint()), TimesOut, expect)
    .fix(node.tc(format!("qdisc del dev {veth} clsact")))
}

/// A monitoring pod gets a copy of all that leaves the node, and discards it as another host's.
fn mirrored_uplink(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let monitor = lab.pod(&node, "monitor");
    let (_, app) = lab.app(&node);
    let (uplink, target) = (&node.device, lab.node_port(&node, &app));
    lab.given(node.tc(format!(
        "qdisc add dev {uplink} clsact\n\
         filter add dev {uplink} egress protocol ip pref 9 u32 match u32 0 0 \
         action mirred egress mirror dev {}",
        monitor.veth
    )));
    Case::healthy().works(lab.outside.echo(target)).works(lab.outside.get(target))
}

/// As Cilium passes traffic to the host: out of one end of a veth pair, and in by the other.
fn handed_to_host(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, port) = (lab.pod(&node, "web"), lab.dice.port());
    let program = TcProgram {
        divert_to: Some("cilium_net".into()),
        ..TcProgram::on_ingress("divert_address", Hook::Clsact(1), &web.veth, node.address)
    };
    lab.given([
        node.ip("link add cilium_host address ee:ee:ee:ee:ee:ee up type veth peer cilium_net"),
        node.ip("link set cilium_net up"),
        node.serve(Server::App, port),
        program.attach(&node),
    ]);
    let rule = |verb| lab.iptables(&node, "filter", format!("-{verb} INPUT -p tcp -j DROP"));
    Case::fault(rule("I"))
        .options(format!("--port {port}"))
        .attempt(
            web.get(node.at(port)),
            TimesOut,
            Expect::failed("rule-drop").likely_without_kprobes().naming(&[&"INPUT"]),
        )
        .printed_fix(rule("D"))
}
