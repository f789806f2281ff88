//! Classic pcap, as tcpdump writes it.

use super::{Frame, Interface, Item, Order, Source};
use crate::Timestamp;
use crate::recording::{LARGEST_BLOCK, Problem, link};

const FILE_HEADER: usize = 24;

#[derive(Clone, Copy)]
pub struct Dialect {
    order: Order,
    nanos_per_unit: u64,
    record_header: usize,
}

impl Dialect {
    pub fn of(magic: &[u8]) -> Option<Self> {
        [false, true].into_iter().find_map(|big_endian| {
            let order = Order { big_endian };
            let (nanos_per_unit, record_header) = match order.u32(magic, 0)? {
                0xa1b2_c3d4 => (1000, 16),
                0xa1b2_3c4d => (1, 16),
                // The "modified" format of some routers.
                0xa1b2_cd34 => (1000, 24),
                _ => return None,
            };
            Some(Self { order, nanos_per_unit, record_header })
        })
    }
}

pub struct Pcap {
    dialect: Dialect,
    interface: Interface,
}

impl Pcap {
    pub fn open(source: &mut Source, dialect: Dialect) -> Result<Self, Problem> {
        let header = source.peek(FILE_HEADER)?;
        let (Some(major), Some(link)) =
            (dialect.order.u16(header, 4), dialect.order.u32(header, 20))
        else {
            return Err(Problem::CutHeader);
        };
        if major != 2 {
            return Err(Problem::UnknownVersion { format: "pcap", major });
        }
        // The upper half describes the frame check sequence.
        let link_type = link as u16;
        if !link::is_supported(link_type) {
            return Err(Problem::LinkType(link_type));
        }
        source.take(FILE_HEADER);
        Ok(Self { dialect, interface: Interface { link_type, ..Interface::default() } })
    }

    pub fn next<'a>(&'a mut self, source: &'a mut Source) -> Result<Item<'a>, Problem> {
        let Dialect { order, nanos_per_unit, record_header } = self.dialect;
        let header = source.peek(16)?;
        let [Some(seconds), Some(fraction), Some(captured), Some(length)] =
            [0, 4, 8, 12].map(|at| order.u32(header, at))
        else {
            return Ok(Item::End { cut: source.was_cut() });
        };
        if captured as usize > LARGEST_BLOCK {
            return Err(Problem::TooLarge { offset: source.offset(), length: captured.into() });
        }
        let whole = record_header + captured as usize;
        // A crash can leave zeros where the last writes should have been.
        if (seconds, captured, length) == (0, 0, 0) || source.peek(whole)?.len() < whole {
            return Ok(Item::End { cut: true });
        }
        let nanos = u64::from(seconds) * 1_000_000_000 + u64::from(fraction) * nanos_per_unit;
        Ok(Item::Frame(Frame {
            interface: &self.interface,
            is_one_of_several_interfaces: false,
            time: Some(Timestamp(nanos)),
            bytes: &source.take(whole)[record_header..],
            length,
            direction: 0,
            dropped: 0,
            is_copy: false,
            observation: None,
        }))
    }
}
