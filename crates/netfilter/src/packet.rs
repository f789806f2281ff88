//! What a rule would read from the packet in question, at one point on its way.

use std::net::{IpAddr, SocketAddr};

use events::kernel::LinkKind;
use ipnet::IpNet;

use super::field::{Bits, End, Field, Side, Truth, address_number, name_number, state, xt_state};
use super::table::{Base, Family};
use events::link::Namespace;
use events::observation::ConntrackState;
use events::rule::{Action, Hook, PacketState, RuleQuery};
use events::{Protocol, Tuple};

pub mod status {
    pub const CONFIRMED: u32 = 0x08;
    pub const SNAT: u32 = 0x10;
    pub const DNAT: u32 = 0x20;
    pub const DNAT_DONE: u32 = 0x100;
}

/// The parts of the packet that rules change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub mark: Bits,
    /// No undecided match could have led the packet elsewhere.
    pub certain: bool,
}

impl State {
    pub fn to(destination: SocketAddr, mark: Bits) -> Self {
        Self {
            address: Some(destination.ip()),
            port: Some(destination.port()),
            mark,
            certain: true,
        }
    }

    pub fn either(self, other: Self) -> Self {
        Self {
            address: self.address.filter(|_| self.address == other.address),
            port: self.port.filter(|_| self.port == other.port),
            mark: self.mark.either(other.mark),
            certain: false,
        }
    }
}

#[derive(Clone, Copy)]
struct Device {
    name: Bits,
    index: Bits,
}

/// The parts of the packet that stay the same within one base chain.
pub struct Packet<'a> {
    query: &'a RuleQuery,
    namespace: &'a Namespace,
    input: Device,
    output: Device,
    /// The chain runs after conntrack has seen the packet.
    tracked: bool,
}

impl<'a> Packet<'a> {
    pub fn at(query: &'a RuleQuery, namespace: &'a Namespace, family: Family, base: &Base) -> Self {
        let device = |side| {
            let name = device_name(query, namespace, family, base.hook, side);
            let link = namespace.links.iter().find(|link| Some(&*link.name) == name);
            let index = if name == Some("") { Some(0) } else { link.map(|link| link.index) };
            Device { name: Bits::of(name.map(name_number)), index: Bits::of(index) }
        };
        let tracked = match base.hook {
            _ if family == Family::Bridge => false,
            Hook::Ingress => false,
            Hook::Prerouting | Hook::Output => {
                base.is_nat() || base.priority > libc::NF_IP_PRI_CONNTRACK
            }
            _ => true,
        };
        Self { query, namespace, input: device(Side::Input), output: device(Side::Output), tracked }
    }

    pub fn value(&self, field: Field, at: &State) -> Bits {
        let query = self.query;
        let is_v6 = query.tuple.dst.is_ipv6();
        let original =
            |end| query.original.filter(|_| self.tracked).map(|tuple| end_of(tuple, end));
        match field {
            Field::Address { end, v6 } if v6 == is_v6 => {
                Bits::of(self.address(end, at).map(address_number))
            }
            Field::Port(_) if query.protocol == Protocol::Icmp => Bits::UNKNOWN,
            Field::Port(End::Source) => {
                Bits::of(Some(query.tuple.src.port()).filter(|port| *port != 0))
            }
            Field::Port(End::Destination) => Bits::of(at.port),
            Field::Protocol | Field::NextHeader { .. } => {
                Bits::of(query.protocol_number.or(Some(query.protocol.number(is_v6))))
            }
            Field::Family => Bits::of(Some(if is_v6 { Family::Ip6 } else { Family::Ip } as u8)),
            Field::EtherType => Bits::of(Some(if is_v6 { 0x86dd } else { 0x0800u16 })),
            Field::TcpFlags => Bits::of(query.tcp_flags),
            Field::IcmpType { .. } => Bits::of(query.icmp_type),
            Field::IcmpTypeAndCode { .. } => {
                Bits::of(query.icmp_type.map(|kind| u16::from(kind) << 8)).forgetting(0xff)
            }
            Field::DeviceName(Side::Input) => self.input.name,
            Field::DeviceName(Side::Output) => self.output.name,
            Field::DeviceIndex(Side::Input) => self.input.index,
            Field::DeviceIndex(Side::Output) => self.output.index,
            Field::Mark => at.mark,
            Field::Length => Bits::of(query.length),
            Field::State => Bits::of(self.state().map(|known| state_bit(known, state::UNTRACKED))),
            Field::XtState { .. } => self.xt_state(at),
            Field::Status => self.status(at),
            Field::OriginalAddress { end, v6 } if v6 == is_v6 => {
                Bits::of(original(end).map(|socket| address_number(socket.ip())))
            }
            Field::OriginalPort(end) if query.protocol != Protocol::Icmp => {
                Bits::of(original(end).map(|socket| socket.port()))
            }
            // For IPv6 the match calls a local address unicast as well.
            Field::AddressType(end) => Bits::of(self.route_type(end, at).map(|kind| 1u32 << kind))
                .forgetting(u128::from(is_v6) << libc::RTN_UNICAST),
            Field::Fib { result: 3, flags: 1 } => Bits::of(self.route_type(End::Source, at)),
            Field::Fib { result: 3, flags: 2 } => Bits::of(self.route_type(End::Destination, at)),
            _ => Bits::UNKNOWN,
        }
    }

