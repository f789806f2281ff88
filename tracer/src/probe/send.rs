//! Single attempts, made from the calling thread's namespace with ordinary sockets. None retries.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use etherparse::Icmpv4Header;
use nix::sys::socket::SockType;
use socket2::{Domain, Socket, Type};

use events::Protocol;

const ECHO_REQUEST_V6: u8 = 128;
const ECHO_REPLY_V6: u8 = 129;
const ECHO_REPLY_V4: u8 = 0;

/// A socket and the time that it has left.
pub struct Channel {
    socket: Socket,
    protocol: Protocol,
    /// The local port, or a ping's identifier.
    pub port: u16,
    deadline: Instant,
}

impl Channel {
    /// Sends nothing yet, so that the trace can be told the port first.
    pub fn open(protocol: Protocol, to: IpAddr, timeout: Duration) -> io::Result<Self> {
        let any: IpAddr =
            if to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let any = SocketAddr::new(any, 0);
        let kind = match protocol {
            Protocol::Tcp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
            // Such a socket would load the kernel's module.
            Protocol::Sctp => return Err(io::ErrorKind::Unsupported.into()),
            Protocol::Icmp => Type::from(SockType::Raw as i32),
        };
        let number = i32::from(protocol.number(to.is_ipv6()));
        let socket = Socket::new(Domain::for_address(any), kind, Some(number.into()))?;
        let port = if protocol == Protocol::Icmp {
            random().max(1024)
        } else {
            socket.bind(&any.into())?;
            socket.local_addr()?.as_socket().map_or(0, |local| local.port())
        };
        Ok(Self { socket, protocol, port, deadline: Instant::now() + timeout })
    }

    pub fn connect(&self, to: SocketAddr) -> io::Result<()> {
        match self.protocol {
            Protocol::Tcp => self.socket.connect_timeout(&to.into(), self.time_left()?),
            _ => self.socket.connect(&to.into()),
        }
    }

    pub fn within(&mut self, time: Duration) -> &mut Self {
        self.deadline = self.deadline.min(Instant::now() + time);
        self
    }

    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left < Duration::from_millis(1) { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
    }

    /// Over TCP a message is preceded by its length, as DNS has it.
    pub fn send(&self, message: &[u8]) -> io::Result<()> {
        let length = (message.len() as u16).to_be_bytes();
        let prefix: &[u8] = if self.protocol == Protocol::Tcp { &length } else { &[] };
        (&self.socket).write_all(&[prefix, message].concat())
    }

    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut message = vec![0; u16::MAX.into()];
        if self.protocol == Protocol::Tcp {
            let mut length = [0; 2];
            self.read_exact(&mut length)?;
            message.truncate(u16::from_be_bytes(length).into());
            self.read_exact(&mut message)?;
        } else {
            let length = self.read(&mut message)?;
            message.truncate(length);
        }
        Ok(message)
    }

    /// Sends one echo request, and waits for its reply.
    pub fn ping(&mut self, to: IpAddr) -> io::Result<()> {
        let [high, low] = self.port.to_be_bytes();
        match to {
            IpAddr::V4(_) => {
                let echo = etherparse::IcmpEchoHeader { id: self.port, seq: 1 };
                let request = etherparse::Icmpv4Type::EchoRequest(echo);
                self.send(&Icmpv4Header::with_checksum(request, &[]).to_bytes())?;
            }
            // The kernel fills in this checksum.
            IpAddr::V6(_) => self.send(&[ECHO_REQUEST_V6, 0, 0, 0, high, low, 0, 1])?,
        }
        loop {
            let packet = self.receive()?;
            // A raw IPv4 socket passes the IP header up too.
            let (start, reply) = match to {
                IpAddr::V4(_) => (packet.first().map_or(0, |byte| (byte & 15) * 4), ECHO_REPLY_V4),
                IpAddr::V6(_) => (0, ECHO_REPLY_V6),
            };
            if let Some(&[kind, _, _, _, a, b, ..]) = packet.get(start.into()..)
                && (kind, a, b) == (reply, high, low)
            {
                return Ok(());
            }
        }
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.socket.set_read_timeout(Some(self.time_left()?))?;
            match self.socket.read(buffer) {
                Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                result => return result,
            }
        }
    }
}

pub fn random() -> u16 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) as u16
}
