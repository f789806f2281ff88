//! Puts each sighting into its flow and its trip.
//!
//! A packet is recognised by addresses that its flow has had, by its conntrack entry, or by what
//! it carries, which survives NAT, clones, tunnels and the way to another node. A reply is paired
//! by the client's side and the DNS id or TCP sequence, since a broken reply has no entry.

use std::sync::Arc;

use foldhash::HashMap;

use super::index::{Index, Key, fragment_id};
use super::trips::{self, continues};
use super::{compact, dns, rivals};
use crate::model::flow::{Flow, FlowId};
use crate::model::observation::Conntrack;
use crate::model::packet::{Body, DNS_PORT, Tcp};
use crate::model::trip::{Role, Sighting, Trip};
use crate::model::{Event, Packet, Protocol, Tuple};

const MOST_KEYS: usize = 256;
const RECENT_TRIPS: usize = 16;
/// How far a reply's acknowledgement may be from the client's last recorded sequence number.
const SEQUENCE_SLACK: u32 = 1 << 24;

pub struct Placed {
    pub flow: FlowId,
    pub role: Role,
    pub is_new_flow: bool,
    /// It shows addresses that the flow's earlier sightings did not.
    pub has_new_addresses: bool,
}

struct Tracked {
    flow: Flow,
    keys: Vec<Key>,
    /// Of recent trips, whose addresses NAT may still change.
    packet_keys: Vec<Key>,
    tuples: Vec<Tuple>,
    /// Flows that also have addresses by which the index now finds this one.
    rivals: Vec<FlowId>,
    /// NAT has given its packet addresses that conntrack may yet find to be another flow's.
    awaits_confirmation: bool,
    /// It has been reported, and stays only to take in its stragglers.
    is_closed: bool,
}

#[derive(Default)]
pub struct Tracker {
    flows: HashMap<FlowId, Tracked>,
    index: Index,
    last_id: u64,
    /// Most sightings are of the same packet as the one before.
    previous: Option<(u64, FlowId, Role)>,
    sightings: usize,
}

impl Tracker {
    pub fn flow(&self, id: FlowId) -> Option<&Flow> {
        self.flows.get(&id).map(|tracked| &tracked.flow)
    }

    /// How many sightings are held in memory.
    pub fn sightings(&self) -> usize {
        self.sightings
    }

    /// `None` for a packet that belongs to no flow and cannot start one.
    pub fn place(&mut self, sighting: Sighting) -> Option<Placed> {
        let is_broadcast =
            sighting.seen.ethernet.is_some_and(|ethernet| ethernet.dst.0 == [0xff; 6]);
        if sighting.packet.is_multicast() || (is_broadcast && sighting.is_hop()) {
            return None;
        }
        if let Some((_, flow, role)) = self.previous
            && let Some(trip) =
                self.flows.get_mut(&flow).and_then(|it| it.unchanged_trip(role, &sighting))
        {
            let has_new_addresses = sighting.tunnel().is_some();
            self.sightings += trips::extend(trip, sighting);
            return Some(Placed { flow, role, is_new_flow: false, has_new_addresses });
        }
        let fingerprint = sighting.packet.fingerprint();
        let found = self.find(&sighting, fingerprint);
        let (id, role) = match found {
            Some(found) => found,
            None => self.open(&sighting)?,
        };
        self.previous = Some((fingerprint, id, role));
        let has_new_addresses = self.add(id, role, sighting, fingerprint)?;
        Some(Placed { flow: id, role, is_new_flow: found.is_none(), has_new_addresses })
    }

    /// Keeps just enough of a reported flow to recognise its stragglers.
    pub fn close(&mut self, id: FlowId) {
        let Some(tracked) = self.flows.get_mut(&id) else { return };
        tracked.is_closed = true;
        self.index.forget(id, tracked.packet_keys.drain(..));
        self.sightings -= compact::to_first_sighting(&mut tracked.flow);
    }

    pub fn remove(&mut self, id: FlowId) {
        if let Some(tracked) = self.flows.remove(&id) {
            self.sightings -= tracked.flow.sightings().count();
            self.index.forget(id, tracked.keys.into_iter().chain(tracked.packet_keys));
            for rival in tracked.rivals.iter().filter_map(|rival| self.flows.get(rival)) {
                self.index.restore(rival.flow.id, &rival.keys);
            }
        }
    }

