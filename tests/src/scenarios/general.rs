//! Failures outside the catalogue, several at once, and none at all for a long time.

use std::time::Duration;

use anyhow::ensure;
use socket2::{Domain, Socket, Type};

use super::filter::Policy;
use super::healthy::everything;
use super::prelude::*;
use super::reply::{SharedBridge, shared_bridge};
use super::service::without_endpoints;
use crate::stage::{Transcript, poll_until};

pub fn add(all: &mut Catalogue) {
    all.add("general/queue-drop", &[ROUTED, BRIDGED.ipv6()], queue_drop);
    all.add("general/ttl-expired", &[ROUTED], ttl_expired);
    all.add("general/no-reply", &[ROUTED], no_reply);
    all.add("general/refused-from-afar", &[ROUTED], refused_from_afar);
    all.add("general/late-reply", &[ROUTED], late_reply);
    all.add("general/bad-checksum-invalid", &[ROUTED], bad_checksum);
    all.add("general/bad-checksum-at-socket", &[ROUTED], |lab| {
        lab.drops_invalid = false;
        bad_checksum(lab)
    });
    all.add("general/two-faults", &[BRIDGED], two_faults);
    all.add("general/risky-settings-are-not-the-cause", &[BRIDGED.vxlan()], risky_settings);
    all.add("healthy/soak", &[BRIDGED], soak);
}

fn queue_drop(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (pod, dns) = lab.dns(&node);
    let expect = Expect::failed("packet-dropped").likely().naming(&[&pod.veth, &"queue|qdisc"]);
    // The queue would drop the probes that keep the entry alive too.
    let device = if lab.layout.bridged { &node.bridge } else { &pod.veth };
    lab.given(node.shell(format!(
        "ip neighbour replace {} dev {device} lladdr $({})",
        pod.address,
        pod.print_mac()
    )));
    Case::fault(node.tc(format!("qdisc add dev {} root pfifo limit 0", pod.veth)))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .fix(node.tc(format!("qdisc del dev {} root", pod.veth)))
}

fn ttl_expired(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let (_, dns) = lab.dns(&node);
    let expect = Expect::failed("packet-dropped")
        .likely()
        .naming(&[&"TTL|time to live|hop limit", &"ip_forward"]);
    Case::fault(web.sysctl("ipv4/ip_default_ttl", 1))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .fix(web.sysctl("ipv4/ip_default_ttl", 64))
}

/// The server's pod is outside the fence, so the veth that leads to it is the last place seen.
fn no_reply(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, unseen) =
        (lab.pod(&node, "web"), Pod { port: 53, ..lab.future_pod(&node, "unseen") });
    let dns = lab.dns_service(&[&unseen]);
    lab.given([
        lab.start_pod(&unseen),
        lab.await_path(&web, &unseen),
        unseen.serve(Server::Dnsmasq, 53),
    ]);
    let expect = Expect::failed("no-reply").likely().naming(&[&unseen.veth]);
    Case::fault(lab.iptables(&unseen, "filter", "-I INPUT -p udp -j DROP"))
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .fix(lab.iptables(&unseen, "filter", "-F INPUT"))
}

fn refused_from_afar(lab: &mut Lab) -> Case {
    let web = lab.pod(&lab.first_node(), "web");
    let closed = lab.outside.at(lab.dice.port());
    Case::healthy().attempt(
        web.get(closed),
        Refused,
        Expect::failed("refused").likely().naming(&[&closed, &"reset"]),
    )
}

fn late_reply(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, pod) = (lab.pod(&node, "web"), Pod { port: 53, ..lab.pod(&node, "dns") });
    let target = lab.dns_service(&[&pod]).target();
    let client = Client::new(&web, Udp, target, "an impatient lookup", move |turn: Turn| {
        let (server, mut query) = (pod.udp_listener(turn.patience)?, [0; 512]);
        udp_socket(target, 0, turn.patience)?.send_to(&dns::query(dns::NAME, dns::A), target)?;
        let (length, peer) = server.recv_from(&mut query)?;
        std::thread::sleep(Duration::from_secs(1));
        server.send_to(&dns::error_reply(&query[..length], 0), peer)?;
        Ok(Slow)
    });
    Case::healthy().attempt(client, Slow, Expect::failed("late-reply").naming(&[&"closed"]))
}

