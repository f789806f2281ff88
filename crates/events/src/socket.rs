//! Sockets and the processes that own them.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Protocol;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Socket {
    pub protocol: Protocol,
    pub local: SocketAddr,
    /// Absent for a listener and for an unconnected UDP socket.
    pub peer: Option<SocketAddr>,
    /// An IPv6 socket that takes no IPv4.
    pub ipv6_only: bool,
    /// Connections not accepted yet for a listener; otherwise bytes not read yet.
    pub queued: u32,
    /// A listener's backlog; otherwise the size of the receive buffer. 0 when unknown.
    pub limit: u32,
    pub drops: u32,
    pub owner: Option<Process>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: String,
}