    fn find(&self, sighting: &Sighting, fingerprint: u64) -> Option<(FlowId, Role)> {
        if let Some((previous, id, role)) = self.previous
            && previous == fingerprint
            && let Some(tracked) = self.flows.get(&id)
            && tracked.tuples.contains(&as_request(sighting.tuple(), role))
            && tracked.flow.trips.last().is_some_and(|trip| continues(trip, sighting, fingerprint))
        {
            return Some((id, role));
        }
        match &sighting.packet.body {
            Body::IcmpError(error) => self.by_addresses(sighting, &error.quoted),
            Body::Continuation => self.by_fragment(sighting),
            _ => self
                .by_addresses(sighting, &sighting.packet)
                .filter(|&(id, role)| !self.is_superseded(id, role, sighting))
                .or_else(|| self.by_content(sighting, fingerprint))
                .or_else(|| self.by_client(sighting))
                .or_else(|| self.as_retry(sighting)),
        }
    }

    fn by_addresses(&self, at: &Sighting, packet: &Packet) -> Option<(FlowId, Role)> {
        let look_up = |tuple: Tuple, id| {
            let get = |role| {
                let request = as_request(tuple, role);
                let holder = self.index.get(Key::conversation(at, packet.protocol, request, id))?;
                let fit = |flow: &Flow| rivals::fit(flow, role, at, packet);
                Some((self.best_fit(holder, request, fit), role))
            };
            get(Role::Request).or_else(|| get(Role::Reply))
        };
        // The entry's first addresses come first, since two flows may have the same ones after NAT.
        let entry = at.conntrack().filter(|_| at.packet.icmp_error().is_none());
        let before_nat =
            entry.map(|it| if it.is_reply { it.original.reversed() } else { it.original });
        let as_sent = entry.filter(|it| it.is_reply).map(|it| it.reply);
        let mut tuples = [before_nat, Some(packet.tuple), as_sent].into_iter().flatten();
        tuples.find_map(|tuple| match packet.dns() {
            None => look_up(tuple, None),
            Some(dns) => look_up(tuple, Some(dns.id))
                .or_else(|| look_up(tuple, None).filter(|(id, _)| !self.flows[id].flow.is_dns)),
        })
    }

    /// Of the flows that have these addresses. A tie goes to the one that the index holds.
    fn best_fit(
        &self,
        holder: FlowId,
        request: Tuple,
        fit: impl Fn(&Flow) -> rivals::Fit,
    ) -> FlowId {
        let Some(held) = self.flows.get(&holder).filter(|it| !it.rivals.is_empty()) else {
            return holder;
        };
        let others = held.rivals.iter().filter_map(|rival| self.flows.get(rival));
        let candidates = others.filter(|it| it.tuples.contains(&request)).chain([held]);
        candidates.max_by_key(|it| fit(&it.flow)).map_or(holder, |it| it.flow.id)
    }

    /// A flow inherits the rivals of those whose addresses it took, and keeps the ones that are
    /// open and are not just an earlier use of its own addresses.
    fn settle_rivals(&mut self, id: FlowId) {
        let own = &self.flows[&id];
        let direct = own.rivals.iter().filter_map(|rival| self.flows.get(rival));
        let inherited = direct.flat_map(|rival| &rival.rivals);
        let is_rival = |other: &Tracked| !other.is_closed && other.flow.asked() != own.flow.asked();
        let mut rivals: Vec<_> = own.rivals.iter().chain(inherited).copied().collect();
        rivals.retain(|rival| self.flows.get(rival).is_some_and(is_rival));
        rivals.sort_by_key(|rival| rival.0);
        rivals.dedup();
        rivals.drain(..rivals.len().saturating_sub(rivals::MOST));
        self.flows.entry(id).and_modify(|own| own.rivals = rivals);
    }

