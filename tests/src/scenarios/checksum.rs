//! A network card that gets a tunnel's checksum offload wrong, and the faults that look like it.

use super::filter::by_policy;
use super::healthy::everything;
use super::prelude::*;
use crate::judge::VAGUE;
use crate::stage::relay::Card;

pub fn add(all: &mut Catalogue) {
    let (vxlan, relayed) = (ROUTED.vxlan(), ROUTED.vxlan().relayed());
    let tunnels = [relayed, BRIDGED.geneve().relayed(), ROUTED.ipip().relayed()];
    all.add("tunnel/inner-checksum", &tunnels, inner_checksum);
    all.add("tunnel/inner-checksum-reaches-pod", &[relayed], |lab| {
        lab.drops_invalid = false;
        inner_checksum(lab)
    });
    all.add("tunnel/outer-checksum", &tunnels[..2], outer_checksum);
    all.add("tunnel/frame-swallowed", &[relayed], swallowed);
    all.add("tunnel/frame-swallowed-without-contrast", &[relayed], swallowed_without_contrast);
    all.add("tunnel/frame-swallowed-under-one-tracer", &[relayed], |lab| {
        let (near, far) = (lab.first_node(), lab.last_node());
        let (web, (_, app)) = (lab.pod(&near, "web"), lab.app(&far));
        Case::fault(near.fit_card(Card::Swallows)).one_tracer().attempt(
            web.get(app.target()),
            TimesOut,
            lost(),
        )
    });
    all.add("tunnel/node-port-checksum", &[relayed], node_port_checksum);
    all.add("tunnel/node-port-filtered", &[vxlan], node_port_filtered);
    all.add("tunnel/node-port-forward-policy", &[vxlan], node_port_forward_policy);
}

fn offload_off(node: &Node) -> Step {
    node.run(format!("ethtool -K {} tx-checksum-ip-generic off", node.tunnel))
}

/// The tunnel device, its offload setting, and the uplink's driver.
fn naming_offload(expect: Expect, sender: &Node) -> Expect {
    expect.naming(&[&sender.tunnel, &"tx-checksum-ip-generic", &"veth"])
}

/// Ping works across the tunnel, since its checksum is never offloaded. DNS does not.
fn pod_to_service(lab: &mut Lab, card: Card, merged: Expect) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (pod, dns) = lab.dns(&far);
    let suspected = naming_offload(Expect::failed("tunnel-offload-suspected").likely(), &near);
    Case::fault(near.fit_card(card))
        .options(everything(lab))
        .works(web.ping(pod.address))
        .attempt(web.dig(dns.target()), TimesOut, naming_offload(merged, &near))
        .alone(&near, suspected.naming(&[&"ping"]).advising(&[&"ethtool"]))
}

fn bad_checksum(lab: &mut Lab, cause: &'static str) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    pod_to_service(lab, Card::LeavesUnfinished, Expect::failed(cause))
        .alone(&far, Expect::failed(cause).naming(&[&near.address, &"checksum"]))
        .printed_fix(offload_off(&near))
}

fn inner_checksum(lab: &mut Lab) -> Case {
    lab.tunnel.outer_checksum = false;
    bad_checksum(lab, "tunnel-inner-checksum")
}

/// The outer sum is worked out as if the inner one were finished, so it is the first to be wrong.
fn outer_checksum(lab: &mut Lab) -> Case {
    bad_checksum(lab, "tunnel-outer-checksum")
}

fn lost() -> Expect {
    Expect::failed("lost-between-nodes").likely().naming(&[&"node1", &"node2"])
}

fn swallowed(lab: &mut Lab) -> Case {
    let merged = lost().advising(&[&"ethtool"]);
    pod_to_service(lab, Card::Swallows, merged).fix(offload_off(&lab.first_node()))
}

/// With no ping, one node's trace has no ground to suspect the offload, and a merge has no packet
/// by which to align the clocks.
fn swallowed_without_contrast(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (_, app) = lab.app(&far);
    Case::fault(near.fit_card(Card::Swallows))
        .attempt(web.get(app.target()), TimesOut, lost().likely())
        .alone(&near, Expect::failed(VAGUE[1]).likely().naming(&[&near.device]))
        .fix(offload_off(&near))
}

/// The NodePort answers on the pod's node, and not on the other.
fn node_port(lab: &mut Lab, fault: Step, expect: Expect) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let (_, app) = lab.app(&far);
    Case::fault(fault).works(lab.outside.curl(lab.node_port(&far, &app))).attempt(
        lab.outside.curl(lab.node_port(&near, &app)),
        TimesOut,
        expect,
    )
}

/// Here it is the reply whose checksum is left to the card.
fn node_port_checksum(lab: &mut Lab) -> Case {
    lab.tunnel.outer_checksum = false;
    let (near, far) = (lab.first_node(), lab.last_node());
    let expect = Expect::failed("tunnel-inner-checksum");
    node_port(lab, far.fit_card(Card::LeavesUnfinished), naming_offload(expect.clone(), &far))
        .alone(&near, expect.naming(&[&far.address]))
        .printed_fix(offload_off(&far))
}

/// A rule on the far node that drops the tunnel's outer packets: the fault, its fix and its finding.
pub fn filtered_port(lab: &Lab) -> (Step, Step, Expect) {
    let (far, port) = (lab.last_node(), lab.tunnel.port);
    let (matching, what) = match lab.layout.overlay {
        Overlay::Ipip => ("-p 4".into(), "IPIP".into()),
        _ => (format!("-p udp --dport {port}"), port.to_string()),
    };
    let rule = format!("INPUT {matching} -m comment --comment host-firewall -j DROP");
    let expect = Expect::failed("tunnel-port-filtered")
        .likely_without_kprobes()
        .naming(&[&what])
        .naming_with_kprobes(&[&"INPUT", &"host-firewall"]);
    let change = |verb| lab.iptables(&far, "filter", format!("{verb} {rule}"));
    (change("-I"), change("-D"), expect)
}

fn node_port_filtered(lab: &mut Lab) -> Case {
    let (fault, fix, expect) = filtered_port(lab);
    node_port(lab, fault, expect.clone()).alone(&lab.last_node(), expect).fix(fix)
}

/// kube-proxy accepts only what it marked, and the mark does not cross the tunnel.
fn node_port_forward_policy(lab: &mut Lab) -> Case {
    let far = lab.last_node();
    let [drop, accept] =
        ["DROP", "ACCEPT"].map(|it| lab.iptables(&far, "filter", format!(":FORWARD {it} [0:0]")));
    node_port(lab, drop, by_policy("FORWARD").naming(&[&far.name])).fix(accept)
}
