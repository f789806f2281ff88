//! SCTP's handshake, and its abort. What lies between is judged as datagrams are.

use events::packet::Chunk;

use super::datagrams::{conversation, trouble};
use super::reply::ClientSide;
use super::{Break, BreakKind, Clock, Outcome, Wait};
use crate::report::Verdict;
use crate::track::flow::Flow;
use crate::track::trip::{Role, Trip};

const ABORTED: &str = "the server's side aborted the association, as some servers do to close it";
const SPARE_PATH: &str = "only heartbeats were seen, which also try addresses that are not in use";

pub fn is_abort(trip: &Trip) -> bool {
    trip.chunk() == Some(Chunk::ABORT)
}

pub fn judge(flow: &Flow, side: &ClientSide, waits: &[Wait], clock: Clock) -> Outcome {
    let is_heartbeat =
        |it: &Trip| matches!(it.chunk(), None | Some(Chunk::HEARTBEAT | Chunk::HEARTBEAT_ACK));
    let handshake = (0..waits.len()).filter(|&at| {
        flow.trips[at].is(Role::Request)
            && matches!(flow.trips[at].chunk(), Some(Chunk::INIT | Chunk::COOKIE_ECHO))
    });
    let abort = flow.trips.iter().position(|it| it.is(Role::Reply) && is_abort(it));
    if let Some(at) = handshake.clone().find(|&at| waits[at] == Wait::Open) {
        let found = trouble(flow, side, at, clock);
        let has_reached_client = |&abort: &usize| side.has_arrived(&flow.trips[abort]);
        return match abort.filter(has_reached_client).map(|abort| Break::refused(at, abort)) {
            Some(refusal) if found.says_more_than(refusal) => Outcome::failed(found, None),
            Some(refusal) => Outcome::failed(refusal, None),
            None => Outcome::stuck(flow, found, flow.trips[at].began(), clock),
        };
    }
    let rest = conversation(flow, side, waits, clock);
    let is_slow = |&at: &usize| waits[at].answered_after() >= Some(clock.slow_answer());
    match (rest.verdict, handshake.clone().find(is_slow)) {
        (Verdict::Ok, _) if abort.is_some() => Outcome::unknown(ABORTED, rest.until),
        (Verdict::Ok, Some(at)) => {
            Outcome::worked(Some(slow_or_lost(flow, side, at, clock)), rest.until)
        }
        (Verdict::Ok, None) => rest,
        _ if flow.trips.iter().all(is_heartbeat) => Outcome::unknown(SPARE_PATH, rest.until),
        _ => rest,
    }
}

fn slow_or_lost(flow: &Flow, side: &ClientSide, at: usize, clock: Clock) -> Break {
    let is_resent = flow.trips[at + 1..].iter().any(|it| it.chunk() == flow.trips[at].chunk());
    let answer = (at..flow.trips.len()).find(|&later| flow.trips[later].is(Role::Reply));
    match answer.filter(|_| !is_resent) {
        Some(answer) => Break::new(answer, BreakKind::Slow),
        None => trouble(flow, side, at, clock),
    }
}
