//! A superset of the flows that `--host` and `--port` select.
//!
//! A reply with the wrong source may match no selector, so a selected packet puts its client's
//! address and port under watch, and whatever goes to or from there is selected too.

use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;

use crate::abi::MAX_SELECTORS;
use crate::buffer::conntrack_entry;
use crate::headers::{ACK, Class, DNS_PORT, Headers, SYN};
use crate::kernel::{SETTINGS, constant, module_offset, read, setting};

#[map]
static WATCHED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(65536, 0);

#[derive(Clone, Copy, PartialEq)]
pub enum Match {
    Yes,
    No,
    /// Not as it is, but NAT may still give it an address that matches.
    NotYet,
}

#[inline(always)]
pub fn has_selector() -> bool {
    setting!(host_count) | setting!(port_count) != 0
}

/// `skb` is 0 when kernel memory cannot be read.
#[inline(never)]
pub fn check(headers: &Headers, skb: u64) -> Match {
    let (src_port, dst_port) = headers.ports();
    if matches(&headers.src, src_port, headers.ipv6) | matches(&headers.dst, dst_port, headers.ipv6)
        || WATCHED.get_ptr(headers.destination()).is_some()
        || WATCHED.get_ptr(headers.source()).is_some()
    {
        return Match::Yes;
    }
    let entry = if setting!(can_read) == 0 { 0 } else { conntrack_entry(skb) };
    if entry == 0 {
        return Match::NotYet;
    }
    let original = entry + u64::from(module_offset!(conn_original));
    let side = |address, port| {
        matches(&read(original, address), u16::from_be(read(original, port)), headers.ipv6)
    };
    if side(module_offset!(tuple_dst), module_offset!(tuple_dst_port))
        | side(module_offset!(tuple_src), module_offset!(tuple_src_port))
    {
        Match::Yes
    } else {
        Match::No
    }
}

/// Without branches, which the verifier would follow in every combination.
#[inline(always)]
fn matches(address: &[u32; 4], port: u16, ipv6: bool) -> bool {
    let is_zero = |difference: u32| (u64::from(difference).wrapping_sub(1) >> 63) as u32;
    let mut found = 0;
    for (index, range) in SETTINGS.hosts.iter().enumerate() {
        if index as u32 >= setting!(host_count) {
            break;
        }
        let word =
            |at: usize| address[at] & constant(&range.mask[at]) ^ constant(&range.address[at]);
        let family = constant(&range.ipv6) ^ u32::from(ipv6);
        found |= is_zero(word(0) | word(1) | word(2) | word(3) | family);
    }
    for index in 0..MAX_SELECTORS {
        if index as u32 >= setting!(port_count) {
            break;
        }
        found |= is_zero((constant(&SETTINGS.ports[index]) ^ port).into());
    }
    found != 0
}

/// Watches the client's end, or both where the packet does not show which that is.
#[inline(never)]
pub fn watch(headers: &Headers) {
    let (src_port, dst_port) = headers.ports();
    let handshake = if headers.class == Class::Tcp { headers.tcp_flags() & (SYN | ACK) } else { 0 };
    if src_port != DNS_PORT && handshake != SYN | ACK {
        add(headers.source());
    }
    if dst_port != DNS_PORT && handshake != SYN {
        add(headers.destination());
    }
}

#[inline(never)]
fn add(endpoint: u64) {
    if WATCHED.get_ptr(endpoint).is_none() {
        // The map makes room by itself, so this fails only for a moment under contention, and
        // the packet's next hop tries again.
        let _ = WATCHED.insert(endpoint, 0, 0);
    }
}
