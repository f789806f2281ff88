//! The sockets of the calling thread's namespace.
//!
//! sock_diag knows the most, but asking it loads its modules. Where they are not there already,
//! /proc/net gives the same sockets without their limits.

mod diag;
mod proc_net;

use std::path::Path;
use std::{fs, io};

use super::processes::HOST_ROOT;
use crate::model::Protocol;
use crate::model::socket::Socket;

/// A socket that has no owner yet, and its inode.
pub type Found = (Socket, u64);

/// Every listener and unconnected UDP socket, and the connected sockets with this local port.
pub fn list(port: u16) -> io::Result<Vec<Found>> {
    let mut found = Vec::new();
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        let has_diag = is_in_kernel(&format!("{protocol}_diag"));
        for ipv6 in [false, true] {
            let is_wanted = |socket: &Socket| socket.peer.is_none() || socket.local.port() == port;
            found.extend(match has_diag.then(|| diag::list(protocol, ipv6, is_wanted)) {
                Some(Ok(sockets)) => sockets,
                _ => proc_net::list(protocol, ipv6, is_wanted)?,
            });
        }
    }
    Ok(found)
}

/// Whether using this module is sure to load nothing.
fn is_in_kernel(module: &str) -> bool {
    let is_built_in = |root: &str| {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        fs::read_to_string(format!("{root}/lib/modules/{}/modules.builtin", release.trim()))
            .is_ok_and(|list| list.contains(&format!("/{module}.ko")))
    };
    !Path::new("/proc/modules").exists()
        || Path::new("/sys/module").join(module).exists()
        || ["", HOST_ROOT].into_iter().any(is_built_in)
}
