//! How the namespaces and devices on a flow's way were set up, for `svctrace diff`.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::Protocol;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Subject {
    Namespace {
        ipv6: bool,
    },
    Device {
        index: u32,
        ipv6: bool,
    },
    /// The routes and rules for this traffic.
    Passage(Box<Passage>),
}

/// A request, as one namespace met it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Passage {
    pub protocol: Protocol,
    pub src: IpAddr,
    pub dst: SocketAddr,
    /// Its destination after NAT.
    pub onward: SocketAddr,
    /// The device that it came in by, unless it was made there.
    pub came: Option<u32>,
    pub mark: u32,
}

/// Its kind, name and value. Pods' addresses and veths go by their parts, since they change from
/// one recording to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting(pub Kind, pub String, pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Sysctl,
    Link,
    /// Its value is the features that are on, with spaces between them.
    Offload,
    Route,
    /// A netfilter rule, a policy rule or a tc filter. Several may have one name.
    Rule,
    /// One that a later release knows.
    #[serde(other)]
    Other,
}

/// The name of the [`Kind::Link`] setting that names a device, and its value for a pod's veth.
pub const DEVICE_NAME: &str = "name";
pub const POD_VETH: &str = "pod-veth";
