//! Who has an IP or MAC address, and where bridges and tunnels think that it is.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::link::Link;
use super::observation::Mac;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Sought {
    Address(IpAddr),
    Mac(Mac),
    /// The other end of the asking namespace's veth with this index.
    PeerOf(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holding {
    pub netns: u32,
    /// The namespace's.
    pub name: String,
    pub link: Link,
    /// The index of the veth's other end, if that is in the namespace that asked.
    pub port: Option<u32>,
}

/// A line of `bridge fdb`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ForwardingEntry {
    /// The port of a bridge, or the tunnel device itself.
    pub device: u32,
    /// Set where it is that bridge's entry rather than the device's own.
    pub bridge: Option<u32>,
    pub remote: Option<IpAddr>,
    pub is_learnt: bool,
}
