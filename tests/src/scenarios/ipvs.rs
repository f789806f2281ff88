//! What IPVS's own table of connections remembers, or has forgotten.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::prelude::*;
use crate::client::http_get;
use crate::stage::{DEADLINE, sys};

pub fn add(all: &mut Catalogue) {
    all.add("ipvs/idle-connection-expires", &[ROUTED.ipvs()], |lab| expires(lab, 2, 4));
    all.add("ipvs/expires-after-a-long-quiet", &[BRIDGED.ipvs()], |lab| expires(lab, 60, 70));
    all.add("ipvs/direct-from-same-port", &[ROUTED.ipvs()], direct_from_same_port);
    all.add("ipvs/answers-arp-for-balancer", &[ROUTED.ipvs()], answers_arp);
}

fn expires(lab: &mut Lab, timeout: u64, quiet: u64) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let target = lab.app(&node).1.target();
    let client = Client::new(&web, Tcp, target, "two requests, with a pause", move |turn: Turn| {
        let stream = crate::client::connect(target, turn.patience)?;
        http_get(&stream, 5)?;
        std::thread::sleep(Duration::from_secs(quiet));
        http_get(&stream, 5)
    });
    let expect = Expect::failed("ipvs-connection-forgotten")
        .naming(&[&"expired", &format!("is {timeout} s"), &"idle for"])
        .among_healthy();
    Case::fault(node.run(format!("ipvsadm --set {timeout} 0 0"))).attempt(client, Reset, expect)
}

fn connect_from(
    own: SocketAddr,
    server: SocketAddr,
    patience: Duration,
) -> anyhow::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(own), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&own.into())?;
    socket.connect_timeout(&server.into(), patience)?;
    socket.set_read_timeout(Some(patience))?;
    Ok(socket.into())
}

fn direct_from_same_port(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((pod, app), own) = (lab.app(&node), web.at(lab.dice.fresh(40_000..50_000)));
    let (netns, service, backend) = (web.netns.clone(), app.target(), pod.endpoint());
    let open = Step::action(move |stage| {
        let stream = sys::within(&netns, || connect_from(own, service, DEADLINE))?;
        http_get(&stream, 5)?;
        stage.keep("connection by the Service", stream);
        Ok(())
    });
    let direct = Client::new(&web, Tcp, backend, "GET from the same port", move |turn: Turn| {
        http_get(&connect_from(own, backend, turn.patience)?, 5)
    });
    let expect = Expect::failed("ipvs-connection-clash").naming(&[&own, &service, &backend]);
    Case::healthy().meanwhile(open).attempt(direct, TimesOut, expect)
}

/// The balancer's address is on the nodes' own network, and this node has no pod for it.
fn answers_arp(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let balancer = SocketAddr::new(lab.dice.address(lab.node_net), lab.dice.port());
    let expect = Expect::failed("service-no-local-endpoints")
        .likely()
        .naming(&[&"ARP", &balancer])
        .advising(&[&"strictARP"]);
    Case::fault([
        node.ip(format!("address add {} dev kube-ipvs0", balancer.ip())),
        node.run(format!("ipvsadm -A -t {balancer} -s rr")),
    ])
    .attempt(lab.outside.get(balancer), Refused, expect)
}
