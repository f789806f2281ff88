//! The reply comes back with the wrong source.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};

use anyhow::{Result, bail};
use socket2::{Domain, Socket, Type};

use super::prelude::*;
use crate::client::{Symptom, connect};
use crate::stage::relay::checksum;
use crate::stage::{run_here, sys};

pub fn add(all: &mut Catalogue) {
    let modes = [BRIDGED, BRIDGED.ipv6(), BRIDGED.legacy(), BRIDGED.nftables(), BRIDGED.ipvs()];
    all.add("reply/bridged-udp", &modes, |lab| bridged(lab, Host::dig, TimesOut));
    all.add("reply/bridged-tcp", &modes[..2], |lab| bridged(lab, Host::dig_tcp, TimesOut));
    all.add("reply/bridged-unconnected", &modes[..2], |lab| {
        bridged(lab, Host::lookup_unconnected, WrongSource)
    });
    all.add("reply/bridged-module-unloaded", &[BRIDGED], module_unloaded);
    all.add("reply/bridge-calls-netfilter-itself", &[BRIDGED], bridge_calls_netfilter_itself);
    all.add("reply/selected-by-service-address", &[BRIDGED], selected_by_service_address);
    all.add("reply/rewritten", &[ROUTED], rewritten);
    all.add("reply/untracked", &[ROUTED, BRIDGED.legacy(), ROUTED.ipv6()], untracked);
    all.add("reply/out-of-window", &[ROUTED], out_of_window);
    all.add("reply/entry-flushed", &[ROUTED, BRIDGED.ipv6()], entry_flushed);
    all.add("reply/bypasses-nat-node", &[ROUTED.two_nodes()], bypasses_nat_node);
    all.add("reply/server-wrong-source", &[BRIDGED, ROUTED.ipv6()], server_wrong_source);
}

/// A client and the DNS pod on one bridge whose frames skip netfilter.
pub struct SharedBridge {
    pub web: Pod,
    pub dns: Service,
    pub off: Step,
    pub on: Step,
    pub expect: Expect,
}

pub fn shared_bridge(lab: &mut Lab) -> SharedBridge {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let setting = lab.bridge_netfilter_setting();
    let set = |value| node.sysctl(format!("bridge/{setting}"), value);
    let expect = Expect::failed("reply-bridged-past-nat").via(pod.endpoint()).naming(&[
        &node.bridge,
        &pod.address,
        &dns.address,
    ]);
    SharedBridge { web, dns, off: set(0), on: set(1), expect }
}

fn bridged(lab: &mut Lab, client: fn(&Host, SocketAddr) -> Client, symptom: Symptom) -> Case {
    let SharedBridge { web, dns, off, on, expect } = shared_bridge(lab);
    Case::fault(off)
        .attempt(
            client(&web, dns.target()),
            symptom,
            expect.naming(&[&lab.bridge_netfilter_setting()]),
        )
        .printed_fix(on)
}

fn module_unloaded(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, expect, .. } = shared_bridge(lab);
    let load = lab.outside.run("modprobe br_netfilter");
    Case::fault(lab.outside.run("rmmod br_netfilter"))
        .attempt(web.dig(dns.target()), TimesOut, expect.naming(&[&"br_netfilter"]))
        .printed_fix(load.clone())
        .machine_wide(load)
}

fn bridge_calls_netfilter_itself(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, off, .. } = shared_bridge(lab);
    let node = lab.first_node();
    lab.given([off, node.ip(format!("link set {} type bridge nf_call_iptables 1", node.bridge))]);
    Case::healthy().works(web.dig(dns.target()))
}

/// The bad reply never has the Service's address, and must be kept all the same.
fn selected_by_service_address(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, off, expect, .. } = shared_bridge(lab);
    let (other, _) = lab.app(&lab.first_node());
    Case::fault(off)
        .options(format!("--host {}", dns.address))
        .attempt(web.dig(dns.target()), TimesOut, expect)
        .attempt(web.echo(other.endpoint()), Works, Expect::unreported())
}

/// Something that the tracer knows nothing of changes the source after NAT has put it right.
fn rewritten(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let stranger = lab.far_address();
    let mangle = format!(
        "table ip meddler {{\nchain late {{\ntype filter hook postrouting priority 300\n\
         udp sport 53 ip saddr set {stranger}\n}}\n}}"
    );
    let expect = Expect::failed("reply-wrong-source").likely().naming(&[&stranger, &dns.address]);
    Case::fault(node.nft(mangle))
        .attempt(web.lookup_unconnected(dns.target()), WrongSource, expect)
        .fix(node.nft("delete table ip meddler"))
}

fn untracked(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let rule = "PREROUTING -p udp --sport 53 -m comment --comment skip-dns-replies -j CT --notrack";
    let expect = Expect::failed("reply-untracked")
        .naming(&[&pod.address, &dns.address])
        .naming_with_kprobes(&[&"raw", &"PREROUTING", &"skip-dns-replies"]);
    Case::fault(lab.iptables(&node, "raw", format!("-A {rule}")))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .printed_fix(lab.iptables(&node, "raw", format!("-D {rule}")))
}

