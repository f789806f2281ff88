//! What is written is what is read, by svctrace and by others.

use std::io::Cursor;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use events::observation::ChecksumState::*;
use events::observation::ConntrackState::*;
use events::observation::{Conntrack, Delivery, Drop, Ethernet, Mac, Tracking};
use events::recording::{Writer, create_private};
use events::socket::Process;
use events::stream::Loss;
use events::talk::{Gist, Http, Opening, Talk};
use events::{
    Answer, Device, Entry, Event, Fact, NodeId, Observation, Query, Record, Timestamp, Tuple,
};
use pcap_file::pcapng::{Block, PcapNgReader};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use crate::build::*;
use crate::seeded;

fn any_event() -> impl Strategy<Value = Event> {
    let dropped = (option::of("[A-Z_]{1,20}"), ".{0,30}").prop_map(|(reason, function)| {
        let (reason, function) = (reason.map(Into::into), function.into());
        Event::Drop(Box::new(Drop { reason, function, ..Drop::default() }))
    });
    let delivered = any::<(bool, u32, u32)>().prop_map(|(connected, queued, limit)| {
        Event::Deliver(Box::new(Delivery { connected, queued, limit }))
    });
    prop_oneof![Just(Event::Receive), Just(Event::Transmit), Just(Event::Track), dropped, delivered]
}

fn any_tracking() -> impl Strategy<Value = Tracking> {
    let address = || any::<(std::net::IpAddr, u16)>().prop_map(Into::into);
    let tuple = || (address(), address()).prop_map(|(src, dst)| Tuple { src, dst });
    let state = select(&[New, Established, Related]);
    let zone = prop_oneof![3 => Just(0), 1 => any::<u16>()];
    let parts = (state, tuple(), tuple(), zone, any::<(bool, u32, u32)>());
    let tracked = parts.prop_map(|(state, original, reply, zone, (is_reply, status, expires))| {
        Tracking::Entry(Box::new(Conntrack {
            state,
            is_reply,
            original,
            reply,
            status,
            expires,
            zone,
        }))
    });
    prop_oneof![Just(Tracking::Unknown), Just(Tracking::None), Just(Tracking::Untracked), tracked]
}

fn any_gist() -> impl Strategy<Value = Gist> {
    use Opening::{Control, HttpAnswer, HttpRequest, Tls, TlsHandshake};
    const OPENINGS: &[Opening] =
        &[Opening::Unknown, HttpRequest, HttpAnswer, TlsHandshake, Tls, Control];
    let talk =
        (any::<([bool; 2], [u32; 3], u16)>(), select(OPENINGS)).prop_map(|(numbers, opening)| {
            let ([is_own, is_spread], [silence_ms, bytes, usual_wait_ms], turns) = numbers;
            Talk { is_own, silence_ms, turns, bytes, opening, usual_wait_ms, is_spread }
        });
    let process = (any::<u32>(), ".{0,20}|x{300}").prop_map(|(pid, name)| Process { pid, name });
    let http = option::weighted(0.1, Just(Http::Answer { status: 503, size: None }));
    (option::of(process), option::of(talk), select(OPENINGS), http).prop_map(
        |(process, talk, opening, http)| Gist { process, talk, opening, http, balancing: None },
    )
}

prop_compose! {
    fn any_observation()(
        (netns, index, name) in (0..3u32, 0..3u32, "|eth0|.{1,15}"),
        (event, tracking, gist) in (any_event(), any_tracking(), any_gist()),
        bytes in vec(any::<u8>(), 0..80),
        uncaptured in 0..2000u32,
        macs in option::of(prop_oneof![Just([[0; 6]; 2]), any::<[[u8; 6]; 2]>()]),
        (vlan, buffer, mark, segment_size) in any::<(Option<u16>, u32, u32, u16)>(),
        [redirected, bridge_netfilter, expects_answer] in any::<[bool; 3]>(),
        checksum in select(&[Unknown, Unchecked, Verified, Summed, Unfinished]),
    ) -> Observation {
        Observation {
            netns,
            device: Device { index, name: name.into() },
            event,
            tracking,
            length: bytes.len() as u32 + uncaptured,
            bytes: bytes.into(),
            parsed: Default::default(),
            ethernet: macs.map(|[dst, src]| Ethernet { dst: Mac(dst), src: Mac(src) }),
            vlan,
            buffer,
            mark,
            checksum,
            bridge_netfilter,
            redirected,
            segment_size,
            expects_answer,
            gist: gist.boxed(),
        }
    }
}

