//! The few bytes that are kept of a flow that waits for its answer when too many others do.

use std::cell::{Cell, OnceCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, Hash};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;

use super::Placement;
use crate::diagnose::{Cause, catch_all};
use crate::flow::judge::{self, FELT, SETTLE};
use crate::model::flow::{Flow, FlowId, Symptom, Trouble};
use crate::model::packet::Tcp;
use crate::model::report::Report;
use crate::model::trip::{Place, Role, Sighting};
use crate::model::{NodeId, Protocol, Timestamp, Tuple};

/// About 200 bytes each, with their keys: 50,000 requests a second for the default timeout.
const MOST_STUBS: usize = 262_144;
const MOST_WITNESSES: usize = 1000;
/// From this many on, new flows are shelved as soon as they settle.
const CROWD: usize = 2000;

/// What the flows have in common that went from one device to one backend, and ended alike.
pub struct Group {
    pub key: u64,
    pub protocol: Protocol,
    pub target: SocketAddr,
    pub backend: Option<SocketAddr>,
    pub symptom: Symptom,
    pub catch_all: &'static Cause,
    origin: Place,
    is_dns: bool,
    has_witness: Cell<bool>,
    pub conclusion: OnceCell<Box<Conclusion>>,
}

impl Group {
    pub fn awaits_witness(&self) -> bool {
        self.has_witness.get() && self.conclusion.get().is_none()
    }
}

/// What became of a group's witness.
pub struct Conclusion {
    pub is_selected: bool,
    pub report: Option<Report>,
}

pub struct Stub {
    pub group: Rc<Group>,
    pub client: SocketAddr,
    pub began: Timestamp,
    pub waits_since: Timestamp,
    pub retries: u32,
    pub fate: Fate,
    pub is_selected: bool,
    pub is_candidate: bool,
    /// Its packets belong in a recording.
    pub is_wanted: bool,
    /// Its addresses before, between and after translations.
    keys: [u64; 3],
    masqueraded_port: u16,
    /// For TCP: the SYN's sequence number, or that of the first byte of the answer.
    sequence: u32,
}

#[derive(Clone, Copy)]
pub enum Fate {
    Silent,
    /// The connection is open, and its client has not given up.
    StillWaiting,
    /// A reply was on its way, and was not seen to arrive.
    Heard,
    Answered(Duration),
    /// The connection goes on, as a flow of its own.
    Resumed,
    Failed(&'static Cause),
}

fn hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

/// `request` is the sighting's addresses, in the request's direction.
fn key(at: &Sighting, request: Tuple) -> u64 {
    let scope = request.src.ip().is_loopback().then(|| at.place());
    hash((at.packet.protocol, request, at.packet.dns().map(|dns| dns.id), scope))
}

impl Stub {
    /// `None` for a flow that has had an answer. Where flows are selected by their ends' names,
    /// a group must be `by_client`.
    pub fn of(flow: &Flow, trouble: Trouble, by_client: bool) -> Option<Self> {
        let (request, origin, asked) = (flow.first_request()?, flow.origin(), flow.asked());
        let (trip, symptom) = (&flow.trips[trouble.trip], trouble.symptom);
        let (sequence, waits_since) = match trip.tcp() {
            Some(tcp) if symptom == Symptom::Ignored => (tcp.ack, trip.began()),
            _ if judge::is_answered(flow) || !flow.has_opening() => return None,
            _ => (request.tcp().map_or(0, |syn| syn.seq), flow.began()),
        };
        let (last, backend) = (trip.last(), flow.backend());
        let end = last.drop().map(|drop| (&drop.reason, &drop.function, &drop.rule));
        let way = [origin, last].map(|at| (at.place(), at.seen.device.index, at.is_transmit()));
        let whom = (flow.protocol, by_client.then_some(asked.src.ip()), asked.dst, backend);
        let group = Group {
            key: hash((whom, way, end, trip.role, std::mem::discriminant(&symptom))),
            protocol: flow.protocol,
            target: asked.dst,
            backend,
            symptom,
            catch_all: catch_all(symptom, last.drop()),
            origin: origin.place(),
            is_dns: flow.is_dns,
            has_witness: Cell::new(false),
            conclusion: OnceCell::new(),
        };
        let sent = request.last().tuple();
        let is_open = symptom == Symptom::Ignored && flow.closed_by_client().is_none();
        Some(Self {
            group: Rc::new(group),
            client: asked.src,
            began: flow.began(),
            waits_since,
            retries: flow.retries(),
            fate: if is_open && !flow.is_dns { Fate::StillWaiting } else { Fate::Silent },
            is_selected: false,
            is_candidate: false,
            is_wanted: false,
            keys: [asked, Tuple { dst: sent.dst, ..asked }, sent].map(|tuple| key(origin, tuple)),
            masqueraded_port: sent.src.port(),
            sequence,
        })
    }