    /// The addresses are those of an earlier flow, but this packet starts another.
    fn is_superseded(&self, id: FlowId, role: Role, sighting: &Sighting) -> bool {
        let Tracked { flow, is_closed, .. } = &self.flows[&id];
        match &sighting.packet.body {
            Body::Tcp(tcp) => {
                let is_same = |opening: &Tcp| opening.is_opening() && opening.seq == tcp.seq;
                tcp.is_opening() && !flow.trips[0].tcp().is_some_and(is_same)
            }
            _ if role == Role::Reply => false,
            _ if *is_closed => sighting.is_hop(),
            _ if asks_backend_directly(flow, sighting) => true,
            // A client that always uses one id asks a new question once it has its answer.
            Body::Udp(Some(_)) if flow.is_dns && flow.answer.is_some() => {
                !flow
                    .trips
                    .iter()
                    .any(|trip| continues(trip, sighting, sighting.packet.fingerprint()))
                    && super::judge::is_answered(flow)
            }
            _ => false,
        }
    }

    fn by_content(&self, sighting: &Sighting, fingerprint: u64) -> Option<(FlowId, Role)> {
        let id = self.index.get(Key::packet(fingerprint))?;
        let flow = &self.flows[&id].flow;
        let trip = flow.trips.iter().rev().find(|trip| continues(trip, sighting, fingerprint))?;
        let (known, new) = (trip.last(), sighting.tuple());
        let shares_an_end =
            trip.sightings().iter().any(|s| s.tuple().src == new.src || s.tuple().dst == new.dst);
        let is_same_buffer = known.node == sighting.node
            && known.seen.buffer == sighting.seen.buffer
            && !known.is_plain();
        let packet = &sighting.packet;
        let is_same = match (packet.dns(), &flow.question) {
            (Some(_), Some(question))
                if dns::message(sighting) != dns::message(known)
                    && dns::question(sighting).is_some_and(|own| own != *question) =>
            {
                false
            }
            (Some(_), _) => {
                packet.has_strong_fingerprint() || shares_an_end || packet.flow_label != 0
            }
            _ if packet.has_strong_fingerprint() => true,
            _ if packet.id != 0 || packet.flow_label != 0 => shares_an_end || is_same_buffer,
            _ => shares_an_end && is_same_buffer,
        };
        // A forwarder that passes a message on unchanged makes a flow of its own.
        let has_ended =
            known.node == sighting.node && (known.is_delivery() || known.drop().is_some());
        (is_same && !has_ended && flow.protocol == packet.protocol).then_some((id, trip.role))
    }

    fn by_client(&self, sighting: &Sighting) -> Option<(FlowId, Role)> {
        let packet = &sighting.packet;
        let get = |id| self.index.get(Key::client(sighting, packet.protocol, packet.tuple.dst, id));
        let answer_id = packet.dns().filter(|dns| dns.is_response).map(|dns| dns.id);
        let id = answer_id.and_then(|id| get(Some(id))).or_else(|| get(None))?;
        let flow = &self.flows[&id].flow;
        let request = flow.trips_of(Role::Request).next_back()?;
        let answers = match (&packet.body, &request.first().packet.body) {
            (Body::Tcp(reply), Body::Tcp(request)) => {
                let ahead = reply.ack.wrapping_sub(request.seq);
                let slack = if request.is_opening() { u32::from(u16::MAX) } else { SEQUENCE_SLACK };
                reply.has(Tcp::ACK) && ahead <= slack && reply.has(Tcp::SYN) <= request.is_opening()
            }
            (Body::Echo { reply, sequence }, Body::Echo { sequence: asked, .. }) => {
                *reply && sequence <= asked
            }
            _ if flow.is_dns => answer_id.is_some(),
            // Peers that all use one port write to each other unasked.
            _ => {
                let end = request.last();
                let comes_back = end.is_transmit()
                    && sighting.is_receive()
                    && end.seen.device == sighting.seen.device;
                packet.tuple.src.port() == end.tuple().dst.port()
                    && packet.tuple.src.port() != packet.tuple.dst.port()
                    && flow.trips_of(Role::Reply).next().is_none()
                    && (end.is_plain()
                        || end.place() == sighting.place()
                            && (sighting.is_transmit() || comes_back))
            }
        };
        answers.then_some((id, Role::Reply))
    }

    fn as_retry(&self, sighting: &Sighting) -> Option<(FlowId, Role)> {
        sighting.packet.dns().filter(|dns| !dns.is_response)?;
        let keys = Key::retries(sighting)?;
        let is_waiting = |id: &FlowId| {
            let tracked = &self.flows[id];
            !tracked.is_closed && !super::judge::is_answered(&tracked.flow)
        };
        keys.into_iter()
            .filter_map(|key| self.index.get(key))
            .find(is_waiting)
            .map(|id| (id, Role::Request))
    }

