//! A `connect()` or a send fails, and there is no packet.

use std::net::{Ipv6Addr, SocketAddr};

use super::prelude::*;
use crate::client::connect;
use crate::stage::{DEADLINE, sys};

type Call = fn(&Host, SocketAddr) -> Client;

pub fn add(all: &mut Catalogue) {
    all.add("call/ports-used-up", &[BRIDGED, ROUTED.ipv6()], ports_used_up);
    all.add("call/connect-has-no-route", &[BRIDGED, BRIDGED.ipv6()], |lab| {
        no_route(lab, Host::get)
    });
    all.add("call/send-has-no-route", &[BRIDGED], |lab| no_route(lab, Host::lookup_unconnected));
    all.add("call/rule-by-port-refuses", &[ROUTED], rule_by_port);
    all.add("healthy/family-not-in-use", &[BRIDGED], family_not_in_use);
}

fn ports_used_up(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (target, low) = (lab.app(&node).1.target(), lab.dice.fresh(40_000..50_000));
    let range =
        |ports: u16| web.sysctl("ipv4/ip_local_port_range", format!("{low} {}", low + ports - 1));
    let netns = web.netns.clone();
    let use_up = Step::action(move |stage| {
        let open = || (0..4).map(|_| connect(target, DEADLINE)).collect::<anyhow::Result<Vec<_>>>();
        stage.keep("connection crowd", sys::within(&netns, open)?);
        Ok(())
    });
    let expect = Expect::failed("local-ports-used-up").naming(&[
        &low,
        &"4 ports",
        &"4 sockets",
        &"svctrace-lab",
    ]);
    Case::fault([range(4), use_up]).attempt(web.get(target), NoPort, expect).fix(range(1000))
}

fn no_route(lab: &mut Lab, call: Call) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let (_, app) = lab.app(&node);
    let target = if call(&web, app.target()).protocol == Tcp { app.target() } else { dns.target() };
    let route = |verb| web.ip(format!("route {verb} default via {}", node.gateway()));
    let expect =
        Expect::failed("no-route").naming(&[&"ENETUNREACH", &"svctrace-lab", &target.ip()]);
    Case::fault(route("del"))
        .needs([Feature::Kprobes])
        .attempt(call(&web, target), Unreachable, expect)
        .fix(route("add"))
}

/// A lookup of the address alone succeeds.
fn rule_by_port(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, app) = lab.app(&node);
    let rule = |verb| web.ip(format!("rule {verb} ipproto tcp dport {} prohibit", app.port));
    let expect = Expect::failed("call-failed").likely().naming(&[&"EACCES", &"svctrace-lab"]);
    Case::fault(rule("add"))
        .needs([Feature::Kprobes])
        .attempt(web.get(app.target()), Unreachable, expect)
        .fix(rule("del"))
}

/// A name has both kinds of address, and the client tries IPv6 first.
fn family_not_in_use(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let target = lab.app(&node).1.target();
    let (second, first) = (
        web.get(target),
        SocketAddr::new(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 7).into(), 443),
    );
    let both = Client::new(&web, Tcp, target, "IPv6, and then IPv4", move |turn: Turn| {
        anyhow::ensure!(connect(first, turn.patience).is_err(), "IPv6 should fail");
        second.run(turn)
    });
    Case::healthy().works(both)
}
