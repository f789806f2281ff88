//! The answer did come, but not in time.

use super::prelude::*;

pub static CAUSES: &[&Cause] = &[&SLOW_REPLY, &LATE_REPLY];

const LOOK_AT_SERVER: &str = "check the server's load, its CPU limit and its upstreams";

pub static LATE_REPLY: Cause = Cause {
    name: "late-reply",
    title: "the reply came after the client had given up",
    family: Family::Endpoint,
    happens: "The server answered correctly, but so slowly that the client had closed its socket.",
    evidence: "The reply came back with the right addresses, and found no socket.",
    remedy: "Find what slows the server: for a DNS cache, usually its upstream or a CPU limit.",
    acts: Stops.on(&[Late]),
    explain: late_reply,
};

fn late_reply(case: &Case) -> Option<Explanation> {
    let (first, last) = (case.trip.first(), case.last());
    let delay = (first.time - request(case)?.began()).as_secs_f64();
    let summary = format!(
        "{} came {delay:.1} s after the request, when the client had closed its socket",
        case.packet(first)
    );
    let end = match case.drop() {
        Some(_) => format!("found no socket {}", case.at(last)),
        None => "the client's host turned it away".into(),
    };
    let found = Explanation::new("the reply came too late", summary)
        .seen(first, format!("it was first seen {}, and {end}", case.at(first)));
    Some(found.fix(LOOK_AT_SERVER))
}

/// The first attempt; on a connection, the last data before the reply.
fn request<'a>(case: &Case<'a>) -> Option<&'a Trip> {
    let is_asking =
        |trip: &&Trip| trip.began() <= case.trip.began() && trip.first().packet.payload_length > 0;
    match case.flow.protocol {
        Protocol::Tcp => case.flow.trips_of(Role::Request).rfind(is_asking),
        _ => case.flow.first_request(),
    }
}

pub static SLOW_REPLY: Cause = Cause {
    name: "slow-reply",
    title: "the DNS answer came, but only after a retry or the timeout",
    family: Family::Endpoint,
    happens: "The server or the way to it is slow. The client waited, and got its answer.",
    evidence: "No attempt was seen to be dropped. The server is proven slow where the question came \
               to its host at once, and the answer left there long after.",
    remedy: "Find what slows the server: for a DNS cache, usually its upstream or a CPU limit.",
    acts: Stops.on(&[Slow]),
    explain: slow_reply,
};

fn slow_reply(case: &Case) -> Option<Explanation> {
    let (request, answered) = (request(case)?, case.trip.first());
    let (arrived, whole) = (request.last(), case.last().time - request.began());
    let between = answered.time - arrived.time;
    let is_at_server = case.trip.is_born_here()
        && !answered.is_plain()
        && arrived.place() == answered.place()
        && between > whole / 2;
    let summary = format!(
        "{} came {:.1} s after the question was first asked",
        case.packet(case.last()),
        whole.as_secs_f64()
    );
    let found = Explanation::new(format!("answered after {:.1} s", whole.as_secs_f64()), summary)
        .seen(
            answered,
            format!(
                "the question was last seen {}, and the answer first seen {:.1} s later {}",
                case.at(arrived),
                between.as_secs_f64(),
                case.at(answered)
            ),
        )
        .and((case.flow.retries() > 0).then(|| case.about(request).attempts()));
    Some(match is_at_server {
        true => found
            .adding(format!("most of that time went by in {}", case.place(answered.place())))
            .fix(LOOK_AT_SERVER),
        false => found
            .assuming("the time may have gone by on the way", "trace on the server's node too")
            .fix("find whether the server is slow, or the way to it"),
    })
}
