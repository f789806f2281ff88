//! Netfilter rules and the Services that kube-proxy writes into them.

use std::net::SocketAddr;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::observation::ConntrackState;
use super::{Protocol, Tuple};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Action {
    Drop,
    Reject,
    Dnat,
    Snat,
    Notrack,
    /// Hands the packet to a program in user space.
    Queue,
    /// Hands the packet to a transparent proxy's socket, or drops it if there is none.
    Proxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    /// The netdev family's hooks.
    Ingress,
    Egress,
}

/// Where in the ruleset the kernel was, as a kprobe saw it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct RuleSite {
    /// In iptables-legacy rather than nf_tables.
    pub legacy: bool,
    /// The table's `NFPROTO_*` number.
    pub family: u8,
    pub table: CompactString,
    /// The base chain; empty for iptables-legacy.
    pub base_chain: CompactString,
    pub hook: Option<Hook>,
    /// The devices that the hook was told about; empty where there was none.
    pub input: CompactString,
    pub output: CompactString,
    /// The rule that acted, or for a drop the last rule that ran a verdict or a set lookup.
    pub handle: Option<u64>,
    /// That rule's own verdict was drop. Otherwise a verdict map's element, the policy or a later
    /// part of the hook dropped the packet.
    pub dropped: bool,
}

/// A packet as netfilter met it. `None` is unknown, and a match on it may go either way.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RuleQuery {
    pub netns: u32,
    /// What happened to the packet.
    pub action: Action,
    /// For DNAT and SNAT, the new address.
    pub translated_to: Option<SocketAddr>,
    pub site: Option<RuleSite>,
    /// The hooks on which it may have happened.
    pub hooks: Vec<Hook>,
    pub protocol: Protocol,
    /// Stands in for `protocol` where that cannot say it, as for IPIP.
    #[serde(default)]
    pub protocol_number: Option<u8>,
    pub tuple: Tuple,
    pub tcp_flags: Option<u8>,
    pub icmp_type: Option<u8>,
    pub length: Option<u32>,
    /// Device names; empty for none.
    pub input: Option<CompactString>,
    pub output: Option<CompactString>,
    pub mark: Option<u32>,
    pub state: Option<PacketState>,
    /// The conntrack entry's `IPS_*` bits and original tuple.
    pub status: Option<u32>,
    pub original: Option<Tuple>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PacketState {
    Invalid,
    Untracked,
    Tracked(ConntrackState),
}

/// The rules that can have done what a [`RuleQuery`] describes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RuleSearch {
    /// In the order of evaluation. Empty when no rule or policy can have done it.
    pub candidates: Vec<Rule>,
    /// There is one candidate, and the kernel's own account of the packet confirms it.
    pub confirmed: bool,
    /// The rule that the kernel named has since been deleted or replaced.
    pub rewritten: bool,
    /// The back ends that hold rules in this namespace, for this address family.
    pub backends: Vec<Backend>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nftables => "nftables",
            Self::IptablesNft => "iptables-nft",
            Self::IptablesLegacy => "iptables-legacy",
        }
    }
}

/// A rule, or a base chain's policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub backend: Backend,
    /// As nft spells it: `ip`, `ip6`, `inet`, `bridge` or `netdev`.
    pub family: String,
    pub table: String,
    pub chain: String,
    pub action: Action,
    /// Counted from 1; absent for the chain's policy.
    pub position: Option<u32>,
    pub handle: Option<u64>,
    pub comment: Option<String>,
    /// The rule as its own tool would print it, or `policy drop`.
    pub text: String,
    /// The chains that led here, from the base chain on.
    pub path: Vec<String>,
    /// The verdict map's element that decided, if one did.
    pub element: Option<MapElement>,
    /// The rule acts only on packets that conntrack calls invalid.
    pub matches_invalid: bool,
    /// Set when kube-proxy wrote this to refuse traffic to a Service port without endpoints.
    pub no_endpoints: Option<NoEndpoints>,
    /// The base chain passes packets to ufw's chains, and they hold rules.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub leads_to_ufw: bool,
    /// The network policies that the chain consults, where a CNI's comments name them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MapElement {
    pub map: String,
    pub text: String,
    pub comment: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoEndpoints {
    /// `namespace/name:port`, or `namespace/name` for a port with no name.
    pub service: String,
    /// Endpoints exist, but a Local traffic policy leaves none for this node.
    pub local_only: bool,
}

/// What a namespace's rules and IPVS tables say about one destination.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceRules {
    /// The Service port for the address, port and protocol that were asked about.
    pub port: Option<ServicePort>,
    /// The other Service ports on the same address.
    pub siblings: Vec<ServicePort>,
    /// Up to eight other Service addresses of the same family, the nearest first.
    pub neighbours: Vec<std::net::IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServicePort {
    /// `namespace/name:port`, where a comment or chain name gives it. IPVS has no names.
    pub name: Option<String>,
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// Absent for IPVS.
    pub backend: Option<Backend>,
    /// Where new flows are sent.
    pub endpoints: Vec<Endpoint>,
    /// IPVS servers of weight 0, which keep their flows and get no new ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub draining: Vec<SocketAddr>,
    /// The IPVS scheduler, such as `rr`.
    pub scheduler: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// The chain that holds its DNAT rule.
    pub chain: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct IpvsConnections {
    /// Those of one client address and port.
    pub connections: Vec<IpvsConnection>,
    /// Seconds after which IPVS forgets an idle TCP connection.
    pub tcp_timeout: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IpvsConnection {
    pub protocol: Protocol,
    pub service: SocketAddr,
    pub server: SocketAddr,
    /// Such as `ESTABLISHED`.
    pub state: String,
}
