//! Sockets from /proc/net. It has no limits, no IPV6_V6ONLY, and drops for UDP only.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;

use super::Found;
use events::Protocol;
use events::socket::Socket;
use crate::node::rtnetlink::parse_address;

const SYN_RECV: &str = "03";
const TIME_WAIT: &str = "06";

pub fn list(
    protocol: Protocol,
    ipv6: bool,
    is_wanted: impl Fn(&Socket) -> bool,
) -> io::Result<Vec<Found>> {
    let path = format!("/proc/thread-self/net/{protocol}{}", if ipv6 { "6" } else { "" });
    let file = match File::open(path) {
        Err(error) if ipv6 && error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?,
    };
    let mut found = Vec::new();
    for line in BufReader::with_capacity(1 << 16, file).lines() {
        found.extend(socket(protocol, &line?).filter(|(socket, _)| is_wanted(socket)));
    }
    Ok(found)
}

fn socket(protocol: Protocol, line: &str) -> Option<Found> {
    let columns: Vec<&str> = line.split_whitespace().collect();
    let &[_, local, peer, state, queues, _, _, _, _, inode, ..] = columns.as_slice() else {
        return None;
    };
    if matches!(state, SYN_RECV | TIME_WAIT) {
        return None;
    }
    let socket = Socket {
        protocol,
        local: end(local)?,
        peer: Some(end(peer)?).filter(|peer| peer.port() != 0),
        ipv6_only: false,
        queued: u32::from_str_radix(queues.split_once(':')?.1, 16).ok()?,
        limit: 0,
        drops: if protocol == Protocol::Udp { columns.last()?.parse().ok()? } else { 0 },
        owner: None,
    };
    Some((socket, inode.parse().ok()?))
}

/// The address is printed as 32-bit words in the machine's byte order.
fn end(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut octets = Vec::with_capacity(16);
    for start in (0..address.len()).step_by(8) {
        octets.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = parse_address(&octets)?.to_canonical();
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use super::*;

    fn on_port(protocol: Protocol, address: SocketAddr) -> Vec<Socket> {
        let found = list(protocol, address.is_ipv6(), |socket| socket.local == address).unwrap();
        found.into_iter().map(|(socket, _)| socket).collect()
    }

    #[test]
    fn queues_and_peers_are_read() {
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        udp.send_to(b"unread", udp.local_addr().unwrap()).unwrap();
        udp.peek(&mut [0]).unwrap();
        let sockets = on_port(Protocol::Udp, udp.local_addr().unwrap());
        assert!(matches!(sockets[..], [Socket { peer: None, queued: 6.., drops: 0, .. }]));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _accepted = listener.accept().unwrap();
        let sockets = on_port(Protocol::Tcp, listener.local_addr().unwrap());
        let peers: Vec<_> = sockets.iter().map(|socket| socket.peer).collect();
        assert_eq!(peers, [None, client.local_addr().ok()]);
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn ipv6_and_mapped_addresses_are_read() {
        assert_eq!(end("000000FD000000000000000002000000:0035"), "[fd00::2]:53".parse().ok());
        assert_eq!(end("0000000000000000FFFF00000100007F:0050"), "127.0.0.1:80".parse().ok());
        assert_eq!(end("local_address"), None);
    }
}
