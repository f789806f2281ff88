//! A blocking netlink transport, and the attribute format that every family shares.

use std::io;

pub use netlink_packet_core::NLM_F_DUMP as DUMP;
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use netlink_sys::{Socket, SocketAddr};
use nix::sys::socket::{setsockopt, sockopt::ReceiveTimeout};
use nix::sys::time::TimeVal;

use events::text::c_string;

const HEADER_LEN: usize = 16;
/// Types below this are netlink's own.
const FIRST_FAMILY_KIND: u16 = 16;
/// The kernel fills at most 32 KiB at a time, unless one object alone needs more.
const BUFFER_LEN: usize = 256 * 1024;
const TIMEOUT: TimeVal = TimeVal::new(2, 0);
const DUMP_ATTEMPTS: usize = 4;
const NESTED: u16 = 0x8000;
const KIND_MASK: u16 = 0x3fff;

/// One message of a reply, without its netlink header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub kind: u16,
    pub payload: Vec<u8>,
}

/// A socket in the namespace of the thread that opened it. It keeps that namespace alive.
pub struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        setsockopt(&socket, ReceiveTimeout, &TIMEOUT)?;
        Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(BUFFER_LEN) })
    }

    /// Sends a request and collects its reply. `flags` is 0 or [`DUMP`], with any of the family's.
    ///
    /// A refusal comes back as its errno. A dump that a change interrupted is repeated a few
    /// times; on a table that never rests, the last one is returned.
    pub fn request(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<Message>> {
        let mut messages = Vec::new();
        for _ in 0..DUMP_ATTEMPTS {
            messages.clear();
            let keep =
                |kind, payload: &[u8]| messages.push(Message { kind, payload: payload.into() });
            if self.request_each(kind, flags, payload, keep)? {
                break;
            }
        }
        Ok(messages)
    }

    /// Hands each message of the reply to `visit`. Returns false if a change interrupted the dump.
    pub fn request_each(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        mut visit: impl FnMut(u16, &[u8]),
    ) -> io::Result<bool> {
        self.send(kind, flags, payload)?;
        let mut consistent = true;
        loop {
            self.receive()?;
            let mut rest = self.buffer.as_slice();
            while !rest.is_empty() {
                let (header, body) = split_message(&mut rest).ok_or_else(malformed)?;
                if header.sequence != self.sequence {
                    continue;
                }
                consistent &= header.flags & NLM_F_DUMP_INTR == 0;
                if matches!(header.kind, NLMSG_DONE | NLMSG_ERROR) {
                    return match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                        0.. => Ok(consistent),
                        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    };
                }
                if header.kind >= FIRST_FAMILY_KIND {
                    visit(header.kind, body);
                }
            }
        }
    }

    fn send(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        // A dump ends with NLMSG_DONE. Anything else needs the acknowledgement to mark its end.
        let end = if flags & DUMP == DUMP { 0 } else { NLM_F_ACK };
        let mut message = Vec::with_capacity(HEADER_LEN + payload.len());
        message.extend(((HEADER_LEN + payload.len()) as u32).to_ne_bytes());
        message.extend(kind.to_ne_bytes());
        message.extend((flags | end | NLM_F_REQUEST).to_ne_bytes());
        message.extend(self.sequence.to_ne_bytes());
        message.extend(0u32.to_ne_bytes());
        message.extend(payload);
        self.socket.send(&message, 0).map(drop)
    }

    fn receive(&mut self) -> io::Result<()> {
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Ok(_) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let message = "the kernel did not answer a netlink request";
                    return Err(io::Error::new(io::ErrorKind::TimedOut, message));
                }
                Err(error) => return Err(error),
            }
        }
    }
}

struct Header {
    kind: u16,
    flags: u16,
    sequence: u32,
}