/// One stray segment passes NAT untranslated; the client resets it, which ends the real connection.
fn out_of_window(lab: &mut Lab) -> Case {
    lab.drops_invalid = false;
    let node = lab.first_node();
    let (web, pod) = (lab.pod(&node, "web"), lab.pod(&node, "app"));
    let target = lab.app_service(&[&pod]).target();
    let expect = Expect::failed("reply-out-of-window").naming(&[
        &pod.address,
        &"nf_conntrack_tcp_be_liberal",
        &"reset|RST",
    ]);
    let client =
        Client::new(&web, Tcp, target, "a download with one stray segment", move |turn: Turn| {
            let (listener, raw) = sys::within(&pod.netns, || {
                let raw = Socket::new(Domain::IPV4, Type::RAW, Some(socket2::Protocol::TCP))?;
                Ok((TcpListener::bind(pod.endpoint())?, raw))
            })?;
            raw.set_read_timeout(Some(turn.patience))?;
            let mut client = connect(target, turn.patience)?;
            let (mut server, peer) = listener.accept()?;
            server.write_all(b"first part")?;
            client.read_exact(&mut [0; 10])?;
            client.write_all(b"more")?;
            server.read_exact(&mut [0; 4])?;
            let mut packet = [0; 1500];
            while (&raw).read(&mut packet).map(|length| !packet[..length].ends_with(b"more"))? {}
            raw.send_to(
                &stray_segment(pod.endpoint(), peer, &packet[20..])?,
                &SocketAddr::new(peer.ip(), 0).into(),
            )?;
            // The client answers it either way: with a reset, or with a duplicate acknowledgement.
            let _ = (&raw).read(&mut packet)?;
            client.write_all(b"rest")?;
            if server.read_exact(&mut [0; 4]).is_ok() {
                server.write_all(b"last part")?;
            }
            client.read_exact(&mut [0; 9])?;
            Ok(Works)
        });
    let liberal = |value| node.sysctl("netfilter/nf_conntrack_tcp_be_liberal", value);
    Case::fault(liberal(0)).attempt(client, Reset, expect).printed_fix(liberal(1))
}

/// A segment that answers `last`, a four-byte one from the client, from far beyond the window.
fn stray_segment(from: SocketAddr, to: SocketAddr, last: &[u8]) -> Result<Vec<u8>> {
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (from.ip(), to.ip()) else {
        bail!("the stray segment is IPv4 only");
    };
    let number = |at: usize| last[at..at + 4].try_into().map(u32::from_be_bytes);
    let mut segment = [
        &from.port().to_be_bytes()[..],
        &to.port().to_be_bytes(),
        &number(8)?.wrapping_add(1 << 28).to_be_bytes(),
        &number(4)?.wrapping_add(4).to_be_bytes(),
        &[0x50, 0x18, 0x01, 0x00, 0, 0, 0, 0],
        b"stray data",
    ]
    .concat();
    let pseudo_header = [source.octets(), destination.octets(), [0, 6, 0, segment.len() as u8]];
    let sum = checksum(&[pseudo_header.as_flattened(), &segment].concat());
    segment[16..18].copy_from_slice(&sum);
    Ok(segment)
}

fn entry_flushed(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, pod) = (lab.pod(&node, "web"), lab.pod(&node, "app"));
    let app = lab.app_service(&[&pod]);
    let target = app.target();
    let expect = Expect::failed("conntrack-entry-lost").naming(&[&pod.address, &app.address]);
    let client =
        Client::new(&web, Udp, target, "a request that outlives its entry", move |turn: Turn| {
            let (server, client) =
                (pod.udp_listener(turn.patience)?, udp_socket(target, 0, turn.patience)?);
            client.send_to(b"request", target)?;
            let (_, peer) = server.recv_from(&mut [0; 16])?;
            if !turn.mended {
                sys::within(&node.netns, || run_here(&["conntrack", "-F"], ""))?;
            }
            server.send_to(b"late reply", peer)?;
            Ok(if client.recv_from(&mut [0; 16])?.1 == target { Works } else { WrongSource })
        });
    Case::healthy().attempt(client, WrongSource, expect).fix(Step::NOTHING)
}

/// A NodePort without masquerade: the pod's node sends the reply straight to the client.
fn bypasses_nat_node(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let (pod, dns) = lab.dns(&far);
    let entry = near.at(53);
    let dnat = format!(
        "-I PREROUTING -d {} -p udp --dport 53 -j DNAT --to {}",
        near.address,
        pod.endpoint()
    );
    let masquerade =
        format!("-I PREROUTING -d {} -p udp --dport 53 -j KUBE-MARK-MASQ", near.address);
    let expect = Expect::failed("reply-bypassed-nat-node")
        .likely()
        .naming(&[&near.name, &far.name, &pod.address, &"masquerad"])
        .not_blaming(&[&dns.address]);
    Case::fault(lab.iptables(&near, "nat", dnat))
        .attempt(lab.outside.lookup_unconnected(entry), WrongSource, expect)
        .fix(lab.iptables(&near, "nat", masquerade))
}

/// The pod has two addresses, and its wildcard socket answers from the one that was not asked.
fn server_wrong_source(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let pod = lab.server_pod(&node, "app", Server::App);
    let mut alias = pod.clone();
    alias.host.address = lab.dice.address(node.pod_net);
    let app = lab.app_service(&[&alias]);
    let device = if lab.layout.bridged { &node.bridge } else { &pod.veth };
    let never_preferred = lab.layout.by_family("", "preferred_lft 0");
    let expect = Expect::failed("server-wrong-source").naming(&[&pod.address, &alias.address]);
    Case::fault([
        pod.ip(format!("address add {} dev eth0 {never_preferred}", alias.address)),
        node.ip(format!("route add {} dev {device}", alias.address)),
    ])
    .attempt(web.echo(app.target()), TimesOut, expect)
    .fix([pod.stop_servers(), pod.serve(Server::AppOn(alias.address), pod.port)])
}
