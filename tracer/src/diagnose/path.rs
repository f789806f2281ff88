//! Where the troubled packet was in the shape of the cluster: nodes, uplinks, tunnels and peers.

use std::net::IpAddr;

use super::case::Case;
use crate::model::flow::Symptom;
use crate::model::link::{Link, Namespace};
use crate::model::observation::Drop;
use crate::model::trip::{Place, Sighting};

impl<'a> Case<'a> {
    /// The namespace, if it is a node's rather than a pod's.
    pub fn node_namespace(&self, place: Place) -> Option<&'a Namespace> {
        self.namespace(place).filter(|found| found.is_host || found.is_node() && !found.is_pod)
    }

    /// The packet's first sighting on a node.
    pub fn first_on_node(&self) -> Option<&'a Sighting> {
        self.trip.path().find(|at| self.node_namespace(at.place()).is_some())
    }

    /// Where the packet left this node for the network.
    pub fn exit_from(&self, place: Place) -> Option<&'a Sighting> {
        self.node_namespace(place)?;
        let hop = self.trip.within(place).rfind(|at| at.is_hop()).filter(|at| at.is_transmit())?;
        let link = self.link(hop)?;
        let is_inward = link.leads_to_pod() || matches!(&*link.kind, "bridge" | "loopback");
        // A tunnel whose outer packets are seen has not sent it anywhere yet.
        (!is_inward && link.tunnel.is_none()).then_some(hop)
    }

    /// The packet went out to the network, and that was the last of it.
    pub fn silent_exit(&self) -> Option<&'a Sighting> {
        let last = self.last();
        let is_silent = self.symptom == Symptom::Unanswered && last.is_transmit();
        self.exit_from(is_silent.then_some(last.place())?)
    }

    /// The tunnel device that wrapped the packet, and the hop by which the outer packet left.
    pub fn tunnel_entrance(&self) -> Option<(&'a Link, &'a Sighting)> {
        let place = self.trip.path().find(|at| at.tunnel().is_some())?.place();
        let mut sent = self.trip.within(place).filter(|at| at.is_transmit());
        let device = sent.find_map(|at| self.link(at).filter(|link| link.tunnel.is_some()))?;
        Some((device, sent.rfind(|at| at.tunnel().is_some())?))
    }

    /// The packet came into the sighting's namespace from a pod.
    pub fn is_from_pod(&self, at: &Sighting) -> bool {
        let (first, arrival) =
            (self.trip.first(), self.trip.within(at.place()).find(|hop| hop.is_receive()));
        let is_born_in_pod =
            self.trip.is_born_here() && self.namespace(first.place()).is_some_and(|it| it.is_pod);
        is_born_in_pod && first.node == at.node
            || arrival.and_then(|hop| self.link(hop)).is_some_and(Link::leads_to_pod)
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
        let link = index.and_then(|index| self.namespace(place)?.link(index));
        link.map_or("an unknown device", |link| &link.name)
    }

    /// A drop by routing, which older kernels mostly give no reason for.
    pub fn routing_drop(&self) -> Option<(&'a Sighting, &'a Drop)> {
        const REASONS: [&str; 4] =
            ["IP_INADDRERRORS", "IP_INNOROUTES", "IP_OUTNOROUTES", "IP_RPFILTER"];
        const FUNCTIONS: [&str; 7] = [
            "ip_rcv_finish",
            "ip6_rcv_finish",
            "ip_error",
            "ip6_pkt_drop",
            "ip6_forward",
            "dst_discard",
            "br_nf_pre_routing_finish",
        ];
        self.drop().filter(|(_, drop)| {
            REASONS.iter().any(|reason| drop.is(reason))
                || drop.is_unexplained()
                    && FUNCTIONS.iter().any(|name| drop.function.starts_with(name))
        })
    }
}
