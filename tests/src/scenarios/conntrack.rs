//! Conntrack cannot make or insert the flow's entry.

use std::net::{SocketAddr, TcpStream};

use anyhow::{Result, ensure};
use socket2::{Domain, Socket, Type};

use super::prelude::*;
use crate::client::{connect, http_get};
use crate::judge::{Trace, flows_of};
use crate::stage::queue::{self, Queue};
use crate::stage::{DEADLINE, sys};

const ON: [u8; 4] = 1_i32.to_ne_bytes();

pub fn add(all: &mut Catalogue) {
    all.add("conntrack/table-full", &[ROUTED, BRIDGED.ipv6()], table_full);
    all.add("conntrack/no-free-port", &[ROUTED], no_free_port);
    all.add("conntrack/no-free-port-udp", &[ROUTED], no_free_port_udp);
    all.add("conntrack/no-free-port-tcp", &[BRIDGED], no_free_port_tcp);
    all.add("conntrack/port-held-from-before", &[ROUTED], port_held_from_before);
    all.add("conntrack/insert-race", &[ROUTED], insert_race);
    all.add("conntrack/zone-of-reply", &[ROUTED], |lab| zone_mismatch(lab, true));
    all.add("conntrack/zone-of-request", &[ROUTED.ipv6()], |lab| zone_mismatch(lab, false));
    all.add("conntrack/zone-of-segment", &[ROUTED], zone_of_segment);
    all.add("healthy/resolved-clash", &[ROUTED], resolved_clash);
    all.add("healthy/port-reused", &[ROUTED], port_reused);
}

/// Established connections fill it, since any other entry would be evicted to make room.
fn table_full(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, hog) = (lab.pod(&node, "web"), lab.pod(&node, "hog"));
    let ((_, dns), (_, app)) = (lab.dns(&node), lab.app(&node));
    let limit = lab.dice.fresh(40..90);
    let fill = Step::action(move |stage| {
        let open = |_| connect(app.target(), DEADLINE);
        stage.keep(
            "connection hog",
            sys::within(&hog.netns, || (0..limit).map(open).collect::<Result<Vec<_>>>())?,
        );
        Ok(())
    });
    let set = |limit| Step::machine_sysctl("netfilter/nf_conntrack_max", limit);
    let expect = Expect::failed("conntrack-table-full").naming(&[&"nf_conntrack_max", &limit]);
    Case::fault([node.run("conntrack -F"), fill, set(limit.into())])
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .printed_fix(set(65_536))
        .machine_wide(set(65_536))
}

/// Only one pod's packets are put in the zone. The fix puts the other's there too.
fn zone_mismatch(lab: &mut Lab, of_reply: bool) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((pod, dns), zone) = (lab.dns(&node), lab.dice.port());
    let put_in_zone = |pod: &Pod| {
        lab.iptables(&node, "raw", format!("-A PREROUTING -i {} -j CT --zone {zone}", pod.veth))
    };
    let (first, second) = if of_reply { (&pod, &web) } else { (&web, &pod) };
    let expect = Expect::failed("conntrack-zone-mismatch").naming(&[&zone, &pod.endpoint()]);
    Case::fault(put_in_zone(first))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .fix(put_in_zone(second))
}

/// A SYN-ACK that finds no entry makes none, so its zone does not show.
fn zone_of_segment(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((pod, app), zone) = (lab.app(&node), lab.dice.port());
    let put_in_zone = |pod: &Pod| {
        lab.iptables(&node, "raw", format!("-A PREROUTING -i {} -j CT --zone {zone}", pod.veth))
    };
    let expect = Expect::failed("conntrack-zone-mismatch").likely().naming(&[&zone]);
    Case::fault(put_in_zone(&web))
        .attempt(web.get(app.target()), TimesOut, expect)
        .fix(put_in_zone(&pod))
}

/// Source NAT has one port to give, and the first pod's flow will have it.
struct OnePort {
    first: Pod,
    second: Pod,
    case: Case,
    expect: Expect,
}

