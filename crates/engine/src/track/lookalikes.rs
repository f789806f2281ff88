//! Tells apart flows that have the same addresses at different points of their paths.
//!
//! A socket that writes to a Service and to its backend has two such flows: one has the backend's
//! address from the start, and the other once it is translated.

use super::trips::continues;
use crate::track::flow::Flow;
use crate::track::sighting::Sighting;
use crate::track::trip::{Role, Trip};
use events::Packet;

/// The most flows that one flow is told apart from.
pub const MOST: usize = 8;

/// How well a sighting fits a flow, the strongest evidence first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    is_packet_under_way: bool,
    had_addresses_on_device: bool,
    resembles_packet_under_way: bool,
}

/// `packet` is the sighting's own, or the one that it quotes.
pub fn fit(flow: &Flow, role: Role, at: &Sighting, packet: &Packet) -> Fit {
    let fingerprint = at.packet.fingerprint();
    let is_under_way = |trip: &&Trip| {
        trip.role == role && !trip.latest().is_delivery() && continues(trip, at, fingerprint)
    };
    let under_way = flow.trips.iter().rfind(is_under_way);
    let is_labelled = at.packet.id != 0 || at.packet.flow_label != 0;
    let is_same = |trip: &Trip| {
        is_labelled || (!at.is_plain() && trip.latest().seen.buffer == at.seen.buffer)
    };
    let addresses = [packet.tuple, packet.tuple.reversed()];
    Fit {
        is_packet_under_way: under_way.is_some_and(is_same),
        had_addresses_on_device: flow.sightings().any(|known| {
            (known.place(), known.seen.device.index) == (at.place(), at.seen.device.index)
                && addresses.contains(&known.tuple())
        }),
        resembles_packet_under_way: under_way.is_some(),
    }
}
