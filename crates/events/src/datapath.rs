//! What is seen of BPF programs, Open vSwitch and WireGuard.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use compact_str::CompactString;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::socket::Call;

/// Someone else's BPF program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Program {
    pub id: u32,
    pub name: Option<String>,
}

impl fmt::Display for Program {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(out, "{name} (id {})", self.id),
            None => write!(out, "program {}", self.id),
        }
    }
}

/// A cgroup program gave the packet's socket this destination in the place of another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Balancing {
    pub asked: SocketAddr,
    pub call: Call,
    /// How long before the packet that call was made.
    pub age: Duration,
    /// All that are on the call's hook.
    pub programs: Vec<Program>,
}

/// An application read a datagram from a backend that a cgroup program had chosen for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// Where it was told that the datagram came from.
    pub source: SocketAddr,
    pub connected: bool,
    /// All that are on the recvmsg hook.
    pub programs: Vec<Program>,
}

/// What Cilium told its agent of a drop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CiliumDrop {
    pub reason: u8,
    /// The endpoint whose program dropped it.
    pub endpoint: u16,
    pub source_identity: u32,
    pub destination_identity: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Xdp {
    pub program: Program,
    /// The kernel runs it, rather than the device's driver.
    pub is_generic: bool,
}

/// One pass through Open vSwitch's datapath.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SwitchPass {
    /// The datapath's number for the port that the packet came in by.
    pub port: u32,
    pub recirculation: u32,
    /// Absent where no flow is cached, and the packet goes to ovs-vswitchd.
    pub actions: Option<Vec<SwitchAction>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SwitchAction {
    Output(u32),
    Recirculate(u32),
    Conntrack {
        zone: u16,
        commit: bool,
        nat: bool,
    },
    Drop,
    /// It changes the packet, or may stop it.
    Local(CompactString),
    /// It may pass the packet on, or is not known.
    Onward(CompactString),
}

impl SwitchAction {
    pub fn may_pass_on(&self) -> bool {
        matches!(self, Self::Output(_) | Self::Recirculate(_) | Self::Onward(_))
    }
}

/// As `ovs-dpctl dump-flows` spells them.
impl fmt::Display for SwitchAction {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Output(port) => write!(out, "output({port})"),
            Self::Recirculate(id) => write!(out, "recirc({id:#x})"),
            &Self::Conntrack { zone, commit, nat } => {
                let (commit, nat) =
                    (if commit { "commit," } else { "" }, if nat { ",nat" } else { "" });
                write!(out, "ct({commit}zone={zone}{nat})")
            }
            Self::Drop => out.write_str("drop"),
            Self::Local(name) | Self::Onward(name) => out.write_str(name),
        }
    }
}

impl SwitchPass {
    pub fn outputs(&self) -> usize {
        self.actions.iter().flatten().filter(|it| matches!(it, SwitchAction::Output(_))).count()
    }
}

impl fmt::Display for SwitchPass {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.recirculation != 0 {
            write!(out, "after recirc({:#x}): ", self.recirculation)?;
        }
        match self.actions.as_deref() {
            None => out.write_str("upcall to ovs-vswitchd"),
            Some([]) => out.write_str("no action"),
            Some([first, rest @ ..]) => {
                write!(out, "{first}")?;
                rest.iter().try_for_each(|action| write!(out, ", {action}"))
            }
        }
    }
}

/// It is known by its addresses, so that not even a public key is kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WireguardPeer {
    pub endpoint: Option<SocketAddr>,
    pub allowed: Vec<IpNet>,
    /// Absent if there has never been one.
    pub handshake_age: Option<Duration>,
}