fn one_port(lab: &mut Lab, protocol: Protocol) -> OnePort {
    let node = lab.first_node();
    let (first, second) = (lab.pod(&node, "first"), lab.pod(&node, "second"));
    let port = lab.dice.port();
    let rule =
        format!("POSTROUTING -o {} -p {protocol} -j MASQUERADE --to-ports {port}", node.device);
    let expect = Expect::failed("conntrack-clash")
        .likely_without_kprobes()
        .naming(&[&first.address, &node.at(port)]);
    let case = Case::fault(lab.iptables(&node, "nat", format!("-I {rule}")))
        .fix(lab.iptables(&node, "nat", format!("-D {rule}")))
        .check(keeps_rivals_apart);
    OnePort { first, second, case, expect }
}

/// Both flows have one tuple after NAT. The drop belongs to one, and every reply to the other.
fn keeps_rivals_apart(trace: &Trace) -> Result<()> {
    for flow in &trace.flows {
        let has = |key, value| flow.timeline.iter().any(|step| step[key] == value);
        ensure!(!(has("event", "dropped") && has("direction", "reply")), "{}", flow.details());
    }
    Ok(())
}

fn no_free_port(lab: &mut Lab) -> Case {
    let OnePort { first, second, case, expect } = one_port(lab, Udp);
    lab.given(lab.outside.serve(Server::Dnsmasq, 53));
    let upstream = lab.outside.at(53);
    let expect = expect.naming(&[&second.address]);
    case.works(first.lookup(upstream)).attempt(second.lookup(upstream), TimesOut, expect)
}

fn outside_app(lab: &mut Lab) -> SocketAddr {
    let server = lab.outside.at(lab.dice.port());
    lab.given(lab.outside.serve(Server::App, server.port()));
    server
}

/// No DNS id tells these apart. The third must be told of the first, which holds the port.
fn no_free_port_udp(lab: &mut Lab) -> Case {
    let OnePort { first, second, case, expect } = one_port(lab, Udp);
    let (server, third) = (outside_app(lab), lab.pod(&lab.first_node(), "third"));
    case.options(format!("--port {}", server.port()))
        .works(first.echo(server))
        .attempt(second.echo(server), TimesOut, expect.clone().naming(&[&second.address]))
        .attempt(third.echo(server), TimesOut, expect.not_blaming(&[&second.address]))
}

/// The first connection goes on being answered while the second waits.
fn no_free_port_tcp(lab: &mut Lab) -> Case {
    let OnePort { first, second, case, expect } = one_port(lab, Tcp);
    let server = outside_app(lab);
    case.options(format!("--port {}", server.port()))
        .meanwhile(first.open_connection(server))
        .attempt(second.get(server), TimesOut, expect)
        .works(first.get_again(server, 5))
}

/// The port's holder opened its connection before the trace, so only its packets are seen.
fn port_held_from_before(lab: &mut Lab) -> Case {
    let OnePort { first, second, mut case, .. } = one_port(lab, Tcp);
    let server = outside_app(lab);
    case.fault = case.fault.map(|rule| rule.then(first.open_connection(server)));
    let expect = Expect::failed("conntrack-clash").likely_without_kprobes();
    case.options(format!("--port {}", server.port()))
        .attempt(second.get(server), TimesOut, expect)
        .meanwhile(first.get_again(server, 5).aside(Works))
}

/// Holds new flows' packets after NAT has chosen their tuples and before these are inserted.
fn queue_new_flows(node: &Node) -> Step {
    node.nft(format!(
        "table ip race {{\nchain hold {{\ntype filter hook postrouting priority 200\n\
         ct state new queue num {} bypass\n}}\n}}",
        queue::NUMBER
    ))
}