    /// An unspecified source stands for any client.
    fn address(&self, end: End, at: &State) -> Option<IpAddr> {
        match end {
            End::Source => Some(self.query.tuple.src.ip()).filter(|ip| !ip.is_unspecified()),
            End::Destination => at.address,
        }
    }

    fn route_type(&self, end: End, at: &State) -> Option<u8> {
        route_type(self.namespace, self.address(end, at)?)
    }

    fn state(&self) -> Option<PacketState> {
        self.query.state.filter(|_| self.tracked)
    }

    fn status(&self, at: &State) -> Bits {
        let untranslated = State::to(self.query.tuple.dst, at.mark);
        let known = match self.query.action {
            _ if !self.tracked
                || (at.address, at.port) != (untranslated.address, untranslated.port) =>
            {
                0
            }
            Action::Drop | Action::Reject | Action::Queue | Action::Proxy => u128::MAX,
            // The entry may have been read after the rule acted on it.
            Action::Snat => status::DNAT.into(),
            Action::Dnat | Action::Notrack => 0,
        };
        Bits::of(self.query.status).forgetting(!known)
    }

    fn xt_state(&self, at: &State) -> Bits {
        let Some(known) = self.state() else { return Bits::UNKNOWN };
        let mut bits = Bits::of(Some(state_bit(known, xt_state::UNTRACKED)));
        if let PacketState::Tracked(_) = known {
            for (flag, bit) in [(status::SNAT, xt_state::SNAT), (status::DNAT, xt_state::DNAT)] {
                bits = match self.status(at).masked(flag.into()).within(0, 0) {
                    Truth::Yes => bits,
                    Truth::No => bits.flipped(bit),
                    Truth::Maybe => bits.forgetting(bit),
                };
            }
        }
        bits
    }
}

fn end_of(tuple: Tuple, end: End) -> SocketAddr {
    if end == End::Source { tuple.src } else { tuple.dst }
}

fn state_bit(known: PacketState, untracked: u128) -> u128 {
    match known {
        PacketState::Invalid => state::INVALID,
        PacketState::Untracked => untracked,
        PacketState::Tracked(ConntrackState::New) => state::NEW,
        PacketState::Tracked(ConntrackState::Established) => state::ESTABLISHED,
        PacketState::Tracked(ConntrackState::Related) => state::RELATED,
    }
}

/// An `RTN_*` number, judged from the namespace's addresses.
pub fn route_type(namespace: &Namespace, address: IpAddr) -> Option<u8> {
    let mut networks = namespace.links.iter().flat_map(|link| &link.addresses);
    let ends_in = |net: &IpNet| net.prefix_len() < 31 && net.broadcast() == address;
    Some(match address {
        _ if address.is_multicast() => libc::RTN_MULTICAST,
        _ if namespace.links.is_empty() => return None,
        _ if address.is_loopback() || namespace.owner_of(address).is_some() => libc::RTN_LOCAL,
        IpAddr::V4(v4) if v4.is_broadcast() || networks.any(ends_in) => libc::RTN_BROADCAST,
        _ => libc::RTN_UNICAST,
    })
}

/// The device that a hook of this family is told about: empty for none, `None` if unknown.
pub fn device_name<'a>(
    query: &'a RuleQuery,
    namespace: &'a Namespace,
    family: Family,
    hook: Hook,
    side: Side,
) -> Option<&'a str> {
    let site = query.site.as_ref();
    let (told, seen) = match side {
        Side::Input => (site.map(|site| &site.input), &query.input),
        Side::Output => (site.map(|site| &site.output), &query.output),
    };
    match (hook, side) {
        (Hook::Ingress | Hook::Prerouting | Hook::Input, Side::Output) => return Some(""),
        (Hook::Output, Side::Input) => return Some(""),
        _ => {}
    }
    if let Some(told) = told.filter(|name| !name.is_empty()) {
        return Some(told);
    }
    let seen = seen.as_deref().filter(|name| !name.is_empty())?;
    let Some(link) = namespace.links.iter().find(|link| link.name == seen) else {
        return Some(seen);
    };
    let master = link.master.and_then(|index| namespace.link(index));
    // IP hooks are told of the bridge or bond, and the bridge's own hooks of the port.
    match family {
        Family::Bridge if link.kind == LinkKind::Bridge => None,
        Family::Bridge | Family::Netdev => Some(seen),
        _ if hook == Hook::Ingress => Some(seen),
        _ => match master {
            Some(master) if matches!(master.kind, LinkKind::Bridge | LinkKind::Bond) => {
                Some(&master.name)
            }
            Some(_) => None,
            None => Some(seen),
        },
    }
}
