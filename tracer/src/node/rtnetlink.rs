//! What the readers of routing netlink share.
//!
//! They pick out the few attributes that they need. A typed parser would refuse a whole device
//! over a name that is not UTF-8, or over an attribute that a newer kernel has changed.

use std::io;
use std::net::IpAddr;

use netlink_sys::protocols::NETLINK_ROUTE;

use events::observation::Mac;
use netlink::{Attributes, Netlink};

/// A socket in the calling thread's namespace.
pub fn open() -> io::Result<Netlink> {
    Netlink::open(NETLINK_ROUTE)
}

pub fn family(ipv6: bool) -> u8 {
    (if ipv6 { libc::AF_INET6 } else { libc::AF_INET }) as u8
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub fn address(attributes: Attributes, kind: u16) -> Option<IpAddr> {
    parse_address(attributes.get(kind)?)
}

pub fn parse_address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

pub fn mac(attributes: Attributes, kind: u16) -> Option<Mac> {
    attributes.get(kind)?.try_into().ok().map(Mac)
}

/// A field of a fixed header; 0 beyond its end.
pub fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(field(bytes, offset))
}

pub fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    u16::from_ne_bytes(field(bytes, offset))
}

pub fn u8_at(bytes: &[u8], offset: usize) -> u8 {
    u8::from_ne_bytes(field(bytes, offset))
}

pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}
