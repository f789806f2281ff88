//! Datagrams that wait in a socket. They no longer show their namespace, and Linux checks the sum of
//! a long one only as it is read.

use events::kernel::DropReason;

use super::abi::{RawEvent, flag, kind};

const READERS: [&str; 5] = [
    "udp_recvmsg",
    "udpv6_recvmsg",
    "first_packet_length",
    "__first_packet_length",
    "udp_read_skb",
];
/// CHECKSUM_NONE and CHECKSUM_COMPLETE.
const UNVERIFIED: [u8; 2] = [0, 2];
const SLOTS: usize = 1024;

/// The buffer and namespace of each recent delivery. A newcomer takes the slot.
pub struct Queued(Box<[(u32, u32); SLOTS]>);

impl Default for Queued {
    fn default() -> Self {
        Self(Box::new([(0, 0); SLOTS]))
    }
}

impl Queued {
    /// `None` for a packet that does not show it, and was not seen to be delivered.
    pub fn namespace_of(&mut self, raw: &RawEvent) -> Option<u32> {
        let slot = &mut self.0[raw.buffer as usize % SLOTS];
        if raw.kind == kind::DELIVER {
            *slot = (raw.buffer, raw.netns);
        }
        match raw.flags & flag::PLACED_BY_TASK {
            0 => Some(raw.netns),
            _ => (slot.0 == raw.buffer).then_some(slot.1),
        }
    }
}

/// `None` unless it was refused on being read.
pub fn reason(function: &str, raw: &RawEvent) -> Option<DropReason> {
    let is_refused = READERS.contains(&function) && UNVERIFIED.contains(&raw.summed);
    is_refused.then_some(DropReason::UdpChecksum)
}