    pub fn client_ports(&self) -> [u16; 2] {
        [self.client.port(), self.masqueraded_port]
    }

    /// Returns whether the packet is this flow's, and needs no other.
    fn takes(&mut self, at: &Sighting, role: Role) -> bool {
        match (at.packet.tcp(), role) {
            _ if matches!(self.fate, Fate::Resumed) => false,
            (Some(tcp), _) if self.group.symptom == Symptom::Ignored => {
                self.takes_segment(at, tcp, role)
            }
            (Some(tcp), Role::Request) => tcp.is_opening() && tcp.seq == self.sequence,
            (Some(tcp), Role::Reply) if tcp.ack != self.sequence.wrapping_add(1) => false,
            (Some(tcp), Role::Reply) if tcp.has(Tcp::RST) => {
                if !self.group.symptom.is_observed() {
                    self.fate = Fate::Failed(catch_all(Symptom::Refused(0), None));
                }
                true
            }
            // One that has the wrong source again is no news.
            (Some(_), Role::Reply) if self.group.symptom == Symptom::WrongSource => true,
            (Some(_), Role::Reply) => {
                self.fate = Fate::Resumed;
                false
            }
            (None, Role::Request) => !matches!(self.fate, Fate::Answered(_)),
            (None, Role::Reply) => {
                self.hear(at);
                true
            }
        }
    }

    /// On a connection whose request has been acknowledged.
    fn takes_segment(&mut self, at: &Sighting, tcp: &Tcp, role: Role) -> bool {
        let is_answer = role == Role::Reply && at.packet.payload_length > 0;
        if tcp.has(Tcp::SYN) || is_answer && tcp.seq != self.sequence {
            return false;
        }
        if is_answer {
            self.fate = Fate::Resumed;
        } else if tcp.has(Tcp::FIN | Tcp::RST) {
            self.fate = Fate::Silent;
        }
        !is_answer
    }

    fn hear(&mut self, at: &Sighting) {
        let after = at.time - self.began;
        let is_to_client = at.tuple() == Tuple { src: self.group.target, dst: self.client };
        let is_spare = at.is_tidying() || at.is_icmp_arrival() || at.is_drop_for("OTHERHOST");
        let is_error = at.packet.dns().is_some_and(|dns| self.group.is_dns && dns.is_error());
        let failed = |symptom| Fate::Failed(catch_all(symptom, at.drop()));
        self.fate = match (self.fate, at.drop()) {
            (Fate::Answered(first), _) if after.saturating_sub(first) > SETTLE => return,
            _ if is_spare => return,
            (_, Some(drop)) if drop.is_no_socket() && is_to_client && after < FELT => return,
            (_, Some(drop)) if drop.is_no_socket() && is_to_client => failed(Symptom::Late),
            (_, Some(_)) if self.group.symptom.is_observed() => Fate::Silent,
            (_, Some(_)) => failed(Symptom::Dropped),
            _ if is_error => failed(Symptom::ErrorAnswer),
            _ if is_to_client && at.place() == self.group.origin => Fate::Answered(after),
            (Fate::Silent, None) => Fate::Heard,
            (fate, None) => fate,
        };
    }
}

#[derive(Default)]
pub struct Backlog {
    stubs: HashMap<FlowId, Box<Stub>>,
    index: HashMap<u64, FlowId>,
    due: HashMap<NodeId, BinaryHeap<Reverse<(Timestamp, FlowId)>>>,
    /// The groups whose witness is still open.
    witnesses: HashMap<u64, (FlowId, Rc<Group>)>,
}

impl Backlog {
    pub fn is_crowded(&self) -> bool {
        self.stubs.len() >= CROWD
    }

