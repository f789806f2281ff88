//! The matches and targets of iptables, which both of its back ends store as C structures.
//!
//! The offsets follow `linux/netfilter/xt_*.h`, and are the same on every 64-bit machine.

mod matches;
mod targets;

use super::field::big_endian;

pub struct Extension<'a> {
    pub name: &'a str,
    pub revision: u8,
    pub info: &'a [u8],
    pub v6: bool,
}

/// The bytes of a C structure.
#[derive(Clone, Copy)]
pub struct Struct<'a>(pub &'a [u8]);

impl<'a> Struct<'a> {
    pub fn bytes(self, offset: usize, len: usize) -> Option<&'a [u8]> {
        self.0.get(offset..)?.get(..len)
    }

    fn array<const N: usize>(self, offset: usize) -> Option<[u8; N]> {
        self.0.get(offset..)?.first_chunk().copied()
    }

    pub fn u8(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    pub fn u16(self, offset: usize) -> Option<u16> {
        self.array(offset).map(u16::from_ne_bytes)
    }

    pub fn be16(self, offset: usize) -> Option<u16> {
        self.array(offset).map(u16::from_be_bytes)
    }

    pub fn u32(self, offset: usize) -> Option<u32> {
        self.array(offset).map(u32::from_ne_bytes)
    }

    pub fn u64(self, offset: usize) -> Option<u64> {
        self.array(offset).map(u64::from_ne_bytes)
    }

    pub fn address(self, offset: usize, v6: bool) -> Option<u128> {
        self.bytes(offset, if v6 { 16 } else { 4 }).map(big_endian)
    }
}
