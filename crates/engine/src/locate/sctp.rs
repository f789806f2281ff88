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

/// Nothing waits for it, and its receiver may have no association left for it.
pub fn is_last_word(trip: &Trip) -> bool {
    matches!(trip.chunk(), Some(Chunk::ABORT | Chunk::SHUTDOWN_COMPLETE))
}

/// The same for a chunk and the one that answers it.
pub fn exchange(trip: &Trip) -> Option<u16> {
    Some(match trip.chunk()? {
        Chunk::INIT | Chunk::INIT_ACK => 1,
        Chunk::COOKIE_ECHO | Chunk::COOKIE_ACK => 2,
        Chunk::HEARTBEAT | Chunk::HEARTBEAT_ACK => 3,
        _ => 0,
    })
}

fn is_heartbeat(trip: &Trip) -> bool {
    matches!(trip.chunk(), Some(Chunk::HEARTBEAT | Chunk::HEARTBEAT_ACK))
}

fn has_data(trip: &Trip) -> bool {
    /// What is not kept of a SACK, with the header and one word of a DATA chunk behind it.
    const BUNDLE: u32 = 8 + 20;
    trip.chunk() == Some(Chunk::DATA)
        || trip.chunk() == Some(Chunk::SACK) && trip.first().packet.payload_length >= BUNDLE
}

/// Whether a packet that got through shows that an earlier loss is over. Any datagram does.
pub fn makes_up_for(later: &Trip, lost: &Trip) -> bool {
    match later.chunk() {
        // Each end sends its own once all its data has been acknowledged.
        Some(Chunk::SHUTDOWN | Chunk::SHUTDOWN_ACK) => true,
        _ if has_data(lost) => has_data(later),
        _ => is_heartbeat(lost) || !is_heartbeat(later),
    }
}

pub fn judge(flow: &Flow, side: &ClientSide, waits: &[Wait], clock: Clock) -> Outcome {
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
    // One that answers a heartbeat to a spare address ends nothing.
    let is_end = |abort: usize| {
        flow.trips[abort + 1..].iter().all(|it| is_abort(it) || it.role == Role::Request)
    };
    let is_slow = |&at: &usize| waits[at].answered_after() >= Some(clock.slow_answer());
    match (rest.verdict, handshake.clone().find(is_slow)) {
        (Verdict::Ok, _) if abort.is_some_and(is_end) => Outcome::unknown(ABORTED, rest.until),
        (Verdict::Ok, Some(at)) => {
            Outcome::worked(Some(slow_or_lost(flow, side, at, clock)), rest.until)
        }
        (Verdict::Ok, None) => rest,
        _ if flow.trips.iter().all(|it| is_heartbeat(it) || it.error().is_some()) => {
            Outcome::unknown(SPARE_PATH, rest.until)
        }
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
