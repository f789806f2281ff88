//! A printed fix cures its flow and opens nothing else. Where no command is safe, none is printed.

use std::net::{IpAddr, Ipv6Addr, SocketAddrV6};

use anyhow::{Result, ensure};
use socket2::{Domain, Socket, Type};

use super::doctor::{finds_and_mends, finds_nothing};
use super::filter::by_policy;
use super::prelude::*;
use crate::stage::{poll_until, run_here, sys};

pub fn add(all: &mut Catalogue) {
    let back_ends = [ROUTED, ROUTED.legacy().ipv6(), ROUTED.nftables(), ROUTED.ipv6().nftables()];
    all.add("fix/default-deny-host", &back_ends, default_deny_host);
    all.add("fix/ufw-disabled", &[ROUTED], ufw_disabled);
    all.add("fix/network-policy", &[ROUTED, ROUTED.legacy()], network_policy);
    all.add("fix/permanent-gateway", &[ROUTED, ROUTED.ipv6()], permanent_gateway);
    all.add("fix/ipvs-server-removed", &[BRIDGED.ipvs()], ipvs_server_removed);
    all.add("fix/advertised-route", &[ROUTED.ipv6()], |lab| advertised_route(lab, false));
    all.add("fix/forwarding-by-device", &[BRIDGED], forwarding_by_device);
    all.add("doctor/advertised-route", &[BRIDGED.ipv6()], |lab| advertised_route(lab, true));
    all.add("doctor/forwarding-by-device", &[BRIDGED], doctor_by_device);
}

/// The node serves two ports, behind a firewall that someone wrote by hand.
fn default_deny_host(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, stranger) = (lab.pod(&node, "web"), lab.pod(&node, "stranger"));
    let [port, secret] = [(); 2].map(|()| lab.dice.port());
    lab.given([port, secret].map(|port| node.serve(Server::AppOn(node.address), port)));
    let set = |policy: &str| {
        match lab.layout.proxy {
        Proxy::Nftables => node.nft(format!(
            "add table inet host\n\
             add chain inet host input {{ type filter hook input priority 0; policy {policy}; }}\n\
             add rule inet host input icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept"
        )),
        _ => {
            let neighbours = "-A INPUT -p icmpv6 --icmpv6-type 135 -j ACCEPT\n\
                              -A INPUT -p icmpv6 --icmpv6-type 136 -j ACCEPT";
            let rules = lab.layout.by_family("", neighbours);
            lab.iptables(&node, "filter", format!(":INPUT {} [0:0]\n{rules}", policy.to_uppercase()))
        }
    }
    };
    Case::fault(set("drop"))
        .options(super::healthy::everything(lab))
        .attempt(web.get(node.at(port)), TimesOut, by_policy("INPUT"))
        .attempt(web.ping(node.address), TimesOut, by_policy("INPUT"))
        .still_blocked(web.get(node.at(secret)), TimesOut)
        .still_blocked(web.echo(node.at(port)), TimesOut)
        .still_blocked(stranger.get(node.at(port)), TimesOut)
        .printed_fix(set("accept"))
}

/// `ufw disable` leaves its chains behind, empty. A later policy is not ufw's.
fn ufw_disabled(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, app)) = (lab.pod(&node, "web"), lab.app(&node));
    let rules =
        ":FORWARD DROP [0:0]\n:ufw-before-forward - [0:0]\n-A FORWARD -j ufw-before-forward";
    let expect = by_policy("FORWARD").advising(&[&"-A FORWARD"]);
    Case::fault(lab.iptables(&node, "filter", rules))
        .attempt(web.get(app.target()), TimesOut, expect)
        .still_blocked(web.echo(app.target()), TimesOut)
        .printed_fix(lab.iptables(&node, "filter", ":FORWARD ACCEPT [0:0]"))
}