fn split_message<'a>(rest: &mut &'a [u8]) -> Option<(Header, &'a [u8])> {
    let bytes: &[u8; HEADER_LEN] = rest.first_chunk()?;
    let length = u32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as usize;
    let header = Header {
        kind: u16::from_ne_bytes([bytes[4], bytes[5]]),
        flags: u16::from_ne_bytes([bytes[6], bytes[7]]),
        sequence: u32::from_ne_bytes([bytes[8], bytes[9], bytes[10], bytes[11]]),
    };
    let body = rest.get(HEADER_LEN..length)?;
    *rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some((header, body))
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "malformed netlink message")
}

/// A run of attributes. Iterating gives each one's type and value, and stops at a malformed one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let &[a, b, c, d] = self.0.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = self.0.get(4..length)?;
        self.0 = self.0.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & KIND_MASK, value))
    }
}

impl<'a> Attributes<'a> {
    /// The attributes that follow a family's fixed header.
    pub fn after(header_len: usize, payload: &'a [u8]) -> Self {
        Self(payload.get(header_len..).unwrap_or_default())
    }

    pub fn get(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find_map(|(found, value)| (found == kind).then_some(value))
    }

    /// The attributes inside one; none if it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.first_chunk().copied()
    }

    pub fn u8(self, kind: u16) -> Option<u8> {
        self.array(kind).map(u8::from_ne_bytes)
    }

    pub fn u16(self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_ne_bytes)
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    pub fn be16(self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_be_bytes)
    }

    pub fn be32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub fn be64(self, kind: u16) -> Option<u64> {
        self.array(kind).map(u64::from_be_bytes)
    }

    pub fn string(self, kind: u16) -> Option<std::borrow::Cow<'a, str>> {
        self.get(kind).map(c_string)
    }
}

/// Appends an attribute to a request.
pub fn put(request: &mut Vec<u8>, kind: u16, value: &[u8]) {
    request.extend(((4 + value.len()) as u16).to_ne_bytes());
    request.extend(kind.to_ne_bytes());
    request.extend(value);
    request.resize(request.len().next_multiple_of(4), 0);
}

pub fn put_string(request: &mut Vec<u8>, kind: u16, value: &str) {
    put(request, kind, &[value.as_bytes(), &[0]].concat());
}

pub fn put_nested(request: &mut Vec<u8>, kind: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    let mut inner = Vec::new();
    fill(&mut inner);
    put(request, kind | NESTED, &inner);
}

#[cfg(test)]
mod tests {
    use netlink_sys::protocols::NETLINK_ROUTE;

    use super::*;

    fn link_header(index: i32) -> Vec<u8> {
        [[0; 4], index.to_ne_bytes(), [0; 4], [0; 4]].concat()
    }

    #[test]
    fn attributes_read_back_as_written() {
        let mut request = Vec::new();
        put_string(&mut request, 1, "odd");
        put_nested(&mut request, 2, |inner| put(inner, 7, &[0, 53]));
        let attributes = Attributes(&request);
        assert_eq!(attributes.string(1).as_deref(), Some("odd"));
        assert_eq!(attributes.nested(2).be16(7), Some(53));
        assert_eq!(attributes.nested(2).be32(7), None);
        assert_eq!(Attributes(&request[..request.len() - 4]).count(), 1);
    }

    #[test]
    fn one_socket_serves_a_dump_a_refusal_and_a_single_reply() {
        let mut netlink = Netlink::open(NETLINK_ROUTE).unwrap();
        assert!(!netlink.request(libc::RTM_GETLINK, DUMP, &link_header(0)).unwrap().is_empty());
        let refusal = netlink.request(libc::RTM_GETLINK, 0, &link_header(i32::MAX)).unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(libc::ENODEV));
        let reply = netlink.request(libc::RTM_GETLINK, 0, &link_header(1)).unwrap();
        let name = Attributes::after(16, &reply[0].payload).string(libc::IFLA_IFNAME);
        assert_eq!((reply.len(), name.as_deref()), (1, Some("lo")));
    }
}
