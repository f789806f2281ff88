//! Where the troubled packet was in the shape of the cluster: nodes, uplinks, tunnels and peers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::case::Case;
use crate::locate::BreakKind;
use crate::track::sighting::{Place, Sighting};
use events::kernel::DropReason;
use events::kernel::LinkKind;
use events::kernel::Subsystem;
use events::link::{Link, Namespace, Route};
use events::observation::Drop;

/// An address that is reserved for nothing, so that only a default route covers it.
pub fn nowhere(family_of: IpAddr) -> IpAddr {
    match family_of {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 0, 8).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1).into(),
    }
}

impl<'a> Case<'a> {
    /// The namespace, if it is a node's rather than a pod's.
    pub fn node_namespace(&self, place: Place) -> Option<&'a Namespace> {
        self.namespace(place).filter(|found| found.is_host || found.is_node() && !found.is_pod)
    }

    /// The nodes that the packet passed, and the routers, which look the same.
    pub fn nodes_passed(&self) -> Vec<Place> {
        let mut places: Vec<Place> = self.trip.path().map(Sighting::place).collect();
        places.dedup();
        places.retain(|&place| self.node_namespace(place).is_some());
        places
    }

    /// The node that should have translated the request: the first that has any Service's rules.
    pub fn proxy_node(&self) -> Option<Place> {
        let (places, target) = (self.nodes_passed(), self.flow.asked().dst);
        let has_rules = |place: &&Place| {
            self.service(**place, target).is_some_and(|it| {
                it.port.is_some() || !it.siblings.is_empty() || !it.neighbours.is_empty()
            })
        };
        places.iter().find(has_rules).or(places.first()).copied()
    }

    pub fn default_route(&self, place: Place, family_of: IpAddr) -> Option<&'a Route> {
        self.route(place, nowhere(family_of), 0)
    }

    /// The other end of the hop's device is a pod of this node. A node that is itself a container
    /// has a veth for its uplink too, so the routes must tell.
    pub fn is_toward_pod(&self, hop: &Sighting) -> bool {
        let Some(link) =
            self.link(hop).filter(|link| link.is_virtual_pair() && hop.tunnel().is_none())
        else {
            return false;
        };
        let far_end = if hop.is_receive() { hop.tuple().src } else { hop.tuple().dst }.ip();
        let own = link.master.unwrap_or(link.index);
        let route = self.route(hop.place(), far_end, hop.seen.mark);
        if route.is_some_and(|route| route.gateway.is_some() && route.device == Some(own)) {
            return false;
        }
        link.leads_to_pod()
            || self
                .default_route(hop.place(), far_end)
                .and_then(|it| it.device)
                .is_some_and(|uplink| uplink != own)
    }

    /// Where the packet left this node for the network.
    pub fn exit_from(&self, place: Place) -> Option<&'a Sighting> {
        self.node_namespace(place)?;
        let hop = self.trip.within(place).rfind(|at| at.is_hop()).filter(|at| at.is_transmit())?;
        let link = self.link(hop)?;
        let is_inward =
            matches!(link.kind, LinkKind::Bridge | LinkKind::Loopback) || self.is_toward_pod(hop);
        // A tunnel whose outer packets are seen has not sent it anywhere yet.
        (!is_inward && link.tunnel.is_none()).then_some(hop)
    }

    /// The packet went out to the network, and that was the last of it.
    pub fn silent_exit(&self) -> Option<&'a Sighting> {
        let last = self.last();
        let is_silent = self.kind == BreakKind::Unanswered && last.is_transmit();
        self.exit_from(is_silent.then_some(last.place())?)
    }

    /// The tunnel device that wrapped the packet, and the hop by which the outer packet left.
    pub fn tunnel_entrance(&self) -> Option<(&'a Link, &'a Sighting)> {
        let place = self.trip.path().find(|at| at.tunnel().is_some())?.place();
        let mut sent = self.trip.within(place).filter(|at| at.is_transmit() || at.is_held());
        let device = sent.find_map(|at| self.link(at).filter(|link| link.tunnel.is_some()))?;
        Some((device, sent.rfind(|at| at.tunnel().is_some())?))
    }

    /// The packet came into the sighting's namespace from a pod.
    pub fn is_from_pod(&self, at: &Sighting) -> bool {
        let Some(came) = self.trip.within(at.place()).find(|hop| hop.is_receive()) else {
            return false;
        };
        // Some CNIs give each pod a small subnet, with the node's end of the veth as its gateway.
        let is_gateway = |link: &Link| {
            link.is_virtual_pair()
                && link.index != at.seen.device.index
                && link.addresses.iter().any(|net| net.contains(&came.tuple().src.ip()))
        };
        self.is_toward_pod(came)
            || came.tunnel().is_none() && self.link(came).is_some_and(is_gateway)
    }

    /// The device of this namespace that has the address.
    pub fn local_owner(&self, place: Place, address: IpAddr) -> Option<&'a Link> {
        self.namespace(place)?.owner_of(address)
    }

    /// The one namespace besides `here` that has a device that `fits`.
    pub fn elsewhere(
        &self,
        here: Place,
        fits: impl Fn(&Link) -> bool,
    ) -> Option<(Place, &'a Namespace)> {
        let others = self.facts.store.namespaces().filter(|&(place, _)| place != here);
        let mut found = others.filter(|(_, namespace)| namespace.links.iter().any(&fits));
        found.next().filter(|_| found.next().is_none())
    }

    pub fn device_name(&self, place: Place, index: Option<u32>) -> &'a str {
        let link = self.aside(|| self.namespace(place)?.link(index?));
        link.map_or("an unknown device", |link| &link.name)
    }

    /// A drop by routing, which older kernels mostly give no reason for.
    pub fn routing_drop(&self) -> Option<(&'a Sighting, &'a Drop)> {
        use DropReason::{NoRouteIn, NoRouteOut, NotForThisHost, ReversePath};
        self.drop().filter(|(_, drop)| {
            matches!(drop.reason, Some(NotForThisHost | NoRouteIn | NoRouteOut | ReversePath))
                || drop.is_unexplained_in(Subsystem::Routing)
        })
    }
}
