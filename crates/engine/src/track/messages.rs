//! Cuts one direction of a TCP connection into DNS messages, each of which has its length first.

use bytes::Bytes;
use events::packet::Dns;

use crate::locate::is_at_or_after;

const PREFIX: usize = 2;
/// The rest of a longer message is only counted.
const MOST_KEPT: usize = 4096;

#[derive(Default)]
pub struct Messages {
    next: Option<u32>,
    /// Where the next message begins is not known, until a segment opens with one.
    is_lost: bool,
    /// The start of the message under way, and how many of its bytes have gone by.
    head: Vec<u8>,
    passed: usize,
    /// Some data could not be read.
    pub has_gap: bool,
}

impl Messages {
    /// Takes a segment's `length` bytes of data, of which some were captured. Gives the messages that it ends.
    pub fn feed(&mut self, seq: u32, length: usize, captured: &[u8]) -> Vec<Bytes> {
        let end = seq.wrapping_add(length as u32);
        let mut at = match self.next {
            Some(next) if is_at_or_after(next, end) => return Vec::new(),
            Some(next) if is_at_or_after(next, seq) && !self.is_lost => {
                next.wrapping_sub(seq) as usize
            }
            known => {
                let is_start = captured.len() == PREFIX
                    || captured.get(PREFIX..).and_then(Dns::parse).is_some();
                let has_gap = self.has_gap || known.is_some() || !is_start;
                *self = Self { has_gap, is_lost: !is_start, next: Some(end), ..Self::default() };
                if !is_start {
                    return Vec::new();
                }
                0
            }
        };
        self.next = Some(end);
        let mut messages = Vec::new();
        while at < length {
            let take = (self.size().unwrap_or(PREFIX) - self.passed).min(length - at);
            let part = captured.get(at..).map_or(&[][..], |rest| &rest[..take.min(rest.len())]);
            if self.passed < PREFIX && part.len() < take {
                *self = Self { has_gap: true, is_lost: true, next: Some(end), ..Self::default() };
                break;
            }
            if self.head.len() == self.passed {
                self.head.extend(part.iter().take(MOST_KEPT - self.passed));
            }
            (self.passed, at) = (self.passed + take, at + take);
            if self.size() == Some(self.passed) {
                messages.push(Bytes::from(std::mem::take(&mut self.head)).slice(PREFIX..));
                self.passed = 0;
            }
        }
        messages
    }

    /// The stream starts here, so its first segment may be of any size.
    pub fn start_at(&mut self, seq: u32) {
        self.next.get_or_insert(seq);
    }

    fn size(&self) -> Option<usize> {
        self.head.first_chunk().map(|&prefix| PREFIX + usize::from(u16::from_be_bytes(prefix)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_the_same_however_the_stream_is_cut_and_repeated() {
        let sent = [vec![7; 30], vec![], vec![9; 300]];
        let stream: Vec<u8> = sent
            .iter()
            .flat_map(|it| [&(it.len() as u16).to_be_bytes()[..], it].concat())
            .collect();
        for size in 1..=stream.len() {
            let (mut messages, first) = (Messages::default(), u32::MAX - 40);
            messages.start_at(first);
            let segments = stream.chunks(size).enumerate().flat_map(|segment| [segment; 2]);
            let feed = |(at, data): (usize, &[u8])| {
                messages.feed(first.wrapping_add((at * size) as u32), data.len(), data)
            };
            assert_eq!(segments.flat_map(feed).collect::<Vec<_>>(), sent);
            assert!(!messages.has_gap);
        }
    }
}
