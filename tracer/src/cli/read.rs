//! `svctrace read`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::args::{Output, Select};
use super::session::Session;
use super::{Outcome, record};
use crate::view::StatusLine;
use events::Record;
use events::recording::{Progress, ReadError, Replay};

const SHOW_EVERY: Duration = Duration::from_millis(100);
const EXAMPLES: &str = "\
Examples:
  svctrace read node1.pcapng node2.pcapng --html report.html
  svctrace read node1.pcapng --failed -w failed.pcapng
  svctrace read node1.pcapng --device eth0 -w eth0.pcapng
  sudo tcpdump -U -i any -w - port 53 | svctrace read -";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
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
    /// Record only what passed this device of the node, or of the node or pod named; may repeat
    #[arg(long, value_name = "[PLACE:]DEVICE", requires = "write", help_heading = "Record")]
    device: Vec<String>,
}

pub fn run(Args { files, select, mut output, record, device }: Args) -> Result<Outcome> {
    record.check_against(&files, &output)?;
    let progress = Progress::default();
    let mut replay = open(&files, &progress)?;
    replay.cut_packets_to(record.snaplen.unwrap_or(0));
    let is_pipe = progress.total().is_none();
    if is_pipe {
        outlast_first_interrupt()?;
    }
    let nodes = replay.starts().to_vec();
    output.timeout = output.timeout.or(nodes.iter().filter_map(|node| node.timeout).max());
    output.slow = output.slow.or(nodes.iter().filter_map(|node| node.slow).max());
    let selection = select.selection().for_replay_of(&nodes);
    let recording = record.create_subset(&selection, &output, device)?;
    let mut session = Session::begin(&output, selection, recording, &nodes)?;
    session.show_progress(move || progress.to_string());

    let (mut failure, mut shown_at) = (None, Instant::now());
    for entry in replay.by_ref() {
        match entry {
            Ok(entry) => {
                let is_tick = entry.record == Record::Tick;
                session.push(entry)?;
                // The next read of a pipe may wait for long.
                if is_tick && (is_pipe || shown_at.elapsed() >= SHOW_EVERY) {
                    session.flush()?;
                    shown_at = Instant::now();
                }
            }
            Err(error) => failure = Some(error.into()),
        }
        if session.is_unread() && record.write.is_none() && output.html.is_none() {
            break;
        }
    }
    replay.take_warnings().iter().for_each(|warning| session.warn(warning));
    session.finish(failure.map_or(Ok(()), Err))
}

/// A merge reads its inputs through once before it can begin.
fn open(files: &[PathBuf], progress: &Progress) -> Result<Replay, ReadError> {
    let (opening, opened) = channel::<()>();
    std::thread::scope(|scope| {
        if let Some(mut status) = StatusLine::new().filter(|_| files.len() > 1) {
            scope.spawn(move || {
                while opened.recv_timeout(SHOW_EVERY) == Err(RecvTimeoutError::Timeout) {
                    status.draw_text(|| format!("{progress}, comparing clocks"));
                }
            });
        }
        let _until_opened = opening;
        Replay::open(files, progress)
    })
}

/// Ctrl-C also stops the program that feeds the pipe, whose last packets then end the stream in
/// good order. A second one ends svctrace at once.
fn outlast_first_interrupt() -> std::io::Result<()> {
    let was_interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, was_interrupted.clone())?;
    flag::register(SIGINT, was_interrupted).map(drop)
}
