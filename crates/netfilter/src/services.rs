//! Answers what the rules do with new connections to one destination.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::catalog::Listing;
use super::field::{address, address_number};
use super::hooks::Journey;
use super::kube_proxy;
use super::nft::Reader;
use super::table::Table;
use events::link::Namespace;
use events::observation::ConntrackState;
use events::rule::{Action, Endpoint, Hook, PacketState, RuleQuery, ServicePort, ServiceRules};
use events::{Protocol, Tuple};

const MAX_SIBLINGS: usize = 32;
const MAX_NEIGHBOURS: usize = 8;

pub struct Services<'a> {
    pub tables: &'a [&'a Table],
    pub listings: &'a [Listing],
    pub virtual_services: &'a [ServicePort],
    pub reader: &'a mut Reader,
}

impl Services<'_> {
    pub fn about(mut self, protocol: Protocol, asked: SocketAddr) -> io::Result<ServiceRules> {
        let (ip, v6) = (asked.ip(), asked.is_ipv6());
        let mut ports: Vec<_> =
            self.virtual_services.iter().filter(|port| port.address.ip() == ip).cloned().collect();

        let mut own: Vec<_> = self
            .listings
            .iter()
            .filter(|listing| listing.destination.address == Some(ip))
            .collect();
        // A node has many ports that are no Service's, so only the same port number counts there.
        let is_node_port = |listing: &&Listing| {
            let destination = listing.destination;
            destination.address.is_none()
                && destination.ports.is_some_and(|(low, high)| (low..=high).contains(&asked.port()))
        };
        let node_ports: Vec<_> = self.listings.iter().filter(is_node_port).collect();
        if !node_ports.is_empty() && is_local(ip)? {
            own.extend(node_ports);
        }
        let listed = own.iter().filter_map(|listing| {
            Some((
                Protocol::from_number(listing.destination.protocol?)?,
                listing.destination.ports?.0,
            ))
        });
        let mut others: Vec<_> = listed.collect();
        others.sort_by_key(|&(protocol, port)| (port != asked.port(), port, protocol));
        others.dedup();
        for (protocol, port) in
            [(protocol, asked.port())].into_iter().chain(others).take(MAX_SIBLINGS + 1)
        {
            let address = SocketAddr::new(ip, port);
            if !ports.iter().any(|known| (known.protocol, known.address) == (protocol, address)) {
                let serving: Vec<_> = own
                    .iter()
                    .copied()
                    .filter(|listing| listing.destination.serves(protocol, port, v6))
                    .collect();
                ports.extend(self.resolve(protocol, address, &serving)?);
            }
        }

        let index =
            ports.iter().position(|port| (port.protocol, port.address) == (protocol, asked));
        let port = index.map(|index| ports.remove(index));
        ports.sort_by_key(|port| {
            (port.address.port() != asked.port(), port.address.port(), port.protocol)
        });
        ports.truncate(MAX_SIBLINGS);
        Ok(ServiceRules { port, siblings: ports, neighbours: self.neighbours(ip) })
    }

    /// Sends a new connection from an unknown client through the NAT chains.
    fn resolve(
        &mut self,
        protocol: Protocol,
        to: SocketAddr,
        listings: &[&Listing],
    ) -> io::Result<Option<ServicePort>> {
        let Some(listing) = listings.first() else { return Ok(None) };
        let query = RuleQuery {
            netns: 0,
            action: Action::Dnat,
            translated_to: None,
            protocol_number: None,
            site: None,
            hooks: vec![Hook::Prerouting, Hook::Output],
            protocol,
            tuple: Tuple { src: SocketAddr::new(address(0, to.is_ipv6()), 0), dst: to },
            tcp_flags: None,
            icmp_type: None,
            length: None,
            input: None,
            output: None,
            mark: None,
            state: Some(PacketState::Tracked(ConntrackState::New)),
            status: None,
            original: None,
        };
        let namespace = Namespace::default();
        let journey = Journey {
            tables: self.tables,
            query: &query,
            namespace: &namespace,
            exhaustive: false,
        };
        let hits = journey.reach(self.reader)?.hits;
        let mut endpoints: Vec<_> = (hits.iter())
            .filter_map(|hit| {
                let address =
                    SocketAddr::new(hit.to.only_address()?, hit.to.only_port(Some(to.port()))?);
                Some(Endpoint { address, chain: Some(hit.trail.last()?.chain.name.to_string()) })
            })
            .collect();
        endpoints.sort_by_key(|endpoint| endpoint.address);
        endpoints.dedup_by_key(|endpoint| endpoint.address);
        let name = listings.iter().find_map(|listing| listing.name.clone());
        // A rule that spreads over a range of addresses has backends, but none that can be listed.
        if endpoints.is_empty() && (!hits.is_empty() || (name.is_none() && !listing.settled)) {
            return Ok(None);
        }
        Ok(Some(ServicePort {
            name: name
                .or_else(|| hits.iter().find_map(|hit| kube_proxy::name_on_trail(&hit.trail))),
            protocol,
            address: to,
            backend: Some(hits.first().map_or(listing.backend, |hit| hit.table.backend)),
            endpoints,
            draining: Vec::new(),
            scheduler: None,
        }))
    }

    fn neighbours(&self, ip: IpAddr) -> Vec<IpAddr> {
        let listed = self.listings.iter().filter_map(|listing| listing.destination.address);
        let all = listed.chain(self.virtual_services.iter().map(|port| port.address.ip()));
        let mut nearest = Vec::with_capacity(MAX_NEIGHBOURS + 1);
        for other in all.filter(|other| *other != ip && other.is_ipv6() == ip.is_ipv6()) {
            let key = (address_number(other).abs_diff(address_number(ip)), other);
            if let Err(index @ ..MAX_NEIGHBOURS) = nearest.binary_search(&key) {
                nearest.insert(index, key);
                nearest.truncate(MAX_NEIGHBOURS);
            }
        }
        nearest.into_iter().map(|(_, other)| other).collect()
    }
}

fn is_local(ip: IpAddr) -> io::Result<bool> {
    let mut addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| interface.address);
    Ok(addresses.any(|own| match ip {
        IpAddr::V4(ip) => own.as_sockaddr_in().is_some_and(|own| own.ip() == ip),
        IpAddr::V6(ip) => own.as_sockaddr_in6().is_some_and(|own| own.ip() == ip),
    }))
}