/// Two pods connect at once from the same port, and masquerade gives both the same tuple.
fn insert_race(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (winner, loser) = (lab.pod(&node, "winner"), lab.pod(&node, "loser"));
    let (server, ports) = (outside_app(lab), [lab.dice.port(), lab.dice.port()]);
    lab.given(queue_new_flows(&node));
    let expect = Expect::degraded("conntrack-clash").likely_without_kprobes().naming(&[
        &winner.address,
        &loser.address,
        &node.at(ports[0]),
    ]);
    let fix = format!("-I CNI-MASQ -o {} -j MASQUERADE --random-fully", node.device);
    let (fix, from) = (lab.iptables(&node, "nat", fix), loser.clone());
    let (rival, shared) = (loser.get(server), node.at(ports[0]));
    let race = Client::new(&from, Tcp, server, "two pods connecting at once", move |turn: Turn| {
        let queue = sys::within(&node.netns, || Queue::bind(turn.patience))?;
        let port = ports[usize::from(turn.mended)];
        let streams =
            [begin_connecting(&winner, port, server)?, begin_connecting(&loser, port, server)?];
        queue.release_together(2)?;
        for stream in &streams {
            stream.set_read_timeout(Some(turn.patience))?;
            http_get(stream, 5)?;
        }
        Ok(Works)
    });
    Case::healthy()
        .needs([Feature::NftQueue])
        .options(format!("--port {}", server.port()))
        .attempt(race.noticing_retries(), Slow, expect)
        .check(move |trace| {
            let flows = flows_of(&rival, trace);
            let details: String = flows.iter().map(|flow| flow.details()).collect();
            let shared = format!(r#""dst":"{shared}""#);
            ensure!(!details.contains(&shared), "it has the winner's replies: {details}");
            Ok(())
        })
        .fix(fix)
}

fn begin_connecting(from: &Pod, port: u16, server: SocketAddr) -> Result<TcpStream> {
    let socket = sys::within(&from.netns, || Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
    socket.bind(&from.at(port).into())?;
    socket.set_nonblocking(true)?;
    // It reports that it is in progress; a real error comes again at the first write.
    let _ = socket.connect(&server.into());
    socket.set_nonblocking(false)?;
    Ok(socket.into())
}

/// A and AAAA from one socket race to make the same entry, and the kernel sorts it out.
fn resolved_clash(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let target = lab.dns(&node).1.target();
    lab.given(queue_new_flows(&node));
    let race =
        Client::new(&web, Udp, target, "A and AAAA at the same instant", move |turn: Turn| {
            let queue = sys::within(&node.netns, || Queue::bind(turn.patience))?;
            let socket = udp_socket(target, 0, turn.patience)?;
            socket.connect(target)?;
            for record in [dns::A, dns::AAAA] {
                socket.send(&dns::query(dns::NAME, record))?;
            }
            queue.release_together(2)?;
            socket.recv(&mut [0; 512])?;
            socket.recv(&mut [0; 512])?;
            Ok(Works)
        });
    Case::healthy().needs([Feature::NftQueue]).works(race)
}

/// The server still holds a connection from the client's port, and meets the SYN with that one's
/// acknowledgement. The client resets it and opens again at once.
fn port_reused(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, port) = (lab.pod(&node, "web"), lab.dice.port());
    let target = lab.app(&node).1.target();
    let open = {
        let web = web.clone();
        move || -> Result<_> {
            let stream = begin_connecting(&web, port, target)?;
            stream.set_read_timeout(Some(DEADLINE))?;
            Ok((http_get(&stream, 5)?, stream))
        }
    };
    let vanish = {
        let open = open.clone();
        // A socket that is being repaired closes without a word.
        let repair = |socket| sys::set_option(socket, libc::SOL_TCP, libc::TCP_REPAIR, &ON);
        Step::action(move |_| repair(open()?.1))
    };
    lab.given(vanish);
    let again = move |_: Turn| Ok(open()?.0);
    Case::healthy().works(Client::new(&web, Tcp, target, "connects from the same port", again))
}
