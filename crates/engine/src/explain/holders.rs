//! Who has an address, and how that is attached to the node.

use std::net::IpAddr;

use events::holding::{Holding, Sought};
use events::kernel::{DropReason, LinkKind, Subsystem};
use events::link::{Link, Namespace};

use super::case::{Case, ask};
use super::choice::Choice;
use crate::track::sighting::{Place, Sighting};

/// A packet in a routing loop passes the same few again and again.
const MOST_LEGS: usize = 4;

#[derive(Clone, Copy)]
pub struct Holder<'a> {
    pub place: Place,
    pub link: &'a Link,
    /// The other end of its veth, in the namespace that was asked.
    pub port: Option<&'a Link>,
    name: &'a str,
}

impl std::fmt::Display for Holder<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} in {}", self.link.name, self.name)?;
        self.port.map_or(Ok(()), |port| write!(out, ", behind {}", port.name))
    }
}

/// A namespace that had to get the packet to an address, and who has that.
pub struct Leg<'a> {
    /// The packet's last sighting there.
    pub at: &'a Sighting,
    pub namespace: &'a Namespace,
    pub address: IpAddr,
    pub holders: Vec<Holder<'a>>,
}

impl<'a> Leg<'a> {
    /// The only holder behind one of the namespace's veths, if the packet never got to it.
    pub fn missed(&self, case: &Case) -> Option<(Holder<'a>, &'a Link)> {
        let mut attached = self.holders.iter().filter_map(|it| Some((*it, it.port?)));
        let (holder, port) = attached.next().filter(|_| attached.next().is_none())?;
        let is_own = self.namespace.owner_of(self.address).is_some();
        let has_arrived = case.trip.sightings().iter().any(|at| at.place() == holder.place);
        (!is_own && !has_arrived && !self.is_for_another(case, port)).then_some((holder, port))
    }

    /// A route of its own took the packet elsewhere, and none leads to this port. A tenant's network
    /// or a sandbox that was left behind may have any address.
    fn is_for_another(&self, case: &Case, port: &Link) -> bool {
        let place = self.at.place();
        let is_aside =
            |(_, taken): (_, &Link)| taken.kind != LinkKind::Bridge && taken.index != port.index;
        let choice =
            case.way_out(place).is_some_and(is_aside).then(|| case.choice(place)).flatten();
        choice.filter(Choice::is_specific).is_some_and(|choice| {
            let device = port.master.unwrap_or(port.index);
            let lacks_its_route =
                port.carrier && port.master.is_none() && choice.sibling_route().is_some();
            !lacks_its_route && choice.routes.covering.iter().all(|it| it.device != Some(device))
        })
    }
}

/// The bridge whose subnet holds the address.
pub fn bridge_for(namespace: &Namespace, address: IpAddr) -> Option<&Link> {
    namespace.links.iter().find(|link| link.kind == LinkKind::Bridge && link.is_on_link(address))
}

impl<'a> Case<'a> {
    pub fn holders(&self, place: Place, of: Sought) -> Option<Vec<Holder<'a>>> {
        let namespace = self.namespace(place)?;
        let holder = |it: &'a Holding| Holder {
            place: Place { netns: it.netns, ..place },
            link: &it.link,
            port: it.port.and_then(|index| namespace.link(index)),
            name: &it.name,
        };
        Some(ask!(self, place, Holders { netns: place.netns, of })?.iter().map(holder).collect())
    }

    /// The holders of a next hop that are attached to the sender's node, and that node.
    pub fn neighbours(
        &self,
        sender: Place,
        link: &Link,
        address: IpAddr,
    ) -> Option<(Place, Vec<Holder<'a>>)> {
        let is_pod = self.node_namespace(sender).is_none();
        let node = if is_pod { self.far_end(sender, link)?.0 } else { sender };
        let mut holders = self.holders(node, Sought::Address(address))?;
        holders.retain(|it| it.place != sender && (it.port.is_some() || it.place == node));
        Some((node, holders))
    }

    /// The namespace is the next hop that the last node before it chose for the packet.
    pub fn is_gateway(&self, place: Place) -> bool {
        let gateway = || self.choice(self.nodes_passed().pop()?)?.route?.gateway;
        gateway().is_some_and(|address| self.local_owner(place, address).is_some())
    }

    /// The other end of a veth, with its namespace, if that is traced.
    pub fn far_end(&self, place: Place, link: &Link) -> Option<(Place, &'a Namespace, &'a Link)> {
        let is_pair = matches!(link.kind, LinkKind::Veth | LinkKind::Netkit);
        let peer = self.holders(place, is_pair.then_some(Sought::PeerOf(link.index))?)?.pop()?;
        Some((peer.place, self.namespace(peer.place)?, peer.link))
    }

    /// The packet's end may come of a wrong device, address or route. A filter's verdict, a full
    /// socket or a bad checksum does not.
    pub fn may_be_misdelivered(&self) -> bool {
        let Some((_, drop)) = self.drop() else { return !self.last().is_delivery() };
        use DropReason::{
            IcmpChecksum, ReceiveBuffer, ReversePath, TcpChecksum, TooBig, UdpChecksum,
        };
        let is_deliberate = drop.is_netfilter()
            || drop.is_tc()
            || drop.is_in(Subsystem::Enqueue)
            || drop.is_in(Subsystem::Xdp)
            || drop.is_by_encryption();
        let is_about_packet = matches!(
            drop.reason,
            Some(TcpChecksum | UdpChecksum | IcmpChecksum | TooBig | ReceiveBuffer | ReversePath)
        );
        !is_deliberate && !is_about_packet
    }

    /// One for each node that the packet passed, in that order.
    pub fn legs(&self) -> Vec<Leg<'a>> {
        let leg = |place| {
            let at = self.trip.within(place).rfind(|at| at.tunnel().is_none())?;
            let address = at.tuple().dst.ip();
            let holders = self.holders(place, Sought::Address(address))?;
            Some(Leg { at, namespace: self.namespace(place)?, address, holders })
        };
        let mut places = if self.may_be_misdelivered() { self.nodes_passed() } else { Vec::new() };
        places.truncate(MOST_LEGS);
        places.into_iter().filter_map(leg).collect()
    }

    /// The address whose MAC address the packet needed where it was last seen, and on which device.
    pub fn next_hop(&self, at: &Sighting) -> Option<(IpAddr, &'a Link)> {
        let dst = at.outer_tuple().dst.ip();
        let route = self.route(at.place(), dst, at.seen.mark).filter(|route| !route.is_local)?;
        let namespace = self.namespace(at.place())?;
        let routed = at.drop().and_then(|drop| drop.route.as_ref()).map(|hop| hop.device.index);
        let used = routed.or(at.is_held().then_some(at.seen.device.index));
        if used.is_none_or(|index| Some(index) == route.device) {
            return Some((route.gateway.unwrap_or(dst), namespace.link(route.device?)?));
        }
        // A policy rule that goes by the source or the device has chosen otherwise.
        let chosen = self.choice(at.place())?.route?;
        Some((chosen.gateway.unwrap_or(dst), namespace.link(chosen.device?)?))
    }

    /// The packet waits for its next hop's MAC address, or was dropped for want of it.
    pub fn lacks_neighbour(&self) -> bool {
        self.last().is_held() || self.has_neighbour_failed()
    }

    pub fn has_neighbour_failed(&self) -> bool {
        self.drop().is_some_and(|(_, drop)| {
            matches!(
                drop.reason,
                Some(DropReason::NeighbourFailed | DropReason::NeighbourQueueFull)
            ) || drop.is_unexplained_in(Subsystem::NeighbourQueue)
        })
    }
}