/// Chains as Calico's Felix writes them for a pod that one policy selects.
fn network_policy(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (pod, app)) = (lab.pod(&node, "web"), lab.app(&node));
    let (to_pod, policy) = (format!("cali-tw-{}", pod.veth), "cali-pi-_Zq1x");
    let rules = format!(
        r#":{to_pod} - [0:0]
:{policy} - [0:0]
-I FORWARD -o {} -j {to_pod}
-A {to_pod} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A {to_pod} -m comment --comment "Start of policies" -j MARK --set-xmark 0x0/0x30000
-A {to_pod} -m mark --mark 0x0/0x20000 -j {policy}
-A {to_pod} -m mark --mark 0x10000/0x10000 -j RETURN
-A {to_pod} -m comment --comment "cali:b7" -m comment --comment "Drop if no policies passed packet" -m mark --mark 0x0/0x20000 -j DROP
-A {policy} -p tcp -m comment --comment "cali:a1" -m comment --comment "Policy shop/knp.default.only-metrics ingress" -m multiport --dports 9 -j MARK --set-xmark 0x10000/0x10000"#,
        pod.veth
    );
    let expect = Expect::failed("rule-drop")
        .likely_without_kprobes()
        .advising(&[&"Calico", &"ingress policy", &"shop/only-metrics"])
        .without_commands();
    let allow = format!("-A {policy} -s {} -j MARK --set-xmark 0x10000/0x10000", web.address);
    Case::fault(lab.iptables(&node, "filter", rules))
        .attempt(web.get(app.target()), TimesOut, expect)
        .fix(lab.iptables(&node, "filter", allow))
}

/// Nothing has the gateway's address, so without its entry the pod would reach no one.
fn permanent_gateway(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, dns), mac) = (lab.pod(&node, "web"), lab.dns(&node), lab.dice.mac());
    let set = |mac: &str| node.ip(format!("link set {} address {mac}", web.veth));
    let expect = Expect::failed("neighbour-stale");
    Case::fault(set(&mac))
        .attempt(web.lookup(dns.target()), TimesOut, expect.advising(&[&"neigh replace", &mac]))
        .printed_fix(set("ee:ee:ee:ee:ee:ee"))
}

/// The server was drained when the packet passed, and is gone when the tracer looks.
fn ipvs_server_removed(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, new) = (lab.pod(&node, "web"), lab.server_pod(&node, "dns", Server::Dnsmasq));
    let old = Pod { port: 53, ..lab.future_pod(&node, "old-dns") };
    let dns = lab.dns_service(&[&old]);
    lab.given([lab.start_pod(&old), lab.await_path(&web, &old), old.serve(Server::Dnsmasq, 53)]);
    let client = web.lookup_from(lab.dice.port(), dns.target());
    let ipvsadm = |verb, pod: &Pod, rest| {
        node.run(format!("ipvsadm {verb} -u {} -r {}{rest}", dns.target(), pod.endpoint()))
    };
    let expire = |value| node.sysctl("ipv4/vs/expire_nodest_conn", value);
    let drain = [ipvsadm("-e", &old, " -m -w 0"), ipvsadm("-a", &new, " -m")];
    Case::fault([expire(0), client.clone().aside(Works), lab.delete_pod(&old), drain.into()])
        .attempt(client.clone(), TimesOut, Expect::failed("stale-entry"))
        .meanwhile(ipvsadm("-d", &old, ""))
        .printed_fix(expire(1))
        .drill(move |play| {
            let mut tracer = play.start_tracer("--json -- cat")?;
            tracer.signal(nix::sys::signal::SIGSTOP)?;
            play.perform(false)?;
            tracer.signal(nix::sys::signal::SIGCONT)?;
            tracer.close_input();
            let trace = tracer.trace()?;
            play.judge().whole(&trace)?;
            play.mend(Some(&trace))?;
            // IPVS drops the packet with which it finds that the entry's server has gone.
            let patience = std::time::Duration::from_secs(1);
            let turn = Turn { stage: &play.stage, patience, mended: true };
            poll_until("the entry has expired", || Ok(client.run(turn)? == Works))
        })
}

