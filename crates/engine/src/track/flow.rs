//! One DNS question with its retries, one TCP connection, one UDP conversation or one ping.

use std::net::SocketAddr;

use super::trip::{Role, Sighting, Trip};
use events::packet::{Dns, Question, Tcp};
use events::{Protocol, Timestamp, Tuple};

/// Counted from 1 within a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FlowId(pub u64);

#[derive(Clone, Debug)]
pub struct Flow {
    pub id: FlowId,
    pub protocol: Protocol,
    /// It uses port 53, before or after NAT.
    pub is_dns: bool,
    pub question: Option<Question>,
    /// The header of the first answer, and when it was first seen.
    pub answer: Option<(Dns, Timestamp)>,
    /// Never empty. A long flow keeps its opening, its troubles and its latest packets.
    pub trips: Vec<Trip>,
    pub fallback: Option<Fallback>,
}

/// The IPv4 connection that a client opened at once beside its IPv6 one (RFC 8305).
#[derive(Clone, Copy, Debug)]
pub struct Fallback {
    pub target: SocketAddr,
    pub began: Timestamp,
    pub connected_at: Option<Timestamp>,
}

impl Flow {
    pub fn began(&self) -> Timestamp {
        self.trips[0].began()
    }

    pub fn last_active(&self) -> Timestamp {
        self.trips.iter().map(Trip::ended).max().unwrap_or_default()
    }

    pub fn trips_of(&self, role: Role) -> impl DoubleEndedIterator<Item = &Trip> + Clone {
        self.trips.iter().filter(move |trip| trip.is(role))
    }

    pub fn first_request(&self) -> Option<&Trip> {
        self.trips_of(Role::Request).next()
    }

    pub fn sightings(&self) -> impl Iterator<Item = &Sighting> + Clone {
        self.trips.iter().flat_map(|trip| trip.sightings())
    }

    /// The sighting nearest to the client.
    pub fn origin(&self) -> &Sighting {
        self.first_request().map_or_else(|| self.trips[0].last(), Trip::first)
    }

    /// The client, and the address that it asked for.
    pub fn asked(&self) -> Tuple {
        let origin = self.origin();
        match origin.conntrack() {
            Some(entry) if self.first_request().is_some() && !entry.is_reply => entry.original,
            _ if self.first_request().is_some() => origin.tuple(),
            _ => origin.tuple().reversed(),
        }
    }

    /// The trace saw how the flow began.
    pub fn has_opening(&self) -> bool {
        self.trips[0].is(Role::Request) && self.trips[0].tcp().is_none_or(|tcp| tcp.is_opening())
    }

    /// A resolver discards a reply that is a question, or has an id that it did not use.
    pub fn is_no_answer(&self, trip: &Trip) -> bool {
        let header = |trip: &Trip| trip.sightings().iter().find_map(|at| at.packet.dns().copied());
        let Some(reply) = (self.is_dns && trip.is(Role::Reply)).then(|| header(trip)).flatten()
        else {
            return false;
        };
        let mut asked = self.trips_of(Role::Request).map(header).peekable();
        asked.peek().is_some()
            && (!reply.is_response || asked.all(|it| it.is_some_and(|it| it.id != reply.id)))
    }

    /// How often the opening request was sent again.
    pub fn retries(&self) -> u32 {
        let is_opening = |trip: &&Trip| trip.tcp().map_or(self.is_dns, |tcp| tcp.is_opening());
        self.trips_of(Role::Request).filter(is_opening).count().saturating_sub(1) as u32
    }

    /// The client's first FIN or reset.
    pub fn closed_by_client(&self) -> Option<&Trip> {
        let closes = |trip: &&Trip| trip.tcp().is_some_and(|tcp| tcp.has(Tcp::FIN | Tcp::RST));
        self.trips_of(Role::Request).find(closes)
    }

    /// The ICMP errors about packets that went one way.
    pub fn errors_about(&self, role: Role) -> impl Iterator<Item = &Trip> {
        self.trips.iter().filter(move |trip| trip.role == role && trip.error().is_some())
    }
}
