//! One form for the rules of nftables, iptables-nft and iptables-legacy.

use std::net::{IpAddr, SocketAddr};

use compact_str::CompactString;

use super::field::{Field, Test, big_endian, host_endian};
use events::rule::Action;

/// A rule.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub handle: Option<u64>,
    pub statements: Box<[Statement]>,
    pub comment: Option<Box<str>>,
    /// Its counter when it was read.
    pub packets: Option<u64>,
    /// iptables cannot have written it.
    pub native: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    Test(Test),
    /// The multiport match. With no `end`, either port may match.
    Ports {
        end: Option<super::field::End>,
        ranges: Box<[(u16, u16)]>,
        negated: bool,
    },
    Member {
        lookup: Lookup,
        negated: bool,
    },
    /// Packets per `seconds`.
    Limit {
        rate: u64,
        seconds: u64,
        burst: u32,
        over: bool,
    },
    /// A match that may go either way, in its own tool's words.
    Undecided(CompactString),
    /// Something that neither ends the rule nor changes what later rules test.
    Effect(CompactString),
    /// Where iptables shows the rule's comment.
    Comment,
    Counter,
    /// The mark becomes `mark & keep ^ flip`.
    SetMark {
        keep: u32,
        flip: u32,
    },
    /// These bits of the mark come from somewhere that cannot be read.
    LoadMark {
        bits: u32,
        text: CompactString,
    },
    Notrack(&'static str),
    Verdict(Verdict),
    VerdictMap(Lookup),
    Reject(CompactString),
    Nat(Box<Nat>),
    /// Ends the chain by handing the packet to a program in user space.
    Queue(CompactString),
    /// Ends the chain by handing the packet to a socket, or by dropping it if there is none.
    Proxy(CompactString),
    /// Ends the chain in some other way, such as by handing the packet to a device.
    Divert(CompactString),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Accept,
    Drop,
    Continue,
    Return,
    Jump(CompactString),
    Goto(CompactString),
}

impl Verdict {
    pub fn chain(&self) -> Option<&str> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    pub set: CompactString,
    /// Empty when the key is made in a way that was not understood.
    pub key: Box<[KeyPart]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeyPart {
    pub field: Field,
    pub mask: u128,
    pub host_order: bool,
}

impl Lookup {
    /// Splits an element's key, in which each part is padded to four bytes.
    pub fn split<'a>(&'a self, mut key: &'a [u8]) -> impl Iterator<Item = (&'a KeyPart, u128)> {
        self.key.iter().map_while(move |part| {
            let width = part.field.width();
            let bytes = key.get(..width)?;
            key = key.get(width.next_multiple_of(4)..).unwrap_or_default();
            Some((part, if part.host_order { host_endian(bytes) } else { big_endian(bytes) }))
        })
    }

    /// Whether the parts account for a whole key of this length.
    pub fn covers(&self, key_len: usize) -> bool {
        let padded = self.key.iter().map(|part| part.field.width().next_multiple_of(4));
        padded.sum::<usize>() == key_len.next_multiple_of(4)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NatKind {
    Dnat,
    Redirect,
    Snat,
    Masquerade,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Nat {
    pub kind: NatKind,
    pub to: NatRange,
    /// `NF_NAT_RANGE_*`.
    pub flags: u32,
    pub map: Option<NatMap>,
}

/// `None` stands for a part that is left alone, or not known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NatRange {
    pub addresses: Option<(IpAddr, IpAddr)>,
    pub ports: Option<(u16, u16)>,
}

/// A map whose values give the new address, the new port, or one after the other.
#[derive(Clone, Debug, PartialEq)]
pub struct NatMap {
    pub lookup: Lookup,
    /// 0, 4 or 16.
    pub address_len: usize,
    pub has_port: bool,
}

impl Nat {
    pub fn action(&self) -> Action {
        match self.kind {
            NatKind::Dnat | NatKind::Redirect => Action::Dnat,
            NatKind::Snat | NatKind::Masquerade => Action::Snat,
        }
    }
}

impl NatMap {
    /// `fixed` with the parts that an element's value supplies.
    pub fn range(&self, mut fixed: NatRange, value: &[u8]) -> NatRange {
        let (address, port) = value.split_at_checked(self.address_len).unwrap_or_default();
        if !address.is_empty() {
            let address = super::field::address(big_endian(address), address.len() == 16);
            fixed.addresses = Some((address, address));
        }
        if let Some(port) = port.first_chunk().filter(|_| self.has_port) {
            fixed.ports = Some((u16::from_be_bytes(*port), u16::from_be_bytes(*port)));
        }
        fixed
    }
}

impl NatRange {
    pub fn allows(&self, to: SocketAddr) -> bool {
        self.addresses.is_none_or(|(low, high)| (low..=high).contains(&to.ip()))
            && self.ports.is_none_or(|(low, high)| (low..=high).contains(&to.port()))
    }

    pub fn only_address(&self) -> Option<IpAddr> {
        self.addresses.and_then(|(low, high)| (low == high).then_some(low))
    }

    /// The new port of a packet that had this one.
    pub fn only_port(&self, old: Option<u16>) -> Option<u16> {
        self.ports.map_or(old, |(low, high)| (low == high).then_some(low))
    }
}

impl Entry {
    pub fn tests(&self) -> impl Iterator<Item = &Test> {
        self.statements.iter().filter_map(|statement| match statement {
            Statement::Test(test) => Some(test),
            _ => None,
        })
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        match self.statements.last()? {
            Statement::Verdict(verdict) => Some(verdict),
            _ => None,
        }
    }

    /// The transport protocol that it is limited to.
    pub fn protocol(&self) -> Option<u8> {
        self.tests()
            .filter(|test| matches!(test.field, Field::Protocol | Field::NextHeader { .. }))
            .find_map(Test::only_value)
            .map(|number| number as u8)
    }

    pub fn lookups(&self) -> impl Iterator<Item = &Lookup> {
        self.statements.iter().filter_map(|statement| match statement {
            Statement::Member { lookup, .. } | Statement::VerdictMap(lookup) => Some(lookup),
            Statement::Nat(nat) => nat.map.as_ref().map(|map| &map.lookup),
            _ => None,
        })
    }

    pub fn is_unconditional(&self) -> bool {
        use Statement::{Limit, Member, Ports, Test, Undecided};
        !self.statements.iter().any(|statement| {
            matches!(
                statement,
                Test(_) | Ports { .. } | Member { .. } | Limit { .. } | Undecided(_)
            )
        })
    }
}
