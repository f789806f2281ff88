//! Other programs' captures become the same stream.

use events::{Event, Record};

use crate::build::*;

fn packet() -> Vec<u8> {
    query("10.0.0.1:4000", "10.0.0.2:53", 7, 64)
}

/// Lays out numbers in either byte order.
#[derive(Clone, Copy)]
struct Layout {
    big_endian: bool,
}

impl Layout {
    fn words(self, words: &[u32]) -> Vec<u8> {
        let bytes = if self.big_endian { u32::to_be_bytes } else { u32::to_le_bytes };
        words.iter().copied().flat_map(bytes).collect()
    }

    fn pair(self, first: u16, second: u16) -> u32 {
        let (high, low) = if self.big_endian { (first, second) } else { (second, first) };
        u32::from(high) << 16 | u32::from(low)
    }

    fn option(self, code: u16, value: &[u8]) -> Vec<u8> {
        [self.words(&[self.pair(code, value.len() as u16)]), padded(value)].concat()
    }

    fn block(self, kind: u32, words: &[u32], rest: &[u8]) -> Vec<u8> {
        let length = (12 + 4 * words.len() + rest.len()) as u32;
        [self.words(&[kind, length]), self.words(words), rest.into(), self.words(&[length])]
            .concat()
    }

    fn section(self) -> Vec<u8> {
        self.block(0x0a0d_0d0a, &[0x1a2b_3c4d, self.pair(1, 0), u32::MAX, u32::MAX], &[])
    }

    fn interface(self, link_type: u16, options: &[u8]) -> Vec<u8> {
        self.block(1, &[self.pair(link_type, 0), 0], options)
    }

    fn packet(self, interface: u32, units: u64, frame: &[u8], options: &[u8]) -> Vec<u8> {
        let length = frame.len() as u32;
        let words = [interface, (units >> 32) as u32, units as u32, length, length];
        self.block(6, &words, &[&padded(frame), options].concat())
    }

    fn pcapng(self, link_type: u16, digits: u8, time: u64, frame: &[u8]) -> Vec<u8> {
        let interface = self.interface(link_type, &self.option(9, &[digits]));
        let units = time / 10u64.pow(9 - u32::from(digits));
        [self.section(), interface, self.packet(0, units, frame, &[])].concat()
    }

    fn pcap(self, link_type: u16, digits: u8, time: u64, frame: &[u8]) -> Vec<u8> {
        let (magic, unit) = if digits == 9 { (0xa1b2_3c4d, 1) } else { (0xa1b2_c3d4, 1000) };
        let header = self.words(&[magic, self.pair(2, 4), 0, 0, 65_535, link_type.into()]);
        let length = frame.len() as u32;
        let record = [(time / SECOND) as u32, (time % SECOND / unit) as u32, length, length];
        [header, self.words(&record), frame.into()].concat()
    }
}

const LITTLE: Layout = Layout { big_endian: false };

fn padded(bytes: &[u8]) -> Vec<u8> {
    [bytes, &[0; 3][..bytes.len().wrapping_neg() % 4]].concat()
}

#[test]
fn every_container_and_link_type_gives_the_packet() {
    let macs = &ethernet(&packet())[..12];
    let sll = vec![0, 4, 0, 1, 0, 6, 2, 0, 0, 0, 0, 1, 0, 0, 8, 0];
    let sll2 = vec![8, 0, 0, 0, 0, 0, 0, 9, 0, 1, 0, 6, 2, 0, 0, 0, 0, 1, 0, 0];
    let links = [
        (1, [macs, &[8, 0]].concat(), Event::Seen, None, ""),
        (1, [macs, &[0x81, 0, 0x20, 5, 8, 0]].concat(), Event::Seen, Some(5), ""),
        (1, [macs, &[0x88, 0xa8, 0, 6, 0x81, 0, 0, 5, 8, 0]].concat(), Event::Seen, Some(6), ""),
        (113, sll, Event::Transmit, None, ""),
        (276, sll2, Event::Receive, None, "if9"),
        (101, vec![], Event::Seen, None, ""),
        (228, vec![], Event::Seen, None, ""),
        (0, vec![2, 0, 0, 0], Event::Seen, None, ""),
    ];
    let time = EPOCH + 123_456_000;
    for (link_type, header, event, vlan, device) in links {
        let frame = [header, packet()].concat();
        for (big_endian, digits) in [(false, 6), (false, 9), (true, 6), (true, 9)] {
            for container in [Layout::pcap, Layout::pcapng] {
                let file = container(Layout { big_endian }, link_type, digits, time, &frame);
                let (entries, warnings) = read(&file).unwrap();
                let [(at, seen)] = observations(&entries)[..] else { panic!("{entries:?}") };
                assert_eq!((at, &seen.bytes[..], seen.length), (time, &packet()[..], 56));
                assert_eq!((&seen.event, seen.vlan, &*seen.device.name), (&event, vlan, device));
                assert_eq!(entries[0].record, start("input"));
                assert_eq!((&entries[2].record, warnings), (&Record::End, vec![]));
                assert_eq!(read(&gzip(&file)).unwrap().0, entries);
            }
        }
    }
}

