//! Decodes sets, maps and their elements.

use super::decode_comment;
use crate::statement::Verdict;
use crate::table::{Element, Set, Value};
use netlink::Attributes;

const SET_FLAGS: u16 = 3;
const SET_KEY_LEN: u16 = 5;
const ANONYMOUS: u32 = 0x1;
const INTERVAL: u32 = 0x4;
const MAP: u32 = 0x8;
const TIMEOUT: u32 = 0x10;
const DYNAMIC: u32 = 0x20;
const CONCATENATED: u32 = 0x80;

const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_FLAGS: u16 = 3;
const ELEMENT_USERDATA: u16 = 6;
const ELEMENT_KEY_END: u16 = 10;
const INTERVAL_END: u32 = 1;

pub const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;

pub struct Header {
    flags: u32,
    key_len: usize,
}

/// An element as the kernel stores it: a plain interval is a start, and an end just past it.
pub struct Stored {
    element: Element,
    ends_interval: bool,
}

impl Header {
    pub fn decode(set: Attributes) -> Option<Self> {
        let key_len = set.be32(SET_KEY_LEN)? as usize;
        Some(Self { flags: set.be32(SET_FLAGS).unwrap_or(0), key_len })
    }

    fn is_volatile(&self) -> bool {
        self.flags & (TIMEOUT | DYNAMIC) != 0
    }

    /// Membership of a volatile set is undecided whatever it holds now.
    pub fn is_worth_reading(&self) -> bool {
        !self.is_volatile() || self.flags & MAP != 0
    }

    pub fn with(self, name: &str, stored: Vec<Stored>) -> Set {
        let in_pairs = self.flags & (INTERVAL | CONCATENATED) == INTERVAL
            && stored.iter().all(|stored| stored.element.last.is_none());
        let mut elements: Vec<_> = if in_pairs {
            join_intervals(stored)
        } else {
            stored.into_iter().map(|stored| stored.element).collect()
        };
        elements.sort_by(|a, b| (a.key.is_empty(), &a.key).cmp(&(b.key.is_empty(), &b.key)));
        Set {
            name: name.into(),
            anonymous: self.flags & ANONYMOUS != 0,
            volatile: self.is_volatile(),
            key_len: self.key_len,
            elements,
        }
    }
}

fn join_intervals(mut stored: Vec<Stored>) -> Vec<Element> {
    stored
        .sort_by(|a, b| (&a.element.key, b.ends_interval).cmp(&(&b.element.key, a.ends_interval)));
    let mut stored = stored.into_iter().peekable();
    let mut elements = Vec::new();
    while let Some(Stored { mut element, ends_interval }) = stored.next() {
        if ends_interval {
            continue;
        }
        if !element.key.is_empty() {
            let top = || vec![0xff; element.key.len()].into();
            element.last = Some(stored.peek().map_or_else(top, |next| before(&next.element.key)));
        }
        elements.push(element);
    }
    elements
}

/// The big-endian number one below this.
fn before(key: &[u8]) -> Box<[u8]> {
    let mut key = Box::<[u8]>::from(key);
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    key
}

pub fn decode_element(found: Attributes) -> Stored {
    let element = Element {
        key: found.nested(ELEMENT_KEY).get(DATA_VALUE).unwrap_or_default().into(),
        last: found.nested(ELEMENT_KEY_END).get(DATA_VALUE).map(Box::from),
        value: decode_value(found.nested(ELEMENT_DATA)),
        comment: found.get(ELEMENT_USERDATA).and_then(decode_comment),
    };
    Stored { element, ends_interval: found.be32(ELEMENT_FLAGS).unwrap_or(0) & INTERVAL_END != 0 }
}

pub fn decode_value(data: Attributes) -> Option<Value> {
    match data.get(DATA_VALUE) {
        Some(bytes) => Some(Value::Bytes(bytes.into())),
        None => decode_verdict(data).map(Value::Verdict),
    }
}

pub fn decode_verdict(data: Attributes) -> Option<Verdict> {
    let verdict = data.nested(DATA_VERDICT);
    Some(match verdict.be32(VERDICT_CODE)?.cast_signed() {
        libc::NF_DROP => Verdict::Drop,
        libc::NFT_CONTINUE | libc::NFT_BREAK => Verdict::Continue,
        libc::NFT_JUMP => Verdict::Jump(verdict.string(VERDICT_CHAIN)?.into()),
        libc::NFT_GOTO => Verdict::Goto(verdict.string(VERDICT_CHAIN)?.into()),
        libc::NFT_RETURN => Verdict::Return,
        _ => Verdict::Accept,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn starts_and_ends_become_closed_intervals() {
        let stored =
            [(0xf000, false), (0x300, true), (0x200, false), (0x200, true), (53, false), (0, true)]
                .map(|(key, ends_interval): (u16, bool)| Stored {
                    element: Element { key: key.to_be_bytes().into(), ..Element::default() },
                    ends_interval,
                });
        let set = Header { flags: INTERVAL, key_len: 2 }.with("ports", stored.into());
        let intervals: Vec<_> =
            set.elements.iter().map(|e| [&e.key, e.last_key()].concat()).collect();
        assert_eq!(intervals, [[0, 53, 1, 0xff], [2, 0, 2, 0xff], [0xf0, 0, 0xff, 0xff]]);
    }
}
