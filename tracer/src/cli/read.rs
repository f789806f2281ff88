//! `svctrace read`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::args::{Output, Select};
use super::session::Session;
use super::{Outcome, record};
use crate::model::Start;
use crate::model::select::Selection;
use crate::recording::{Progress, Replay, is_same_file};

#[derive(clap::Args)]
pub struct Args {
    /// Recordings, or pcap and pcapng captures, gzipped or not; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    select: Select,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    record: record::Args,
}

pub fn run(Args { files, select, mut output, record }: Args) -> Result<Outcome> {
    record.check(&output)?;
    if let Some(path) = &record.write {
        let is_input = files.iter().any(|file| is_same_file(file, path));
        ensure!(!is_input, "-w would overwrite the input {}; give it another name", path.display());
    }
    let mut replay = Replay::open(&files, &Progress::default())?;
    let nodes = replay.starts().to_vec();
    output.timeout = output.timeout.or(nodes.iter().filter_map(|node| node.timeout).max());
    let selection = selection(select.selection(), &nodes);
    let recording = record.create(&selection)?;
    let mut session = Session::begin(&output, selection, recording, &nodes)?;
    let mut failure = None;
    for entry in replay.by_ref() {
        match entry {
            Ok(entry) => session.push(entry)?,
            Err(error) => failure = Some(error),
        }
        if session.is_unread() {
            break;
        }
    }
    replay.take_warnings().iter().for_each(|warning| session.warn(warning));
    let outcome = session.finish()?;
    failure.map_or(Ok(outcome), |error| Err(error.into()))
}

/// With no selector, a replay shows the flows that its live runs showed.
fn selection(given: Selection, nodes: &[Start]) -> Selection {
    let mut ranges = given.service_cidrs.clone();
    ranges.extend(nodes.iter().flat_map(|node| &node.selection.service_cidrs));
    let recorded = nodes.first().map(|first| &first.selection);
    let shared = recorded.filter(|&first| nodes.iter().all(|node| node.selection == *first));
    let chosen = shared.filter(|_| given.is_default()).cloned().unwrap_or(given);
    Selection { service_cidrs: ranges, ..chosen }
}