#[test]
fn interfaces_written_in_batches_are_sorted_and_named() {
    let named = |name: &[u8]| LITTLE.interface(101, &LITTLE.option(2, name));
    let outbound = LITTLE.option(2, &2u32.to_le_bytes());
    let file = [
        LITTLE.section(),
        named(b"eth0"),
        named(b"bad\xff\0"),
        LITTLE.packet(0, 1_000_010, &packet(), &outbound),
        LITTLE.packet(0, 1_200_000, &packet(), &[]),
        LITTLE.packet(1, 1_000_000, &packet(), &[]),
    ];
    let (entries, _) = read(&file.concat()).unwrap();
    let seen: Vec<_> = (observations(&entries).into_iter())
        .map(|(time, seen)| (time / 1000, seen.device.name.as_str(), seen.event.clone()))
        .collect();
    let expected = [
        (1_000_000, "bad\u{fffd}", Event::Seen),
        (1_000_010, "eth0", Event::Transmit),
        (1_200_000, "eth0", Event::Seen),
    ];
    assert_eq!(seen, expected);
}

#[test]
fn closing_statistics_give_the_end_and_the_losses() {
    let options =
        [LITTLE.option(3, &LITTLE.words(&[0, 9_000_000])), LITTLE.option(5, &4u64.to_le_bytes())];
    let statistics = LITTLE.block(5, &[0, 0, 0], &options.concat());
    let (entries, warnings) =
        read(&[LITTLE.pcapng(101, 6, SECOND, &packet()), statistics].concat()).unwrap();
    assert!(matches!(&entries[2].record, Record::Loss(loss) if loss.events == 4));
    assert_eq!(entries.last(), Some(&entry(9 * SECOND, Record::End)));
    assert!(warnings[0].contains("lost 4 packets"));
}

#[test]
fn a_tick_comes_before_a_packet_that_follows_a_silence() {
    let (entries, _) = read(&pcap(&[(EPOCH, packet()), (EPOCH + 6 * SECOND, packet())])).unwrap();
    assert_eq!(entries[2], entry(EPOCH + 6 * SECOND, Record::Tick));
}

#[test]
fn time_goes_on_when_the_clock_steps_back() {
    let file = pcap(&[100, 40, 46].map(|seconds| (seconds * SECOND, packet())));
    let (entries, warnings) = read(&file).unwrap();
    let times: Vec<_> = observations(&entries).iter().map(|(time, _)| time / SECOND).collect();
    assert_eq!(times, [100, 100, 106]);
    assert!(warnings[0].contains("step back"));
}

#[test]
fn the_opening_of_a_request_is_noted() {
    let segment = |payload| (EPOCH, tcp("10.0.0.1:4000", "10.0.0.2:80", 1, Some(1), payload));
    let (entries, _) = read(&pcap(&[segment(b"GET / HTTP/1.1"), segment(b"data")])).unwrap();
    let noted: Vec<_> =
        observations(&entries).iter().map(|(_, seen)| seen.expects_answer).collect();
    assert_eq!(noted, [true, false]);
}

#[test]
fn another_protocol_on_the_dns_port_is_cut_like_any_payload() {
    let kept = |payload: &[u8]| {
        let bytes = tcp("10.0.0.1:4000", "10.0.0.2:53", 1, Some(1), payload);
        events::Packet::parse(&bytes, bytes.len() as u32).unwrap().kept_length(0) >= bytes.len()
    };
    let question = crate::build::dns(7, false, "db.example");
    assert_eq!(
        [&b"GET /secret HTTP/1.1\r\n"[..], b"a body\r\n", &question[5..]].map(kept),
        [false, false, true]
    );
}
