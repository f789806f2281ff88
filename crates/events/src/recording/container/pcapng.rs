//! pcapng, from svctrace or from any other program.

use compact_str::{CompactString, format_compact};

use super::{Frame, Interface, Item, Order, Source};
use crate::recording::format::{
    BYTE_ORDER_MAGIC, COPY_MARK, Identity, MOST_INTERFACES, Place, block, decode, option,
};
use crate::recording::{FORMAT_VERSION, LARGEST_BLOCK, Problem};
use crate::{Device, NodeId, Timestamp};

pub const MAGIC: [u8; 4] = block::SECTION.to_le_bytes();
/// A block's type and its length, which is repeated at its end.
const FRAMING: usize = 12;
const LONGEST_NAME: usize = 128;

#[derive(Default)]
pub struct Pcapng {
    order: Order,
    is_recording: bool,
    interfaces: Vec<Described>,
}

#[derive(Default)]
struct Described {
    interface: Interface,
    snaplen: u32,
    resolution: u8,
    offset_seconds: i64,
    dropped: u64,
}

impl Described {
    fn time(&self, units: u64) -> Timestamp {
        let nanos = match self.resolution {
            digits @ 0..=9 => units.saturating_mul(10u64.pow(9 - u32::from(digits))),
            digits @ 10..=127 => {
                10u64.checked_pow(u32::from(digits) - 9).map_or(0, |by| units / by)
            }
            bits => u64::try_from((u128::from(units) * 1_000_000_000) >> (bits & 0x7f))
                .unwrap_or(u64::MAX),
        };
        Timestamp(nanos.saturating_add_signed(self.offset_seconds.saturating_mul(1_000_000_000)))
    }
}

impl Pcapng {
    pub fn next<'a>(&'a mut self, source: &'a mut Source) -> Result<Item<'a>, Problem> {
        let offset = source.offset();
        let damaged = |what| Problem::Damaged { offset, what };
        let cut = |cut| if offset == 0 { Err(Problem::CutHeader) } else { Ok(Item::End { cut }) };
        let header = source.peek(FRAMING)?;
        if header.len() == FRAMING && header.starts_with(&MAGIC) {
            self.order = Order { big_endian: header[8..] == BYTE_ORDER_MAGIC.to_be_bytes() };
            if self.order.u32(header, 8) != Some(BYTE_ORDER_MAGIC) {
                return Err(damaged("a section has no byte-order mark"));
            }
        }
        let (Some(kind), Some(length)) = (self.order.u32(header, 0), self.order.u32(header, 4))
        else {
            return cut(source.was_cut());
        };
        // A crash can leave zeros where the last writes should have been.
        if (kind, length) == (0, 0) || (kind == block::SECTION && header.len() < FRAMING) {
            return cut(true);
        }
        let size = length as usize;
        if size > LARGEST_BLOCK {
            return Err(Problem::TooLarge { offset, length: length.into() });
        }
        if size < FRAMING || !size.is_multiple_of(4) {
            return Err(damaged("a block has an impossible length"));
        }
        match self.order.u32(source.peek(size)?, size - 4) {
            None | Some(0) => return cut(true),
            Some(again) if again != length => return Err(damaged("a block's two lengths differ")),
            Some(_) => {}
        }
        let body = &source.take(size)[8..size - 4];
        let item = match kind {
            block::SECTION => return self.section(body, offset),
            block::INTERFACE if self.interfaces.len() == MOST_INTERFACES => {
                return Err(damaged("a section describes too many interfaces"));
            }
            block::INTERFACE => self.interface(body),
            block::PACKET | block::OBSOLETE_PACKET => self.packet(kind, body),
            block::SIMPLE_PACKET => self.simple_packet(body),
            block::STATISTICS => Some(self.statistics(body).unwrap_or(Item::Other)),
            block::RECORD | block::REPEATED_RECORD if self.is_recording => self.record(kind, body),
            block::CONTINUED if self.is_recording => Some(Item::Continued),
            _ => Some(Item::Other),
        };
        item.ok_or(damaged("a block is too short, or names an interface that was not described"))
    }

