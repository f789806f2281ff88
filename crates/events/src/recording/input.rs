//! The files and pipes that `read` was given.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::container::Packing;
use super::file::{duplicate, is_standard_stream};
use super::{Problem, ReadError, Reader};

/// Bytes read and bytes to read, for another thread to show.
#[derive(Clone, Default)]
pub struct Progress {
    done: Arc<AtomicU64>,
    total: Arc<AtomicU64>,
}

impl Progress {
    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    /// Unknown for a pipe.
    pub fn total(&self) -> Option<u64> {
        Some(self.total.load(Relaxed)).filter(|&total| total > 0)
    }

    pub(super) fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.total() {
            Some(total) => write!(out, "{}% read", (self.done() * 100 / total).min(100)),
            None => write!(out, "{:.1} MB read", self.done() as f64 / 1e6),
        }
    }
}

pub struct Input {
    pub name: String,
    file: Arc<File>,
    /// Absent for a pipe.
    pub size: Option<u64>,
    /// Device and inode.
    pub id: (u64, u64),
}

impl Input {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let is_stdin = is_standard_stream(path);
        let name = if is_stdin { "stdin".into() } else { path.to_string_lossy().into_owned() };
        let open = || {
            let file = if is_stdin { duplicate(io::stdin().as_fd()) } else { File::open(path) }?;
            if file.metadata()?.is_dir() {
                return Err(io::Error::other("it is a directory; name the captures in it"));
            }
            if file.is_terminal() {
                return Err(io::Error::other("it is a terminal; pipe a capture in or name a file"));
            }
            Self::of_file(name.clone(), file)
        };
        open().map_err(|error| Problem::Io(error).of(&name))
    }

    pub fn of_file(name: String, file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let size = metadata.is_file().then_some(metadata.len());
        Ok(Self { name, file: Arc::new(file), size, id: (metadata.dev(), metadata.ino()) })
    }

    /// Copies a pipe to a private, nameless file, so that it can be read twice.
    pub fn make_rereadable(&mut self) -> Result<(), ReadError> {
        if self.size.is_some() {
            return Ok(());
        }
        let copy = || {
            let mut file = tempfile::tempfile()?;
            io::copy(&mut &*self.file, &mut file).map(|size| (file, size))
        };
        let (file, size) = copy().map_err(|error| {
            let why = format!("cannot copy it to a temporary file for merging: {error}");
            Problem::Io(io::Error::other(why)).of(&self.name)
        })?;
        (self.file, self.size) = (Arc::new(file), Some(size));
        Ok(())
    }

    pub fn read_once(&self, progress: &Progress) -> Result<Reader, ReadError> {
        Reader::new(&self.name, self.counted(progress))
    }

    /// Reads the parts of one recording from their start, one after the other.
    pub fn reread(parts: &[Self], progress: &Progress) -> Result<Reader, ReadError> {
        let mut all: Box<dyn Read + Send> = Box::new(io::empty());
        for part in parts {
            (&*part.file).rewind().map_err(|error| Problem::Io(error).of(&part.name))?;
            all = Box::new(all.chain(part.unpacked(progress)?));
        }
        Reader::new(parts.last().map_or("", |part| &part.name), all)
    }

    /// logrotate gzips some parts and not others.
    fn unpacked(&self, progress: &Progress) -> Result<Box<dyn Read + Send>, ReadError> {
        let mut magic = [0; 4];
        self.file.read_at(&mut magic, 0).map_err(|error| Problem::Io(error).of(&self.name))?;
        let Some(packing) = Packing::of(&magic) else {
            return Ok(Box::new(self.counted(progress)));
        };
        let unpacked = packing.unpack(self.counted(progress));
        let mut unpacked =
            BufReader::new(unpacked.map_err(|error| Problem::Io(error).of(&self.name))?);
        match unpacked.fill_buf().ok().and_then(Packing::of) {
            Some(inner) => Err(inner.twice().of(&self.name)),
            None => Ok(Box::new(unpacked)),
        }
    }

    fn counted(&self, progress: &Progress) -> Counted {
        Counted { file: self.file.clone(), done: progress.done.clone() }
    }
}

struct Counted {
    file: Arc<File>,
    done: Arc<AtomicU64>,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&*self.file).read(buffer)?;
        self.done.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}
