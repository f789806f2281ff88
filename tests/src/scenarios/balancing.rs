//! Cgroup programs pick a Service's backend in the socket's own call.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use super::prelude::*;
use crate::stage::cgroup::balance;
use crate::stage::tc::Frontend;
use crate::stage::{DEADLINE, sys};

const CILIUM: [[&str; 4]; 2] = [
    ["cil_sock4_connect", "cil_sock4_sendmsg", "cil_sock4_recvmsg", "cil_sock4_getpeername"],
    ["cil_sock6_connect", "cil_sock6_sendmsg", "cil_sock6_recvmsg", "cil_sock6_getpeername"],
];

pub fn add(all: &mut Catalogue) {
    let mut add = |name: &str, layouts: &[Layout], describe: fn(&mut Lab, Balanced) -> Case| {
        all.add(name, layouts, move |lab| {
            let balanced = Balanced::new(lab);
            describe(lab, balanced).machine_wide(Step::NOTHING)
        });
    };
    add("healthy/socket-balancing", &[ROUTED, ROUTED.ipv6()], healthy);
    add("socket/reply-not-translated", &[ROUTED, ROUTED.ipv6()], not_translated);
    add("socket/no-backend", &[ROUTED], no_backend);
    add("socket/backend-dead", &[ROUTED], backend_dead);
    add("socket/backend-filtered", &[ROUTED], backend_filtered);
    add("socket/pinned", &[ROUTED], |lab, it| pinned(lab, it, false));
    add("socket/pinned-before-the-trace", &[ROUTED], |lab, it| pinned(lab, it, true));
}

/// A DNS Service of which kube-proxy knows nothing.
struct Balanced {
    web: Pod,
    pod: Pod,
    target: SocketAddr,
    programs: [&'static str; 4],
}

impl Balanced {
    fn new(lab: &mut Lab) -> Self {
        let node = lab.first_node();
        Self {
            web: lab.pod(&node, "web"),
            pod: lab.server_pod(&node, "dns", Server::Dnsmasq),
            target: SocketAddr::new(lab.dice.address(lab.service_net), 53),
            programs: lab.layout.by_family(CILIUM[0], CILIUM[1]),
        }
    }

    fn load(&self, programs: &[&'static str], backend: Option<&Pod>) -> Step {
        balance(
            programs,
            Some(Frontend { address: self.target, backend: backend.map(Pod::endpoint) }),
        )
    }

    fn working(&self) -> Step {
        self.load(&self.programs, Some(&self.pod))
    }
}

/// No packet ever has the address that selects these flows.
fn healthy(_: &mut Lab, it: Balanced) -> Case {
    let [connect, send, receive, _] = it.programs;
    let via = || Expect::ok().via(it.pod.endpoint());
    Case::fault(it.working())
        .options(format!("--host {}", it.target.ip()))
        .attempt(it.web.lookup_unconnected(it.target), Works, via().showing(&[&send, &receive]))
        .attempt(it.web.dig_tcp(it.target), Works, via().showing(&[&connect]))
}

/// For IPv4 the twin is missing, and for IPv6 it finds no entry.
fn not_translated(lab: &mut Lab, it: Balanced) -> Case {
    let [_, send, receive, _] = it.programs;
    let programs = lab.layout.by_family(vec![send], vec!["forgetful_send6", receive]);
    let expect = programs
        .iter()
        .fold(Expect::failed("socket-reply-not-translated"), |all, name| all.naming(&[name]));
    let expect = expect.naming(&[&it.target, &it.pod.endpoint()]).via(it.pod.endpoint());
    Case::fault(it.load(&programs, Some(&it.pod)))
        .attempt(it.web.lookup_unconnected(it.target), WrongSource, expect)
        .works(it.web.lookup_unconnected(it.pod.endpoint()))
        .fix(it.working())
}

fn no_backend(_: &mut Lab, it: Balanced) -> Case {
    let by = |program: &str| {
        Expect::failed("call-refused-by-program").naming(&[&program, &"EPERM", &it.target])
    };
    Case::fault(it.load(&it.programs, None))
        .attempt(it.web.lookup_unconnected(it.target), Unreachable, by(it.programs[1]))
        .attempt(it.web.get(it.target), Unreachable, by(it.programs[0]))
}

fn backend_dead(_: &mut Lab, it: Balanced) -> Case {
    let expect = Expect::failed("socket-backend-dead").naming(&[
        &"calico_connect_v4",
        &it.target,
        &it.pod.endpoint(),
    ]);
    Case::fault([it.load(&["calico_connect_v4"], Some(&it.pod)), it.pod.stop_servers()]).attempt(
        it.web.lookup(it.target),
        Refused,
        expect,
    )
}

/// The backend is alive, and the balancer innocent.
fn backend_filtered(lab: &mut Lab, it: Balanced) -> Case {
    let rule = lab.iptables(&lab.first_node(), "filter", "-I FORWARD -p udp --dport 53 -j DROP");
    let expect = Expect::failed("rule-drop")
        .naming(&[&it.programs[0], &it.target])
        .not_blaming(&[&it.programs[0]]);
    Case::fault([it.working(), rule]).attempt(it.web.lookup(it.target), TimesOut, expect)
}

/// A rollout replaces the DNS pod under a resolver that keeps its socket.
fn pinned(lab: &mut Lab, it: Balanced, is_older_than_trace: bool) -> Case {
    let (target, netns) = (it.target, it.web.netns.clone());
    let connect = Step::action(move |stage| {
        let socket = sys::within(&netns, || udp_socket(target, 0, DEADLINE))?;
        socket.connect(target)?;
        stage.keep("resolver", socket);
        std::thread::sleep(Duration::from_secs(1));
        Ok(())
    });
    let seen_as = if is_older_than_trace { it.pod.endpoint() } else { target };
    let ask = Client::new(&it.web, Udp, seen_as, "a lookup on an old socket", |turn: Turn| {
        turn.stage.with("resolver", |socket: &mut UdpSocket| {
            socket.set_read_timeout(Some(turn.patience))?;
            socket.send(&dns::query(dns::NAME, dns::A))?;
            Ok(socket.recv(&mut [0; 512]).map(|_| Works)?)
        })
    });
    let expect = Expect::failed("socket-pinned-to-gone-backend")
        .naming(&[&target, &it.pod.endpoint()])
        .advising(&[&"restart the client"]);
    let gone = lab.first_node().ip(format!("link del {}", it.pod.veth));
    // Asking for sockets loads the module that knows their cookies.
    let case = Case::fault([
        it.working(),
        it.web.run("ss -u"),
        connect.clone().only_if(is_older_than_trace),
        gone,
    ]);
    case.meanwhile(connect.only_if(!is_older_than_trace)).attempt(ask, TimesOut, expect)
}
