//! The things that rules test, and three-valued comparison on them.
//!
//! Every value is a number of up to 128 bits: an address, a port, or a device name read as
//! sixteen big-endian bytes. Each bit of a packet's value is either known or not.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Input,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Address {
        end: End,
        v6: bool,
    },
    Port(End),
    /// The transport protocol, wherever its header is.
    Protocol,
    /// The IP header's own protocol or next-header byte.
    NextHeader {
        v6: bool,
    },
    /// `NFPROTO_IPV4` or `NFPROTO_IPV6`.
    Family,
    EtherType,
    TcpFlags,
    IcmpType {
        v6: bool,
    },
    /// Both bytes, as iptables tests them. The code is never known.
    IcmpTypeAndCode {
        v6: bool,
    },
    DeviceName(Side),
    DeviceIndex(Side),
    Mark,
    Length,
    /// One of the [`state`] bits.
    State,
    /// The conntrack match's [`xt_state`] bits. It also serves `-m state`, as an alias.
    XtState {
        alias: bool,
    },
    Status,
    OriginalAddress {
        end: End,
        v6: bool,
    },
    OriginalPort(End),
    /// The addrtype match's bit for an `RTN_*` route type.
    AddressType(End),
    /// An `NFT_FIB_RESULT_*` of a route lookup with `NFTA_FIB_F_*` flags.
    Fib {
        result: u8,
        flags: u8,
    },
    /// A number below `modulus` that picks one of several backends.
    Choice {
        by: Chooser,
        modulus: u32,
    },
    /// The rest can be shown, and are never known.
    Meta(u8),
    Conntrack(u8),
    Payload {
        base: u8,
        offset: u16,
        len: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chooser {
    Random,
    Counter,
    Hash,
}

pub mod state {
    pub const INVALID: u128 = 1;
    pub const ESTABLISHED: u128 = 2;
    pub const RELATED: u128 = 4;
    pub const NEW: u128 = 8;
    pub const UNTRACKED: u128 = 64;
}

/// The first four bits are those of [`state`].
pub mod xt_state {
    pub const SNAT: u128 = 64;
    pub const DNAT: u128 = 128;
    pub const UNTRACKED: u128 = 256;
}

impl Field {
    /// Its size in bytes, as nf_tables loads it.
    pub fn width(self) -> usize {
        match self {
            Self::Address { v6: true, .. } | Self::OriginalAddress { v6: true, .. } => 16,
            Self::DeviceName(_) => 16,
            Self::Port(_) | Self::OriginalPort(_) | Self::EtherType => 2,
            Self::IcmpTypeAndCode { .. } => 2,
            Self::Protocol | Self::NextHeader { .. } | Self::Family => 1,
            Self::TcpFlags | Self::IcmpType { .. } => 1,
            Self::Payload { len, .. } => usize::from(len).min(16),
            _ => 4,
        }
    }

    pub fn full_mask(self) -> u128 {
        ones(self.width())
    }
}

/// A number with its lowest `bytes` bytes set.
pub fn ones(bytes: usize) -> u128 {
    u128::MAX.checked_shr(128 - 8 * bytes.min(16) as u32).unwrap_or(0)
}

pub fn big_endian(bytes: &[u8]) -> u128 {
    bytes.iter().take(16).fold(0, |number, &byte| number << 8 | u128::from(byte))
}

pub fn host_endian(bytes: &[u8]) -> u128 {
    if cfg!(target_endian = "big") {
        return big_endian(bytes);
    }
    bytes.iter().take(16).rev().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

pub fn name_number(name: &str) -> u128 {
    let mut bytes = [0; 16];
    bytes.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
    u128::from_be_bytes(bytes)
}

pub fn address_number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub fn address(number: u128, v6: bool) -> IpAddr {
    if v6 { Ipv6Addr::from_bits(number).into() } else { Ipv4Addr::from_bits(number as u32).into() }
}

/// Ordered so that `min` is "and" and `max` is "or".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truth {
    No,
    Maybe,
    Yes,
}

impl Truth {
    pub fn negated_if(self, negated: bool) -> Self {
        match self {
            Self::No if negated => Self::Yes,
            Self::Yes if negated => Self::No,
            same => same,
        }
    }
}

/// A partly known number. The unknown bits of `value` are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bits {
    value: u128,
    known: u128,
}