    /// Returns whether the group needed one.
    pub fn appoint_witness(&mut self, group: &Rc<Group>, id: FlowId) -> bool {
        let is_needed =
            self.witnesses.len() < MOST_WITNESSES && !self.witnesses.contains_key(&group.key);
        if is_needed {
            group.has_witness.set(true);
            self.witnesses.insert(group.key, (id, group.clone()));
        }
        is_needed
    }

    pub fn witness(&self, key: u64) -> Option<FlowId> {
        self.witnesses.get(&key).map(|(id, _)| *id)
    }

    /// Later flows of its kind form a new group, so no finding is used for long.
    pub fn dismiss_witness(&mut self, key: u64, conclusion: Conclusion) {
        if let Some((_, group)) = self.witnesses.remove(&key) {
            group.conclusion.get_or_init(|| Box::new(conclusion));
        }
    }

    /// `None` if it is full.
    pub fn add(&mut self, id: FlowId, node: NodeId, due: Timestamp, mut stub: Stub) -> Option<()> {
        (self.stubs.len() < MOST_STUBS).then_some(())?;
        if let Some((_, shared)) = self.witnesses.get(&stub.group.key) {
            stub.group = shared.clone();
        }
        self.index.extend(stub.keys.map(|key| (key, id)));
        self.stubs.insert(id, Box::new(stub));
        self.put_off(id, node, due);
        Some(())
    }

    /// Takes a packet of a shelved flow.
    pub fn take(&mut self, at: &Sighting) -> Option<Placement> {
        if self.stubs.is_empty() {
            return None;
        }
        let find = |role, request| Some((*self.index.get(&key(at, request))?, role));
        let (flow, role) =
            find(Role::Request, at.tuple()).or_else(|| find(Role::Reply, at.tuple().reversed()))?;
        let stub = self.stubs.get_mut(&flow)?;
        let (selected, is_troubled) = (stub.is_wanted, stub.is_wanted);
        stub.takes(at, role).then_some(Placement {
            flow,
            role,
            selected,
            is_decided: true,
            is_troubled,
        })
    }

    pub fn put_off(&mut self, id: FlowId, node: NodeId, until: Timestamp) {
        self.due.entry(node).or_default().push(Reverse((until, id)));
    }

    /// The caller must put it off or remove it. With no `now`, every one is due.
    pub fn next_due(&mut self, node: NodeId, now: Option<Timestamp>) -> Option<(FlowId, &Stub)> {
        let heap = self.due.get_mut(&node)?;
        heap.peek().filter(|next| now.is_none_or(|now| next.0.0 <= now))?;
        let Reverse((_, id)) = heap.pop()?;
        Some((id, self.stubs.get(&id)?))
    }

    pub fn remove(&mut self, id: FlowId) -> Option<Box<Stub>> {
        let stub = self.stubs.remove(&id)?;
        for key in stub.keys {
            if self.index.get(&key) == Some(&id) {
                self.index.remove(&key);
            }
        }
        Some(stub)
    }

    pub fn is_waiting_for_flows_before(&self, time: Timestamp) -> bool {
        self.stubs.values().any(|it| matches!(it.fate, Fate::Silent) && it.began <= time)
    }
}
