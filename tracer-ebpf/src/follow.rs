//! Once a packet is recorded at one hop, it is recorded at all the later ones.
//!
//! The tables are arrays in which a newcomer simply takes the slot: a lookup costs a few
//! instructions, and they can never be full.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;

use crate::kernel::{jiffies, setting, slot, value};

const PACKET_BITS: u32 = 16;
const BUFFER_BITS: u32 = 12;
/// Bounds what a stream of identical packets can have recorded in the wake of one.
const MOST_HOPS: u8 = 64;

/// Why a packet is recorded.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Interest {
    None = 0,
    /// For itself only, as an answer is.
    Packet = 1,
    /// What answers it must be recorded too.
    Exchange = 2,
    /// It starts a flow.
    Opening = 3,
}

#[repr(C)]
pub struct Followed {
    fingerprint: u64,
    since: u32,
    hops_left: u8,
    interest: Interest,
}

#[map]
static PACKETS: Array<Followed> = Array::with_max_entries(1 << PACKET_BITS, 0);
#[map]
static BUFFERS: Array<u64> = Array::with_max_entries(1 << BUFFER_BITS, 0);

#[inline(always)]
pub fn start(fingerprint: u64, interest: Interest) {
    if let Some(followed) = value(PACKETS.get_ptr_mut(slot(fingerprint, PACKET_BITS))) {
        *followed = Followed { fingerprint, since: jiffies(), hops_left: MOST_HOPS, interest };
    }
}

/// The interest that an earlier hop took in this packet.
#[inline(always)]
pub fn earlier(fingerprint: u64) -> Interest {
    let Some(followed) = value(PACKETS.get_ptr_mut(slot(fingerprint, PACKET_BITS))) else {
        return Interest::None;
    };
    // A packet can wait three seconds for a neighbour's address.
    if followed.fingerprint != fingerprint
        || followed.hops_left == 0
        || jiffies().wrapping_sub(followed.since) > 4 * setting!(jiffies_per_second)
    {
        return Interest::None;
    }
    followed.hops_left -= 1;
    followed.interest
}

/// Lets a kprobe tell, without reading the packet, whether its last hop was recorded.
#[inline(always)]
pub fn note_buffer(skb: u64, recorded: bool) {
    if let Some(noted) = value(BUFFERS.get_ptr_mut(slot(skb, BUFFER_BITS))) {
        if recorded {
            *noted = skb;
        } else if *noted == skb {
            *noted = 0;
        }
    }
}

#[inline(always)]
pub fn is_noted(skb: u64) -> bool {
    BUFFERS.get(slot(skb, BUFFER_BITS)) == Some(&skb)
}