impl Bits {
    pub const UNKNOWN: Self = Self { value: 0, known: 0 };

    pub fn new(value: u128, known: u128) -> Self {
        Self { value: value & known, known }
    }

    pub fn of(value: Option<impl Into<u128>>) -> Self {
        value.map_or(Self::UNKNOWN, |value| Self::new(value.into(), u128::MAX))
    }

    pub fn masked(self, mask: u128) -> Self {
        Self::new(self.value & mask, self.known | !mask)
    }

    pub fn flipped(self, bits: u128) -> Self {
        Self::new(self.value ^ bits, self.known)
    }

    pub fn forgetting(self, bits: u128) -> Self {
        Self::new(self.value, self.known & !bits)
    }

    /// What is still known of a number that is one of the two.
    pub fn either(self, other: Self) -> Self {
        self.forgetting(!other.known | (self.value ^ other.value))
    }

    pub fn within(self, low: u128, high: u128) -> Truth {
        let (least, most) = (self.value, self.value | !self.known);
        if most < low || least > high || (low == high && low & self.known != self.value) {
            Truth::No
        } else if least >= low && most <= high {
            Truth::Yes
        } else {
            Truth::Maybe
        }
    }
}

/// Holds when `field & mask` is within `low..=high`, or outside it if negated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Test {
    pub field: Field,
    pub negated: bool,
    pub mask: u128,
    pub low: u128,
    pub high: u128,
}

impl Test {
    pub fn range(field: Field, low: u128, high: u128, negated: bool) -> Self {
        Self { field, negated, mask: field.full_mask(), low, high }
    }

    pub fn masked(field: Field, mask: u128, value: u128, negated: bool) -> Self {
        Self { field, negated, mask, low: value, high: value }
    }

    pub fn any_bit(field: Field, bits: u128, negated: bool) -> Self {
        Self::masked(field, bits, 0, !negated)
    }

    pub fn on(&self, value: Bits) -> Truth {
        value.masked(self.mask).within(self.low, self.high).negated_if(self.negated)
    }

    /// The one value that passes, if there is only one.
    pub fn only_value(&self) -> Option<u128> {
        let exact = !self.negated && self.low == self.high && self.mask == self.field.full_mask();
        exact.then_some(self.low)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_test_is_decided_once_the_bits_that_it_reads_are_known() {
        let test = Test::masked(Field::Mark, 0x4000, 0x4000, false);
        assert_eq!(test.on(Bits::UNKNOWN), Truth::Maybe);
        assert_eq!(test.on(Bits::new(0x4000, 0x4000)), Truth::Yes);
        assert_eq!(test.on(Bits::new(0, 0x4000)), Truth::No);
        assert_eq!(test.on(Bits::new(0, !0x4000)), Truth::Maybe);
    }

    proptest! {
        #[test]
        fn forgetting_never_turns_an_answer_round(
            [value, other, forgotten, mask, low, high] in any::<[u8; 6]>().prop_map(|all| all.map(u128::from)),
            negated: bool,
            equality: bool,
        ) {
            let high = if equality { low } else { high };
            let test = Test { field: Field::Mark, negated, mask, low, high };
            let holds = (low..=high).contains(&(value & mask)) != negated;
            let exact = Bits::of(Some(value));
            prop_assert_eq!(test.on(exact), Truth::No.negated_if(holds));
            for vague in [exact.forgetting(forgotten), exact.either(Bits::of(Some(other)))] {
                prop_assert_ne!(test.on(vague), Truth::Yes.negated_if(holds));
            }
        }
    }
}
