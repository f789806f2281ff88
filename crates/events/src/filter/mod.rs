//! `--filter`: the part of pcap's language that speaks of addresses, ports and protocols.

mod parse;

use std::fmt;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Protocol, Tuple};

/// A recording holds its text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Filter {
    Is(Family),
    Has(Option<Family>, End, Value),
    Not(Box<Self>),
    And(Box<[Self; 2]>),
    Or(Box<[Self; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Ip,
    Ip6,
    Tcp,
    Udp,
    Sctp,
    Icmp,
    Icmp6,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Source,
    Destination,
    Either,
    Both,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Net(IpNet),
    Ports(RangeInclusive<u16>),
}

/// The addresses that the packets of one direction of a flow had somewhere on their way.
#[derive(Clone, Copy, PartialEq)]
pub struct Form {
    /// Absent for IPIP and ESP.
    pub protocol: Option<Protocol>,
    pub tuple: Tuple,
    /// It is that of a tunnel around them.
    pub is_outer: bool,
}

impl Family {
    const NAMES: [(&str, Self); 7] = [
        ("ip", Self::Ip),
        ("ip6", Self::Ip6),
        ("tcp", Self::Tcp),
        ("udp", Self::Udp),
        ("sctp", Self::Sctp),
        ("icmp", Self::Icmp),
        ("icmp6", Self::Icmp6),
    ];

    fn protocol(self) -> Option<Protocol> {
        match self {
            Self::Ip | Self::Ip6 => None,
            Self::Tcp => Some(Protocol::Tcp),
            Self::Udp => Some(Protocol::Udp),
            Self::Sctp => Some(Protocol::Sctp),
            Self::Icmp | Self::Icmp6 => Some(Protocol::Icmp),
        }
    }

    fn includes(self, form: &Form) -> bool {
        let has_version = match self {
            Self::Ip | Self::Icmp => form.tuple.src.is_ipv4(),
            Self::Ip6 | Self::Icmp6 => form.tuple.src.is_ipv6(),
            Self::Tcp | Self::Udp | Self::Sctp => true,
        };
        has_version && self.protocol().is_none_or(|own| form.protocol == Some(own))
    }
}

impl Value {
    fn is_at(&self, end: End, form: &Form) -> bool {
        let has_ports = form.protocol.is_some_and(|it| it != Protocol::Icmp);
        let holds = |at: SocketAddr| match self {
            Self::Net(net) => net.contains(&at.ip()),
            Self::Ports(ports) => has_ports && ports.contains(&at.port()),
        };
        let Tuple { src, dst } = form.tuple;
        match end {
            End::Source => holds(src),
            End::Destination => holds(dst),
            End::Either => holds(src) || holds(dst),
            End::Both => holds(src) && holds(dst),
        }
    }
}

impl Filter {
    /// A test holds if any form passes it, so `not port 8125` also leaves out what NAT gave another port.
    pub fn matches(&self, forms: &[Form]) -> bool {
        match self {
            Self::Is(family) => forms.iter().any(|form| !form.is_outer && family.includes(form)),
            Self::Has(family, end, value) => forms
                .iter()
                .any(|form| family.is_none_or(|it| it.includes(form)) && value.is_at(*end, form)),
            Self::Not(inner) => !inner.matches(forms),
            Self::And(both) => both.iter().all(|it| it.matches(forms)),
            Self::Or(both) => both.iter().any(|it| it.matches(forms)),
        }
    }

    /// This and the next two give values of which every matching flow has one, or none if there are no such.
    pub fn hosts(&self) -> Vec<IpNet> {
        self.needed(&|test| match test {
            Self::Has(.., Value::Net(net)) => Some(*net),
            _ => None,
        })
    }

    pub fn ports(&self) -> Vec<u16> {
        self.needed(&|test| match test {
            Self::Has(.., Value::Ports(ports)) if ports.len() == 1 => Some(*ports.start()),
            _ => None,
        })
    }

    pub fn protocols(&self) -> Vec<Protocol> {
        self.needed(&|test| match test {
            Self::Is(family) => family.protocol(),
            _ => None,
        })
    }

    fn needed<T>(&self, of_test: &impl Fn(&Self) -> Option<T>) -> Vec<T> {
        match self {
            Self::And(both) => both
                .iter()
                .map(|it| it.needed(of_test))
                .find(|it| !it.is_empty())
                .unwrap_or_default(),
            Self::Or(both) => match both.each_ref().map(|it| it.needed(of_test)) {
                each if each.iter().any(Vec::is_empty) => Vec::new(),
                each => each.into_iter().flatten().collect(),
            },
            test => of_test(test).into_iter().collect(),
        }
    }

    pub(crate) fn change_nets(&mut self, change: &mut impl FnMut(&mut IpNet)) {
        match self {
            Self::Has(.., Value::Net(net)) => change(net),
            Self::Not(inner) => inner.change_nets(change),
            Self::And(both) | Self::Or(both) => {
                both.iter_mut().for_each(|it| it.change_nets(change))
            }
            Self::Is(_) | Self::Has(..) => {}
        }
    }

    fn write_operand(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::And(_) | Self::Or(_) => write!(out, "({self})"),
            _ => write!(out, "{self}"),
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(Self::NAMES.iter().find(|(_, it)| it == self).map_or("", |(name, _)| name))
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Is(family) => write!(out, "{family}"),
            Self::Has(family, end, value) => {
                family.iter().try_for_each(|family| write!(out, "{family} "))?;
                out.write_str(match end {
                    End::Source => "src ",
                    End::Destination => "dst ",
                    End::Either => "",
                    End::Both => "src and dst ",
                })?;
                match value {
                    Value::Net(net) => write!(out, "net {net}"),
                    Value::Ports(it) => write!(out, "portrange {}-{}", it.start(), it.end()),
                }
            }
            Self::Not(inner) => out.write_str("not ").and_then(|()| inner.write_operand(out)),
            Self::And(both) | Self::Or(both) => {
                let word = if matches!(self, Self::And(_)) { "and" } else { "or" };
                write!(out, "{} {word} ", both[0])?;
                both[1].write_operand(out)
            }
        }
    }
}

impl From<Filter> for String {
    fn from(filter: Filter) -> Self {
        filter.to_string()
    }
}

impl TryFrom<String> for Filter {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
