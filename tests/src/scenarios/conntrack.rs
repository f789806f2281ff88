//! Conntrack cannot make or insert the flow's entry.

use std::net::{SocketAddr, TcpStream};

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::filter::RULE_UNKNOWN;
use super::prelude::*;
use crate::client::{connect, http_get};
use crate::stage::queue::{self, Queue};
use crate::stage::{DEADLINE, sys};

pub fn add(all: &mut Catalogue) {
    all.add("conntrack/table-full", &[ROUTED, BRIDGED.ipv6()], table_full);
    all.add("conntrack/no-free-port", &[ROUTED], no_free_port);
    all.add("conntrack/insert-race", &[ROUTED], insert_race);
    all.add("healthy/resolved-clash", &[ROUTED], resolved_clash);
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

/// Source NAT has one port to give, and another pod's flow has it.
fn no_free_port(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (first, second) = (lab.pod(&node, "first"), lab.pod(&node, "second"));
    lab.given(lab.outside.serve(Server::Dnsmasq, 53));
    let (upstream, port) = (lab.outside.at(53), lab.dice.port());
    let rule = format!("POSTROUTING -o {} -p udp -j MASQUERADE --to-ports {port}", node.device);
    let expect = Expect::failed("conntrack-clash").or_without_kprobes(RULE_UNKNOWN).naming(&[
        &first.address,
        &second.address,
        &node.at(port),
    ]);
    Case::fault(lab.iptables(&node, "nat", format!("-I {rule}")))
        .works(first.lookup(upstream))
        .attempt(second.lookup(upstream), TimesOut, expect)
        .fix(lab.iptables(&node, "nat", format!("-D {rule}")))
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
    let (server, ports) = (lab.outside.at(lab.dice.port()), [lab.dice.port(), lab.dice.port()]);
    lab.given([lab.outside.serve(Server::App, server.port()), queue_new_flows(&node)]);
    let expect = Expect::degraded("conntrack-clash").or_without_kprobes(RULE_UNKNOWN).naming(&[
        &winner.address,
        &loser.address,
        &node.at(ports[0]),
    ]);
    let fix = format!("-I CNI-MASQ -o {} -j MASQUERADE --random-fully", node.device);
    let (fix, from) = (lab.iptables(&node, "nat", fix), loser.clone());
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