    fn by_fragment(&self, sighting: &Sighting) -> Option<(FlowId, Role)> {
        let wanted = fragment_id(&sighting.packet)?;
        let id = self.index.get(Key::fragment(wanted))?;
        let is_sibling = |other: &Sighting| {
            fragment_id(&other.packet) == Some(wanted)
                && (other.outer_tuple().src.ip() == sighting.outer_tuple().src.ip()
                    || other.outer_tuple().dst.ip() == sighting.outer_tuple().dst.ip())
        };
        let trip = self.flows[&id]
            .flow
            .trips
            .iter()
            .rfind(|trip| trip.sightings().iter().any(is_sibling))?;
        Some((id, trip.role))
    }

    fn open(&mut self, sighting: &Sighting) -> Option<(FlowId, Role)> {
        let packet = &sighting.packet;
        let tcp_drop = sighting.drop().filter(|drop| drop.function.starts_with("tcp_"));
        let is_only_remark = matches!(sighting.seen.event, Event::Deliver(_) | Event::Flood)
            || sighting.is_tidying()
            || sighting.is_icmp_arrival()
            || (tcp_drop.is_some() && !packet.tcp().is_some_and(Tcp::is_opening));
        let is_request = match (&packet.body, sighting.conntrack()) {
            _ if is_only_remark => return None,
            (Body::IcmpError(_) | Body::Continuation, _) => return None,
            (Body::Echo { reply, .. }, _) => !reply,
            (Body::Udp(Some(dns)), _) => !dns.is_response,
            (Body::Tcp(tcp), _) if tcp.has(Tcp::SYN) => tcp.is_opening(),
            (_, Some(entry)) if entry.translates_destination() => !entry.is_reply,
            (Body::Tcp(_), _) => packet.tuple.src.port() > packet.tuple.dst.port(),
            (Body::Udp(None), _) => packet.tuple.src.port() != DNS_PORT,
        };
        self.last_id += 1;
        let id = FlowId(self.last_id);
        let asks_dns =
            sighting.conntrack().is_some_and(|entry| entry.original.dst.port() == DNS_PORT);
        let is_dns = (packet.is_dns_port() || asks_dns) && !matches!(packet.body, Body::Udp(None));
        let trips = Vec::with_capacity(2);
        let flow =
            Flow { id, protocol: packet.protocol, is_dns, question: None, answer: None, trips };
        let keys = Vec::with_capacity(8);
        let tracked = Tracked {
            flow,
            keys,
            packet_keys: Vec::new(),
            tuples: Vec::new(),
            rivals: Vec::new(),
            awaits_confirmation: false,
            is_closed: false,
        };
        self.flows.insert(id, tracked);
        Some((id, if is_request { Role::Request } else { Role::Reply }))
    }

    /// Returns whether the sighting has new addresses.
    fn add(
        &mut self,
        id: FlowId,
        role: Role,
        sighting: Sighting,
        fingerprint: u64,
    ) -> Option<bool> {
        let tracked = self.flows.get_mut(&id)?;
        if tracked.is_closed {
            return Some(false);
        }
        let trips = &tracked.flow.trips;
        let mut recent = (0..trips.len()).rev().take(RECENT_TRIPS);
        let trip = recent
            .find(|&at| trips[at].role == role && continues(&trips[at], &sighting, fingerprint));
        if trip.is_none() && sighting.is_tidying() {
            return Some(false);
        }
        dns::note(&mut tracked.flow, role, &sighting);
        let rivals_before = tracked.rivals.len();
        let has_new_addresses = tracked.learn(&mut self.index, role, &sighting, trip.is_none());
        let has_new_rivals = tracked.rivals.len() > rivals_before;
        match trip {
            Some(at) => self.sightings += trips::extend(&mut tracked.flow.trips[at], sighting),
            None => {
                if tracked.packet_keys.len() >= 2 * RECENT_TRIPS {
                    self.index.forget(id, tracked.packet_keys.drain(..RECENT_TRIPS));
                }
                self.index.add(Key::packet(fingerprint), id, &mut tracked.packet_keys);
                tracked.flow.trips.push(Trip::new(role, fingerprint, sighting));
                self.sightings = self.sightings + 1 - compact::if_long(&mut tracked.flow);
            }
        }
        if has_new_rivals {
            self.settle_rivals(id);
        }
        Some(has_new_addresses)
    }
}

