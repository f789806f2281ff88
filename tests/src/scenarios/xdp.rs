//! An XDP program takes the packet.

use super::prelude::*;
use crate::stage::packages::{DATAPATHS, unpack};
use crate::stage::tc::{Hook, TcProgram};

pub fn add(all: &mut Catalogue) {
    for (mode, is_generic) in [("generic", true), ("native", false)] {
        let hook = Hook::Xdp { is_generic };
        all.add(&format!("xdp/drop-{mode}"), &[ROUTED], move |lab| dropped(lab, hook));
        all.add(&format!("xdp/redirect-{mode}"), &[ROUTED], move |lab| redirected(lab, hook));
    }
    all.add("xdp/xdp-filter", &[ROUTED], xdp_filter);
    all.add("xdp/innocent", &[ROUTED], innocent);
    all.add("healthy/xdp-redirect", &[ROUTED], healthy_redirect);
}

fn dropped(lab: &mut Lab, hook: Hook) -> Case {
    let node = lab.first_node();
    let (web, (_, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let program = TcProgram::on_ingress("xdp_deny", hook, &web.veth, dns.address);
    Case::fault(program.attach(&node))
        .attempt(
            web.lookup(dns.target()),
            TimesOut,
            Expect::failed("xdp-drop").naming(&[&program.name, &web.veth]),
        )
        .fix(program.detach(&node))
}

/// Packets for `address` go from one pod to the other. A veth takes XDP's frames only with GRO on.
fn divert(node: &Node, hook: Hook, from: &Pod, to: &Pod, address: std::net::IpAddr) -> Step {
    let program = TcProgram {
        divert_to: Some(to.veth.clone()),
        ..TcProgram::on_ingress("xdp_divert", hook, &from.veth, address)
    };
    to.run(format!("ethtool -K {} gro on", to.device)).then(program.attach(node))
}

fn redirected(lab: &mut Lab, hook: Hook) -> Case {
    let node = lab.first_node();
    let (web, monitor, (_, dns)) =
        (lab.pod(&node, "web"), lab.pod(&node, "monitor"), lab.dns(&node));
    let expect = Expect::failed("xdp-redirect").naming(&[&"xdp_divert", &web.veth, &monitor.netns]);
    Case::fault(divert(&node, hook, &web, &monitor, dns.address)).needs([Feature::Kprobes]).attempt(
        web.lookup(dns.target()),
        TimesOut,
        expect,
    )
}

fn healthy_redirect(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (pod, _)) = (lab.pod(&node, "web"), lab.dns(&node));
    let as_gateway = pod.ip(format!("link set {} address ee:ee:ee:ee:ee:ee", pod.device));
    // The node knew the old address, and changing it has flushed the pod's own entry.
    let entries = node.ip("neighbour flush all").then(pod.ip(format!(
        "neighbour replace {} lladdr ee:ee:ee:ee:ee:ee dev {}",
        lab.gateway(&node),
        pod.device
    )));
    let program = divert(&node, Hook::Xdp { is_generic: true }, &web, &pod, pod.address);
    Case::fault([as_gateway, entries, program]).works(web.lookup(pod.endpoint()))
}

fn xdp_filter(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let load = node.shell(format!(
        "mount -t bpf bpf /sys/fs/bpf
         xdp-filter load --mode skb --features udp {}
         xdp-filter port 53",
        web.veth
    ));
    let expect = Expect::failed("xdp-drop").naming(&[&"xdp_dispatcher|xdpfilt", &web.veth]);
    Case::fault([unpack(DATAPATHS), load])
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .machine_wide(node.shell("umount /sys/fs/bpf"))
}

/// The packet passes the program, and a rule drops it.
fn innocent(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let program =
        TcProgram::on_ingress("pass_all", Hook::Xdp { is_generic: true }, &web.veth, dns.address);
    let rule = lab.iptables(&node, "raw", "-I PREROUTING -p udp --dport 53 -j DROP");
    let expect = Expect::failed("rule-drop").likely_without_kprobes().not_blaming(&[&"XDP"]);
    Case::fault([program.attach(&node), rule]).attempt(web.lookup(dns.target()), TimesOut, expect)
}
