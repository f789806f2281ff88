//! Rewrites DNS messages in place. Whatever cannot be read, or is cut short, becomes zeros.

use super::Redactor;
use crate::packet::Dns;

const HEADER: usize = 12;
const MOST_UNFINISHED: usize = 1024;

/// All before `at` is redacted.
struct Message<'a> {
    bytes: &'a mut [u8],
    at: usize,
    with: &'a mut Redactor,
}

impl Message<'_> {
    /// Leaves so many bytes as they are.
    fn keep<const N: usize>(&mut self) -> Option<[u8; N]> {
        let kept = self.bytes[self.at..].first_chunk().copied();
        self.at = self.bytes.len().min(self.at + N);
        kept
    }

    fn name(&mut self) -> Option<()> {
        loop {
            let length = match self.keep()? {
                [0] => return Some(()),
                [0xc0..=0xff] => return self.keep::<1>().map(drop),
                [length @ 1..=63] => usize::from(length),
                _ => return None,
            };
            let end = self.bytes.len().min(self.at + length);
            let is_cut = end < self.at + length;
            let label = &mut self.bytes[self.at..end];
            let ascii = label.iter().map(|&it| if it.is_ascii() { char::from(it) } else { 'x' });
            let text: String = ascii.collect();
            let other =
                if is_cut { self.with.start_of_dns_name(&text) } else { self.with.dns_name(&text) };
            label.copy_from_slice(other.as_bytes());
            self.at = end;
        }
    }

    fn sections(&mut self) -> Option<()> {
        let header: [u8; HEADER] = self.keep()?;
        let count = |at: usize| usize::from(u16::from_be_bytes([header[at], header[at + 1]]));
        for _ in 0..count(4) {
            self.name()?;
            self.keep::<4>()?;
        }
        for _ in 0..count(6) + count(8) + count(10) {
            self.name()?;
            let [kind @ .., _, _, _, _, _, _, high, low] = self.keep::<10>()?;
            let end = self.bytes.len().min(self.at + usize::from(u16::from_be_bytes([high, low])));
            let mut data = Message { bytes: &mut self.bytes[..end], at: self.at, with: self.with };
            data.record(u16::from_be_bytes(kind));
            data.blank_the_rest();
            self.at = end;
        }
        Some(())
    }

    fn record(&mut self, kind: u16) -> Option<()> {
        match kind {
            // A and AAAA
            1 | 28 => {
                self.with.raw_address(&mut self.bytes[self.at..]);
                self.at = self.bytes.len();
            }
            // NS, CNAME, PTR and DNAME
            2 | 5 | 12 | 39 => self.name()?,
            // SOA
            6 => (self.name()?, self.name()?, self.keep::<20>()?).0,
            // MX, SVCB and HTTPS
            15 | 64 | 65 => (self.keep::<2>()?, self.name()?).1,
            // SRV
            33 => (self.keep::<6>()?, self.name()?).1,
            _ => {}
        }
        Some(())
    }

    fn blank_the_rest(&mut self) {
        self.bytes[self.at..].fill(0);
    }
}

impl Redactor {
    pub(super) fn dns_message(&mut self, bytes: &mut [u8]) {
        let mut message = Message { bytes, at: 0, with: self };
        message.sections();
        message.blank_the_rest();
    }

    /// `may_be_dns` is the segment's own word for it. What is no DNS becomes zeros.
    pub(super) fn tcp_payload(&mut self, seq: u32, payload: &mut [u8], may_be_dns: bool) {
        let opens = |message: &[u8]| message.len() < HEADER || Dns::parse(message).is_some();
        let earlier = match self.unfinished.get(&seq) {
            Some(earlier) => earlier.clone(),
            None if may_be_dns && opens(payload.get(2..).unwrap_or_default()) => Vec::new(),
            None => return payload.fill(0),
        };
        let mut stream = [&earlier[..], payload].concat();
        let mut rest = &mut stream[..];
        while !rest.is_empty() {
            let size = rest.first_chunk().map_or(0, |it| usize::from(u16::from_be_bytes(*it))) + 2;
            // The next segment is DNS too, even if it is too short to look so.
            if size >= rest.len() {
                let begun = if size > rest.len() { rest.to_vec() } else { Vec::new() };
                if self.unfinished.len() >= MOST_UNFINISHED {
                    self.unfinished.clear();
                }
                self.unfinished.insert(seq.wrapping_add(payload.len() as u32), begun);
            }
            let framed;
            (framed, rest) = rest.split_at_mut(size.min(rest.len()));
            match framed.get_mut(2..) {
                Some(message) if opens(message) => self.dns_message(message),
                Some(message) => message.fill(0),
                None => {}
            }
        }
        payload.copy_from_slice(&stream[earlier.len()..]);
    }
}
