//! A cgroup program picks a Service's backend in the socket's own call.

use std::net::SocketAddr;
use std::time::Duration;

use super::kubernetes::{spec, usable, why_empty};
use super::prelude::*;
use events::socket::Call;

pub static CAUSES: &[&Cause] = &[&NOT_TRANSLATED_BACK, &CALL_REFUSED, &BACKEND_DEAD, &PINNED];

/// A socket that was connected longer before its packet was not made for it.
const FRESH: Duration = Duration::from_secs(1);

pub static NOT_TRANSLATED_BACK: Cause = Cause {
    name: "socket-reply-not-translated",
    title: "a cgroup program chose the backend, and none put the Service's address back",
    family: Family::WrongSource,
    happens: "One program replaces the Service's address when the application sends, and its twin must \
              restore it when the application reads. If that is missing or has lost its entry, every \
              packet is right, and the resolver still sees a reply from an unexpected source.",
    evidence: "The address was seen before and after the send hook, and so was the source that the \
               application was given. The finding names the programs on both hooks.",
    remedy: "Restart the agent that loads them. If the reverse map is full, make it larger.",
    acts: Stops.on(&[WrongSource]),
    explain: not_translated_back,
};

fn not_translated_back(case: &Case) -> Option<Explanation> {
    let (balancing, (at, told)) = (case.flow.balancing()?, case.trip.reading()?);
    require(told.source != balancing.asked)?;
    let (twin, advice) = match told.programs[..] {
        [] => (
            "no program is on the recvmsg hook to change it back".into(),
            "restart or upgrade the agent that loaded it, so that it attaches its recvmsg program too",
        ),
        _ => (
            format!("{} did not change it back in recvmsg()", list(&told.programs)),
            "check that its map for reverse translation is not full (for Cilium, bpf-sock-rev-map-max), and restart its agent",
        ),
    };
    let summary = format!(
        "the server did answer, but the reply {}. That address was replaced {}, and {twin}",
        super::reply::arrived_wrong(case),
        programs::at_socket(balancing)
    );
    let found = Explanation::new("reply lost its un-DNAT at the socket", summary)
        .seen(
            at,
            format!(
                "the application in {} was told that it came from {}",
                case.place(at.place()),
                told.source
            ),
        )
        .because("its socket is not connected, and a resolver discards such a reply");
    Some(found.fix(advice))
}

pub static CALL_REFUSED: Cause = Cause {
    name: "call-refused-by-program",
    title: "a cgroup program refused connect() or a send",
    family: Family::Service,
    happens: "A balancer at the socket fails the call for a Service that has no backend, and a security \
              agent for what its policy forbids. No packet is made, and no counter moves.",
    evidence: "The cgroup hook returned the error. The finding names its programs.",
    remedy: "Check that the Service has ready endpoints, and otherwise ask the program's owner.",
    acts: Stops.on(&[NotSent]).leads_to(&[&super::routing::NO_ROUTE]),
    explain: call_refused,
};

fn call_refused(case: &Case) -> Option<Explanation> {
    let at = case.last();
    let call = at.call().filter(|call| !call.programs.is_empty())?;
    let target = call.tuple.dst;
    let summary = format!(
        "in {}, {}: {} refused {target}",
        case.place(at.place()),
        super::call::in_words(call),
        programs::one_of(&call.programs)
    );
    let found = Explanation::new("a cgroup program refused the call", summary)
        .seen(at, "the cgroup hook returned that error, before any route was looked up")
        .fix(format!("if {target} is a Service, check that it has ready endpoints. Otherwise ask whatever loaded the program, which `bpftool cgroup tree` lists"));
    Some(case.aside(|| {
        match spec(case, target).is_some_and(|it| it.port.is_some() && usable(it).next().is_none())
        {
            true => why_empty(case, target, found),
            false => found,
        }
    }))
}

