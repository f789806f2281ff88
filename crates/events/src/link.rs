//! Namespaces, their devices, and what decides where a packet goes next.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};

use super::datapath::Xdp;
use super::entrance::Entrance;
use super::kernel::{LinkKind, NeighbourState};
use super::observation::Mac;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Namespace {
    /// `namespace/pod` for a pod, else a container's name, else its name in /run/netns, else `host` or `netns INODE`.
    pub name: String,
    pub is_pod: bool,
    /// It is the machine's first namespace, where a command runs with no prefix.
    pub is_host: bool,
    #[serde(rename = "enter_command")]
    pub entrance: Entrance,
    /// The id of the Docker or podman container that it belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    pub links: Vec<Link>,
}

impl Namespace {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    /// It has more than a pod's one device.
    pub fn is_node(&self) -> bool {
        let is_used = |link: &&Link| {
            link.kind != LinkKind::Loopback && (link.up || !link.addresses.is_empty())
        };
        self.links.iter().filter(is_used).count() > 1
    }

    /// The device through which IP sees a packet that came in on this one: a port's bridge.
    pub fn ip_link(&self, index: u32) -> Option<&Link> {
        let link = self.link(index)?;
        link.master.and_then(|master| self.link(master)).or(Some(link))
    }

    /// The device that has this address.
    pub fn owner_of(&self, address: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| link.addresses.iter().any(|net| net.addr() == address))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    pub index: u32,
    #[serde(deserialize_with = "device_name")]
    pub name: String,
    pub kind: LinkKind,
    /// Administratively up.
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    /// Absent on a device without Ethernet headers.
    pub mac: Option<Mac>,
    pub addresses: Vec<IpNet>,
    /// The bridge or bond that it belongs to.
    pub master: Option<u32>,
    /// Set on a bridge port.
    pub hairpin: Option<bool>,
    pub promiscuous: bool,
    /// A bridge's own `nf_call_iptables` and `nf_call_ip6tables`.
    pub calls_iptables: bool,
    pub calls_ip6tables: bool,
    pub tunnel: Option<TunnelConfig>,
    pub has_xdp: bool,
    /// Absent in a recording that did not keep it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xdp: Option<Xdp>,
    /// A veth's other end: its index, and this namespace's number for the one that it is in.
    #[serde(skip)]
    pub peer: Option<(u32, u32)>,
}

/// The kernel allows no slash in a name. In a recording, one could lead a sysctl's path elsewhere.
fn device_name<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(String::deserialize(from)?.replace('/', "?"))
}

impl Link {
    /// The address is in one of its subnets.
    pub fn is_on_link(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|net| net.contains(&address))
    }

    pub fn is_virtual_pair(&self) -> bool {
        matches!(
            self.kind,
            LinkKind::Veth | LinkKind::Netkit | LinkKind::Ipvlan | LinkKind::Macvlan
        )
    }

    /// The node's end of a pod's veth. One with a subnet of its own is an uplink instead, as on a
    /// node that is itself a container.
    pub fn leads_to_pod(&self) -> bool {
        let is_subnet = |net: &IpNet| match net {
            IpNet::V4(net) => net.prefix_len() < 32,
            IpNet::V6(net) => net.prefix_len() < 128 && !net.addr().is_unicast_link_local(),
        };
        self.is_virtual_pair() && !self.addresses.iter().any(is_subnet)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TunnelConfig {
    /// Absent for IPIP, and on a device that takes any VNI.
    pub vni: Option<u32>,
    pub port: Option<u16>,
    pub local: Option<IpAddr>,
    pub remote: Option<IpAddr>,
    /// The device that it is bound to send through.
    pub device: Option<u32>,
}

/// A device's offload settings and driver, as ethtool reports them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offload {
    pub driver: String,
    /// The active features whose names contain `checksum` or `csum`.
    pub checksum_features: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RouteQuery {
    pub netns: u32,
    pub dst: IpAddr,
    pub src: Option<IpAddr>,
    /// Look up as for a packet that came in on this device.
    pub input: Option<u32>,
    pub mark: u32,
}

/// The result of `ip route get`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Route {
    /// The lookup's error number, when it found no usable route.
    pub error: Option<i32>,
    pub is_local: bool,
    pub device: Option<u32>,
    pub gateway: Option<IpAddr>,
    pub table: u32,
    /// The prefix of the route that matched; its length is 0 for a default route.
    pub prefix: Option<IpNet>,
    /// It was learnt from a router advertisement. Absent where that was not read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_advertised: Option<bool>,
}

/// A policy routing rule.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RoutingRule {
    pub priority: u32,
    /// Value and mask.
    pub mark: Option<(u32, u32)>,
    pub table: u32,
    /// As `ip rule` would print it.
    pub text: String,
    /// Absent in a recording that did not keep them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selectors: Option<RuleSelectors>,
}

/// What a policy rule asks of a packet, besides its mark.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RuleSelectors {
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub input: Option<String>,
    pub is_inverted: bool,
    /// It also goes by ports, a user or the like, or may ignore what its table finds.
    pub has_more: bool,
    /// It ends the lookup with an error, and has no table.
    pub refuses: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Routes {
    pub covering: Vec<RouteEntry>,
    /// A few of the main table's routes that lead straight to one other address.
    pub to_hosts: Vec<RouteEntry>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteEntry {
    pub table: u32,
    pub prefix: IpNet,
    pub kind: RouteKind,
    /// Absent for a route with several next hops.
    pub device: Option<u32>,
    pub gateway: Option<IpAddr>,
    pub metric: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RouteKind {
    #[default]
    Unicast,
    Local,
    /// The lookup goes on with the next rule.
    Throw,
    /// Blackhole, unreachable and prohibit.
    #[serde(other)]
    Refusing,
}

pub const MAIN_TABLE: u32 = 254;

/// As `ip` spells it.
pub fn table_name(table: u32) -> String {
    match table {
        253 => "default".into(),
        MAIN_TABLE => "main".into(),
        255 => "local".into(),
        number => number.to_string(),
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub device: u32,
    pub mac: Option<Mac>,
    pub state: NeighbourState,
}

/// Where a tunnel device sends frames for one MAC address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TunnelPeer {
    pub mac: Mac,
    pub remote: IpAddr,
}

/// A TCX program, a netkit program or a clsact filter that is not ours. A netkit pair's programs are all
/// listed on its primary, those for what the other end sends as its ingress.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TcFilter {
    /// `tcx`, `netkit`, or the classifier's kind, such as `bpf` or `u32`.
    pub kind: String,
    /// Absent for TCX and netkit.
    pub priority: Option<u16>,
    pub handle: u32,
    pub program_id: Option<u32>,
    pub program_name: Option<String>,
    /// Its actions, such as `drop` or `mirred redirect to eth1`.
    pub actions: Vec<String>,
}
