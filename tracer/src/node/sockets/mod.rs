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

/// Far quicker than [`list`], which has to walk the machine's table of TCP connections.
pub fn serves_udp(port: u16) -> io::Result<bool> {
    let is_server = |socket: &Socket| socket.peer.is_none() && socket.local.port() == port;
    Ok(!of(Protocol::Udp, is_server)?.is_empty())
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