/// The datagram is long enough for the kernel to put off checking it until it is read.
fn bad_checksum(lab: &mut Lab) -> Case {
    let node = lab.first_node();
    let (web, port) = (lab.pod(&node, "web"), lab.dice.port());
    let target = lab.dns(&node).0.endpoint();
    let client = Client::new(&web, Udp, target, "a damaged query", move |_: Turn| {
        let query = dns::query(&format!("{}.{}", "x".repeat(60), dns::NAME), dns::A);
        let header = [port, target.port(), 8 + query.len() as u16, 0xbad].map(u16::to_be_bytes);
        let raw = Socket::new(Domain::IPV4, Type::RAW, Some(socket2::Protocol::UDP))?;
        raw.send_to(&[header.as_flattened(), &query].concat(), &target.into())?;
        Ok(TimesOut)
    });
    Case::healthy().attempt(client, TimesOut, Expect::failed("bad-checksum").naming(&[&"0x0bad"]))
}

fn two_faults(lab: &mut Lab) -> Case {
    let SharedBridge { web, dns, off, on, expect } = shared_bridge(lab);
    let (_, app) = lab.app(&lab.first_node());
    Case::fault([off, lab.sync(&app.backed_by(&[]))])
        .attempt(web.lookup(dns.target()), TimesOut, expect)
        .attempt(web.get(app.target()), Refused, without_endpoints(lab, &app))
        .fix([on, lab.sync(&app)])
}

/// Bridge netfilter is off, hairpin is off and `rp_filter` is strict, and none of it touches this flow.
fn risky_settings(lab: &mut Lab) -> Case {
    let (near, far) = (lab.first_node(), lab.last_node());
    let web = lab.pod(&near, "web");
    let (pod, dns) = lab.dns(&far);
    lab.given([
        near.sysctl("bridge/bridge-nf-call-iptables", 0),
        near.sysctl("ipv4/conf/all/rp_filter", 1),
        near.ip(format!("link set {} type bridge_slave hairpin off", web.veth)),
    ]);
    let policy = Policy::dropping(lab, &pod, 20);
    Case::fault(policy.install)
        .attempt(web.lookup(dns.target()), TimesOut, policy.expect)
        .fix(policy.remove)
}

/// Ten thousand flows of every kind, while pods come, take part and go.
fn soak(lab: &mut Lab) -> Case {
    const ROUNDS: usize = 10;
    const EACH: usize = 200;
    let node = lab.first_node();
    let web = lab.pod(&node, "web");
    let ((_, dns), (pod, app)) = (lab.dns(&node), lab.app(&node));
    let (dns, app) = (dns.target(), app.target());
    // Two conversations from one port would be one flow, and ephemeral ports do repeat.
    let echoes = |round: usize| (0..EACH).map(move |n| (1024 + round * EACH + n) as u16);
    // Flat out, the clients can outrun a tracer that shares their one processor.
    let mut due = 0;
    let mut in_step = |client: Client| {
        due += EACH;
        client.times(EACH).aside(Works).then(await_results(due))
    };
    let mut case = Case::healthy();
    for round in 0..ROUNDS {
        let guest = lab.future_pod(&node, &format!("job{round}"));
        let missing = vec![vec![(dns::MISSING_NAME.into(), dns::AAAA)]];
        let clients =
            [web.lookup(dns), guest.resolve(0, dns, missing), guest.get(app), pod.get(app)];
        case = case.meanwhile([
            lab.start_pod(&guest),
            lab.await_path(&node, &guest),
            clients.map(&mut in_step).into(),
            echoes(round).map(|port| web.echo_from(port, app, 40).aside(Works)).collect(),
            guest.ping(pod.address).aside(Works),
            lab.await_quiet(&guest),
            lab.delete_pod(&guest),
        ]);
    }
    let selector = everything(lab);
    case.drill(move |play| {
        let mut tracer = play.start_tracer(&format!("--json {selector} -- cat"))?;
        play.stage.keep("results", tracer.stdout.clone());
        play.perform(false)?;
        tracer.close_input();
        let trace = tracer.trace()?;
        play.judge().whole(&trace)?;
        ensure!(trace.count("ok") >= ROUNDS * EACH * 5, "flows are missing: {}", trace.summary);
        Ok(())
    })
}

fn await_results(count: usize) -> Step {
    Step::action(move |stage| {
        // An untraced run has none.
        let Ok(results) = stage.with("results", |it: &mut Transcript| Ok(it.clone())) else {
            return Ok(());
        };
        poll_until(&format!("{count} flows are reported"), || Ok(results.line_count() >= count))
    })
}
