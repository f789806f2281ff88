//! The header and question of a DNS message.
//!
//! DNS crates parse whole messages only, and captures are often cut short. So one is used just for
//! the answer's records.

use std::fmt;
use std::io::Write;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use compact_str::CompactString;
use simple_dns::rdata::RData;

pub const DNS_PORT: u16 = 53;
const HEADER: usize = 12;
const LONGEST_NAME: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dns {
    pub id: u16,
    pub is_response: bool,
    pub truncated: bool,
    pub rcode: u8,
    pub answers: u16,
    /// The question's type, or 0 if that was not captured.
    pub record_type: u16,
}

impl Dns {
    /// NXDOMAIN is an answer like any other.
    pub fn is_error(&self) -> bool {
        !matches!(self.rcode, 0 | 3)
    }

    /// Accepts only a standard query with one question, or an answer to one.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let header = message.get(..HEADER)?;
        let word = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let is_response = header[2] & 0x80 != 0;
        let is_standard = header[2] & 0x78 == 0;
        // Some servers leave the question out when they refuse it.
        let has_question = word(4) == 1 || (is_response && word(4) == 0);
        (is_standard && has_question).then(|| Self {
            id: word(0),
            is_response,
            truncated: header[2] & 0x02 != 0,
            rcode: header[3] & 0x0f,
            answers: word(6),
            record_type: (Question::bytes(message).filter(|_| word(4) == 1))
                .and_then(|question| Some(u16::from_be_bytes(*question.last_chunk()?)))
                .unwrap_or(0),
        })
    }

    /// Tells a socket's questions apart. Some clients ask for A and AAAA with one id.
    pub fn key(&self) -> u16 {
        self.id.wrapping_add(self.record_type.wrapping_mul(0x9e37))
    }

    /// It is sure enough to be DNS to be taken for that on any port.
    pub fn is_evident(message: &[u8]) -> bool {
        let has_class = |question: &[u8]| {
            message.get(HEADER + question.len()..).is_some_and(|rest| rest.starts_with(&[0, 1]))
        };
        Self::parse(message).is_some_and(|it| {
            it.record_type != 0 && (it.is_response || it.answers == 0 && it.rcode == 0)
        }) && Question::bytes(message).is_some_and(has_class)
    }

    /// The same for the start of a TCP payload of this length, in which a length comes first.
    pub fn is_evident_over_tcp(payload: &[u8], length: u32) -> bool {
        payload.split_first_chunk().is_some_and(|(own, message)| {
            let is_whole = u32::from(u16::from_be_bytes(*own)) + 2 <= length;
            Self::is_evident(message) && (is_whole || message[2] & 0x80 != 0)
        })
    }
}

pub fn rcode_name(rcode: u8) -> CompactString {
    const NAMES: [&str; 6] = ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];
    match NAMES.get(usize::from(rcode)) {
        Some(name) => CompactString::const_new(name),
        None => compact_str::format_compact!("RCODE{rcode}"),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// In zone-file form without the last dot: any byte but printable ASCII is `\DDD`.
    pub name: String,
    pub record_type: u16,
}

impl Question {
    /// The name and type as the message has them, which is all that a comparison needs.
    pub fn bytes(message: &[u8]) -> Option<&[u8]> {
        let (question, mut at) = (message.get(HEADER..)?, 0);
        loop {
            match *question.get(at)? {
                0 => return question.get(..at + 3),
                length @ ..=63 if at <= LONGEST_NAME => at += 1 + usize::from(length),
                _ => return None,
            }
        }
    }

    pub fn parse(message: &[u8]) -> Option<Self> {
        let (mut labels, record_type) = Self::bytes(message)?.split_last_chunk()?;
        let mut name = Vec::with_capacity(labels.len());
        while let Some((&length @ 1.., rest)) = labels.split_first() {
            let label;
            (label, labels) = rest.split_at(length.into());
            if !name.is_empty() {
                name.push(b'.');
            }
            if label.iter().all(|byte| matches!(byte, b'-' | b'0'..=b'[' | b'a'..=b'z')) {
                name.extend_from_slice(label);
                continue;
            }
            for &byte in label {
                match byte {
                    b'.' | b'\\' => name.extend([b'\\', byte]),
                    b'!'..=b'~' => name.push(byte),
                    _ => write!(name, "\\{byte:03}").ok()?,
                }
            }
        }
        if name.is_empty() {
            name.push(b'.');
        }
        Some(Self {
            name: String::from_utf8(name).ok()?,
            record_type: u16::from_be_bytes(*record_type),
        })
    }

    pub fn type_name(&self) -> CompactString {
        CompactString::const_new(match self.record_type {
            1 => "A",
            2 => "NS",
            5 => "CNAME",
            6 => "SOA",
            12 => "PTR",
            13 => "HINFO",
            15 => "MX",
            16 => "TXT",
            28 => "AAAA",
            33 => "SRV",
            43 => "DS",
            48 => "DNSKEY",
            64 => "SVCB",
            65 => "HTTPS",
            252 => "AXFR",
            255 => "ANY",
            257 => "CAA",
            other => return compact_str::format_compact!("TYPE{other}"),
        })
    }
}

impl Question {
    /// A forwarder may change the letters' case.
    pub fn is_same(&self, other: &Self) -> bool {
        self.record_type == other.record_type && self.name.eq_ignore_ascii_case(&other.name)
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.type_name(), self.name)
    }
}

/// What an answer holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    pub addresses: Vec<IpAddr>,
    /// The names that the question's name is an alias of, in order.
    pub cnames: Vec<String>,
    /// Some record is of the type that was asked for.
    pub has_asked_type: bool,
}

impl Records {
    /// `None` unless the message is whole and well formed.
    pub fn parse(message: &[u8]) -> Option<Self> {
        const ANY: u16 = 255;
        let asked = Dns::parse(message)?.record_type;
        let mut records = Self::default();
        for record in simple_dns::Packet::parse(message).ok()?.answers {
            records.has_asked_type |= u16::from(record.rdata.type_code()) == asked || asked == ANY;
            match record.rdata {
                RData::A(it) => records.addresses.push(Ipv4Addr::from(it.address).into()),
                RData::AAAA(it) => records.addresses.push(Ipv6Addr::from(it.address).into()),
                RData::CNAME(it) => records.cnames.push(it.0.to_string()),
                _ => {}
            }
        }
        Some(records)
    }
}
