//! All the views at once, for the fuzzer.

use std::io::Result;

use engine::{Analysis, Options, Update};
use events::recording::Reader;

use super::html::{Digest, page};
use super::terminal::Page;
use super::{Json, Summary, Terminal, View};

pub fn in_every_view(reader: Reader) -> Result<Vec<u8>> {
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
    summary.close();
    terminal.end(&mut out, &summary)?;
    json.end(&mut out, &summary)?;
    out.extend(page(&digest, &summary).bytes());
    Ok(out)
}
