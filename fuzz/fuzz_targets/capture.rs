//! Whole files: the containers, the records, and the analysis and views behind them.

#![no_main]

use std::io::Cursor;

use events::recording::Reader;
use events::text::printable;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(reader) = Reader::new("input", Cursor::new(bytes.to_vec())) else { return };
    let output = svctrace::in_every_view(reader).expect("writing to memory cannot fail");
    for line in String::from_utf8(output).expect("the output is UTF-8").split('\n') {
        assert_eq!(printable(line), line);
    }
});
