//! Applies the user's selectors to a flow, exactly.

use std::net::SocketAddr;

use wildmatch::WildMatch;

use crate::track::flow::Flow;
use crate::track::sighting::Sighting;
use crate::track::trip::Role;
use events::filter::{Filter, Form};
use events::select::{Selection, means};
use events::{Event, Protocol, Tuple};

pub struct Selector {
    selection: Selection,
    names: Vec<WildMatch>,
}

impl Selector {
    pub fn new(selection: Selection) -> Self {
        let glob = |name: &String| WildMatch::new_case_insensitive(name.trim_end_matches('.'));
        Self { names: selection.dns_names.iter().map(glob).collect(), selection }
    }

    /// With no selector, a flow that this turns down is still shown if it fails.
    pub fn selects(&self, flow: &Flow) -> bool {
        let Selection { hosts, ports, protocols, .. } = &self.selection;
        if self.selection.is_default() {
            return flow.is_dns || flow.server().is_some() || self.is_service(flow.asked().dst);
        }
        let has =
            |wanted: &dyn Fn(SocketAddr) -> bool| flow.sightings().flat_map(addresses).any(wanted);
        let has_name = |name: &str| self.names.iter().any(|glob| glob.matches(name));
        (protocols.is_empty() || protocols.contains(&flow.protocol))
            && (ports.is_empty()
                || flow.protocol != Protocol::Icmp && has(&|at| ports.contains(&at.port())))
            && (hosts.is_empty() || has(&|at| hosts.iter().any(|host| host.contains(&at.ip()))))
            && self.selection.filter.as_ref().is_none_or(|filter| passes(filter, flow))
            && (self.names.is_empty()
                || flow.question.as_ref().is_some_and(|asked| has_name(&asked.name)))
    }

    /// The rest of the selection, for a flow that [`Self::selects`] has passed.
    pub fn selects_names(&self, ends: [Option<&str>; 2], service: Option<&str>) -> bool {
        let any = |patterns: &[String], names: &[Option<&str>]| {
            let is_meant = |name: &&str| patterns.iter().any(|pattern| means(pattern, name));
            patterns.is_empty() || names.iter().flatten().any(is_meant)
        };
        any(&self.selection.pods, &ends) && any(&self.selection.services, &[service])
    }

    pub fn is_service(&self, address: SocketAddr) -> bool {
        self.selection.service_cidrs.iter().any(|range| range.contains(&address.ip()))
    }
}

/// Before NAT, after NAT and around a tunnel. The sender of an ICMP error is not part of a flow.
fn addresses(sighting: &Sighting) -> impl Iterator<Item = SocketAddr> {
    let is_own = sighting.packet.icmp_error().is_none();
    let entry = sighting.conntrack().into_iter().flat_map(|entry| [entry.original, entry.reply]);
    let server = match sighting.seen.event {
        Event::IpvsForward(server) => Some(server),
        _ => sighting.balancing().map(|it| it.asked),
    };
    let tuples = [sighting.tuple(), sighting.outer_tuple()].into_iter().chain(entry);
    tuples.filter(move |_| is_own).flat_map(|tuple| [tuple.src, tuple.dst]).chain(server)
}

/// As tcpdump would show some packet of it: a request, or a reply.
fn passes(filter: &Filter, flow: &Flow) -> bool {
    [Role::Request, Role::Reply].into_iter().any(|role| {
        let mut forms: Vec<Form> = Vec::new();
        let mut add = |protocol, tuple, is_outer| {
            let form = Form { protocol, tuple, is_outer };
            forms.extend((!forms.contains(&form)).then_some(form));
        };
        let asked = flow.asked();
        let servers = [asked.dst, flow.target()].into_iter().chain(flow.server());
        let ends = servers.map(|dst| Tuple { dst, ..asked });
        ends.for_each(|it| {
            add(Some(flow.protocol), if role == Role::Reply { it.reversed() } else { it }, false)
        });
        let sightings = flow.trips_of(role).flat_map(|trip| trip.sightings());
        for at in sightings.clone() {
            add(Some(flow.protocol), at.tuple(), false);
            if let Some(tunnel) = at.tunnel() {
                add((tunnel.tuple.dst.port() != 0).then_some(Protocol::Udp), tunnel.tuple, true);
            }
        }
        sightings.count() > 0 && filter.matches(&forms)
    })
}
