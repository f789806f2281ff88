//! Packets that wait for ARP or neighbour discovery. One in its sender's own namespace has passed
//! no hop yet, and is dropped only after three seconds.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::abi::kind;
use crate::event::{Owner, as_hop};
use crate::kernel::{offset, read};

/// `__neigh_event_send` has just put the packet at the end of the entry's queue.
#[raw_tracepoint(tracepoint = "neigh_event_send_done")]
fn svctrace_held(context: RawTracePointContext) -> i32 {
    on_held(context.arg(0), context.arg::<u64>(1) as u32);
    0
}

#[inline(always)]
fn on_held(neighbour: u64, is_queued: u32) -> Option<()> {
    let skb: u64 = read(neighbour, offset!(neighbour_queue));
    // An empty queue points at its own start. Over a veth the answer has often come already.
    if is_queued == 0 || skb + 8 == neighbour + u64::from(offset!(neighbour_queue)) {
        return None;
    }
    as_hop(Owner::Held, kind::HELD, skb, neighbour)
}
