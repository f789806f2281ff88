//! Checks TCP and UDP checksums against the captured bytes.

use std::net::IpAddr;
use std::ops::Range;

use etherparse::checksum::Sum16BitWords;

use super::Packet;
use super::parse::Ip;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// The packet has none, or was not captured whole.
    Unknown,
    Good,
    /// The field holds only the pseudo-header's sum, as left for a card to finish.
    Unfinished(u16),
    Bad(u16),
}

/// The tunnel's checksum, and the inner packet's.
pub fn verify_checksums(packet: &Packet, bytes: &[u8]) -> (Checksum, Checksum) {
    let check = |bytes: Option<&[u8]>| bytes.and_then(verify).unwrap_or(Checksum::Unknown);
    match &packet.tunnel {
        Some(tunnel) => (check(Some(bytes)), check(bytes.get(tunnel.inner_offset..))),
        None => (Checksum::Unknown, check(Some(bytes))),
    }
}

fn verify(bytes: &[u8]) -> Option<Checksum> {
    Field::of(bytes).map(|field| field.state(bytes))
}

/// Where a TCP or UDP packet has its checksum.
pub(crate) struct Field {
    offset: usize,
    /// Absent for a fragment.
    covers: Option<Range<usize>>,
    pseudo_header: Sum16BitWords,
}

impl Field {
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let ip = Ip::parse(bytes, 0).filter(|ip| !ip.is_continuation())?;
        let offset = ip.header_length
            + match ip.next {
                6 => 16,
                17 => 6,
                _ => return None,
            };
        let is_unused = *bytes.get(offset..)?.first_chunk()? == [0, 0] && ip.next == 17;
        let length =
            u16::try_from(ip.length).ok().and_then(|it| it.checked_sub(ip.header_length as u16));
        let add_address = |sum: Sum16BitWords, address| match address {
            IpAddr::V4(address) => sum.add_slice(&address.octets()),
            IpAddr::V6(address) => sum.add_slice(&address.octets()),
        };
        (!is_unused).then(|| Self {
            offset,
            covers: length
                .filter(|_| ip.fragment.is_none())
                .map(|_| ip.header_length..ip.length as usize),
            pseudo_header: add_address(add_address(Sum16BitWords::new(), ip.src), ip.dst)
                .add_2bytes([0, ip.next])
                .add_2bytes(length.unwrap_or(0).to_be_bytes()),
        })
    }

    fn sum(&self, bytes: &[u8]) -> Option<u16> {
        let whole = bytes.get(self.covers.clone()?)?;
        Some(u16::from_be(self.pseudo_header.clone().add_slice(whole).ones_complement()))
    }

    fn unfinished(&self) -> u16 {
        !u16::from_be(self.pseudo_header.ones_complement())
    }

    pub fn state(&self, bytes: &[u8]) -> Checksum {
        let value = u16::from_be_bytes([bytes[self.offset], bytes[self.offset + 1]]);
        match self.sum(bytes) {
            Some(0) => Checksum::Good,
            _ if self.covers.is_some() && value == self.unfinished() => Checksum::Unfinished(value),
            Some(_) => Checksum::Bad(value),
            None => Checksum::Unknown,
        }
    }

    /// Gives a packet that was rewritten a checksum in the state that its old one had.
    pub fn restore(&self, bytes: &mut [u8], state: Checksum) {
        bytes[self.offset..][..2].fill(0);
        let good = self.sum(bytes).filter(|&sum| sum != 0).unwrap_or(u16::MAX);
        let value = match state {
            Checksum::Good | Checksum::Unknown => good,
            Checksum::Unfinished(_) => self.unfinished(),
            Checksum::Bad(_) => good % 0xfffe + 1,
        };
        bytes[self.offset..][..2].copy_from_slice(&value.to_be_bytes());
    }
}
