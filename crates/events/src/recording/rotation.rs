//! Keeps a recording within a size cap, as two files of half the cap each.
//!
//! FILE is the newest part and FILE.1 the one before. Each starts by repeating the nodes' starts
//! and their latest facts, which the analysis would not ask for again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use foldhash::HashMap;

use super::{Writer, create_private};
use crate::{Entry, NodeId, Query, Record, Timestamp};

pub const SMALLEST_CAP: u64 = 64 << 10;
/// The block that ends a part.
const CLOSING_BYTES: u64 = 12;
const MOST_REPEATED_BYTES: u64 = 4 << 20;

pub struct Rotation {
    path: PathBuf,
    part_size: u64,
    starts: BTreeMap<NodeId, Entry>,
    /// With their sizes in the file, by the order in which they came.
    facts: BTreeMap<u64, (Entry, u64)>,
    fact_order: HashMap<(NodeId, Query), u64>,
    facts_size: u64,
    facts_seen: u64,
}

/// Where the part before the newest is kept.
pub fn older_part(path: &Path) -> PathBuf {
    path.with_added_extension("1")
}

impl Rotation {
    pub fn new(path: &Path, cap: u64) -> io::Result<Self> {
        if !fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_file()) {
            return Err(io::Error::other("only a regular file can be rotated"));
        }
        Ok(Self {
            path: path.to_owned(),
            part_size: cap / 2 - CLOSING_BYTES,
            starts: BTreeMap::new(),
            facts: BTreeMap::new(),
            fact_order: HashMap::default(),
            facts_size: 0,
            facts_seen: 0,
        })
    }

    /// Runs `write`, in a new part if its blocks do not fit into this one.
    pub fn write(
        &mut self,
        writer: &mut Writer<File>,
        entry: &Entry,
        write: impl Fn(&mut Writer<File>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut before = writer.size();
        write(writer)?;
        if writer.size() > self.part_size {
            writer.take_back_to(before);
            self.rotate(writer, entry.time)?;
            before = writer.size();
            write(writer)?;
        }
        self.remember(entry, writer.size() - before);
        Ok(())
    }

    fn rotate(&mut self, writer: &mut Writer<File>, now: Timestamp) -> io::Result<()> {
        writer.close_part()?;
        fs::rename(&self.path, older_part(&self.path))?;
        let facts = self.facts.values().map(|(entry, _)| entry);
        let repeated: Vec<_> = (self.starts.values().chain(facts))
            .map(|entry| Entry { time: now, ..entry.clone() })
            .collect();
        writer.next_part(create_private(&self.path)?, &repeated)
    }

    fn remember(&mut self, entry: &Entry, size: u64) {
        let fact = match &entry.record {
            Record::Fact(fact) => fact,
            Record::Start(_) => return drop(self.starts.insert(entry.node, entry.clone())),
            Record::End => return drop(self.starts.remove(&entry.node)),
            _ => return,
        };
        self.facts_seen += 1;
        let replaced = self.fact_order.insert((entry.node, fact.query.clone()), self.facts_seen);
        if let Some((_, size)) = replaced.and_then(|order| self.facts.remove(&order)) {
            self.facts_size -= size;
        }
        self.facts.insert(self.facts_seen, (entry.clone(), size));
        self.facts_size += size;
        while self.facts_size > (self.part_size / 4).min(MOST_REPEATED_BYTES)
            && let Some((_, (oldest, size))) = self.facts.pop_first()
        {
            self.facts_size -= size;
            if let Record::Fact(fact) = oldest.record {
                self.fact_order.remove(&(oldest.node, fact.query));
            }
        }
    }
}
