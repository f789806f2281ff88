//! A request that TCP acknowledged, and that the application has not answered.
//!
//! A long poll looks just like a server that hangs, so time alone decides nothing. The request has
//! failed once the client gives up, or the server closes without a word.

use super::tcp::{IDLE, data_length, is_at_or_after};
use super::{Break, BreakKind};
use super::{Clock, FELT, Outcome, STILL_WAITING, Wait};
use crate::track::flow::Flow;
use crate::track::trip::{Role, Trip};
use events::packet::Tcp;

const UNREADABLE: &str = "what the server sent back was not captured whole";
const CANCELLED: &str = "the client closed the connection before an answer was due";

/// The server's own TCP reset the connection, with not a byte sent since the request.
pub fn is_server_reset(reset: &Trip, request: &Trip) -> bool {
    let is_next = |(own, asked): (&Tcp, &Tcp)| own.has(Tcp::RST) && own.seq == asked.ack;
    reset.is(Role::Reply)
        && reset.tcp().zip(request.tcp()).is_some_and(is_next)
        && reset.is_born_here()
        && reset.first().place() == request.last().place()
}

pub fn judge(flow: &Flow, waits: &[Wait], clock: Clock) -> Option<Outcome> {
    let asks = |trip: &Trip| {
        trip.is(Role::Request)
            && data_length(trip) > 0
            && (flow.is_dns && (flow.question.is_none() || trip.began() <= flow.asked_at)
                || trip.sightings().iter().any(|sighting| sighting.seen.expects_answer))
    };
    let at = flow
        .trips
        .iter()
        .rposition(asks)
        .filter(|&at| waits.get(at).is_some_and(|it| it.answered_after().is_some()))?;
    let (request, awaited) = (&flow.trips[at], flow.trips[at].tcp()?.ack);
    let trouble = Break::new(at, BreakKind::Ignored);
    let closed_at = flow.closed_by_client().map(Trip::began);
    // One DNS connection may answer its questions in any order.
    let shows_answer = |trip: &Trip| match flow.answer {
        Some((_, time)) => trip.is(Role::Reply) && data_length(trip) > 0 && trip.ended() >= time,
        None => (flow.question.is_none() || flow.may_be_answered) && shows_data(trip, awaited),
    };
    if flow.answer.is_none() && flow.may_be_answered && flow.carrier.is_some() {
        return Some(Outcome::unknown(UNREADABLE, Some(clock.deadline(request.began()))));
    }
    let ends_silence = |trip: &Trip| shows_answer(trip) || is_close_by_server(trip);
    if let Some(next) = (at + 1..flow.trips.len()).find(|&next| ends_silence(&flow.trips[next])) {
        let first = &flow.trips[next];
        let gave_up_after =
            closed_at.filter(|&time| time < first.began()).map(|it| it - request.began());
        if gave_up_after.is_some_and(|waited| waited < FELT)
            && first.began() <= clock.deadline(request.began())
        {
            let is_refused = flow.trips[next..].iter().any(|it| {
                it.role == Role::Request && it.tcp().is_some_and(|tcp| tcp.has(Tcp::RST))
            });
            return (!shows_answer(first) || is_refused).then(|| Outcome::unknown(CANCELLED, None));
        }
        if !shows_answer(first) {
            return Some(Outcome::failed(trouble, None));
        }
        // A client that has only closed its sending half takes the answer, and sends no reset.
        let is_reset = |trip: &Trip| trip.tcp().is_some_and(|tcp| tcp.has(Tcp::RST));
        let has_gone = gave_up_after.is_some() && flow.trips_of(Role::Request).any(is_reset);
        let late = Break::new(next, BreakKind::Late);
        return (has_gone && first.is(Role::Reply)).then(|| Outcome::failed(late, None));
    }
    // The server is not late while the client is still sending.
    let is_sending =
        |trip: &&Trip| trip.is(Role::Request) && data_length(trip) > 0 && flow.question.is_none();
    let since = flow.trips.iter().rfind(is_sending).map_or(request.began(), Trip::began);
    let (last_ack, first_byte) =
        (flow.trips_of(Role::Reply).filter_map(Trip::tcp).next_back(), request.tcp()?.seq);
    let is_upload = flow.question.is_none() && last_ack?.ack.wrapping_sub(first_byte) > 1 << 16;
    let deadline = clock.deadline(since);
    Some(match closed_at {
        _ if is_upload => return None,
        Some(closed_at) if clock.now < deadline && closed_at - since >= FELT => {
            Outcome { is_waiting: true, ..Outcome::failed(trouble, Some(deadline)) }
        }
        _ if clock.now < deadline => Outcome::stuck(flow, trouble, since, clock),
        Some(closed_at) => Outcome::overdue(trouble, closed_at.max(deadline), clock),
        None if flow.is_dns => Outcome::overdue(trouble, deadline, clock),
        None => Outcome {
            is_overdue: true,
            suspect: clock.is_ending.then_some(trouble),
            ..Outcome::unknown(STILL_WAITING, Some(clock.now + IDLE))
        },
    })
}

/// The answer itself need not have been recorded, if a later segment shows that it was sent.
fn shows_data(trip: &Trip, awaited: u32) -> bool {
    let is_past = |number| is_at_or_after(number, awaited.wrapping_add(1));
    trip.tcp().is_some_and(|tcp| match trip.role {
        Role::Request => tcp.has(Tcp::ACK) && is_past(tcp.ack),
        Role::Reply => data_length(trip) > 0 || !tcp.has(Tcp::RST) && is_past(tcp.seq),
    })
}

fn is_close_by_server(trip: &Trip) -> bool {
    trip.role == Role::Reply && trip.tcp().is_some_and(|tcp| tcp.has(Tcp::FIN | Tcp::RST))
}