impl Tracked {
    /// The latest trip, if the sighting goes on with it and has nothing new to be indexed by.
    fn unchanged_trip(&mut self, role: Role, sighting: &Sighting) -> Option<&mut Trip> {
        let trip =
            self.flow.trips.last_mut().filter(|trip| !self.is_closed && trip.role == role)?;
        let has_entry = |entry: &Conntrack| {
            let known = trip.latest().conntrack();
            known
                .is_some_and(|known| (known.original, known.reply) == (entry.original, entry.reply))
        };
        let is_unchanged = Arc::ptr_eq(&trip.latest().packet, &sighting.packet)
            && !self.awaits_confirmation
            && sighting.conntrack().is_none_or(has_entry)
            && continues(trip, sighting, trip.fingerprint);
        is_unchanged.then_some(trip)
    }

    /// Indexes the flow by what this sighting shows. Returns whether its addresses are new.
    fn learn(&mut self, index: &mut Index, role: Role, at: &Sighting, starts_trip: bool) -> bool {
        let (id, protocol) = (self.flow.id, self.flow.protocol);
        if let Some(fragment) = fragment_id(&at.packet) {
            index.add(Key::fragment(fragment), id, &mut self.packet_keys);
        }
        if matches!(at.packet.body, Body::IcmpError(_) | Body::Continuation)
            || self.keys.len() > MOST_KEYS
        {
            return false;
        }
        let dns_id = at.packet.dns().filter(|_| self.flow.is_dns).map(|dns| dns.id);
        // A retry with a new id has the same addresses, and needs keys of its own.
        if starts_trip && role == Role::Request && dns_id.is_some() {
            self.tuples.clear();
            for key in Key::retries(at).into_iter().flatten() {
                index.add(key, id, &mut self.keys);
            }
        }
        let entry = at.conntrack().map(|entry| {
            let own = if entry.is_reply { entry.reply } else { entry.original };
            let after = if entry.is_reply { entry.original } else { entry.reply };
            [own, after.reversed()]
        });
        let mut is_new = at.tunnel().is_some();
        self.awaits_confirmation = false;
        for tuple in entry.into_iter().flatten().chain([at.tuple()]) {
            let request = as_request(tuple, role);
            if self.tuples.contains(&request) {
                continue;
            }
            is_new = true;
            let key = Key::conversation(at, protocol, request, dns_id);
            if let Some(own) = at.conntrack().filter(|it| it.original != tuple) {
                let is_contested = || index.get(key).is_some_and(|holder| holder != id);
                if !own.is_confirmed() && (own.translates_source() || is_contested()) {
                    self.awaits_confirmation = true;
                    continue;
                }
                // Between two translations, a packet may have the addresses of another flow.
                if entry.is_some_and(|ends| !ends.contains(&tuple)) && is_contested() {
                    continue;
                }
            }
            self.tuples.push(request);
            let displaced = index.add(key, id, &mut self.keys);
            // Only a UDP socket talks to several peers at once.
            self.rivals.extend(displaced.filter(|_| protocol == Protocol::Udp));
            index.add(Key::client(at, protocol, request.src, dns_id), id, &mut self.keys);
            if dns_id.is_some() {
                // An ICMP error may quote too little to hold the id, and so may a paged packet.
                index.add(Key::conversation(at, protocol, request, None), id, &mut self.keys);
            }
        }
        is_new
    }
}

/// The client's socket writes straight to the address that NAT gave its other conversation.
fn asks_backend_directly(flow: &Flow, at: &Sighting) -> bool {
    let origin = flow.origin();
    let is_at_origin = at.is_hop()
        && at.seen.event == origin.seen.event
        && (at.place(), at.seen.device.index) == (origin.place(), origin.seen.device.index);
    is_at_origin && !at.is_plain() && flow.first_request().is_some() && {
        let target = at.conntrack().map_or(at.tuple(), |entry| entry.original).dst;
        target != flow.asked().dst && at.conntrack().is_some() == origin.conntrack().is_some()
    }
}

fn as_request(tuple: Tuple, role: Role) -> Tuple {
    if role == Role::Request { tuple } else { tuple.reversed() }
}
