//! Changes of a request's destination, as they were observed.
//!
//! Two packets that merely have different addresses show nothing: they may be of two connections.

use std::net::SocketAddr;

use events::Event;
use events::datapath::Balancing;

use super::flow::Flow;
use super::sighting::Sighting;
use super::trip::{Role, Trip};

/// A first attempt can die before NAT, and a retry get through it.
const ATTEMPTS_TRIED: usize = 3;

#[derive(Clone, Copy)]
pub struct Translation<'a> {
    /// The first sighting that shows it.
    pub at: &'a Sighting,
    pub author: Author,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    /// The packet's conntrack entry holds both addresses.
    Conntrack,
    Ipvs,
    Switch,
    /// The same packet left with another destination than it came with.
    Unseen,
}

impl Author {
    /// Such as " by IPVS", to follow "translated".
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Conntrack => " by conntrack",
            Self::Ipvs => " by IPVS",
            Self::Switch => " by Open vSwitch",
            Self::Unseen => "",
        }
    }
}

impl Flow {
    /// How a cgroup program chose the address that the flow's packets set out for.
    pub fn balancing(&self) -> Option<&Balancing> {
        self.first_request()?.sightings().iter().find_map(Sighting::balancing)
    }

    /// The address that the application asked for.
    pub fn target(&self) -> SocketAddr {
        self.balancing().map_or_else(|| self.asked().dst, |it| it.asked)
    }

    /// What that address became, at the socket or on the way.
    pub fn server(&self) -> Option<SocketAddr> {
        self.backend().or_else(|| self.balancing().map(|_| self.asked().dst))
    }

    /// The requests that set out for the address that the client asked.
    fn requests_to(&self, target: SocketAddr) -> impl Iterator<Item = &Trip> {
        self.trips_of(Role::Request).filter(move |trip| {
            let first = trip.first();
            first.tuple().dst == target
                || first.conntrack().is_some_and(|entry| entry.original.dst == target)
        })
    }

    /// Where the request was sent in the end, if that is not where it set out for.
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
        self.requests_to(target)
            .take(ATTEMPTS_TRIED)
            .find_map(|trip| trip.path().rev().map(destination).find(|&dst| dst != target))
            .or_else(|| self.unseen_translation(request.last()))
    }

    /// Where this datagram was sent, if its conversation had begun with another backend.
    pub fn later_backend(&self, trip: &Trip) -> Option<SocketAddr> {
        let entry =
            trip.path().filter_map(Sighting::conntrack).rfind(|it| it.translates_destination())?;
        let first = self.first_request()?.path().filter_map(Sighting::conntrack);
        let has_moved =
            first.clone().any(|it| it.original == entry.original && it.translates_destination())
                && first.clone().all(|it| it.reply.src != entry.reply.src);
        (has_moved && trip.is(Role::Request)).then_some(entry.reply.src)
    }

    /// Where NAT sent a request after it came in here. Nothing need see a segment between NAT and a
    /// socket of the same namespace, but the reply's entry tells.
    pub fn unseen_translation(&self, arrival: &Sighting) -> Option<SocketAddr> {
        let sent = self.trips_of(Role::Reply).next()?.first();
        let entry = sent.conntrack().filter(|it| it.is_reply && it.translates_destination())?;
        let is_own = sent.place() == arrival.place() && entry.original == arrival.tuple();
        (is_own && arrival.is_receive()).then_some(entry.reply.src)
    }

    pub fn translation<'a>(&'a self) -> Option<Translation<'a>> {
        let target = self.asked().dst;
        let shown_by = |at: &'a Sighting, trip: &Trip| {
            let is_leaving =
                at.is_transmit() || matches!(at.seen.event, Event::Redirect(_) | Event::Switch(_));
            let author = match at {
                _ if at.conntrack().is_some_and(|it| it.translates_destination()) => {
                    Author::Conntrack
                }
                _ if matches!(at.seen.event, Event::IpvsForward(_)) => Author::Ipvs,
                _ if at.tuple().dst != target && is_leaving => Author::Unseen,
                _ => return None,
            };
            let before = trip.path().take_while(|it| !std::ptr::eq(*it, at)).last();
            let is_switched = before.is_some_and(|it| it.switch_pass().is_some());
            Some(Translation { at, author: if is_switched { Author::Switch } else { author } })
        };
        self.requests_to(target).find_map(|trip| trip.path().find_map(|at| shown_by(at, trip)))
    }

    /// Where the request was translated.
    pub fn translated_at(&self) -> Option<&Sighting> {
        self.translation().map(|translation| translation.at)
    }
}
