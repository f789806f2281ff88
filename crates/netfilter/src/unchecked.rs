//! The decoders on bytes that no kernel has checked, for the fuzzer.

use super::legacy::{Outline, decode_table};
use super::nft::decode_rule;
use super::render::iptables::Arguments;
use super::render::nft::Writer;
use super::table::Family;
use events::link::Namespace;
use netlink::Attributes;

/// A rule's netlink attributes, as nft and as iptables would write it.
pub fn rule(family: u8, attributes: &[u8]) -> Option<[String; 2]> {
    let entry = decode_rule(Family::from_number(family)?, Attributes(attributes));
    let nft = Writer::new(&entry, &[], &Namespace::default()).rule();
    Some([nft, Arguments::of(&entry).text("INPUT")])
}

/// How many rules and chains a table of iptables-legacy holds.
pub fn legacy_table(v6: bool, info: [u8; 84], entries: &[u8]) -> Option<usize> {
    decode_table(&Outline { name: "filter".into(), v6, info }, entries).map(|table| table.size())
}
