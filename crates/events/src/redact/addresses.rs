//! Addresses that share a prefix still do afterwards, so subnets, routes and rules fit as they did.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::{MOST_REMEMBERED, Redact, Redactor};
use crate::observation::Mac;

/// The first 16 bits and the length of each range that an address must neither leave nor enter.
const IPV4_RANGES: &[(u16, u32)] = &[
    (0x0000, 8),
    (0x0a00, 8),
    (0x6440, 10),
    (0x7f00, 8),
    (0xa9fe, 16),
    (0xac10, 12),
    (0xc000, 24),
    (0xc0a8, 16),
    (0xe000, 3),
];
const IPV6_RANGES: &[(u16, u32)] =
    &[(0x0000, 8), (0x0100, 8), (0x2000, 3), (0xfc00, 8), (0xfd00, 8), (0xfe80, 64), (0xff00, 8)];
/// They tell a gateway, a network and a broadcast from a host.
const KEPT_LAST_BITS: u32 = 8;
/// Calico gives it to every veth.
const SHARED_MAC: [u8; 6] = [0xee; 6];

impl Redactor {
    pub(super) fn address(&mut self, address: IpAddr) -> IpAddr {
        if let Some(known) = self.addresses.get(&address) {
            return *known;
        }
        if self.addresses.len() >= MOST_REMEMBERED {
            self.addresses.clear();
        }
        let other = match address {
            IpAddr::V4(address) => self.ipv4(address).into(),
            IpAddr::V6(address) => self.ipv6(address).into(),
        };
        *self.addresses.entry(address).or_insert(other)
    }

    fn ipv4(&self, address: Ipv4Addr) -> Ipv4Addr {
        if matches!(address.octets(), [0 | 127 | 224.., ..] | [169, 254, ..]) {
            return address;
        }
        let permuted = self.permute(u128::from(address.to_bits()) << 96, 32, IPV4_RANGES);
        Ipv4Addr::from_bits((permuted >> 96) as u32)
    }

    fn ipv6(&self, address: Ipv6Addr) -> Ipv6Addr {
        let bits = address.to_bits();
        Ipv6Addr::from_bits(match address.octets()[0] {
            // Such as ::ffff:0:0/96 and NAT64's, which end in an IPv4 address.
            0 => {
                bits >> 32 << 32 | u128::from(self.ipv4(Ipv4Addr::from_bits(bits as u32)).to_bits())
            }
            // The engine looks up 100::1 and 192.0.0.8 to find a default route.
            0x01 | 0xff => bits,
            _ => self.permute(bits, 128, IPV6_RANGES),
        })
    }

    /// Flips each bit or not, by those before it. The first that is free always flips, so that no
    /// address stays as it was.
    fn permute(&self, bits: u128, width: u32, ranges: &[(u16, u32)]) -> u128 {
        let settled_after = |&(start, length): &(u16, u32)| {
            ((bits ^ u128::from(start) << 112).leading_zeros() + 1).min(length)
        };
        let first = ranges.iter().map(settled_after).max().unwrap_or(1);
        let flips = (first..width - KEPT_LAST_BITS)
            .filter(|&bit| bit == first || self.random((width, bit, bits >> (128 - bit))) & 1 == 1);
        flips.fold(bits, |bits, bit| bits ^ 1 << (127 - bit))
    }
}

impl Redact for IpAddr {
    fn redact(&mut self, with: &mut Redactor) {
        *self = with.address(*self);
    }
}

impl Redact for SocketAddr {
    fn redact(&mut self, with: &mut Redactor) {
        self.set_ip(with.address(self.ip()));
    }
}

impl Redact for IpNet {
    fn redact(&mut self, with: &mut Redactor) {
        let other = Self::new_assert(with.address(self.addr()), self.prefix_len());
        *self = if *self == self.trunc() { other.trunc() } else { other };
    }
}

impl Redact for Mac {
    fn redact(&mut self, with: &mut Redactor) {
        let is_group = self.0[0] & 1 == 1;
        if !is_group && self.0 != [0; 6] && self.0 != SHARED_MAC {
            let [first, b, c, d, e, f, ..] = with.random(self.0).to_be_bytes();
            self.0 = [first & !1 | 2, b, c, d, e, f];
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(0),
            ..ProptestConfig::default()
        })]

        #[test]
        fn prefixes_and_kinds_are_kept(key: [u8; 16], first in prop::sample::select(vec![8u32, 10, 100, 172, 192]), rest: u32, shared in 0..32u32) {
            let (redactor, a) = (Redactor::new(&key), first << 24 | rest >> 8);
            let pair = [a, a ^ 1 << (31 - shared)].map(Ipv4Addr::from_bits);
            let [c, d] = pair.map(|it| redactor.ipv4(it));
            prop_assert_eq!((c.to_bits() ^ d.to_bits()).leading_zeros(), shared);
            prop_assert_eq!(c.is_private(), pair[0].is_private());
            prop_assert_ne!(c, pair[0]);
        }
    }
}
