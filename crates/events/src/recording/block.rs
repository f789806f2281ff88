//! Builds one little-endian pcapng block at the end of a buffer.

use std::io;

use rmp_serde::encode::{Error, write_named};
use serde::Serialize;

use super::LARGEST_BLOCK;
use super::format::option;

const LONGEST_TEXT: usize = 8 << 10;

pub struct Block<'a> {
    buffer: &'a mut Vec<u8>,
    start: usize,
}

impl<'a> Block<'a> {
    #[inline]
    pub fn open(buffer: &'a mut Vec<u8>, kind: u32) -> Self {
        let mut block = Self { start: buffer.len(), buffer };
        block.words([kind, 0]);
        block
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    #[inline]
    pub fn words<const N: usize>(&mut self, words: [u32; N]) {
        self.bytes(words.map(u32::to_le_bytes).as_flattened());
    }

    #[inline]
    pub fn pad(&mut self) {
        let padded = self.buffer.len().next_multiple_of(4);
        if padded != self.buffer.len() {
            self.bytes(&[0; 4]);
            self.buffer.truncate(padded);
        }
    }

    #[inline(always)]
    pub fn option(&mut self, code: u16, value: &[u8]) {
        self.words([u32::from(code) | (value.len() as u32) << 16]);
        self.bytes(value);
        self.pad();
    }

    #[inline]
    pub fn word_option(&mut self, code: u16, value: u32) {
        self.words([u32::from(code) | 4 << 16, value]);
    }

    /// Leaves out an empty text, and cuts a very long one.
    #[inline(always)]
    pub fn text(&mut self, code: u16, text: &str) {
        if !text.is_empty() {
            self.option(code, &text.as_bytes()[..text.floor_char_boundary(LONGEST_TEXT)]);
        }
    }

    /// MessagePack with named fields, so that later releases can add some.
    pub fn encode(&mut self, value: &impl Serialize) -> io::Result<()> {
        write_named(self.buffer, value).map_err(|error| self.abandon(error))
    }

    pub fn encoded_option(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.own_option(|out| write_named(out, value))
    }

    #[inline]
    pub fn own_option(
        &mut self,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), Error>,
    ) -> io::Result<()> {
        self.words([option::SVCTRACE.into()]);
        let start = self.buffer.len();
        fill(self.buffer).map_err(|error| self.abandon(error))?;
        let length = u16::try_from(self.buffer.len() - start)
            .map_err(|_| self.abandon("an observation is too large for a pcapng option"))?;
        self.buffer[start - 2..start].copy_from_slice(&length.to_le_bytes());
        self.pad();
        Ok(())
    }

    #[inline]
    pub fn close_with_options(mut self) -> io::Result<()> {
        self.words([option::END.into()]);
        self.close()
    }

    #[inline(always)]
    pub fn close(mut self) -> io::Result<()> {
        self.pad();
        let length = self.buffer.len() - self.start + 4;
        if length > LARGEST_BLOCK {
            return Err(self.abandon("a record is past the size limit of a block"));
        }
        self.words([length as u32]);
        self.buffer[self.start + 4..self.start + 8].copy_from_slice(&(length as u32).to_le_bytes());
        Ok(())
    }

    /// Leaves only whole blocks in the buffer.
    #[cold]
    fn abandon(&mut self, why: impl ToString) -> io::Error {
        self.buffer.truncate(self.start);
        io::Error::other(why.to_string())
    }
}
