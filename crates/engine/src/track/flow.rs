//! One DNS question with its retries, one TCP connection, one UDP conversation or one ping.

use std::net::SocketAddr;

use events::packet::{Dns, Question, Tcp};
use super::trip::{Role, Sighting, Trip};
use events::{Event, Protocol, Timestamp, Tuple};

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

    /// Where the request was sent in the end, if that is not where the client sent it.
    pub fn backend(&self) -> Option<SocketAddr> {
        let target = self.asked().dst;
        let destination = |sighting: &Sighting| match (&sighting.seen.event, sighting.conntrack()) {
            (Event::IpvsForward(server), _) => *server,
            (_, Some(entry)) if !entry.is_reply => entry.reply.src,
            _ => sighting.tuple().dst,
        };
        let Some(request) = self.first_request() else {
            return Some(self.trips[0].first().tuple().src).filter(|&source| source != target);
        };
        // A first attempt can die before NAT, and a retry get through it.
        let mut attempts =
            std::iter::once(request).chain(self.trips_of(Role::Request).skip(1).take(2));
        attempts
            .find_map(|trip| trip.path().rev().map(destination).find(|&dst| dst != target))
            .or_else(|| self.unseen_translation(request.last()))
    }

    /// Where NAT sent a request after it came in here. Nothing need see a segment between NAT and a
    /// socket of the same namespace, but the reply's entry tells.
    pub fn unseen_translation(&self, arlookalike: &Sighting) -> Option<SocketAddr> {
        let sent = self.trips_of(Role::Reply).next()?.first();
        let entry = sent.conntrack().filter(|it| it.is_reply && it.translates_destination())?;
        let is_own = sent.place() == arlookalike.place() && entry.original == arlookalike.tuple();
        (is_own && arlookalike.is_receive()).then_some(entry.reply.src)
    }

    /// The first sighting of a request that shows its destination being translated.
    pub fn translation(&self) -> Option<&Sighting> {
        let target = self.asked().dst;
        let translates = |sighting: &&Sighting| {
            matches!(sighting.seen.event, Event::IpvsForward(_))
                || sighting.conntrack().is_some_and(|entry| entry.translates_destination())
                || (sighting.tuple().dst != target && sighting.is_transmit())
        };
        let is_to_target =
            |trip: &&Trip| trip.first().tuple().dst == target || translates(&trip.first());
        self.trips_of(Role::Request)
            .filter(is_to_target)
            .find_map(|trip| trip.path().find(translates))
    }

    /// The trace saw how the flow began.
    pub fn has_opening(&self) -> bool {
        self.trips[0].is(Role::Request) && self.trips[0].tcp().is_none_or(|tcp| tcp.is_opening())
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

/// What went wrong with one packet, before anyone has asked why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Break {
    /// An index into the flow's trips.
    pub trip: usize,
    pub kind: BreakKind,
}

/// The earlier ones say more, and are preferred where a flow has several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BreakKind {
    /// A reply reached the client from an address that it did not ask.
    WrongSource,
    Dropped,
    /// A datagram was queued with a bad checksum, which the kernel finds only when it is read.
    Corrupt,
    /// The trip at this index, a reset or an ICMP error, turned it away.
    Refused(usize),
    /// A reply came after the client had closed its socket.
    Late,
    /// This reply is a good one, and took so long that the client asked again or the timeout passed.
    Slow,
    /// A DNS answer says that the server failed or refused.
    ErrorAnswer,
    /// Only some of its fragments arrived.
    Incomplete,
    /// TCP acknowledged the request, but no answer followed.
    Ignored,
    /// Nothing came of it, and no drop was seen.
    Unanswered,
}

impl BreakKind {
    /// Seen to happen, rather than concluded from silence.
    pub fn is_observed(self) -> bool {
        self <= Self::ErrorAnswer
    }
}
