//! The sockets of the calling thread's namespace.
//!
//! sock_diag knows the most, but asking it loads its modules. Where they are not there already,
//! /proc/net gives the same sockets without their limits.

mod diag;
mod proc_net;

pub use proc_net::port_use;

use std::io;

use super::modules::is_in_kernel;
use events::Protocol;
use events::socket::Socket;

/// A socket that has no owner yet, and its inode.
pub type Found = (Socket, u64);

/// Every listener and unconnected UDP socket, and the connected sockets with this local port.
pub fn list(port: u16) -> io::Result<Vec<Found>> {
    let is_wanted = |socket: &Socket| socket.peer.is_none() || socket.local.port() == port;
    Ok([of(Protocol::Tcp, is_wanted)?, of(Protocol::Udp, is_wanted)?].concat())
}

/// The local addresses of the TCP sockets whose peer has this port.
pub fn accepted_from(port: u16) -> io::Result<Vec<std::net::SocketAddr>> {
    let found = of(Protocol::Tcp, |socket| socket.peer.is_some_and(|peer| peer.port() == port))?;
    Ok(found.into_iter().map(|(socket, _)| socket.local).collect())
}

/// Only sock_diag knows it.
pub fn udp_cookie(ends: events::Tuple) -> io::Result<Option<u64>> {
    if is_in_kernel("udp_diag") { diag::cookie(Protocol::Udp, ends) } else { Ok(None) }
}

fn of(protocol: Protocol, is_wanted: impl Fn(&Socket) -> bool) -> io::Result<Vec<Found>> {
    let (mut found, has_diag) = (Vec::new(), is_in_kernel(&format!("{protocol}_diag")));
    for ipv6 in [false, true] {
        found.extend(match has_diag.then(|| diag::list(protocol, ipv6, &is_wanted)) {
            Some(Ok(sockets)) => sockets,
            _ => proc_net::list(protocol, ipv6, &is_wanted)?,
        });
    }
    Ok(found)
}
