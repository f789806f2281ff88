//! Traffic whose packets are dropped, refused or left unanswered by design. None of it has failed.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::healthy::everything;
use super::prelude::*;
use crate::judge::Trace;
use crate::stage::{Process, sys};

pub fn add(all: &mut Catalogue) {
    for (name, selects_all) in [("", false), ("-selected", true)] {
        let mut add = |what: &str, layouts: &[Layout], describe: fn(&mut Lab) -> Case| {
            all.add(&format!("ordinary/{what}{name}"), layouts, move |lab| match selects_all {
                true => describe(lab).options(everything(lab)),
                false => describe(lab),
            });
        };
        add("promiscuous-bridge", &[BRIDGED], |lab| spare_copies(lab, "promisc on"));
        add("flooding-bridge", &[BRIDGED], |lab| spare_copies(lab, "type bridge ageing_time 0"));
        add("broadcast", &[BRIDGED], broadcast);
        add("dhcp", &[BRIDGED], dhcp);
        add("traceroute", &[ROUTED.two_nodes(), BRIDGED.two_nodes().ipv6()], traceroute);
        add("one-way-fragments", &[ROUTED, BRIDGED.ipv6()], one_way_fragments);
    }
    all.add("ordinary/filtered-capture", &[ROUTED], filtered_capture);
    all.add("ordinary/happy-eyeballs", &[BRIDGED], happy_eyeballs);
    all.add("ordinary/loss-beside-copies", &[BRIDGED], loss_beside_copies);
    all.add("ordinary/expired-on-the-way", &[ROUTED], expired_on_the_way);
    all.add("ordinary/first-arp-is-lost", &[BRIDGED], first_arp_is_lost);
}

/// More of them than the kernel's sampling keeps.
fn echoes(from: &Host, to: SocketAddr) -> Client {
    Client::new(from, Udp, to, "30 echoes, 0.1 s apart", move |turn: Turn| {
        let socket = udp_socket(to, 0, turn.patience)?;
        for _ in 0..30 {
            socket.send_to(b"ping", to)?;
            socket.recv(&mut [0; 4])?;
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(Works)
    })
}

/// The bridge's own stack, or a third pod, discards a copy of each frame.
fn spare_copies(lab: &mut Lab, setting: &str) -> Case {
    let node = lab.first_node();
    let (web, (pod, _)) = (lab.pod(&node, "web"), lab.app(&node));
    lab.pod(&node, "bystander");
    lab.given([
        node.sysctl("bridge/bridge-nf-call-iptables", 0),
        node.ip(format!("link set {} {setting}", node.bridge)),
    ]);
    Case::healthy().meanwhile(echoes(&web, pod.endpoint()).aside(Works))
}

/// The same copies are discarded, and the one that matters is dropped too.
fn loss_beside_copies(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (pod, _)) = (lab.pod(&node, "web"), lab.app(&node));
    lab.given(node.ip(format!("link set {} promisc on type bridge ageing_time 0", node.bridge)));
    let expect = Expect::failed("rule-drop").likely_without_kprobes().naming(&[&pod.netns]);
    Case::fault(lab.iptables(&pod, "filter", "-A INPUT -p udp -j DROP")).attempt(
        web.echo(pod.endpoint()),
        TimesOut,
        expect,
    )
}

fn broadcast(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (pod, _)) = (lab.pod(&node, "web"), lab.app(&node));
    lab.pod(&node, "bystander");
    let everyone = SocketAddr::new(node.pod_net.broadcast(), pod.port);
    let discover = Client::new(&web, Udp, everyone, "asks who is there", move |turn: Turn| {
        let socket = udp_socket(everyone, 0, turn.patience)?;
        socket.set_broadcast(true)?;
        socket.send_to(b"anyone?", everyone)?;
        socket.recv(&mut [0; 8])?;
        Ok(Works)
    });
    Case::healthy().meanwhile(discover.times(3).aside(Works))
}

/// dnsmasq on the node leases addresses of the pods' subnet.
pub fn dhcp_server(node: &Node) -> Step {
    let [first, last] = [251, 254].map(|offset| nth(node.pod_net, offset));
    let command = format!(
        "dnsmasq --keep-in-foreground --conf-file=/dev/null --port=0 --user=root --pid-file= \
         --leasefile-ro --interface={} --dhcp-range={first},{last}",
        node.bridge
    );
    node.start("dhcp", command).then(node.await_success("ss -Huln 'sport = 67' | grep -q ."))
}

/// dnsmasq takes three seconds to make sure that the address is free.
pub const GET_LEASE: &str = "busybox udhcpc -i eth0 -f -q -n -t 10 -s /bin/true";

fn dhcp(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let pod = lab.pod(&node, "vm");
    lab.given([dhcp_server(&node), pod.ip("address flush dev eth0")]);
    Case::healthy().meanwhile(pod.run(GET_LEASE))
}

