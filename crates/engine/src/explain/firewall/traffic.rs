//! The packets that an exception lets pass, as each tool spells them.

use std::net::IpAddr;

use crate::track::sighting::Sighting;
use crate::track::trip::Role;
use events::Protocol;

/// One direction of the flows between one client and one port of one server. The client's port is
/// left open, as each new flow has another.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub protocol: Protocol,
    pub src: IpAddr,
    pub dst: IpAddr,
    /// The server's.
    pub port: u16,
    pub is_reply: bool,
    /// Only packets of a flow that conntrack knows, so that the server's port opens nothing.
    pub established_only: bool,
}

impl Traffic {
    /// The packet as it is at this sighting. A tunnel's packets stand for many flows.
    pub fn of(at: &Sighting, role: Role) -> Option<Self> {
        let (tuple, is_reply) = (at.tuple(), role == Role::Reply);
        at.tunnel().is_none().then_some(Self {
            protocol: at.packet.protocol,
            src: tuple.src.ip(),
            dst: tuple.dst.ip(),
            port: if is_reply { tuple.src.port() } else { tuple.dst.port() },
            is_reply,
            established_only: is_reply,
        })
    }

    pub fn replies(self) -> Self {
        Self { src: self.dst, dst: self.src, is_reply: true, established_only: true, ..self }
    }

    /// A request to a port, which is all that ufw and firewalld can be told to allow.
    pub fn is_for_port(&self) -> bool {
        !self.is_reply && self.protocol != Protocol::Icmp
    }

    pub fn iptables(&self) -> String {
        let Self { protocol, src, dst, port, .. } = self;
        let (icmp, option) =
            if src.is_ipv6() { ("icmpv6", "--icmpv6-type") } else { ("icmp", "--icmp-type") };
        let transport = match protocol {
            Protocol::Icmp => format!("{icmp} {option} {}", self.echo_type()),
            _ => format!("{protocol} --{} {port}", self.port_field()),
        };
        let state = if self.established_only { " -m conntrack --ctstate ESTABLISHED" } else { "" };
        format!("-s {src} -d {dst} -p {transport}{state}")
    }

    pub fn nft(&self) -> String {
        let Self { protocol, src, dst, port, .. } = self;
        let (ip, icmp) = if src.is_ipv6() { ("ip6", "icmpv6") } else { ("ip", "icmp") };
        let transport = match protocol {
            Protocol::Icmp => format!("{icmp} type {}", self.echo_type()),
            _ => format!("{protocol} {} {port}", self.port_field()),
        };
        let state = if self.established_only { " ct state established" } else { "" };
        format!("{ip} saddr {src} {ip} daddr {dst} {transport}{state}")
    }

    fn port_field(&self) -> &'static str {
        if self.is_reply { "sport" } else { "dport" }
    }

    fn echo_type(&self) -> &'static str {
        if self.is_reply { "echo-reply" } else { "echo-request" }
    }
}

impl std::fmt::Display for Traffic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { src, dst, port, .. } = self;
        let protocol = self.protocol.name().to_uppercase();
        match (self.protocol, self.is_reply) {
            (Protocol::Icmp, _) => write!(f, "ICMP from {src} to {dst}"),
            (_, false) => write!(f, "{protocol} from {src} to port {port} of {dst}"),
            (_, true) => write!(f, "{protocol} from port {port} of {src} to {dst}"),
        }
    }
}
