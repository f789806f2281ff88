//! What is left to say when no particular cause fits. Between them, these fit every trouble.

use super::prelude::*;

pub const PACKET_DROPPED: Cause = Cause {
    name: "packet-dropped",
    title: "the kernel dropped the packet for a reason outside the catalogue",
    happens: "The kernel discards packets for more than a hundred reasons, such as a full queue, a \
              device that is down or a time to live that ran out.",
    evidence: "The drop itself was seen. The finding gives the place, the kernel's reason in plain \
               words, the function, and the state of the device. Where the kernel gives no reason, \
               the function stands in for it.",
    remedy: "The finding says what to check for that reason.",
    diagnose: packet_dropped,
};

fn packet_dropped(case: &Case) -> Option<Explanation> {
    let (at, drop) = case.drop()?;
    let has_expired = drop.is("IP_INHDR") && at.packet.ttl <= 1 && at.tunnel().is_none();
    let (meaning, check) = match reasons::explain(drop) {
        (_, check) if has_expired => ("its time to live ran out", check),
        words => words,
    };
    let state = |link: &Link| {
        let state = match (link.up, link.carrier) {
            (false, _) => "down",
            (true, false) => "up without a carrier",
            (true, true) => "up",
        };
        format!("{} is {state}, with an MTU of {}", link.name, link.mtu)
    };
    let Packet { length, ttl, .. } = *at.packet;
    let mark =
        Some(at.seen.mark).filter(|&mark| mark != 0).map(|mark| format!(" and mark {mark:#x}"));
    let summary = format!("{} was dropped {}: {meaning}", case.packet(at), case.at(at));
    let found = Explanation::proven(format!("{} dropped{}", case.what(), on_device(at)), summary)
        .because(format!("the kernel's account is {}", reasons::source(drop)))
        .because(format!("it had {length} bytes and a TTL of {ttl}{}", mark.unwrap_or_default()))
        .and(case.arrival(at).map(|hop| format!("it came in on {}", hop.seen.device.name)))
        .and(drop.route.as_ref().map(|route| format!("it was routed to {}", route.device.name)))
        .and(case.link(at).map(state))
        .and(case.refusal());
    let Some(bridge) = bridge_left(case, at) else { return Some(found.fix(check)) };
    let (port, bridge) = (&at.seen.device.name, &bridge.name);
    let join = format!("ip link set dev {} master {}", shell_word(port), shell_word(bridge));
    let found = found.because(format!("the frame was for {bridge}, and {port} is not its port"));
    Some(
        found
            .fix("put the device back in the bridge, or recreate its pod")
            .run([case.command(at.place(), join)]),
    )
}

/// The bridge that the frame was for, if it came in by a device that is in none.
fn bridge_left<'a>(case: &Case<'a>, at: &Sighting) -> Option<&'a Link> {
    require(at.is_drop_for("OTHERHOST") && case.link(at)?.master.is_none())?;
    let wanted = case.arrival(at)?.seen.ethernet?.dst;
    let links = &case.namespace(at.place())?.links;
    links.iter().find(|link| link.kind == "bridge" && link.mac == Some(wanted))
}

pub const REFUSED: Cause = Cause {
    name: "refused",
    title: "a reset or an ICMP error turned the request away",
    happens: "Something on the way, or the server's host, answered with a TCP reset or an ICMP \
              error instead of passing the request on.",
    evidence: "The refusal was seen, but not what made it: it came from beyond the trace, or this \
               is a plain capture.",
    remedy: "Trace where the refusal came from. A Service without endpoints, a REJECT rule and a \
             port on which nothing listens all look like this from afar.",
    diagnose: refused,
};

fn refused(case: &Case) -> Option<Explanation> {
    let BreakKind::Refused(index) = case.kind else { return None };
    let refusal = &case.flow.trips[index];
    let (first, last) = (refusal.first(), case.last());
    let how =
        refusal.error().map_or("a TCP reset".into(), |it| format!("ICMP {}", it.kind.describe()));
    let sender = first.tuple().src.ip();
    let summary =
        format!("{} was refused with {how} from {sender}", case.packet(case.trip.first()));
    let found = Explanation::proven(format!("refused by {sender}"), summary)
        .because(format!("the {} was last seen {}", case.what(), case.at(last)))
        .because(format!("the refusal was first seen {}", case.at(first)));
    Some(found.fix(format!(
        "check that the target has endpoints and that something listens on port {}, and run \
         `svctrace trace` on the host that has {sender} to see what refuses it",
        last.tuple().dst.port()
    )))
}

pub const NO_REPLY: Cause = Cause {
    name: "no-reply",
    title: "nothing came back, and no drop was seen",
    happens: "A packet went unanswered for the whole timeout, and the trace does not show why.",
    evidence: "The finding gives the last place where the packet was seen. It names no culprit.",
    remedy: "Trace from that place on: include the next namespace in --netns, or record on the \
             next node too and give both files to `svctrace read`.",
    diagnose: no_reply,
};

fn no_reply(case: &Case) -> Option<Explanation> {
    let last = case.last();
    let seen = match last.seen.event {
        Event::Receive => "coming in ",
        Event::Transmit => "going out ",
        Event::Deliver(_) => "reaching a socket ",
        _ => "",
    };
    let fate = match case.kind {
        BreakKind::Ignored => "was acknowledged, but not answered",
        _ if case.is_request() => "got no answer",
        _ if case.trip.tcp().is_some() => "was not acknowledged",
        _ => "was not seen to reach the client",
    };
    let summary = format!("{} {fate}. It was last seen {seen}{}", case.packet(last), case.at(last));
    let next = match case.link(last) {
        _ if last.is_plain() => {
            "run `svctrace trace` on the node, which sees drops and rules".into()
        }
        Some(link) if last.is_transmit() => format!(
            "trace what lies beyond {}: add its namespace to --netns, or record on its node too",
            link.name
        ),
        _ => {
            "check the socket there with `ss -anp`, and `svctrace doctor` for what hides the rest \
              of the path"
                .into()
        }
    };
    let blind = (!last.is_plain() && !case.has_probe(last.node, "kfree_skb"))
        .then(|| "drops could not be traced on this node".into());
    let found = Explanation::likely(
        if last.seen.device.name.is_empty() {
            "no reply".into()
        } else {
            format!("no reply; last seen{}", on_device(last))
        },
        summary,
    )
    .because(case.attempts())
    .and(blind);
    Some(found.fix(next))
}
