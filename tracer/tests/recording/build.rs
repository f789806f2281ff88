//! Packets, streams and capture files to test with.

use std::io::{Cursor, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder, PacketBuilderStep};
use events::recording::{ReadError, Reader, Writer};
use events::{Entry, Event, NodeId, Observation, Record, Start, Timestamp};
use tempfile::TempDir;

pub const EPOCH: u64 = 1_750_000_000_000_000_000;
pub const MILLI: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;

fn ip(src: &str, dst: &str, id: u16, ttl: u8) -> (PacketBuilderStep<IpHeaders>, u16, u16) {
    let (src, dst): (SocketAddr, SocketAddr) = (src.parse().unwrap(), dst.parse().unwrap());
    let builder = match (src.ip(), dst.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let header = Ipv4Header::new(0, ttl, IpNumber::UDP, from.octets(), to.octets());
            let header = Ipv4Header { identification: id, ..header.unwrap() };
            PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), ttl),
        _ => panic!("mixed families"),
    };
    (builder, src.port(), dst.port())
}

pub fn udp(src: &str, dst: &str, id: u16, ttl: u8, payload: &[u8]) -> Vec<u8> {
    let (builder, from, to) = ip(src, dst, id, ttl);
    let mut packet = Vec::new();
    builder.udp(from, to).write(&mut packet, payload).unwrap();
    packet
}

/// A SYN, or with `ack` a segment that acknowledges it.
pub fn tcp(src: &str, dst: &str, seq: u32, ack: Option<u32>, payload: &[u8]) -> Vec<u8> {
    let (builder, from, to) = ip(src, dst, seq as u16, 64);
    let builder = builder.tcp(from, to, seq, 64_000);
    let mut packet = Vec::new();
    match ack {
        Some(ack) => builder.ack(ack).write(&mut packet, payload).unwrap(),
        None => builder.syn().write(&mut packet, payload).unwrap(),
    }
    packet
}

pub fn dns(id: u16, is_response: bool, name: &str) -> Vec<u8> {
    let mut message = id.to_be_bytes().to_vec();
    message.extend([if is_response { 0x81 } else { 0x01 }, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend([0, 0, 1, 0, 1]);
    message
}

pub fn query(src: &str, dst: &str, id: u16, ttl: u8) -> Vec<u8> {
    udp(src, dst, id | 0x8000, ttl, &dns(id, false, "db.example"))
}

pub fn answer(src: &str, dst: &str, id: u16, ttl: u8) -> Vec<u8> {
    udp(src, dst, id | 0x4000, ttl, &dns(id, true, "db.example"))
}

pub fn ethernet(packet: &[u8]) -> Vec<u8> {
    let ethertype = if packet[0] >> 4 == 6 { [0x86, 0xdd] } else { [8, 0] };
    [&[2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2], &ethertype[..], packet].concat()
}

/// A nanosecond pcap of Ethernet frames around these IP packets.
pub fn pcap(packets: &[(u64, Vec<u8>)]) -> Vec<u8> {
    let mut file = [0xa1b2_3c4d, 0x0004_0002, 0, 0, 65_535, 1].map(u32::to_le_bytes).concat();
    for (time, packet) in packets {
        let frame = ethernet(packet);
        let length = frame.len() as u64;
        for word in [time / SECOND, time % SECOND, length, length] {
            file.extend((word as u32).to_le_bytes());
        }
        file.extend(frame);
    }
    file
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn entry(time: u64, record: Record) -> Entry {
    Entry { node: NodeId(0), time: Timestamp(time), record }
}

pub fn start(node: &str) -> Record {
    Record::Start(Box::new(Start { node: node.into(), ..Start::default() }))
}

pub fn seen(event: Event, packet: Vec<u8>) -> Record {
    let length = packet.len() as u32;
    Observation { event, length, bytes: packet.into(), ..Default::default() }.into()
}

pub fn record(entries: &[Entry]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    entries.iter().for_each(|entry| writer.write(entry, "a comment").unwrap());
    writer.finish().unwrap()
}

/// The entries and the warnings.
pub fn read(file: &[u8]) -> Result<(Vec<Entry>, Vec<String>), ReadError> {
    let mut reader = Reader::new("input", Cursor::new(file.to_vec()))?;
    let entries = reader.by_ref().collect::<Result<_, _>>()?;
    Ok((entries, reader.take_warnings()))
}

pub fn observations(entries: &[Entry]) -> Vec<(u64, &Observation)> {
    let observed = entries.iter().filter_map(|entry| match &entry.record {
        Record::Observation(observation) => Some((entry.time.0, &**observation)),
        _ => None,
    });
    observed.collect()
}

pub fn save(folder: &TempDir, name: &str, contents: &[u8]) -> PathBuf {
    let path = folder.path().join(name);
    std::fs::write(&path, contents).unwrap();
    path
}
