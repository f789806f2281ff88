//! Whatever is not a whole capture gets a message that names the cause.

use std::io::{Cursor, Read};

use events::recording::Reader;
use events::{Packet, Record};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::build::*;
use crate::round_trip::any_stream;
use crate::seeded;

fn empty_recording() -> Vec<u8> {
    record(&[entry(EPOCH, start("a")), entry(EPOCH, Record::End)])
}

fn replaced(mut file: Vec<u8>, old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = file.windows(old.len()).position(|window| window == old).unwrap();
    file[at..at + new.len()].copy_from_slice(new);
    file
}

#[test]
fn each_kind_of_bad_input_is_named() {
    let through_terminal = |byte| if byte == b'\n' { vec![b'\r', byte] } else { vec![byte] };
    let cases = [
        (vec![], "is empty"),
        (gzip(b""), "is empty"),
        (b"12:00:01 IP 10.0.0.1.4000 > 10.0.0.2.53: A? db.\n".to_vec(), "is text"),
        (b"hi".to_vec(), "is text"),
        (gzip(b"{\"type\":\"start\"}\n"), "is text"),
        (b"\x7fELF\x02\x01\x01\0".to_vec(), "not a pcap or pcapng"),
        (b"\xfd7zXZ\0".to_vec(), "xz -d"),
        (empty_recording().into_iter().flat_map(through_terminal).collect(), "line ends"),
        (replaced(empty_recording(), b"_format\x01", b"_format\x09"), "format version 9"),
        (empty_recording()[..20].to_vec(), "cut short within its header"),
        (pcap(&[])[..20].to_vec(), "cut short within its header"),
        (replaced(pcap(&[]), b"\xff\xff\0\0\x01", b"\xff\xff\0\0\x7f"), "link type 127"),
        ([empty_recording(), empty_recording()].concat(), "several recordings"),
        ([&empty_recording()[..], &[6, 0, 0, 0, 13, 0, 0, 0]].concat(), "impossible length"),
    ];
    for (file, expected) in cases {
        let message = read(&file).unwrap_err().to_string();
        assert!(message.starts_with("input: ") && message.contains(expected), "{message}");
    }
}

#[test]
fn an_oversized_block_is_refused_before_it_is_read() {
    struct Unreachable;
    impl Read for Unreachable {
        fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
            panic!("the block's body was asked for")
        }
    }
    let claims = |words: [u32; 4]| words.map(u32::to_le_bytes).concat();
    for file in [
        [empty_recording(), claims([6, 0x0100_0004, 0, 0])].concat(),
        [pcap(&[]), claims([1, 1, u32::MAX, u32::MAX])].concat(),
    ] {
        let error = Reader::new("input", Cursor::new(file).chain(Unreachable))
            .and_then(|reader| reader.collect::<Result<Vec<_>, _>>());
        assert!(error.unwrap_err().to_string().contains("past the limit of 16 MiB"));
    }
}

#[test]
fn an_observation_of_an_unknown_kind_is_skipped_and_is_no_loss() {
    let packet = seen(events::Event::Flood, query("10.0.0.1:9", "10.0.0.2:53", 1, 64));
    let file = record(&[start("a"), packet, Record::End].map(|record| entry(EPOCH, record)));
    let (entries, warnings) = read(&replaced(file, b"Flood", b"Later")).unwrap();
    assert_eq!(entries[1].record, Record::End);
    assert!(warnings[0].contains("newer svctrace"));
}

#[test]
fn a_field_of_a_later_release_is_ignored() {
    let (entries, warnings) = read(&replaced(empty_recording(), b"kernel", b"future")).unwrap();
    assert_eq!((&entries[0].record, warnings), (&start("a"), vec![]));
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_cut_anywhere_keeps_every_whole_block(stream in any_stream()) {
        let file = record(&stream);
        let sizes: Vec<_> = (1..=stream.len()).map(|count| record(&stream[..count]).len()).collect();
        for length in 0..file.len() {
            let whole = sizes.iter().filter(|&&size| size <= length).count();
            let Ok((entries, warnings)) = read(&file[..length]) else {
                prop_assert_eq!(whole, 0);
                continue;
            };
            prop_assert_eq!(&entries[..whole], &stream[..whole]);
            prop_assert!(entries[whole..].iter().all(|entry| entry.record == Record::End));
            prop_assert!(warnings[0].contains("cut short"));
        }
    }

    #[test]
    fn a_cut_gzip_file_gives_a_warning_or_an_error(stream in any_stream()) {
        let file = gzip(&record(&stream));
        for length in (0..file.len()).step_by(3) {
            if let Ok((_, warnings)) = read(&file[..length]) {
                prop_assert!(warnings[0].contains("cut short"));
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn damage_leaves_every_start_with_its_end(
        stream in any_stream(),
        damage in proptest::collection::vec(any::<(Index, u8)>(), 1..5),
    ) {
        let mut file = record(&stream);
        for (place, byte) in damage {
            *place.get_mut(&mut file) = byte;
        }
        let mut running = 0;
        for entry in Reader::new("input", Cursor::new(file)).into_iter().flatten().flatten() {
            match entry.record {
                Record::Start(_) => running += 1,
                Record::End => running -= 1,
                _ => prop_assert!(running > 0),
            }
        }
        prop_assert_eq!(running, 0);
    }
}

/// Found by the `packet` fuzz target.
#[test]
fn a_tcp_header_that_claims_to_be_shorter_than_it_is_survives_being_cut() {
    let mut bytes = tcp("10.0.0.1:4000", "10.0.0.2:80", 7, None, b"payload");
    bytes[20 + 12] = 0;
    let length = bytes.len() as u32;
    let packet = Packet::parse(&bytes, length).unwrap();
    assert_eq!(Packet::parse(&bytes[..packet.kept_length(0)], length), Some(packet));
}
