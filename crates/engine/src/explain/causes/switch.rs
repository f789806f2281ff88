//! Open vSwitch, and so OVN, drops the packet or leaves a reply untranslated.

use std::net::IpAddr;

use super::prelude::*;
use crate::track::translation::Author;
use events::datapath::{SwitchAction, SwitchPass};
use events::observation::Drop;
use events::packet::Body;

pub static CAUSES: &[&Cause] = &[&DROP, &NAT_NOT_UNDONE];

fn passes(
    trip: &Trip,
    place: Place,
) -> impl DoubleEndedIterator<Item = (&Sighting, &SwitchPass)> + Clone {
    trip.within(place).filter_map(|at| Some((at, at.switch_pass()?)))
}

fn actions(trip: &Trip, place: Place) -> impl DoubleEndedIterator<Item = &SwitchAction> + Clone {
    passes(trip, place).flat_map(|(_, pass)| pass.actions.iter().flatten())
}

/// The packet as it entered the switch, in the datapath's own terms, which need no bridge's name.
fn trace_command(case: &Case, place: Place) -> Option<String> {
    let (at, pass) = passes(case.trip, place).next().filter(|(at, _)| at.tunnel().is_none())?;
    let (frame, tuple, ttl) = (at.seen.ethernet?, at.tuple(), at.packet.ttl);
    let (src, dst, ipv6) = (tuple.src.ip(), tuple.dst.ip(), tuple.src.is_ipv6());
    let protocol = at.packet.protocol.number(ipv6);
    let network = match src {
        IpAddr::V4(_) => format!(
            "eth_type(0x0800),ipv4(src={src},dst={dst},proto={protocol},tos=0,ttl={ttl},frag=no)"
        ),
        IpAddr::V6(_) => format!(
            "eth_type(0x86dd),ipv6(src={src},dst={dst},label=0,proto={protocol},tclass=0,hlimit={ttl},frag=no)"
        ),
    };
    let ports = format!("src={},dst={}", tuple.src.port(), tuple.dst.port());
    let transport = match at.packet.body {
        Body::Tcp(tcp) => format!("tcp({ports}),tcp_flags({:#x})", tcp.flags),
        Body::Udp(_) => format!("udp({ports})"),
        Body::Sctp(_) => format!("sctp({ports})"),
        Body::Echo { reply, .. } if ipv6 => {
            format!("icmpv6(type={},code=0)", 128 + u8::from(reply))
        }
        Body::Echo { reply, .. } => format!("icmp(type={},code=0)", if reply { 0 } else { 8 }),
        _ => return None,
    };
    let flow = format!(
        "in_port({}),eth(src={},dst={}),{network},{transport}",
        pass.port, frame.src, frame.dst
    );
    Some(case.command(place, format!("ovs-appctl ofproto/trace {}", shell_word(&flow))))
}

fn advice(case: &Case, place: Place, goal: &str) -> String {
    let command = trace_command(case, place).unwrap_or_else(|| "ovs-appctl ofproto/trace".into());
    format!(
        "find {goal} with `{command}`. Under OVN, pipe that into `ovn-detrace` for the ACL or load balancer"
    )
}

pub static DROP: Cause = Cause {
    name: "ovs-drop",
    title: "Open vSwitch dropped the packet",
    family: Family::Filter,
    happens: "An OpenFlow rule, such as an OVN ACL or a port that is not bound, sends the packet nowhere. \
              No netfilter rule is involved.",
    evidence: "The datapath's actions for the packet were seen. A flow's first packet goes to ovs-vswitchd \
               instead, and if that keeps it, the drop is only likely.",
    remedy: "Run the finding's `ofproto/trace` command, which shows the rule for this very packet.",
    acts: Stops.on(&[Dropped, Unanswered]),
    explain: dropped,
};

