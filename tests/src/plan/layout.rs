//! The shape of a cluster.

use crate::feature::Feature;

#[derive(Clone, Copy, PartialEq)]
pub enum Proxy {
    IptablesNft,
    IptablesLegacy,
    Nftables,
    Ipvs,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Overlay {
    /// Plain routes by way of the other node's address.
    None,
    Vxlan,
    Geneve,
    Ipip,
}

#[derive(Clone, Copy)]
pub struct Layout {
    /// Pods share a bridge, as under flannel. Otherwise each has a route, as under Calico.
    pub bridged: bool,
    pub ipv6: bool,
    pub proxy: Proxy,
    pub overlay: Overlay,
    pub nodes: usize,
    /// Frames between nodes pass through the lab's relay, which plays their network cards.
    pub relayed: bool,
}

pub const BRIDGED: Layout = Layout {
    bridged: true,
    ipv6: false,
    proxy: Proxy::IptablesNft,
    overlay: Overlay::None,
    nodes: 1,
    relayed: false,
};
pub const ROUTED: Layout = Layout { bridged: false, ..BRIDGED };

impl Layout {
    pub const fn ipv6(self) -> Self {
        Self { ipv6: true, ..self }
    }

    pub const fn legacy(self) -> Self {
        Self { proxy: Proxy::IptablesLegacy, ..self }
    }

    pub const fn nftables(self) -> Self {
        Self { proxy: Proxy::Nftables, ..self }
    }

    pub const fn ipvs(self) -> Self {
        Self { proxy: Proxy::Ipvs, ..self }
    }

    pub const fn two_nodes(self) -> Self {
        Self { nodes: 2, ..self }
    }

    pub const fn vxlan(self) -> Self {
        Self { overlay: Overlay::Vxlan, ..self.two_nodes() }
    }

    pub const fn geneve(self) -> Self {
        Self { overlay: Overlay::Geneve, ..self.two_nodes() }
    }

    pub const fn ipip(self) -> Self {
        Self { overlay: Overlay::Ipip, ..self.two_nodes() }
    }

    pub const fn relayed(self) -> Self {
        Self { relayed: true, ..self }
    }

    /// Such as `routed+ipv6+nftables`.
    pub fn name(self) -> String {
        let words = [
            (self.bridged, "bridged"),
            (!self.bridged, "routed"),
            (self.nodes > 1 && self.overlay == Overlay::None, "two-nodes"),
            (self.overlay == Overlay::Vxlan, "vxlan"),
            (self.overlay == Overlay::Geneve, "geneve"),
            (self.overlay == Overlay::Ipip, "ipip"),
            (self.ipv6, "ipv6"),
            (self.proxy == Proxy::IptablesLegacy, "legacy"),
            (self.proxy == Proxy::Nftables, "nftables"),
            (self.proxy == Proxy::Ipvs, "ipvs"),
        ];
        let words: Vec<_> = words.into_iter().filter_map(|(is, word)| is.then_some(word)).collect();
        words.join("+")
    }

    pub fn needs(self) -> impl Iterator<Item = Feature> {
        let features = [
            (self.bridged, Feature::BridgeNetfilter),
            (self.proxy == Proxy::IptablesLegacy, Feature::LegacyIptables),
            (self.proxy == Proxy::Ipvs, Feature::Ipvs),
            (self.overlay == Overlay::Geneve, Feature::Geneve),
            (self.overlay == Overlay::Ipip, Feature::Ipip),
        ];
        features.into_iter().filter_map(|(needed, feature)| needed.then_some(feature))
    }

    /// Picks by address family.
    pub fn by_family<T>(self, ipv4: T, ipv6: T) -> T {
        if self.ipv6 { ipv6 } else { ipv4 }
    }

    /// The iptables command of this cluster's back end and family.
    pub fn iptables(self) -> &'static str {
        match self.proxy {
            Proxy::IptablesLegacy => self.by_family("iptables-legacy", "ip6tables-legacy"),
            _ => self.by_family("iptables-nft", "ip6tables-nft"),
        }
    }

    /// `ip` or `ip6`, as nftables has it.
    pub fn nft_family(self) -> &'static str {
        self.by_family("ip", "ip6")
    }
}
