//! Checks TCP and UDP checksums against the captured bytes.

use std::net::IpAddr;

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
    let ip = Ip::parse(bytes, 0).filter(|ip| ip.fragment.is_none())?;
    let field_offset = match ip.next {
        6 => 16,
        17 => 6,
        _ => return None,
    };
    let transport = bytes.get(ip.header_length..)?;
    let field = u16::from_be_bytes(*transport.get(field_offset..)?.first_chunk()?);
    if field == 0 && ip.next == 17 {
        return None;
    }
    let length = u16::try_from(ip.length).ok()?.checked_sub(ip.header_length as u16)?;
    let add_address = |sum: Sum16BitWords, address| match address {
        IpAddr::V4(address) => sum.add_slice(&address.octets()),
        IpAddr::V6(address) => sum.add_slice(&address.octets()),
    };
    let pseudo_header = add_address(add_address(Sum16BitWords::new(), ip.src), ip.dst)
        .add_2bytes([0, ip.next])
        .add_2bytes(length.to_be_bytes());
    let whole = transport.get(..usize::from(length));
    if whole.is_some_and(|whole| pseudo_header.clone().add_slice(whole).ones_complement() == 0) {
        Some(Checksum::Good)
    } else if !u16::from_be(pseudo_header.ones_complement()) == field {
        Some(Checksum::Unfinished(field))
    } else {
        whole.map(|_| Checksum::Bad(field))
    }
}