fn dropped(case: &Case) -> Option<Explanation> {
    let is_switchs = |at: &&Sighting| at.drop().is_some_and(|it| it.is_by_switch());
    let is_open = case.kind == Unanswered && !case.last().is_delivery();
    let copy = case.trip.sightings().iter().rfind(is_switchs).filter(|_| is_open);
    let end = copy.unwrap_or(case.last());
    let (drop, is_kept) =
        (end.drop(), end.switch_pass().is_some_and(|pass| pass.actions.is_none()));
    require(is_kept || is_switchs(&end))?;
    let place = end.place();
    let port = case.arrival(end).unwrap_or(end);
    let is_step =
        |it: &&SwitchAction| !matches!(it, SwitchAction::Drop | SwitchAction::Recirculate(_));
    let after = actions(case.trip, place)
        .rfind(is_step)
        .map_or("at its first lookup".into(), |it| format!("after {it}"));
    let (packet, switch) = (case.packet(end), case.place(place));
    let what = match drop {
        Some(drop) => format!("dropped it {after}: {}", reasons::explain(drop).0),
        None => format!("passed it to ovs-vswitchd {after}, which did not send it back"),
    };
    let summary = format!(
        "{packet} came in on the port {} of Open vSwitch in {switch}, which {what}",
        port.seen.device.name
    );
    let found = Explanation::new(format!("dropped by Open vSwitch{}", on_device(port)), summary)
        .and(passes(case.trip, place).map(|(_, pass)| format!("in the datapath: {pass}")))
        .seen(end, drop.map_or_else(|| case.attempts(), reasons::account))
        .assuming_if(
            copy.is_some(),
            "the switch had made several copies, and this may be a spare one",
            "repeat it once the switch has learnt both addresses",
        )
        .assuming_if(
            is_kept,
            "ovs-vswitchd may be stuck, or have given it to a controller",
            "repeat it at once, while the datapath has its flow",
        );
    let is_by_flow =
        |it: &&Drop| it.is(DropReason::SwitchLastAction) || it.is(DropReason::SwitchExplicit);
    let had_output = passes(case.trip, place).any(|(_, pass)| pass.outputs() > 0);
    Some(match drop.filter(|it| !is_by_flow(it)) {
        None => found.fix(advice(case, place, "the rule")),
        Some(drop) if !drop.is_unexplained() => found.fix(reasons::explain(drop).1),
        Some(_) if had_output => {
            let advice = format!(
                "check that the port is up, and that its MTU fits {} bytes. `ovs-dpctl show` has the ports' numbers",
                end.packet.length
            );
            found
                .assuming(
                    "why the port did not take it is not known",
                    "look for over-mtu in `dmesg`",
                )
                .fix(advice)
        }
        Some(_) => {
            let advice =
                "check that ovs-vswitchd runs, and look for lost upcalls with `ovs-dpctl show`";
            found
                .assuming("no action was seen to drop it", "check that ovs-vswitchd runs")
                .fix(advice)
        }
    })
}

pub static NAT_NOT_UNDONE: Cause = Cause {
    name: "ovs-nat-not-undone",
    title: "Open vSwitch translated the request, and not its reply",
    family: Family::WrongSource,
    happens: "A load balancer in the switch commits its translation with ct(nat) in one zone. The reply must \
              pass ct(nat) in the same zone, and its flows skip that or use another.",
    evidence: "The actions for both packets were seen, and the reply left the switch unchanged.",
    remedy: "Run the finding's `ofproto/trace` command for the reply. Under OVN, look for a stateless ACL.",
    acts: Stops.on(&[WrongSource]),
    explain: nat_not_undone,
};

fn nat_not_undone(case: &Case) -> Option<Explanation> {
    let nat = case.flow.translation().filter(|it| it.author == Author::Switch)?.at;
    let (place, backend) = (nat.place(), case.backend()?);
    let (left, _) = passes(case.trip, place).next_back()?;
    require(case.trip.path().all(|at| at.tuple().src == backend))?;
    let tracking = |trip| {
        let all = actions(trip, place).filter(|it| matches!(it, SwitchAction::Conntrack { .. }));
        Some(list(all.clone())).filter(|_| all.count() > 0).unwrap_or_else(|| "no ct action".into())
    };
    let summary = format!(
        "Open vSwitch in {} translated the request, which had {}. The reply had {}, and {}",
        case.place(place),
        tracking(case.flow.first_request()?),
        tracking(case.trip),
        super::reply::arrived_wrong(case)
    );
    let found = Explanation::new("reply lost its un-DNAT in Open vSwitch", summary)
        .and(super::reply::translation(case, nat))
        .seen(left, format!("the reply was switched {} with its backend's address", case.at(left)))
        .and(super::reply::reception(case));
    Some(found.fix(advice(case, place, "why the reply misses ct(nat) in the request's zone")))
}
