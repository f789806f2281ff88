//! The framing of pcap and pcapng files, compressed or not.
//!
//! Read by hand rather than with `pcap-file`, which gives up on a file for one option that it
//! dislikes and allocates for each packet's options. Here a length is checked before anything is
//! read for it, and packets are borrowed from one buffer.

mod pcap;
mod pcapng;
mod source;

use std::io::Read;

use super::Problem;
use super::format::{Identity, LONGEST_FILLER};
use crate::{Device, NodeId, Timestamp};
use pcap::Pcap;
use pcapng::Pcapng;
pub use source::Packing;
use source::Source;

/// An IPv4 header alone.
const SMALLEST_PACKET: usize = 20;

pub enum Item<'a> {
    Section {
        identity: Option<Identity>,
        application: &'a [u8],
    },
    Frame(Frame<'a>),
    Record {
        time: Timestamp,
        node: NodeId,
        body: &'a [u8],
        repeated: bool,
    },
    /// What the capturing program noted about an interface, usually as it stopped.
    Statistics {
        end: Option<Timestamp>,
        newly_dropped: u64,
    },
    /// The recording goes on in its next part.
    Continued,
    Other,
    End {
        /// The input stopped in the middle of a block.
        cut: bool,
    },
}

pub struct Frame<'a> {
    pub interface: &'a Interface,
    pub is_one_of_several_interfaces: bool,
    /// A simple packet block has none.
    pub time: Option<Timestamp>,
    pub bytes: &'a [u8],
    pub length: u32,
    /// `INBOUND`, `OUTBOUND` or neither.
    pub direction: u32,
    /// How many packets the capture lost just before this one.
    pub dropped: u64,
    pub is_copy: bool,
    pub observation: Option<&'a [u8]>,
}

#[derive(Default)]
pub struct Interface {
    pub link_type: u16,
    pub node: NodeId,
    pub netns: u32,
    pub device: Device,
}

pub struct Container {
    source: Source,
    framing: Framing,
    /// The offset of the last packet, or of the last record that moved time on.
    last_content: u64,
    latest_record: Timestamp,
}

enum Framing {
    Pcap(Pcap),
    Pcapng(Pcapng),
}

impl Container {
    /// Tells the format from the first bytes.
    pub fn open(input: Box<dyn Read + Send>) -> Result<Self, Problem> {
        let mut source = Source::unpacking(input)?;
        let start = source.peek(4)?;
        let framing = if start == pcapng::MAGIC {
            Framing::Pcapng(Pcapng::default())
        } else if let Some(dialect) = pcap::Dialect::of(start) {
            Framing::Pcap(Pcap::open(&mut source, dialect)?)
        } else if (start.len() > 1 && pcapng::MAGIC.starts_with(start))
            || (start.is_empty() && source.was_cut())
        {
            return Err(Problem::CutHeader);
        } else {
            return Err(Problem::from_first_bytes(source.peek(512)?));
        };
        Ok(Self { source, framing, last_content: 0, latest_record: Timestamp::default() })
    }

    pub fn is_packed(&self) -> bool {
        self.source.packing.is_some()
    }

    /// Of the next item, counted after unpacking.
    pub fn offset(&self) -> u64 {
        self.source.offset()
    }

    pub fn next(&mut self) -> Result<Item<'_>, Problem> {
        let offset = self.offset();
        if offset - self.last_content > LONGEST_FILLER {
            return Err(Problem::NoPackets { offset: self.last_content });
        }
        let item = match &mut self.framing {
            Framing::Pcap(pcap) => pcap.next(&mut self.source),
            Framing::Pcapng(pcapng) => pcapng.next(&mut self.source),
        }?;
        let is_content = match &item {
            Item::Frame(frame) => frame.bytes.len() >= SMALLEST_PACKET,
            Item::Record { time, .. } => std::mem::replace(&mut self.latest_record, *time) < *time,
            _ => false,
        };
        if is_content {
            self.last_content = offset;
        }
        Ok(item)
    }
}

/// Reads numbers in a file's byte order.
#[derive(Clone, Copy, Default)]
struct Order {
    big_endian: bool,
}

impl Order {
    fn u16(self, bytes: &[u8], at: usize) -> Option<u16> {
        let value = u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?);
        Some(if self.big_endian { value.swap_bytes() } else { value })
    }

    fn u32(self, bytes: &[u8], at: usize) -> Option<u32> {
        let value = u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?);
        Some(if self.big_endian { value.swap_bytes() } else { value })
    }

    fn u64(self, bytes: &[u8], at: usize) -> Option<u64> {
        let value = u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?);
        Some(if self.big_endian { value.swap_bytes() } else { value })
    }

    /// pcapng stores a time as two words, the high one first.
    fn halves(self, bytes: &[u8], at: usize) -> Option<u64> {
        Some(u64::from(self.u32(bytes, at)?) << 32 | u64::from(self.u32(bytes, at + 4)?))
    }
}