    fn section<'a>(&mut self, body: &'a [u8], offset: u64) -> Result<Item<'a>, Problem> {
        let (Some(major), Some(rest)) = (self.order.u16(body, 4), body.get(16..)) else {
            return Err(Problem::Damaged { offset, what: "a section header is too short" });
        };
        if major != 1 {
            return Err(Problem::UnknownVersion { format: "pcapng", major });
        }
        let (mut identity, mut application) = (None, &[][..]);
        for (code, value) in options(self.order, rest) {
            match code {
                option::SVCTRACE => identity = decode::<Identity>(value),
                option::SECTION_APPLICATION => application = value,
                _ => {}
            }
        }
        if let Some(newer) = identity.filter(|it| it.svctrace_format > FORMAT_VERSION) {
            return Err(Problem::NewerFormat(newer.svctrace_format));
        }
        self.is_recording = identity.is_some();
        self.interfaces.clear();
        Ok(Item::Section { identity, application })
    }

    fn interface(&mut self, body: &[u8]) -> Option<Item<'static>> {
        let index = self.interfaces.len() as u32 + 1;
        let mut new =
            Described { snaplen: self.order.u32(body, 4)?, resolution: 6, ..Described::default() };
        let mut name = None;
        let mut place = None;
        for (code, value) in options(self.order, &body[8..]) {
            match (code, value) {
                (option::INTERFACE_NAME, _) => name = Some(text(value)),
                (option::INTERFACE_RESOLUTION, &[resolution]) => new.resolution = resolution,
                (option::INTERFACE_TIME_OFFSET, _) => {
                    new.offset_seconds = self.order.u64(value, 0).unwrap_or(0) as i64;
                }
                (option::SVCTRACE, _) if self.is_recording => place = Some(decode::<Place>(value)?),
                _ => {}
            }
        }
        let device = match name {
            Some(name) if name != "any" => Device { index, name },
            None if index > 1 => Device { index, name: format_compact!("interface {}", index - 1) },
            _ => Device::default(),
        };
        let Place { node, netns, device } =
            place.unwrap_or(Place { node: NodeId(0), netns: crate::observation::NO_NETNS, device });
        new.interface = Interface { link_type: self.order.u16(body, 0)?, node, netns, device };
        self.interfaces.push(new);
        Some(Item::Other)
    }

    fn packet<'a>(&'a self, kind: u32, body: &'a [u8]) -> Option<Item<'a>> {
        let order = self.order;
        let index = match kind {
            block::PACKET => order.u32(body, 0)?,
            _ => order.u16(body, 0)?.into(),
        };
        let described = self.interfaces.get(index as usize)?;
        let captured = order.u32(body, 12)? as usize;
        let mut frame =
            self.frame(described, body.get(20..)?.get(..captured)?, order.u32(body, 16)?);
        frame.time = Some(described.time(order.halves(body, 4)?));
        for (code, value) in options(order, body.get(20 + captured.next_multiple_of(4)..)?) {
            match code {
                option::SVCTRACE if self.is_recording => frame.observation = Some(value),
                option::COMMENT => frame.is_copy |= value.starts_with(COPY_MARK.as_bytes()),
                option::PACKET_FLAGS => frame.direction = order.u32(value, 0).unwrap_or(0) & 3,
                option::PACKET_DROP_COUNT => frame.dropped = order.u64(value, 0).unwrap_or(0),
                _ => {}
            }
        }
        Some(Item::Frame(frame))
    }

    fn simple_packet<'a>(&'a self, body: &'a [u8]) -> Option<Item<'a>> {
        let described = self.interfaces.first()?;
        let length = self.order.u32(body, 0)?;
        let captured = if described.snaplen == 0 { length } else { length.min(described.snaplen) };
        let bytes = &body[4..];
        let bytes = bytes.get(..captured as usize).unwrap_or(bytes);
        Some(Item::Frame(self.frame(described, bytes, length)))
    }

    fn frame<'a>(&self, described: &'a Described, bytes: &'a [u8], length: u32) -> Frame<'a> {
        Frame {
            interface: &described.interface,
            is_one_of_several_interfaces: self.interfaces.len() > 1,
            time: None,
            bytes,
            length,
            direction: 0,
            dropped: 0,
            is_copy: false,
            observation: None,
        }
    }

    fn statistics(&mut self, body: &[u8]) -> Option<Item<'static>> {
        let order = self.order;
        let described = self.interfaces.get_mut(order.u32(body, 0)? as usize)?;
        let (mut end, mut dropped) = (None, 0u64);
        for (code, value) in options(order, body.get(12..)?) {
            match code {
                option::STATISTICS_END_TIME => end = Some(described.time(order.halves(value, 0)?)),
                option::STATISTICS_INTERFACE_DROPS | option::STATISTICS_SYSTEM_DROPS => {
                    dropped = dropped.saturating_add(order.u64(value, 0)?);
                }
                _ => {}
            }
        }
        let newly_dropped = dropped.saturating_sub(described.dropped);
        described.dropped += newly_dropped;
        Some(Item::Statistics { end, newly_dropped })
    }

    fn record<'a>(&self, kind: u32, body: &'a [u8]) -> Option<Item<'a>> {
        Some(Item::Record {
            time: Timestamp(self.order.u64(body, 0)?),
            node: NodeId(self.order.u16(body, 8)?),
            body: &body[10..],
            repeated: kind == block::REPEATED_RECORD,
        })
    }
}

/// Stops at the first option that does not fit.
fn options(order: Order, mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let code = order.u16(bytes, 0).filter(|&code| code != option::END)?;
        let length = usize::from(order.u16(bytes, 2)?);
        let value = bytes.get(4..4 + length)?;
        bytes = bytes.get(4 + length.next_multiple_of(4)..).unwrap_or_default();
        Some((code, value))
    })
}

/// Some programs count a closing NUL into a string.
fn text(value: &[u8]) -> CompactString {
    let value = value.split(|&byte| byte == 0).next().unwrap_or_default();
    CompactString::from_utf8_lossy(&value[..value.len().min(LONGEST_NAME)])
}