fn traceroute(lab: &mut Lab) -> Case {
    let web = lab.pod(&lab.first_node(), "web");
    let (pod, _) = lab.app(&lab.last_node());
    let (to, port) = (pod.address, pod.port);
    let kinds = [String::new(), "-I".into(), format!("-T -p {port}")];
    let trace =
        |kind| web.shell(format!("traceroute -n -w 1 {kind} {to} | tail -1 | grep -F {to}"));
    Case::healthy().one_tracer().meanwhile(kinds.map(trace))
}

/// It ends as traceroute's probes do, but its sender wanted an answer.
fn expired_on_the_way(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    Case::fault(web.sysctl("ipv4/ip_default_ttl", 1)).attempt(
        web.lookup(dns.target()),
        TimesOut,
        Expect::failed("packet-dropped").likely().naming(&[&"TTL"]),
    )
}

fn one_way_fragments(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, sink) = (lab.pod(&node, "web"), lab.pod(&node, "sink"));
    let target = sink.endpoint();
    let stream =
        Client::new(&web, Udp, target, "60 datagrams of 8,000 bytes", move |turn: Turn| {
            let receiver = sink.udp_listener(turn.patience)?;
            let sender = udp_socket(target, 0, turn.patience)?;
            for _ in 0..60 {
                sender.send_to(&[7; 8000], target)?;
                ensure!(receiver.recv(&mut [0; 8000])? == 8000, "a datagram was cut");
                std::thread::sleep(Duration::from_millis(20));
            }
            Ok(Works)
        });
    Case::healthy().meanwhile(stream.aside(Works))
}

/// tcpdump's filter by port leaves out a large answer's later fragments.
fn filtered_capture(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (_, dns)) = (lab.pod(&node, "web"), lab.dns(&node));
    let large = web.dig_for(dns.target(), &format!("+bufsize=4096 TXT {}", dns::LARGE_NAME));
    let small = web.dig(dns.target());
    Case::healthy().drill(move |play| {
        let capture = |filter: &str, count: u32| -> Result<Trace> {
            let file = play.stage.file(&format!("{count}.pcap"));
            let mut command = std::process::Command::new("tcpdump");
            command.args(["-Z", "root", "--immediate-mode", "-i", &web.device, "-w", &file]);
            command.args(["-c", &count.to_string(), filter]);
            let mut tcpdump = sys::within(&web.netns, || Process::spawn(&mut command))?;
            tcpdump.stderr.await_line(|line| line.contains("listening"))?;
            play.attempt(&large, Works, false)?;
            std::thread::sleep(Duration::from_millis(1500));
            play.attempt(&small, Works, false)?;
            tcpdump.wait()?;
            play.read(&[file, "--timeout=1s".into()])
        };
        let both_ways = capture("port 53", 4)?;
        let is_clean = both_ways.flows.iter().all(|flow| flow.findings.is_empty());
        ensure!(is_clean && both_ways.flows.len() == 2, "{:#?}", both_ways.flows);
        let one_way = capture("dst port 53", 2)?;
        ensure!(one_way.flows[0].to_string().contains("filter"), "{:#?}", one_way.flows);
        Ok(())
    })
}

/// curl knows both of the server's addresses, and a rule drops what goes to the IPv6 one.
fn happy_eyeballs(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, (pod, _)) = (lab.pod(&node, "web"), lab.app(&node));
    let six = |host: &Host, address: &str| {
        let add = host.ip(format!("address add {address}/64 dev eth0"));
        host.sysctl("ipv6/conf/all/disable_ipv6", 0).then(add)
    };
    lab.given([six(&web, "2001:db8::1"), six(&pod, "2001:db8::2")]);
    let (address, port) = (pod.address, pod.port);
    let fetch = web.shell(format!(
        "curl -sS --noproxy '*' --resolve 'app:{port}:[2001:db8::2],{address}' http://app:{port}/"
    ));
    Case::fault(pod.restore("ip6tables-nft", "filter", "-A INPUT -p tcp -j DROP"))
        .meanwhile(fetch)
        .side_effects(&["rule-drop"])
        .check(|trace| {
            ensure!(
                (trace.count("degraded"), trace.count("failed")) == (1, 0),
                "{:#?}",
                trace.flows
            );
            Ok(())
        })
}

/// The datagram waits a second for the kernel to ask again, and then arrives.
fn first_arp_is_lost(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, sink) = (lab.pod(&node, "web"), lab.pod(&node, "statsd"));
    let target = sink.endpoint();
    let arp = |state| sink.ip(format!("link set {} arp {state}", sink.device));
    let (deaf, hearing) = (arp("off").then(web.ip("neighbour flush all")), arp("on"));
    let metric = Client::new(&web, Udp, target, "a metric", move |turn: Turn| {
        let receiver = sink.udp_listener(turn.patience)?;
        udp_socket(target, 0, turn.patience)?.send_to(b"requests:1|c", target)?;
        turn.stage.apply(&hearing)?;
        receiver.recv(&mut [0; 64])?;
        turn.stage.keep("statsd", receiver);
        Ok(Works)
    });
    Case::fault(deaf).options(everything(lab)).works(metric)
}
