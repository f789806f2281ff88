//! Why an input cannot be read.

use std::io;

use super::container::Packing;
use super::format::LONGEST_FILLER;
use super::{FORMAT_VERSION, LARGEST_BLOCK};
use crate::text::printable;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", printable(.input))]
pub struct ReadError {
    pub input: String,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Io(io::Error),
    #[error("it is empty; the program that was to write it may have failed to start")]
    Empty,
    #[error(
        "it is text, not a capture; record with `svctrace trace -w FILE` or `tcpdump -w FILE`, \
         and keep other output out of the file"
    )]
    Text,
    #[error(
        "its line ends were changed in transit, as a terminal does; copy it again in binary, \
         without the -t of ssh or kubectl"
    )]
    LineEnds,
    #[error("it is {format}; unpack it first with `{tool}`")]
    Packed { format: &'static str, tool: &'static str },
    #[error("it is not a pcap or pcapng capture; `editcap -F pcapng` converts other formats")]
    NotACapture,
    #[error("it is cut short within its header, and holds no packets")]
    CutHeader,
    #[error(
        "it has recording format version {0}, and this svctrace reads up to version \
         {FORMAT_VERSION}; use a newer svctrace"
    )]
    NewerFormat(u32),
    #[error("it has {format} version {major}, which svctrace does not know")]
    UnknownVersion { format: &'static str, major: u16 },
    #[error(
        "the block at byte {offset} claims {length} bytes, past the limit of {} MiB; the file is \
         probably damaged",
        LARGEST_BLOCK >> 20
    )]
    TooLarge { offset: u64, length: u64 },
    #[error(
        "it has no packet in the {} MiB after byte {offset}, which is the limit; the file is \
         probably damaged",
        LONGEST_FILLER >> 20
    )]
    NoPackets { offset: u64 },
    #[error("it is damaged at byte {offset}: {what}")]
    Damaged { offset: u64, what: &'static str },
    #[error(
        "it has link type {0}; svctrace reads Ethernet, Linux cooked (SLL and SLL2), NFLOG, \
         loopback and raw IP captures"
    )]
    LinkType(u16),
    #[error("it holds several recordings joined end to end; give them as separate files")]
    Concatenated,
    #[error("the inputs hold more than {} nodes", u16::MAX)]
    TooManyNodes,
}

impl Problem {
    pub(super) fn of(self, input: &str) -> ReadError {
        ReadError { input: input.to_owned(), problem: self }
    }

    /// Names what an input is, given that it starts like no capture.
    pub(super) fn from_first_bytes(start: &[u8]) -> Self {
        let packed = |format, tool| Self::Packed { format, tool };
        let is_text = |byte: &u8| !byte.is_ascii_control() || b"\t\n\r\x1b".contains(byte);
        match start {
            [] => Self::Empty,
            _ if let Some(packing) = Packing::of(start) => packing.twice(),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => packed("compressed with xz", "xz -d"),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => packed("compressed with bzip2", "bzip2 -d"),
            [0x04, 0x22, 0x4d, 0x18, ..] => packed("compressed with LZ4", "lz4 -d"),
            [b'P', b'K', 3, 4, ..] => packed("a zip archive", "unzip"),
            _ if start.get(257..262) == Some(b"ustar") => packed("a tar archive", "tar -xf"),
            _ if start.starts_with(b"\r\n\r\r\r\n") || start.starts_with(b"\r\n\r\r\n") => {
                Self::LineEnds
            }
            // The byte-order marks of UTF-16, which PowerShell's `>` writes.
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Self::Text,
            _ if start.iter().take(32).all(is_text) => Self::Text,
            _ => Self::NotACapture,
        }
    }
}
