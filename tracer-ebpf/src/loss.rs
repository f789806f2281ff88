//! Counts the events that did not go into the ring, and notes whose they were.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray};

use crate::abi::{ANY_PORT, gap, loss_stamp};
use crate::headers::{Class, Headers};
use crate::kernel::{nanos, opaque, value};

/// The table of stamps after those that user space reads.
const TROUBLED: u32 = 2;
/// About sixteen seconds, which covers a client's first retries.
const TROUBLED_STAMPS: u16 = 60;

#[map]
static LOST_EVENTS: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);
/// When each port last had a gap of each kind. User space asks about a flow's client ports.
#[map]
static LOST_PORTS: Array<[u16; 1 << 16]> = Array::with_max_entries(3, 0);

/// The packet is left out with the rest of its flow.
#[inline(always)]
pub fn shed(headers: &Headers) {
    note(gap::SHED, headers);
}

/// The packet's flow is being recorded, and now has a hole.
#[inline(always)]
pub fn lose(headers: &Headers) {
    note(gap::LOST, headers);
}

#[inline(never)]
fn note(gap: u32, headers: &Headers) {
    let (src_port, dst_port) = match headers.class {
        Class::IcmpError | Class::Continuation => (ANY_PORT, ANY_PORT),
        _ => headers.ports(),
    };
    stamp(gap, src_port);
    stamp(gap, dst_port);
    count(gap);
}

#[inline(always)]
pub fn count(gap: u32) {
    if let Some(counts) = value(LOST_EVENTS.get_ptr_mut(0)) {
        counts[opaque(gap.into()) as usize & 1] += 1;
    }
}

#[inline(never)]
pub fn stamp(table: u32, port: u16) {
    if let Some(stamps) = value(LOST_PORTS.get_ptr_mut(table)) {
        stamps[index(port)] = loss_stamp(nanos());
    }
}

/// A drop has been recorded, so whether a retry gets through must be too.
#[inline(always)]
pub fn note_trouble(headers: &Headers) {
    stamp(TROUBLED, client_port(headers));
}

#[inline(always)]
pub fn is_troubled(headers: &Headers) -> bool {
    let stamp = LOST_PORTS.get(TROUBLED).map_or(0, |stamps| stamps[index(client_port(headers))]);
    stamp != 0 && loss_stamp(nanos()).wrapping_sub(stamp) & 0x7fff < TROUBLED_STAMPS
}

/// A server's port is shared by all its flows, and is usually the lower one.
#[inline(always)]
fn client_port(headers: &Headers) -> u16 {
    let (src_port, dst_port) = headers.ports();
    src_port.max(dst_port)
}

/// Older verifiers forget that a byte-swapped port has only sixteen bits.
#[inline(always)]
fn index(port: u16) -> usize {
    opaque(port.into()) as usize & 0xffff
}
