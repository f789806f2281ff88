//! A buffer that shows whole blocks of an input, which may be a pipe.

use std::io::{self, Cursor, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use crate::recording::Problem;

const FIRST_CAPACITY: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    Gzip,
    Zstd,
}

impl Packing {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // pzstd begins with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn unpack(self, packed: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
        Ok(match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(packed)),
            Self::Zstd => Box::new(zstd::Decoder::new(packed)?),
        })
    }

    /// Each layer can multiply the size by a thousand, so only one is unpacked.
    pub fn twice(self) -> Problem {
        match self {
            Self::Gzip => Problem::Packed { format: "gzipped more than once", tool: "gunzip" },
            Self::Zstd => Problem::Packed { format: "compressed more than once", tool: "zstd -d" },
        }
    }
}

pub struct Source {
    input: Box<dyn Read + Send>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    offset: u64,
    ended: bool,
    cut: bool,
    pub packing: Option<Packing>,
}

impl Source {
    pub fn unpacking(input: Box<dyn Read + Send>) -> Result<Self, Problem> {
        let mut source = Self::new(input, None);
        if let Some(packing) = Packing::of(source.peek(4)?) {
            source.buffer.truncate(source.end);
            let packed = Cursor::new(source.buffer).chain(source.input);
            source = Self::new(packing.unpack(packed).map_err(Problem::Io)?, Some(packing));
        }
        Ok(source)
    }

    fn new(input: Box<dyn Read + Send>, packing: Option<Packing>) -> Self {
        let buffer = vec![0; FIRST_CAPACITY];
        Self { input, buffer, start: 0, end: 0, offset: 0, ended: false, cut: false, packing }
    }

    /// Of the next byte, counted after unpacking.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The input has ended, and left bytes that were not taken or a compressed stream unfinished.
    pub fn was_cut(&self) -> bool {
        self.ended && (self.cut || self.start < self.end)
    }

    /// The next `length` bytes, or fewer at the end of the input.
    #[inline]
    pub fn peek(&mut self, length: usize) -> Result<&[u8], Problem> {
        if self.end - self.start < length {
            self.fill(length)?;
        }
        Ok(&self.buffer[self.start..self.end.min(self.start + length)])
    }

    /// Consumes bytes that `peek` has shown.
    #[inline]
    pub fn take(&mut self, length: usize) -> &[u8] {
        self.start += length;
        self.offset += length as u64;
        &self.buffer[self.start - length..self.start]
    }

    #[cold]
    fn fill(&mut self, length: usize) -> Result<(), Problem> {
        self.buffer.copy_within(self.start..self.end, 0);
        self.end -= self.start;
        self.start = 0;
        while self.end < length && !self.ended {
            // Grows with the bytes that arrive, not with what a header claims.
            if self.end == self.buffer.len() {
                self.buffer.resize(self.end * 2, 0);
            }
            match self.input.read(&mut self.buffer[self.end..]) {
                Ok(0) => self.ended = true,
                Ok(count) => self.end += count,
                Err(error) => self.survive(error)?,
            }
        }
        Ok(())
    }

    fn survive(&mut self, error: io::Error) -> Result<(), Problem> {
        match error.kind() {
            ErrorKind::Interrupted => {}
            ErrorKind::UnexpectedEof => (self.ended, self.cut) = (true, true),
            _ if self.packing.is_some() && error.raw_os_error().is_none() => {
                let what = match self.packing {
                    Some(Packing::Zstd) => "the zstd data is corrupt, or needs `zstd -d --long`",
                    _ => "the gzip data is corrupt",
                };
                return Err(Problem::Damaged { offset: self.offset + self.end as u64, what });
            }
            _ => return Err(Problem::Io(error)),
        }
        Ok(())
    }
}