fn any_record() -> impl Strategy<Value = Record> {
    let fact = (".{0,40}", option::of(".{0,9}")).prop_map(|(path, value)| {
        let query = Query::Sysctl { netns: 1, path };
        Record::Fact(Box::new(Fact { query, answer: Answer::Sysctl(value) }))
    });
    let loss = any::<(u64, u32, Option<Vec<u16>>)>().prop_map(|(events, nanos, ports)| {
        let (within, shed) = (Duration::from_nanos(nanos.into()), nanos % 2 == 0);
        Record::from(Loss { events, within, ports, shed, missed_probes: nanos.into() })
    });
    let observation = any_observation().prop_map(Record::from);
    prop_oneof![4 => observation, 1 => Just(Record::Tick), 1 => fact, 1 => loss]
}

/// Of two nodes.
pub fn any_stream() -> impl Strategy<Value = Vec<Entry>> {
    vec((0..2u16, any::<u64>(), any_record()), 0..20).prop_map(|middle| {
        let starts = [(0, EPOCH, start("a")), (1, EPOCH, start("b"))];
        let ends = [(1, EPOCH, Record::End), (0, EPOCH, Record::End)];
        (starts.into_iter().chain(middle).chain(ends))
            .map(|(node, time, record)| Entry { node: NodeId(node), time: Timestamp(time), record })
            .collect()
    })
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn writing_then_reading_is_the_identity(stream in any_stream()) {
        let file = record(&stream);
        prop_assert_eq!(read(&file).unwrap(), (stream.clone(), vec![]));
        prop_assert_eq!(read(&gzip(&file)).unwrap().0, stream);
    }

    #[test]
    fn another_library_finds_every_packet(stream in any_stream()) {
        let mut reader = PcapNgReader::new(Cursor::new(record(&stream))).unwrap();
        let mut frames = Vec::new();
        while let Some(block) = reader.next_block() {
            if let (Block::EnhancedPacket(packet), _) = block.unwrap() {
                frames.push(packet.data.into_owned());
            }
        }
        prop_assert_eq!(frames.len(), observations(&stream).len());
        for (frame, (_, observation)) in frames.iter().zip(observations(&stream)) {
            prop_assert!(frame.ends_with(&observation.bytes));
        }
    }
}

#[test]
fn a_copy_of_a_packet_is_not_read() {
    let packet = entry(EPOCH, seen(Event::Receive, query("10.0.0.1:999", "10.0.0.2:53", 1, 64)));
    let stream = [entry(EPOCH, start("a")), packet.clone(), entry(EPOCH, Record::End)];
    let mut writer = Writer::new(Vec::new()).unwrap();
    for entry in &stream {
        writer.write(entry, "").unwrap();
        writer.write_copy(&packet, "a late finding").unwrap();
    }
    assert_eq!(read(&writer.finish().unwrap()).unwrap(), (stream.to_vec(), vec![]));
}

#[test]
fn more_devices_than_one_section_holds_are_read_back() {
    let on_device = |index| {
        let device = Device { index, name: "veth".into() };
        entry(EPOCH, Observation { device, ..Observation::default() }.into())
    };
    let mut stream = vec![entry(EPOCH, start("a"))];
    stream.extend((0..70_000).chain(0..5).map(on_device));
    stream.push(entry(EPOCH, Record::End));
    assert!(read(&record(&stream)).unwrap() == (stream, vec![]));
}

#[test]
fn an_existing_file_becomes_private_and_empty() {
    let folder = tempfile::tempdir().unwrap();
    let path = save(&folder, "old", b"old contents");
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o666)).unwrap();
    let metadata = create_private(&path).unwrap().metadata().unwrap();
    assert_eq!((metadata.permissions().mode() & 0o777, metadata.len()), (0o600, 0));
}
