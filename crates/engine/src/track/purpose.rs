//! Recognises traffic that is meant to be discarded, turned away or left unanswered.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use foldhash::HashMap;

use crate::track::flow::Flow;
use crate::track::sighting::Sighting;
use crate::track::trip::Role;
use events::packet::Body;
use events::{Protocol, Timestamp};

const DHCP_SERVER_PORT: u16 = 67;
pub const DHCP_CLIENT_PORTS: [u16; 2] = [68, 546];
/// A DHCP server pings the address that it means to offer, within this long of its other packets.
const ADDRESS_CHECK_DELAY: Duration = Duration::from_secs(10);
/// That ping has 20 bytes of data, where one of ping(8) has 56.
const LONGEST_ADDRESS_CHECK: u32 = 48;
/// Hosts send with 64 or more, and traceroute goes up to 30.
const HIGHEST_PROBE_TTL: u8 = 32;
/// Those of traceroute and tracepath.
const PROBE_PORTS: [Range<u16>; 2] = [33434..33690, 44444..44700];
/// Longer than a flow is kept waiting, with the default timeout.
const ROUTE_TRACE_MEMORY: Duration = Duration::from_secs(60);
/// A server repeats an answer that is not acknowledged, long after the request's flow has ended.
const SIDE_ANSWER_MEMORY: Duration = Duration::from_secs(60);
const MOST_REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// To a subnet's broadcast address: most hosts discard it, and any may answer.
    Broadcast,
    /// Its client has no address yet, and reads from the device before the stack drops the packet.
    Dhcp,
    /// A DHCP server makes sure that nobody has an address.
    AddressCheck,
    /// A probe of traceroute, tracepath or mtr, which is sent to draw an ICMP error.
    RouteTrace,
    /// A server answers from another port, as TFTP's does. To a request that was sent twice it
    /// answers twice, and the client takes one.
    SideAnswer,
}

/// What other packets say about a flow's purpose.
#[derive(Default)]
pub struct Clues {
    /// When each last sent a DHCP packet. The kernel programs do not record the broadcast requests.
    dhcp_servers: HashMap<IpAddr, Timestamp>,
    low_ttls: HashMap<(IpAddr, IpAddr), LowTtls>,
    /// When each server last answered a client's socket from another port.
    side_answers: HashMap<(IpAddr, SocketAddr), Timestamp>,
}

struct LowTtls {
    latest: u8,
    at: Timestamp,
    vary: bool,
}

impl Clues {
    pub fn note_dhcp(&mut self, at: &Sighting) {
        if at.packet.protocol == Protocol::Udp && at.tuple().src.port() == DHCP_SERVER_PORT {
            if self.dhcp_servers.len() >= MOST_REMEMBERED {
                self.dhcp_servers.clear();
            }
            self.dhcp_servers.insert(at.tuple().src.ip(), at.time);
        }
    }

    /// Takes a flow's first sighting, and whether it `follows_request` from the socket that it is for.
    pub fn is_side_answer(&mut self, at: &Sighting, follows_request: bool) -> bool {
        let ends = (at.tuple().src.ip(), at.tuple().dst);
        if follows_request {
            if self.side_answers.len() >= MOST_REMEMBERED {
                self.side_answers.clear();
            }
            self.side_answers.insert(ends, at.time);
        }
        matches!(at.packet.body, Body::Udp(None))
            && self.side_answers.get(&ends).is_some_and(|&time| at.time - time < SIDE_ANSWER_MEMORY)
    }

    /// Takes a request where it is first seen.
    pub fn note_ttl(&mut self, at: &Sighting) {
        let latest = at.packet.ttl;
        if latest > HIGHEST_PROBE_TTL || at.packet.icmp_error().is_some() {
            return;
        }
        if self.low_ttls.len() >= MOST_REMEMBERED {
            self.low_ttls.clear();
        }
        let earlier =
            self.low_ttls.get(&hosts(at)).filter(|it| at.time - it.at < ROUTE_TRACE_MEMORY);
        let vary = earlier.is_some_and(|it| it.vary || it.latest != latest);
        self.low_ttls.insert(hosts(at), LowTtls { latest, at: at.time, vary });
    }

    /// What other packets, earlier or later, show of a flow.
    pub fn purpose(&self, flow: &Flow) -> Option<Purpose> {
        let address_check = self.is_address_check(flow).then_some(Purpose::AddressCheck);
        address_check.or_else(|| self.is_route_trace(flow).then_some(Purpose::RouteTrace))
    }

    fn is_address_check(&self, flow: &Flow) -> bool {
        let first = flow.trips[0].first();
        let is_near = |served: &Timestamp| first.time - *served <= ADDRESS_CHECK_DELAY;
        matches!(first.packet.body, Body::Echo { reply: false, .. })
            && first.packet.length <= LONGEST_ADDRESS_CHECK
            && self.dhcp_servers.get(&first.tuple().src.ip()).is_some_and(is_near)
    }

    /// One low TTL alone may be a misconfigured host's, so the port or other probes must agree.
    fn is_route_trace(&self, flow: &Flow) -> bool {
        let first = flow.trips[0].first();
        let has_probe_port = flow.protocol == Protocol::Udp
            && PROBE_PORTS.iter().any(|ports| ports.contains(&first.tuple().dst.port()));
        first.packet.ttl <= HIGHEST_PROBE_TTL
            && flow.trips[0].is(Role::Request)
            && (has_probe_port || self.low_ttls.get(&hosts(first)).is_some_and(|it| it.vary))
    }
}

/// What a flow's first sighting shows by itself.
pub fn at_opening(at: &Sighting) -> Option<Purpose> {
    let is_client = |end: SocketAddr| DHCP_CLIENT_PORTS.contains(&end.port());
    let is_dhcp = is_client(at.tuple().src) || is_client(at.tuple().dst);
    (is_dhcp && matches!(at.packet.body, Body::Udp(None))).then_some(Purpose::Dhcp)
}

fn hosts(at: &Sighting) -> (IpAddr, IpAddr) {
    (at.tuple().src.ip(), at.tuple().dst.ip())
}

/// For a frame to every host. Some devices send all their frames so, whatever the IP address.
pub fn has_broadcast_address(at: &Sighting) -> bool {
    let ends_subnet =
        matches!(at.tuple().dst.ip(), IpAddr::V4(ip) if ip.to_bits().trailing_ones() >= 2);
    ends_subnet && matches!(at.packet.protocol, Protocol::Udp | Protocol::Icmp)
}
