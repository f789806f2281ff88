//! Counts the events that the ring had no room for, and notes whose they were.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray};

use crate::abi::loss_stamp;
use crate::headers::{DNS_PORT, Headers};
use crate::kernel::{nanos, opaque, value};

#[map]
static LOST_EVENTS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
/// When each port last lost a packet. User space asks about a flow's client ports.
#[map]
static LOST_PORTS: Array<[u16; 1 << 16]> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn count() {
    if let Some(lost) = value(LOST_EVENTS.get_ptr_mut(0)) {
        *lost += 1;
    }
}

#[inline(never)]
pub fn count_packet(headers: &Headers) {
    if let Some(stamps) = value(LOST_PORTS.get_ptr_mut(0)) {
        let (src_port, dst_port) = headers.ports();
        let stamp = loss_stamp(nanos());
        stamps[index(src_port)] = stamp;
        stamps[index(dst_port)] = stamp;
    }
    count();
}

/// Whether this packet's flow has just lost an event, and so is not worth more room.
#[inline(never)]
pub fn touches(headers: &Headers) -> bool {
    let Some(stamps) = LOST_PORTS.get(0) else { return false };
    let now = loss_stamp(nanos());
    let is_fresh = |port: u16| port != DNS_PORT && now.wrapping_sub(stamps[index(port)]) < 2;
    let (src_port, dst_port) = headers.ports();
    // A server's port is marked by any of its flows, and is usually the lower one.
    is_fresh(src_port.max(dst_port))
}

/// Older verifiers forget that a byte-swapped port has only sixteen bits.
#[inline(always)]
fn index(port: u16) -> usize {
    opaque(port.into()) as usize & 0xffff
}
