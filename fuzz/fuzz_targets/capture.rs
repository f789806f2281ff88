//! Whole files: the containers, the records, and the analysis and views behind them.

#![no_main]

use std::io::{Cursor, Result};

use svctrace::analysis::{Analysis, Options, Update};
use svctrace::recording::Reader;
use svctrace::text::printable;
use svctrace::view::html::{Digest, page};
use svctrace::view::terminal::Page;
use svctrace::view::{Json, Summary, Terminal, View};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(reader) = Reader::new("input", Cursor::new(bytes.to_vec())) else { return };
    let output = all_views(reader).expect("writing to memory cannot fail");
    for line in String::from_utf8(output).expect("the output is UTF-8").split('\n') {
        assert_eq!(printable(line), line);
    }
});

fn all_views(reader: Reader) -> Result<Vec<u8>> {
    let mut analysis = Analysis::new(Options::default());
    let mut terminal = Terminal::new(Page { columns: Some(80), has_colour: false }, true, false);
    let mut json = Json { hide_healthy: false };
    let (mut digest, mut summary, mut out) = (Digest::default(), Summary::default(), Vec::new());
    for entry in reader.flatten() {
        digest.note(&entry);
        analysis.push(&entry);
        while let Some(update) = analysis.next_update() {
            if let Update::Final(report) = update {
                summary.add(&report);
                digest.add(&report);
                terminal.flow(&mut out, &report)?;
                json.flow(&mut out, &report)?;
            }
        }
    }
    terminal.end(&mut out, &summary)?;
    json.end(&mut out, &summary)?;
    out.extend(page(&digest, &summary).bytes());
    Ok(out)
}
