//! The numbers of pcapng, and what a recording adds to it.
//!
//! The additions use codes that pcapng sets aside for local use. Wireshark skips those, whereas
//! it lists each custom block as a frame. They mean something only in a section whose header has
//! the [`Identity`] option.

use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use crate::{Device, NodeId};

/// Raised only when an older release would misread a file. New fields do not raise it.
pub const FORMAT_VERSION: u32 = 1;
/// No block or packet record may be longer, in bytes.
pub const LARGEST_BLOCK: usize = 16 << 20;
/// No input may go on for longer, in bytes after unpacking, with no packet and no time passing.
pub const LONGEST_FILLER: u64 = 64 << 20;
/// How many interfaces one section may describe.
pub const MOST_INTERFACES: usize = 1 << 16;

pub const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;

pub mod block {
    pub const SECTION: u32 = 0x0a0d_0d0a;
    pub const INTERFACE: u32 = 1;
    pub const OBSOLETE_PACKET: u32 = 2;
    pub const SIMPLE_PACKET: u32 = 3;
    pub const STATISTICS: u32 = 5;
    pub const PACKET: u32 = 6;
    /// Any record but an observation: time, node, and the record in MessagePack.
    pub const RECORD: u32 = 0x8053_5601;
    /// A record from an earlier part of a rotated recording, so that this part stands alone.
    pub const REPEATED_RECORD: u32 = 0x8053_5602;
    /// Ends a part of a rotated recording that goes on in another file.
    pub const CONTINUED: u32 = 0x8053_5603;
}

pub mod option {
    pub const END: u16 = 0;
    pub const COMMENT: u16 = 1;
    pub const SECTION_APPLICATION: u16 = 4;
    pub const INTERFACE_NAME: u16 = 2;
    pub const INTERFACE_DESCRIPTION: u16 = 3;
    pub const INTERFACE_RESOLUTION: u16 = 9;
    pub const INTERFACE_TIME_OFFSET: u16 = 14;
    pub const PACKET_FLAGS: u16 = 2;
    pub const PACKET_DROP_COUNT: u16 = 4;
    pub const STATISTICS_END_TIME: u16 = 3;
    pub const STATISTICS_INTERFACE_DROPS: u16 = 5;
    pub const STATISTICS_SYSTEM_DROPS: u16 = 7;
    /// An `Identity` on a section, a `Place` on an interface, an observation on a packet.
    pub const SVCTRACE: u16 = 0xd356;
}

/// The direction bits of a packet's flags.
pub const INBOUND: u32 = 1;
pub const OUTBOUND: u32 = 2;

/// Set in the byte before an observation when the frame's addresses are real.
pub const HAS_ETHERNET: u8 = 1;
/// Set there when the observation is in its short form, rather than in MessagePack.
pub const IS_PACKED: u8 = 1 << 1;

/// Starts the comment of a packet that is there only to show a late finding in Wireshark.
pub const COPY_MARK: &str = "svctrace: copy of an earlier packet; ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub svctrace_format: u32,
    /// A random number that the parts of one rotated recording share.
    #[serde(default)]
    pub run: u64,
    #[serde(default)]
    pub part: u32,
    /// It was made with `--max-size`, so its oldest packets are meant to give way to newer ones.
    #[serde(default)]
    pub rotates: bool,
    /// `svctrace watch` wrote it. The incidents of one run are parts of one node's stream, and overlap.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_incident: bool,
}

impl Identity {
    pub fn of_new_run() -> Self {
        let run = RandomState::new().hash_one(std::process::id());
        Self { svctrace_format: FORMAT_VERSION, run, part: 0, rotates: false, is_incident: false }
    }
}

/// What one of a recording's interfaces stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub node: NodeId,
    pub netns: u32,
    pub device: Device,
}

pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(32);
    T::deserialize(&mut decoder).ok()
}
