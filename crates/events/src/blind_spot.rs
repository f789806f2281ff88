//! Features that change or hide traffic unless their own probes are attached. None of them is a fault.

use std::fmt;

use crate::kernel::{LinkKind, Probe};
use crate::stream::Coverage;
use serde::{Deserialize, Serialize};

use super::link::Link;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlindSpot {
    pub kind: Hidden,
    /// The inode of its network namespace; 0 for what holds in all of them.
    pub netns: u32,
    /// The devices, or for socket balancing the programs.
    pub names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Hidden {
    Xdp,
    Netkit,
    Wireguard,
    Ipsec,
    SocketLoadBalancing,
    /// One that a later release knows.
    #[serde(other)]
    Other,
}

impl Hidden {
    /// An XDP program can always send a packet back unseen, and in a driver also drop it so.
    pub fn remains_with(self, coverage: &Coverage) -> bool {
        !coverage.has(match self {
            Self::Netkit => Probe::Redirects,
            Self::Wireguard => Probe::Wireguard,
            Self::Ipsec => Probe::Ipsec,
            Self::SocketLoadBalancing => Probe::SocketPrograms,
            Self::Xdp | Self::Other => return true,
        })
    }

    pub fn is_on(self, link: &Link) -> bool {
        link.up
            && match self {
                Self::Xdp => link.has_xdp,
                Self::Netkit => link.kind == LinkKind::Netkit,
                Self::Wireguard => link.kind == LinkKind::Wireguard,
                _ => false,
            }
    }
}

impl BlindSpot {
    pub fn among(netns: u32, links: &[Link]) -> impl Iterator<Item = Self> {
        [Hidden::Xdp, Hidden::Netkit, Hidden::Wireguard].into_iter().filter_map(move |kind| {
            let devices = links.iter().filter(|link| kind.is_on(link));
            let names: Vec<_> = devices.map(|link| link.name.clone()).collect();
            (!names.is_empty()).then_some(Self { kind, netns, names })
        })
    }

    /// Such as "blind to XDP on eth0, IPsec", with each kind once. `None` if there are none.
    pub fn in_words<'a>(spots: impl IntoIterator<Item = &'a Self>) -> Option<String> {
        let mut kinds: Vec<Self> = Vec::new();
        for spot in spots {
            let Some(known) = kinds.iter_mut().find(|it| it.kind == spot.kind) else {
                kinds.push(spot.clone());
                continue;
            };
            known.names.extend(spot.names.iter().cloned());
            known.names.dedup();
        }
        let words: Vec<_> = kinds.iter().map(Self::to_string).collect();
        (!words.is_empty()).then(|| format!("blind to {}", words.join(", ")))
    }
}

impl fmt::Display for BlindSpot {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self.kind {
            Hidden::Xdp => "XDP on ",
            Hidden::Netkit => "netkit on ",
            Hidden::Wireguard => "WireGuard on ",
            Hidden::Ipsec => "IPsec",
            Hidden::SocketLoadBalancing => "any socket load balancing by ",
            Hidden::Other => "what a newer svctrace would name: ",
        })?;
        match &self.names[..] {
            [] => Ok(()),
            [only] => out.write_str(only),
            [first, second] => write!(out, "{first} and {second}"),
            [first, rest @ ..] => write!(out, "{first} and {} more", rest.len()),
        }
    }
}