/// What shows that the backend of this target serves no more.
fn how_gone(case: &Case, target: Option<SocketAddr>) -> Option<&'static str> {
    let (at, backend) = (case.last(), case.flow.asked().dst);
    require(case.is_opening() && case.backend().is_none())?;
    require(!case.drop().is_some_and(|(_, drop)| drop.is_netfilter() || drop.is_tc()))?;
    let spec = target.and_then(|it| spec(case, it)).filter(|it| it.port.is_some());
    if spec.is_some_and(|spec| usable(spec).all(|it| it.address != backend)) {
        return Some("which is no longer one of the Service's ready endpoints");
    }
    require(at.tunnel().is_none())?;
    if at.is_drop_for(DropReason::NoSocket) {
        return Some("where nothing listens");
    }
    let is_absent =
        case.lacks_neighbour() && case.next_hop(at).is_some_and(|(next, _)| next == backend.ip());
    // A node's own range has a blackhole route under its pods' routes.
    let is_unrouted = || {
        case.routing_drop().is_some()
            && case
                .route(at.place(), backend.ip(), at.seen.mark)
                .is_some_and(|it| it.error == Some(libc::EINVAL))
    };
    require(
        (is_absent || is_unrouted())
            && case.holders(at.place(), Sought::Address(backend.ip()))?.is_empty(),
    )?;
    Some("an address that no pod there has")
}

pub static BACKEND_DEAD: Cause = Cause {
    name: "socket-backend-dead",
    title: "a cgroup program chose a backend that is gone",
    family: Family::Service,
    happens: "The balancer's map still lists a pod that has gone or does not listen, as when its agent \
              is down or behind.",
    evidence: "The call was seen to get that backend just now, and the packet to find nothing there. \
               The finding goes on with what became of the packet.",
    remedy: "Check that the agent runs, and compare its backends with the Service's endpoints.",
    acts: Frames.on(LOST),
    explain: |case| case.aside(|| backend_dead(case)),
};

fn is_pinned(case: &Case, balancing: &events::datapath::Balancing) -> bool {
    case.flow.protocol == Protocol::Udp && balancing.call == Call::Connect && balancing.age >= FRESH
}

fn backend_dead(case: &Case) -> Option<Explanation> {
    let balancing = case.flow.balancing().filter(|it| !is_pinned(case, it))?;
    let (target, backend) = (balancing.asked, case.flow.asked().dst);
    let gone = how_gone(case, Some(target))?;
    let summary =
        format!("{target} was replaced with {backend} {}, {gone}", programs::at_socket(balancing));
    let advice = format!(
        "check that the agent which loaded the program runs, and compare its backends for {target} with the Service's endpoints"
    );
    Some(Explanation::new(format!("balanced to the dead backend {backend}"), summary).fix(advice))
}

pub static PINNED: Cause = Cause {
    name: "socket-pinned-to-gone-backend",
    title: "a connected UDP socket still sends to the backend that it was given, which has gone",
    family: Family::Service,
    happens: "A balancer at the socket chooses once, in connect(). A resolver that keeps its socket, as \
              nginx and Envoy do, goes on asking a CoreDNS pod that a rollout has replaced.",
    evidence: "The socket was connected earlier, and its packet finds nothing at that backend. For a \
               socket that is older than the trace, Cilium's reverse map tells what it asked for.",
    remedy: "Restart the client. Have the balancer close such sockets, or leave pods' UDP to tc.",
    acts: Frames.on(LOST),
    explain: |case| case.aside(|| pinned(case)),
};

fn pinned(case: &Case) -> Option<Explanation> {
    let (origin, socket) = (case.flow.origin(), case.flow.asked());
    let (target, when) = match case.flow.balancing() {
        Some(it) => is_pinned(case, it).then(|| {
            (
                it.asked,
                format!("{:.0} s earlier, {}", it.age.as_secs_f32(), programs::at_socket(it)),
            )
        })?,
        None => {
            require(
                case.flow.protocol == Protocol::Udp
                    && case.has_probe(origin.node, Probe::SocketPrograms),
            )?;
            let target =
                ask!(case, origin.place(), SocketTarget { netns: origin.seen.netns, socket })?;
            ((*target)?, "before the trace, by Cilium's own map".into())
        }
    };
    let gone = how_gone(case, Some(target))?;
    let summary = format!(
        "the client's socket asked for {target}, and was connected to {} {when}. It still sends there, {gone}",
        socket.dst
    );
    let advice = "restart the client, so that it opens a new socket. To keep it from recurring, have the balancer \
                  close such sockets, or leave pods' UDP to tc (socketLB.hostNamespaceOnly; for Calico, \
                  bpfConnectTimeLoadBalancing: TCP)";
    Some(Explanation::new(format!("socket is pinned to {}", socket.dst), summary).fix(advice))
}
