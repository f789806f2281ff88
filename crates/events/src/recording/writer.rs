//! The stream as pcapng.
//!
//! Blocks are built in place in one buffer, since this runs for every live observation. Every
//! interface is Ethernet, as libpcap reads no file that mixes link types; a packet that was seen
//! without a link header gets addresses of zero.

use std::io::{self, Write};

use compact_str::CompactString;
use foldhash::HashMap;
use rmp_serde::encode::{Error as EncodeError, write_named};

use super::block::Block;
use super::format::{
    BYTE_ORDER_MAGIC, COPY_MARK, HAS_ETHERNET, INBOUND, IS_PACKED, Identity, MOST_INTERFACES,
    OUTBOUND, Place, block, option,
};
use super::{link, packed};
use crate::text::printable;
use crate::{Answer, Entry, Event, NodeId, Observation, Query, Record};

const WRITE_SIZE: usize = 64 << 10;
/// What libpcap takes for the longest possible packet.
const SNAPLEN: u32 = 262_144;

pub struct Writer<W> {
    /// Observations are to be read back as those of a plain capture.
    pub(super) is_plain: bool,
    output: W,
    buffer: Vec<u8>,
    written: u64,
    identity: Identity,
    /// By node, namespace and device index; a device that is renamed gets another interface.
    interfaces: HashMap<(NodeId, u32, u32), (CompactString, u32)>,
    interface_count: u32,
    node_names: HashMap<NodeId, String>,
    /// With whether each is a pod's or a container's.
    namespace_names: HashMap<(NodeId, u32), (String, bool)>,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W) -> io::Result<Self> {
        Self::in_section(output, Identity::of_new_run(), 0)
    }

    /// Starts a section in an output that holds `written` bytes already.
    pub(super) fn in_section(output: W, identity: Identity, written: u64) -> io::Result<Self> {
        let mut writer = Self {
            is_plain: false,
            output,
            buffer: Vec::with_capacity(2 * WRITE_SIZE),
            written,
            identity,
            interfaces: HashMap::default(),
            interface_count: 0,
            node_names: HashMap::default(),
            namespace_names: HashMap::default(),
        };
        writer.section()?;
        Ok(writer)
    }

    /// An observation gets the comment, unless it is empty. It must be [`printable`] already.
    pub fn write(&mut self, entry: &Entry, comment: &str) -> io::Result<()> {
        if self.buffer.len() >= WRITE_SIZE {
            self.write_out()?;
        }
        match &entry.record {
            Record::Observation(observation) => self.packet(entry, observation, comment, false),
            _ => self.record(block::RECORD, entry),
        }
    }

    /// Shows an observation again with a new comment. Reading skips the copy.
    pub fn write_copy(&mut self, entry: &Entry, comment: &str) -> io::Result<()> {
        let Record::Observation(observation) = &entry.record else { return Ok(()) };
        self.packet(entry, observation, &format!("{COPY_MARK}{comment}"), true)
    }

    /// Takes the names for interfaces from an entry, which may be written later.
    pub(super) fn learn_names(&mut self, entry: &Entry) {
        match &entry.record {
            Record::Start(start) => _ = self.node_names.insert(entry.node, start.node.clone()),
            Record::Fact(fact) => {
                if let (Query::Namespace { netns }, Answer::Namespace(namespace)) =
                    (&fact.query, &fact.answer)
                {
                    if self.namespace_names.len() >= MOST_INTERFACES {
                        self.namespace_names.clear();
                    }
                    let named =
                        (namespace.name.clone(), !namespace.is_host && !namespace.is_node());
                    let earlier = self.namespace_names.insert((entry.node, *netns), named);
                    // A new pod may have the inode of one that has gone.
                    if earlier.is_none_or(|(name, _)| name != namespace.name) {
                        self.interfaces.retain(|key, _| (key.0, key.1) != (entry.node, *netns));
                    }
                }
            }
            _ => {}
        }
    }

    /// Tells a reader of this part alone that nothing is missing from its end.
    pub(super) fn close_part(&mut self) -> io::Result<()> {
        Block::open(&mut self.buffer, block::CONTINUED).close()?;
        self.flush()
    }

    /// Goes on in another output, which starts with `repeated` so that it can be read alone.
    pub(super) fn next_part(&mut self, output: W, repeated: &[Entry]) -> io::Result<()> {
        (self.output, self.written) = (output, 0);
        self.identity.part = self.identity.part.wrapping_add(1);
        self.section()?;
        repeated.iter().try_for_each(|entry| self.record(block::REPEATED_RECORD, entry))
    }

    /// Undoes the last write, which began at this size. Only `close_part` may follow.
    pub(super) fn take_back_to(&mut self, size: u64) {
        self.buffer.truncate((size - self.written) as usize);
    }

    /// Of the current part, in bytes, with what is not flushed yet.
    pub fn size(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.write_out()?;
        self.output.flush()
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        Ok(self.output)
    }

    fn write_out(&mut self) -> io::Result<()> {
        self.written += self.buffer.len() as u64;
        let result = self.output.write_all(&self.buffer);
        self.buffer.clear();
        result
    }

    fn section(&mut self) -> io::Result<()> {
        self.interfaces.clear();
        self.interface_count = 1;
        let mut block = Block::open(&mut self.buffer, block::SECTION);
        // Version 1.0, and no stated length.
        block.words([BYTE_ORDER_MAGIC, 1, u32::MAX, u32::MAX]);
        block.text(option::SECTION_APPLICATION, concat!("svctrace ", env!("CARGO_PKG_VERSION")));
        block.encoded_option(&self.identity)?;
        block.close_with_options()?;
        // editcap, mergecap and libpcap want to learn the link type before any other block.
        let mut block = Block::open(&mut self.buffer, block::INTERFACE);
        block.words([link::ETHERNET.into(), SNAPLEN]);
        block.text(option::INTERFACE_NAME, "svctrace");
        block.option(option::INTERFACE_RESOLUTION, &[9]);
        block.close_with_options()
    }

    fn record(&mut self, kind: u32, entry: &Entry) -> io::Result<()> {
        self.learn_names(entry);
        let mut block = Block::open(&mut self.buffer, kind);
        block.bytes(&entry.time.0.to_le_bytes());
        block.bytes(&entry.node.0.to_le_bytes());
        block.encode(&entry.record)?;
        block.close()
    }

    fn packet(
        &mut self,
        entry: &Entry,
        observation: &Observation,
        comment: &str,
        is_copy: bool,
    ) -> io::Result<()> {
        let interface = self.interface(entry.node, observation)?;
        let header = if observation.vlan.is_some() { 18 } else { 14 };
        let bytes = &observation.bytes[..observation.bytes.len().min((SNAPLEN - header) as usize)];
        let mut block = Block::open(&mut self.buffer, block::PACKET);
        block.words([
            interface,
            (entry.time.0 >> 32) as u32,
            entry.time.0 as u32,
            header + bytes.len() as u32,
            header.saturating_add(observation.length),
        ]);
        let ethernet = observation.ethernet.unwrap_or_default();
        let mut frame = [0; 14];
        frame[..6].copy_from_slice(&ethernet.dst.0);
        frame[6..12].copy_from_slice(&ethernet.src.0);
        let is_ipv6 = bytes.first().is_some_and(|byte| byte >> 4 == 6);
        frame[12..].copy_from_slice(&if is_ipv6 { link::IPV6 } else { link::IPV4 }.to_be_bytes());
        match observation.vlan {
            Some(tag) => block.bytes(
                &[&frame[..12], &link::VLAN.to_be_bytes(), &tag.to_be_bytes(), &frame[12..]]
                    .concat(),
            ),
            None => block.bytes(&frame),
        }
        block.bytes(bytes);
        block.pad();
        match observation.event {
            Event::Receive => block.word_option(option::PACKET_FLAGS, INBOUND),
            Event::Transmit => block.word_option(option::PACKET_FLAGS, OUTBOUND),
            _ => {}
        }
        block.text(option::COMMENT, comment);
        if !is_copy {
            let flags = if observation.ethernet.is_some() { HAS_ETHERNET } else { 0 };
            match self.is_plain {
                true => block.own_option(|out| encode(out, flags, &as_captured(observation)))?,
                false => block.own_option(|out| encode(out, flags, observation))?,
            }
        }
        block.close_with_options()
    }

    fn interface(&mut self, node: NodeId, observation: &Observation) -> io::Result<u32> {
        match self.interfaces.get(&(node, observation.netns, observation.device.index)) {
            Some((name, id)) if *name == observation.device.name => Ok(*id),
            _ => {
                let device = observation.device.clone();
                self.describe(Place { node, netns: observation.netns, device })
            }
        }
    }

    #[cold]
    fn describe(&mut self, place: Place) -> io::Result<u32> {
        if self.interface_count as usize == MOST_INTERFACES {
            self.section()?;
        }
        let node = self.node_names.get(&place.node).map_or("", String::as_str);
        let device = if place.device.name.is_empty() { "no device" } else { &place.device.name };
        let namespace = self.namespace_names.get(&(place.node, place.netns));
        // Wireshark's column has the name alone, and every pod has an eth0.
        let name = match namespace {
            Some((pod, true)) => format!("{pod}:{device}"),
            _ => place.device.name.to_string(),
        };
        let description = match namespace {
            Some((namespace, _)) => format!("{device} in {namespace} on {node}"),
            None if place.netns == crate::observation::NO_NETNS => format!("{device} on {node}"),
            None => format!("{device} in netns {} on {node}", place.netns),
        };
        let mut block = Block::open(&mut self.buffer, block::INTERFACE);
        block.words([link::ETHERNET.into(), SNAPLEN]);
        block.text(option::INTERFACE_NAME, &printable(&name));
        block.text(option::INTERFACE_DESCRIPTION, &printable(&description));
        block.option(option::INTERFACE_RESOLUTION, &[9]);
        let netns = if self.is_plain { 0 } else { place.netns };
        block.encoded_option(&Place { netns, ..place.clone() })?;
        block.close_with_options()?;
        let id = self.interface_count;
        self.interface_count += 1;
        self.interfaces
            .insert((place.node, place.netns, place.device.index), (place.device.name, id));
        Ok(id)
    }
}

#[inline]
fn encode(out: &mut Vec<u8>, flags: u8, observation: &Observation) -> Result<(), EncodeError> {
    if packed::pack(out, flags | IS_PACKED, observation).is_none() {
        out.push(flags);
        write_named(out, observation)?;
    }
    Ok(())
}

/// What a plain capture would have shown.
#[cold]
fn as_captured(Observation { event, expects_answer, gist, .. }: &Observation) -> Observation {
    let (event, expects_answer, gist) = (event.clone(), *expects_answer, gist.clone());
    Observation { event, expects_answer, gist, ..Observation::default() }
}
