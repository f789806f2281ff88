//! What is kept of a payload and its connection in place of the bytes themselves.

use std::time::Duration;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::datapath::Balancing;
use crate::socket::Process;
use crate::{Packet, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gist {
    /// Who sent a flow's first packet.
    #[serde(skip_serializing_if = "is_default")]
    pub process: Option<Process>,
    #[serde(skip_serializing_if = "is_default")]
    pub talk: Option<Talk>,
    /// Of this segment's own data.
    #[serde(skip_serializing_if = "is_default")]
    pub opening: Opening,
    #[serde(skip_serializing_if = "is_default")]
    pub http: Option<Http>,
    #[serde(skip_serializing_if = "is_default")]
    pub balancing: Option<Box<Balancing>>,
}

impl Gist {
    pub fn of(packet: &Packet, payload: &[u8]) -> Self {
        match packet.tcp() {
            Some(_) => Self {
                opening: Opening::of(payload),
                http: Http::parse(payload),
                ..Self::default()
            },
            None => Self::default(),
        }
    }

    /// `None` if it says nothing.
    #[inline]
    pub fn boxed(self) -> Option<Box<Self>> {
        let says_nothing = matches!(
            self,
            Self {
                process: None,
                talk: None,
                opening: Opening::Unknown,
                http: None,
                balancing: None
            }
        );
        (!says_nothing).then(|| Box::new(self))
    }
}

/// How a connection stood just before one of its segments. A turn is all that one end sends until the
/// other does, and a burst is a part of a turn with no pause of half a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Talk {
    /// The segment's sender was the last to send data.
    pub is_own: bool,
    pub silence_ms: u32,
    /// How often the speaker has changed since the connection was first seen.
    pub turns: u16,
    /// This and the next are of the latest burst.
    pub bytes: u32,
    pub opening: Opening,
    /// How long the other end took to begin its last turn.
    pub usual_wait_ms: u32,
    /// The turn had an earlier burst of some size.
    pub is_spread: bool,
}

impl Talk {
    pub fn silence(&self) -> Duration {
        Duration::from_millis(self.silence_ms.into())
    }
}

/// What the first four bytes of some data look like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Opening {
    HttpRequest,
    HttpAnswer,
    TlsHandshake,
    Tls,
    /// A frame by which HTTP/2 or WebSocket looks after the connection.
    Control,
    #[default]
    #[serde(other)]
    Unknown,
}

const METHODS: [&str; 10] = [
    "PROPFIND ",
    "MKCOL ",
    "GET ",
    "HEAD ",
    "POST ",
    "PUT ",
    "DELETE ",
    "PATCH ",
    "OPTIONS ",
    "CONNECT ",
];

impl Opening {
    pub fn of(data: &[u8]) -> Self {
        match data.first_chunk() {
            Some(b"HTTP") => Self::HttpAnswer,
            Some([0x16, 3, ..]) => Self::TlsHandshake,
            Some([0x14 | 0x15 | 0x17, 3, ..]) => Self::Tls,
            Some([0, 0, _, 3 | 4 | 6 | 7 | 8] | [0x88 | 0x8a, 0x80..=0xff, ..]) => Self::Control,
            Some(start) if METHODS.iter().any(|it| it.as_bytes().starts_with(start)) => {
                Self::HttpRequest
            }
            _ => Self::Unknown,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Http {
    Request {
        method: CompactString,
    },
    /// `size` is how many bytes the whole answer will have, if it says so.
    Answer {
        status: u16,
        size: Option<u64>,
    },
}

impl Http {
    /// The start of a cleartext HTTP/1 message.
    pub fn parse(data: &[u8]) -> Option<Self> {
        if let Some(method) = METHODS.iter().find(|it| data.starts_with(it.as_bytes())) {
            // Redis has a GET too.
            let is_http = matches!(data.get(method.len()), Some(b'/' | b'*'))
                || data.windows(7).any(|it| it == b" HTTP/1");
            return is_http.then(|| Self::Request { method: method.trim_end().into() });
        }
        data.starts_with(b"HTTP/1").then_some(())?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut answer = httparse::Response::new(&mut headers);
        let head = answer
            .parse(data)
            .ok()
            .filter(httparse::Status::is_complete)
            .map(httparse::Status::unwrap);
        let header = |name| answer.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));
        let length = header("content-length").filter(|_| header("transfer-encoding").is_none());
        let body = length.and_then(|it| str::from_utf8(it.value).ok()?.trim().parse::<u64>().ok());
        let size = head.zip(body).and_then(|(head, body)| body.checked_add(head as u64));
        Some(Self::Answer { status: answer.code?, size })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_method_the_status_and_the_size_are_taken() {
        let answer = |status, size| Some(Http::Answer { status, size });
        assert_eq!(
            Http::parse(b"HTTP/1.1 503 No\r\ncontent-LENGTH: 7\r\n\r\n"),
            answer(503, Some(45))
        );
        assert_eq!(Http::parse(b"HTTP/1.0 200 OK\r\nContent-Len"), answer(200, None));
        assert_eq!(Http::parse(b"PUT /secret"), Some(Http::Request { method: "PUT".into() }));
        assert_eq!(
            [&b"HTTP/1.1 5x3 \r\n"[..], b"GET key\r\n", b""].map(Http::parse),
            [None, None, None]
        );
    }
}
