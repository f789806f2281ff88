//! An incident's file: a short recording that ends in its tally.
//!
//! The tally has a fixed size, so that it can be brought up to date in place, even on a full disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::block::Block;
use super::comment::Comment;
use super::format::{Identity, block, decode};
use super::input::Input;
use super::{Membership, Problem, ReadError, Reader, Writer};
use crate::incident::Tally;
use crate::{Entry, Record, Timestamp};

/// A block's type and length, and a record's time and node.
const RECORD_START: usize = 18;
const TALLY_ROOM: usize = 5610;
/// The tally's block, and that of the `End` record.
pub const TAIL: u64 = 5660;

/// An entry, with what its comment is to say.
pub type Kept<'a> = (&'a Entry, Option<Membership>, Option<&'a str>);

/// All but the tail. `run` is the same for all incidents of one watcher.
pub fn head<'a>(run: u64, kept: impl Iterator<Item = Kept<'a>> + Clone) -> io::Result<Vec<u8>> {
    let identity = Identity { run, is_incident: true, ..Identity::of_new_run() };
    let (mut writer, mut comment) =
        (Writer::in_section(Vec::new(), identity, 0)?, Comment::default());
    kept.clone().for_each(|(entry, ..)| writer.learn_names(entry));
    for (entry, membership, finding) in kept {
        match &entry.record {
            Record::Observation(seen) => {
                writer.write(entry, comment.of(seen, membership, finding))?
            }
            _ => writer.write(entry, "")?,
        }
    }
    writer.finish()
}

pub fn tail(time: Timestamp, tally: &Tally) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (record, room) in [(Record::Tally(Box::new(tally.clone())), TALLY_ROOM), (Record::End, 6)] {
        let mut body = rmp_serde::to_vec_named(&record).map_err(io::Error::other)?;
        if body.len() > room {
            return Err(io::Error::other("its counts do not fit"));
        }
        body.resize(room, 0);
        let mut block = Block::open(&mut bytes, block::RECORD);
        block.bytes(&[&time.0.to_le_bytes()[..], &[0; 2], &body].concat());
        block.close()?;
    }
    Ok(bytes)
}

/// `None` for any other file.
pub fn read_tail(file: &File) -> Option<(Timestamp, Tally)> {
    let mut bytes = [0; TAIL as usize];
    file.read_exact_at(&mut bytes, file.metadata().ok()?.len().checked_sub(TAIL)?).ok()?;
    bytes.starts_with(&block::RECORD.to_le_bytes()).then_some(())?;
    let Record::Tally(tally) = decode(&bytes[RECORD_START..])? else { return None };
    Some((Timestamp(u64::from_le_bytes(*bytes[8..].first_chunk()?)), *tally))
}

/// Puts each watcher's incidents together again. Merged as nodes of their own, they would show
/// the flows that they share twice.
#[derive(Default)]
pub(super) struct Reunion {
    runs: BTreeMap<u64, (String, Vec<Entry>)>,
}

impl Reunion {
    /// An error leaves what came before it.
    pub fn add(&mut self, name: &str, run: u64, reader: &mut Reader) -> Result<(), ReadError> {
        let (_, entries) = self.runs.entry(run).or_insert_with(|| (name.into(), Vec::new()));
        reader.try_for_each(|entry| entry.map(|entry| entries.push(entry)))
    }

    pub fn into_inputs(self) -> impl Iterator<Item = Result<Input, ReadError>> {
        self.runs.into_values().map(|(name, entries)| {
            let joined = join(entries).and_then(|file| Input::of_file(name.clone(), file));
            joined.map_err(|error| {
                let why = format!("cannot join it with the others in a temporary file: {error}");
                Problem::Io(io::Error::other(why)).of(&name)
            })
        })
    }
}

fn join(mut entries: Vec<Entry>) -> io::Result<File> {
    let rank = |entry: &Entry| match entry.record {
        Record::Start(_) => 0,
        Record::Tick => 2,
        Record::End => 3,
        _ => 1,
    };
    entries.sort_by_key(|entry| (entry.time, rank(entry)));
    let mut writer = Writer::new(tempfile::tempfile()?)?;
    let (start, end) = (entries.first(), entries.last());
    start.into_iter().try_for_each(|start| writer.write(start, ""))?;
    let is_copy = |a: &Entry, b: &Entry| match (&a.record, &b.record) {
        (Record::Tally(a), Record::Tally(b)) => a.file == b.file,
        _ => a == b,
    };
    for moment in entries.chunk_by(|a, b| a.time == b.time) {
        let mut written: Vec<&Entry> = Vec::new();
        for entry in moment.iter().filter(|it| !matches!(it.record, Record::Start(_) | Record::End))
        {
            // The bound keeps a made-up file, all of one time, from taking for ever.
            if !written.iter().take(256).any(|other| is_copy(other, entry)) {
                writer.write(entry, "")?;
                written.push(entry);
            }
        }
    }
    end.into_iter().try_for_each(|end| writer.write(&Entry { record: Record::End, ..*end }, ""))?;
    writer.finish()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::Protocol;
    use crate::incident::{Client, Flows};

    #[test]
    fn the_fullest_tally_fits_and_reads_back() {
        let address =
            |port| std::net::SocketAddr::from((std::net::Ipv6Addr::from_bits(u128::MAX), port));
        let mut tally = Tally {
            file: "f".repeat(100),
            cause: "c".repeat(60),
            target: Some((Protocol::Tcp, address(u16::MAX))),
            service: Some("s".repeat(200)),
            span: [i64::MIN; 2],
            rule: Some(u64::MAX),
            ..Tally::default()
        };
        let most = Flows { ok: u64::MAX, degraded: u64::MAX, failed: u64::MAX };
        (60_000..60_100).for_each(|port| *tally.via(Some(address(port))) = most);
        for n in 100..200 {
            let (name, device) = (Some(format!("{n:n>128}")), Some("d".repeat(15)));
            tally.note_client(|| Client { address: address(0).ip(), name, device });
        }
        let (bytes, mut file) =
            (tail(Timestamp(7), &tally).unwrap(), tempfile::tempfile().unwrap());
        assert_eq!(bytes.len() as u64, TAIL);
        file.write_all(&bytes).unwrap();
        assert_eq!(read_tail(&file), Some((Timestamp(7), tally)));
    }
}
