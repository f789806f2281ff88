//! Where the entries that a recording keeps are written: with their comments, and within a size.

use std::fs::File;
use std::io;
use std::path::Path;

use super::comment::Comment;
use super::devices::DeviceChoice;
use super::idle::IdleFilter;
use super::rotation::Rotation;
use super::{Keep, Membership, Moved, RecorderOptions, Writer, restart};
use crate::{Entry, Record, Timestamp};

pub struct Output {
    file: Parts,
    devices: Option<DeviceChoice>,
    idle: Option<IdleFilter>,
    comment: Comment,
    last_packet: Timestamp,
    pub moved: Vec<Moved>,
}

struct Parts {
    writer: Writer<File>,
    rotation: Option<Rotation>,
}

impl Output {
    pub fn create(path: &Path, options: &RecorderOptions) -> io::Result<Self> {
        let (mut writer, moved) = restart::open(path, options)?;
        let devices = (!options.devices.is_empty()).then(|| DeviceChoice::new(&options.devices));
        writer.is_plain = devices.is_some();
        let rotation = options.cap.map(|cap| Rotation::new(path, cap)).transpose()?;
        Ok(Self {
            file: Parts { writer, rotation },
            devices,
            idle: (options.keep == Keep::FailedFlows).then(|| IdleFilter::new(options.hold)),
            comment: Comment::default(),
            last_packet: Timestamp(0),
            moved,
        })
    }

    /// Takes the names of nodes and namespaces from an entry, which may be written later.
    pub fn learn_names(&mut self, entry: &Entry) {
        self.file.writer.learn_names(entry);
        self.devices.iter_mut().for_each(|devices| devices.learn_names(entry));
    }

    pub fn takes(&mut self, entry: &Entry) -> bool {
        match (&entry.record, &mut self.devices) {
            (Record::Observation(seen), Some(devices)) => devices.takes(entry.node, seen),
            (Record::Observation(_), None) => true,
            (Record::Fact(_) | Record::Call(_) | Record::Tally(_), Some(_)) => false,
            _ => self.idle.as_mut().is_none_or(|idle| idle.lets_through(entry)),
        }
    }

    pub fn write(
        &mut self,
        entry: &Entry,
        membership: Option<Membership>,
        finding: Option<&str>,
    ) -> io::Result<()> {
        if !self.takes(entry) {
            return Ok(());
        }
        let mut comment = "";
        if let Record::Observation(observation) = &entry.record {
            comment = self.comment.of(observation, membership, finding);
            self.last_packet = self.last_packet.max(entry.time);
        }
        if let (Record::Observation(_) | Record::Call(_), Some(idle)) =
            (&entry.record, &mut self.idle)
        {
            for fact in idle.end(entry.time) {
                self.file.emit(&fact, |writer| writer.write(&fact, ""))?;
            }
        }
        self.file.emit(entry, |writer| writer.write(entry, comment))
    }

    /// Shows a packet again, after the latest one.
    pub fn write_copy(&mut self, packet: Entry, comment: &str) -> io::Result<()> {
        let copy = Entry { time: self.last_packet, ..packet };
        self.file.emit(&copy, |writer| writer.write_copy(&copy, comment))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.writer.flush()
    }

    pub fn finish(self) -> io::Result<()> {
        let file = self.file.writer.finish()?;
        // Some file systems report a full disk no sooner.
        if file.metadata()?.is_file() {
            file.sync_data()?;
        }
        let complaint = self.devices.and_then(|devices| devices.complaint());
        complaint.map_or(Ok(()), |complaint| Err(io::Error::other(complaint)))
    }
}

impl Parts {
    fn emit(
        &mut self,
        entry: &Entry,
        write: impl Fn(&mut Writer<File>) -> io::Result<()>,
    ) -> io::Result<()> {
        match &mut self.rotation {
            Some(rotation) => rotation.write(&mut self.writer, entry, write),
            None => write(&mut self.writer),
        }
    }
}
