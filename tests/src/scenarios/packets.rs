//! Packets whose headers or payload are not where they usually are.

use super::prelude::*;
use crate::stage::sys;

pub fn add(all: &mut Catalogue) {
    let remote = ROUTED.two_nodes();
    all.add("packets/fragments", &[remote, BRIDGED.ipv6(), ROUTED.vxlan()], fragments);
    all.add(
        "packets/segmentation-offload",
        &[ROUTED.vxlan(), BRIDGED.ipv6()],
        segmentation_offload,
    );
    all.add("packets/vlan", &[remote], vlan);
    all.add("packets/ip-options", &[ROUTED, ROUTED.ipv6()], ip_options);
    all.add("crowded/fragments", &[BRIDGED.ipv6()], |lab| fragments(crowded(lab)));
    all.add("crowded/segmentation-offload", &[BRIDGED, ROUTED, ROUTED.vxlan()], |lab| {
        segmentation_offload(crowded(lab))
    });
}

/// Gives each node so many pods that their veths are left to the tracepoints.
pub fn crowded(lab: &mut Lab) -> &mut Lab {
    for node in lab.nodes.clone() {
        for number in 0..9 {
            lab.pod(&node, &format!("idle{}{number}", node.index));
        }
    }
    lab
}

fn large_answer() -> Expect {
    Expect::ok().showing(&[&dns::LARGE_NAME, &"NOERROR"])
}

fn fragments(lab: &mut Lab) -> Case {
    let web = lab.pod(&lab.first_node(), "web");
    let far = lab.last_node();
    let ((_, dns), (_, app)) = (lab.dns(&far), lab.app(&far));
    Case::healthy()
        .attempt(
            web.dig_for(dns.target(), &format!("+bufsize=4096 TXT {}", dns::LARGE_NAME)),
            Works,
            large_answer(),
        )
        .works(web.echo_from(0, app.target(), 9000))
}

/// Packets of up to 64 kB, with their payload in pages, and merged again on receipt.
fn segmentation_offload(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let ((_, dns), (_, app)) = (lab.dns(&far), lab.app(&far));
    lab.given(near.run(format!("ethtool -K {} gro on", near.device)));
    let over_tcp = web.dig_for(dns.target(), &format!("+tcp TXT {}", dns::LARGE_NAME)).over(Tcp);
    Case::healthy()
        .attempt(over_tcp, Works, large_answer())
        .works(web.download(app.target(), 5_000_000))
}

/// The tag is in the frame itself on the uplink, since offloading it is turned off.
fn vlan(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (_, dns) = lab.dns(&far);
    let (id, net) = (lab.dice.fresh(300..900), lab.dice.network(false));
    for (node, peer) in [(&near, &far), (&far, &near)] {
        let [own, theirs] = [node, peer].map(|it| nth(net, it.index as u16 + 1));
        lab.given([
            node.run(format!("ethtool -K {} txvlan off rxvlan off", node.device)),
            node.ip(format!(
                "link add link {} name tagged up type vlan id {id} reorder_hdr off\n\
                 address add {own}/16 dev tagged\nroute replace {} via {theirs}",
                node.device, peer.pod_net
            )),
        ]);
    }
    let expect = Expect::ok().showing(&[&dns::NAME, &near.device, &far.device]);
    Case::healthy().needs([Feature::Vlan]).attempt(web.lookup(dns.target()), Works, expect)
}

/// IPv4 options, or IPv6 hop-by-hop and destination headers, all of them padding.
fn ip_options(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let target = dns.target();
    let client = Client::new(&web, Udp, target, "a lookup with IP options", move |turn: Turn| {
        let socket = udp_socket(target, 0, turn.patience)?;
        if target.is_ipv4() {
            sys::set_option(&socket, libc::IPPROTO_IP, libc::IP_OPTIONS, &[1; 12])?;
        } else {
            for header in [libc::IPV6_HOPOPTS, libc::IPV6_DSTOPTS] {
                sys::set_option(&socket, libc::IPPROTO_IPV6, header, &[0, 0, 1, 4, 0, 0, 0, 0])?;
            }
        }
        socket.send_to(&dns::query(dns::NAME, dns::A), target)?;
        socket.recv(&mut [0; 512])?;
        Ok(Works)
    });
    let expect = Expect::ok().via(pod.endpoint()).showing(&[&dns::NAME, &"NOERROR"]);
    Case::healthy().options("--port 53").attempt(client, Works, expect)
}
