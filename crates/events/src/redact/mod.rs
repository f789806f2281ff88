//! Replaces the names and addresses of a stream with others, in a way that keeps its findings.
//!
//! The stream is redacted before it is analysed, so no output can hold what the stream does not.
//! One key always gives the same replacements.

mod addresses;
mod dns;
mod packets;
mod records;
mod words;

use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use foldhash::HashMap;
use siphasher::sip::SipHasher;

pub const KEY_BYTES: usize = 16;
/// Replacements that are kept, so as not to be worked out again.
const MOST_REMEMBERED: usize = 16_384;

pub struct Redactor {
    key: SipHasher,
    addresses: HashMap<IpAddr, IpAddr>,
    words: HashMap<String, String>,
    /// It was left as it is, at the end of a segment, so the word that it begins must keep it.
    kept_start: String,
    /// The start of each DNS message that a TCP segment broke off, by the next one's sequence number.
    unfinished: HashMap<u32, Vec<u8>>,
}

pub trait Redact {
    fn redact(&mut self, with: &mut Redactor);
}

impl Redactor {
    pub fn new(key: &[u8; KEY_BYTES]) -> Self {
        let (addresses, words, kept_start, unfinished) = Default::default();
        Self { key: SipHasher::new_with_key(key), addresses, words, kept_start, unfinished }
    }

    pub fn copy<T: Redact + Clone>(&mut self, value: &T) -> T {
        let mut copy = value.clone();
        copy.redact(self);
        copy
    }

    fn random(&self, seed: impl Hash) -> u64 {
        let mut hasher = self.key;
        seed.hash(&mut hasher);
        hasher.finish()
    }
}
