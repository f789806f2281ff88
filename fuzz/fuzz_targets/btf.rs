//! A kernel's and a module's type information.

#![no_main]

#[path = "../../tracer/src/capture/btf.rs"]
#[allow(dead_code, reason = "reading files is not fuzzed")]
mod btf;

use btf::{Btf, Part};

/// A header that fits, since chance would hardly ever make one.
fn part(types: &[u8], strings: &[u8]) -> Option<Part> {
    let [types_length, strings_length] = [types, strings].map(|bytes| bytes.len() as u32);
    let header = [0x1_eb9f, 24, 0, types_length, types_length, strings_length];
    Part::parse([header.map(u32::to_ne_bytes).as_flattened(), types, strings].concat())
}

libfuzzer_sys::fuzz_target!(|input: (&[u8], &[u8])| {
    let _ = Part::parse(input.0.to_vec());
    let Some(base) = part(input.0, b"\0a\0b\0") else { return };
    let module = part(input.1, b"c\0");
    let btf = Btf::new(&base, module.as_slice());
    for name in ["a", "b", "c"] {
        let _ = (btf.offset(&format!("{name}.b.c")), btf.size(name), btf.enumerators(name));
        let _ = (btf.anonymous_enumerator(name), btf.argument_struct(name, 1));
    }
});
