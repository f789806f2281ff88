//! tc and netkit programs do a Service's NAT and policy, as Cilium's and Calico's do.

use std::net::SocketAddr;

use super::prelude::*;
use crate::stage::tc::{Frontend, Hook, TcProgram};

pub fn add(all: &mut Catalogue) {
    for (name, hook) in [("clsact", Hook::Clsact(1)), ("netkit", Hook::Netkit)] {
        let mut add = |what: &str, describe: fn(&mut Lab, Datapath) -> Case| {
            all.add(&format!("{what}-{name}"), &[ROUTED], move |lab| {
                let datapath = Datapath::new(lab, hook);
                describe(lab, datapath).needs((hook == Hook::Netkit).then_some(Feature::Netkit))
            });
        };
        add("healthy/program-nat", healthy);
        add("program/nat-not-undone", not_undone);
        add("program/cilium-drops", cilium_drops);
    }
    all.add("program/nat-not-undone-on-a-bridge", &[BRIDGED], on_a_bridge);
    all.add("program/calico-drops", &[ROUTED], calico_drops);
    all.add("program/peer-redirect-past-nat", &[ROUTED], |lab| past_nat(lab, "into_peer"));
    all.add("program/neighbour-redirect-past-nat", &[ROUTED], |lab| past_nat(lab, "to_neighbour"));
}

/// A client pod whose device has the programs, and a DNS Service of which kube-proxy knows nothing.
struct Datapath {
    node: Node,
    web: Pod,
    pod: Pod,
    target: SocketAddr,
    forward: TcProgram,
    back: TcProgram,
}

impl Datapath {
    fn new(lab: &mut Lab, hook: Hook) -> Self {
        let node = lab.first_node();
        let (web, pod) = (lab.pod(&node, "web"), lab.server_pod(&node, "dns", Server::Dnsmasq));
        let target = SocketAddr::new(lab.dice.address(lab.service_net), 53);
        let forward = TcProgram {
            service: Some(Frontend { address: target, backend: Some(pod.endpoint()) }),
            ..TcProgram::on_ingress("cil_from_container", hook, &web.veth, lab.far_address())
        };
        let back = TcProgram { name: "cil_to_container", egress: true, ..forward.clone() };
        lab.given(
            rewire_with_netkit(&node, &web)
                .then(lab.await_path(&web, &pod))
                .only_if(hook == Hook::Netkit),
        );
        Self { node, web, pod, target, forward, back }
    }

    fn lost_un_dnat(&self) -> Expect {
        let place: [&dyn ToString; 4] =
            [&self.forward.name, &self.web.veth, &self.target, &self.pod.endpoint()];
        Expect::failed("program-nat-not-undone").naming(&place)
    }
}

fn rewire_with_netkit(node: &Node, pod: &Pod) -> Step {
    let Pod { veth, host: Host { netns, address, device }, .. } = pod;
    let on_node = format!(
        "link del {veth}\nlink add {veth} type netkit\nlink set nk0 netns {netns}\nlink set {veth} up\nroute add {address} dev {veth}"
    );
    let in_pod = format!(
        "link set nk0 name {device} up\naddress add {address} dev {device}\nroute add default dev {device}"
    );
    node.ip(on_node).then(pod.ip(in_pod))
}

fn healthy(_: &mut Lab, it: Datapath) -> Case {
    let expect = || Expect::ok().via(it.pod.endpoint()).showing(&[&it.forward.name, &it.back.name]);
    Case::fault([it.forward.attach(&it.node), it.back.attach(&it.node)])
        .attempt(it.web.lookup_unconnected(it.target), Works, expect())
        .attempt(it.web.dig_tcp(it.target), Works, expect())
}

fn not_undone(_: &mut Lab, it: Datapath) -> Case {
    Case::fault(it.forward.attach(&it.node))
        .attempt(it.web.lookup_unconnected(it.target), WrongSource, it.lost_un_dnat())
        .fix(it.back.attach(&it.node))
}

/// The reply is bridged past netfilter too, and turning that on would mend nothing.
fn on_a_bridge(lab: &mut Lab) -> Case {
    let it = Datapath::new(lab, Hook::Clsact(1));
    let off = it.node.sysctl(format!("bridge/{}", lab.bridge_netfilter_setting()), 0);
    Case::fault([it.forward.attach(&it.node), off])
        .attempt(
            it.web.lookup_unconnected(it.target),
            WrongSource,
            it.lost_un_dnat().likely().without_commands(),
        )
        .fix(it.back.attach(&it.node))
}

/// Policy denies the node's own address, which no upgrade would cure.
fn cilium_drops(_: &mut Lab, it: Datapath) -> Case {
    let service = Some(Frontend { address: it.target, backend: None });
    let program = TcProgram { service, address: it.node.address, ..it.forward.clone() };
    let saying = |words: &str| {
        Expect::failed("tc-drop")
            .naming(&[&program.name, &it.web.veth])
            .naming_with_kprobes(&[&words])
    };
    Case::fault(program.attach(&it.node))
        .attempt(it.web.lookup(it.target), TimesOut, saying("no backend"))
        .attempt(it.web.lookup(it.node.at(53)), TimesOut, saying("policy denied"))
        .check(|trace| {
            let fixes: Vec<_> =
                trace.flows.iter().flat_map(|flow| &flow.findings).map(|it| &it.fix).collect();
            anyhow::ensure!(
                !fixes.iter().any(|fix| fix.to_lowercase().contains("upgrade")),
                "{fixes:?}"
            );
            let has_account =
                trace.start["coverage"]["attached"].to_string().contains("bpf_skb_event_output");
            let looks_further =
                fixes.iter().any(|fix| fix.contains("cilium-dbg endpoint get 2417"));
            anyhow::ensure!(looks_further == has_account, "{fixes:?}");
            Ok(())
        })
}

fn calico_drops(lab: &mut Lab) -> Case {
    let it = Datapath::new(lab, Hook::Clsact(1));
    let program = TcProgram { name: "cali_tc_preamble", address: it.pod.address, ..it.forward };
    let expect = Expect::failed("tc-drop").naming(&[&program.name]).not_blaming(&[&"Cilium"]);
    Case::fault(program.attach(&it.node)).attempt(
        it.web.lookup(it.pod.endpoint()),
        TimesOut,
        expect,
    )
}

/// kube-proxy translates the request, and a program takes the reply round conntrack.
fn past_nat(lab: &mut Lab, name: &'static str) -> Case {
    let node = lab.first_node();
    let (web, (pod, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let program = TcProgram {
        divert_to: Some(web.veth.clone()),
        ..TcProgram::on_ingress(name, Hook::Clsact(1), &pod.veth, web.address)
    };
    let expect = Expect::failed("tc-redirect").naming(&[&name, &pod.veth, &"NAT was not undone"]);
    Case::fault(program.attach(&node))
        .attempt(web.lookup_unconnected(dns.target()), WrongSource, expect.likely_without_kprobes())
        .works(web.lookup(pod.endpoint()))
        .fix(program.detach(&node))
}