/// The node's default route comes from a real router advertisement.
fn advertised_route(lab: &mut Lab, is_for_doctor: bool) -> Case {
    let (node, router) = (lab.first_node(), lab.outside.clone());
    let (web, (_, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let forwarding = |value| node.sysctl("ipv6/conf/all/forwarding", value);
    // A neighbour that answers as a host loses its place as the router.
    lab.given(router.sysctl(format!("ipv6/conf/{}/forwarding", router.device), 1));
    let host = node.clone();
    let has_route = move || {
        let routes = || run_here(&["ip", "-6", "route", "show", "default", "proto", "ra"], "");
        anyhow::Ok(!sys::within(&host.netns, routes)?.is_empty())
    };
    let is_learnt = has_route.clone();
    let learn = Step::action(move |_| {
        poll_until("the route is learnt", || {
            Ok(sys::within(&router.netns, || advertise(&router.device)).is_ok() && is_learnt()?)
        })
    });
    let accept = node.sysctl(format!("ipv6/conf/{}/accept_ra", node.device), 1);
    let expect = Expect::failed("forwarding-disabled").advising(&[&"accept_ra=2"]);
    Case::fault([forwarding(0), accept, node.ip("route del ::/0"), learn])
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .printed_fix(forwarding(1))
        .drill(move |play| {
            if is_for_doctor {
                finds_and_mends(play, &[("forwarding-off", "forwarding".into())])?;
            } else {
                let trace = play.trace_script()?;
                play.judge().whole(&trace)?;
                play.mend(Some(&trace))?;
            }
            ensure!(has_route()?, "the fix purged the default route");
            play.perform(true)
        })
}

fn advertise(device: &str) -> Result<()> {
    const LIFETIME: [u8; 2] = 1800_u16.to_be_bytes();
    let message = [&[134, 0, 0, 0, 64, 0], &LIFETIME[..], &[0; 8]].concat();
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(socket2::Protocol::ICMPV6))?;
    socket.set_multicast_hops_v6(255)?;
    let all_nodes = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    let to = SocketAddrV6::new(all_nodes, 0, 0, nix::net::if_::if_nametoindex(device)?);
    socket.send_to(&message, &to.into())?;
    Ok(())
}

/// As OpenShift sets a node up: ip_forward is 0, and these devices forward.
fn only_on(node: &Node, devices: &[&str]) -> Step {
    let on = devices.iter().map(|name| node.sysctl(format!("ipv4/conf/{name}/forwarding"), 1));
    node.sysctl("ipv4/ip_forward", 0).then(on.collect())
}

/// The bridge was left out. A second network, which the node must not route for, is the control.
fn forwarding_by_device(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (outside, port) = (lab.outside.clone(), lab.dice.port());
    let storage = Host {
        netns: format!("storage-{}", node.netns),
        address: IpAddr::from([192, 0, 2, 2]),
        device: "eth0".into(),
    };
    lab.given([
        outside.serve(Server::App, port),
        storage.create(),
        node.ip(format!("link add san up type veth peer eth0 netns {}", storage.netns)),
        node.ip("address add 192.0.2.1/24 dev san"),
        storage.ip(
            "link set eth0 up\naddress add 192.0.2.2/24 dev eth0\nroute add default via 192.0.2.1",
        ),
        outside.ip(format!("route add 192.0.2.0/24 via {}", node.address)),
        lab.await_path(&storage, &outside),
    ]);
    let expect = Expect::failed("forwarding-disabled").naming(&[&node.bridge]);
    Case::fault(only_on(&node, &[&node.device]))
        .options(format!("--port {port}"))
        .attempt(web.get(outside.at(port)), TimesOut, expect)
        .still_blocked(storage.get(outside.at(port)), TimesOut)
        .printed_fix(only_on(&node, &[&node.device, &node.bridge]))
}

fn doctor_by_device(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    lab.pod(&node, "web");
    let forget_bridge = only_on(&node, &[&node.device])
        .then(node.sysctl(format!("ipv4/conf/{}/forwarding", node.bridge), 0));
    Case::fault(only_on(&node, &[&node.device, &node.bridge])).drill(move |play| {
        finds_nothing(play)?;
        play.stage.apply(&forget_bridge)?;
        finds_and_mends(play, &[("forwarding-off", node.bridge.clone())])?;
        play.stage.apply(&node.shell("test $(sysctl -n net.ipv4.ip_forward) = 0"))
    })
}
