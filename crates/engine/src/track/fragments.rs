//! Whether all of a fragmented packet came as far as its first fragment.

use super::index::fragment_id;
use crate::track::flow::Flow;
use crate::track::sighting::Sighting;
use crate::track::trip::{Role, Trip};
use events::packet::IcmpKind;

/// The kernel programs follow a packet's later fragments for 64 probe hits in all, and not every
/// hit is a sighting. Past this many, a fragment that is missing may only have gone unrecorded.
const SURELY_FOLLOWED: usize = 24;

#[derive(Clone, Copy, PartialEq)]
pub enum Fragments {
    /// Also for a packet that was not fragmented.
    Whole,
    Lost,
    /// Some are missing from the trace. A capture's filter by port keeps only the first.
    Unseen,
}

pub fn of(flow: &Flow, trip: &Trip) -> Fragments {
    if trip.was_whole || are_all_seen(flow, trip) {
        return Fragments::Whole;
    }
    let sightings: usize = later(flow, trip).map(|it| it.sightings().len()).sum();
    let would_be_seen = !trip.last().is_plain() && sightings < SURELY_FOLLOWED;
    let has_timed_out = flow.errors_about(trip.role).filter_map(Trip::error).any(|error| {
        error.kind == IcmpKind::ReassemblyTimeout && error.quoted.id == trip.last().packet.id
    });
    let is_asked_again = flow.is_dns
        && trip.role == Role::Reply
        && flow.trips_of(Role::Request).any(|request| request.began() > trip.ended());
    let has_drop = later(flow, trip).any(|it| it.fatal_drop().is_some());
    match would_be_seen || has_timed_out || is_asked_again || has_drop {
        true => Fragments::Lost,
        false => Fragments::Unseen,
    }
}

fn are_all_seen(flow: &Flow, trip: &Trip) -> bool {
    let last = trip.last();
    let outer = last.tunnel().and_then(|tunnel| tunnel.fragment);
    let Some(first) = outer.or(last.packet.fragment).filter(|_| !last.is_delivery()) else {
        return true;
    };
    let mut parts: Vec<_> = later(flow, trip)
        .filter_map(|sibling| {
            let here =
                sibling.path().rfind(|seen| seen.place() == last.place() && seen.is_hop())?;
            let part = here.packet.fragment.filter(|part| part.id == first.id)?;
            sibling.fatal_drop().is_none().then_some((part, here.packet.payload_length))
        })
        .collect();
    parts.sort_by_key(|(part, _)| part.offset);
    let has_no_gap = parts
        .windows(2)
        .all(|pair| u32::from(pair[0].0.offset) + pair[0].1 >= u32::from(pair[1].0.offset));
    has_no_gap && parts.last().is_some_and(|(part, _)| !part.more)
}

/// The later fragments of the trip's packet.
pub fn later<'a>(flow: &'a Flow, trip: &'a Trip) -> impl Iterator<Item = &'a Trip> {
    let id = |seen: &Sighting| fragment_id(&seen.packet);
    flow.trips.iter().filter(move |other| {
        other.role == trip.role
            && other.is_continuation()
            && trip.sightings().iter().any(|seen| id(seen) == id(other.first()))
    })
}
