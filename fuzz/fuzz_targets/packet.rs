//! IP packets, with their tunnels, ICMP quotes, DNS messages, HTTP heads and checksums.

#![no_main]

use events::Packet;
use events::packet::{Question, Records, verify_checksums};
use events::talk::Gist;
use events::text::printable;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let length = bytes.len() as u32;
    let Some(packet) = Packet::parse(bytes, length) else { return };
    verify_checksums(&packet, bytes);
    if let Some(question) = bytes.get(packet.payload_offset..).and_then(Question::parse) {
        assert_eq!(printable(&question.name), question.name);
    }
    let payload = bytes.get(packet.payload_offset..).unwrap_or_default();
    Gist::of(&packet, payload);
    Records::parse(payload);
    // A recording keeps only this much, and must be read the same way.
    let kept = &bytes[..bytes.len().min(packet.kept_length(0))];
    assert_eq!(Packet::parse(kept, length), Some(packet));
});
