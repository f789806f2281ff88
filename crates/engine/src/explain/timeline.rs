//! A flow's sightings as steps that a person can read. NAT and bridging are steps too: they show
//! as the difference between one sighting and the next.

use compact_str::CompactString;
use events::kernel::LinkKind;

use super::case::{Nodes, outer};
use super::facts::FactStore;
use super::names::Names;
use super::{programs, reasons};
use crate::locate::{Break, BreakKind};
use crate::report::{Step, StepKind};
use crate::track::flow::Flow;
use crate::track::sighting::Sighting;
use crate::track::trip::{Role, Trip};
use events::observation::{ChecksumState, ConntrackState, Tracking};
use events::packet::{Body, Chunk, Seal, Tcp, rcode_name};
use events::rule::Action;
use events::talk::Http;
use events::{Event, Tuple};

pub struct Timeline<'a> {
    pub flow: &'a Flow,
    pub trouble: Option<Break>,
    pub names: &'a Names<'a>,
    pub store: &'a FactStore,
    pub nodes: &'a Nodes,
}

impl Timeline<'_> {
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::with_capacity(16);
        for (number, trip) in self.flow.trips.iter().enumerate() {
            let from = steps.len();
            self.add_trip(&mut steps, number, trip);
            if let Some(trouble) = self.trouble.filter(|trouble| trouble.trip == number) {
                self.mark_fault(&mut steps[from..], trip, trouble.kind);
            }
        }
        steps
    }

    fn add_trip(&self, steps: &mut Vec<Step>, number: usize, trip: &Trip) {
        let mut previous: Option<&Sighting> = None;
        let from = steps.len();
        for at in trip.path() {
            let step = |event, detail: String| self.step(number, trip, at, event, detail);
            if let Some(balancing) =
                self.flow.balancing().filter(|_| number == 0 && previous.is_none())
            {
                let detail =
                    format!("to {}, {}", self.flow.asked().dst, programs::at_socket(balancing));
                let call = Step {
                    dst: balancing.asked,
                    ..step(StepKind::Call, programs::call_name(balancing.call).into())
                };
                let both = [call, step(StepKind::Dnat, detail)];
                steps.extend(both.map(|it| Step {
                    device: CompactString::default(),
                    device_kind: LinkKind::default(),
                    ..it
                }));
            }
            let as_sent = || match at.conntrack()? {
                entry if !entry.is_reply && trip.is(Role::Request) => Some(entry.original),
                entry if entry.is_reply && trip.is(Role::Reply) => Some(entry.reply),
                _ => None,
            };
            let before = previous.map(Sighting::tuple).or_else(as_sent);
            if let Some(before) = before.filter(|_| trip.is(trip.role)) {
                self.add_translations(steps, number, at, before, at.tuple());
            }
            if let Some(bridge) = self.bridge_before(trip, at) {
                let untouched = if at.seen.tracking == Tracking::None {
                    " without passing conntrack"
                } else {
                    ""
                };
                let bridged =
                    step(StepKind::Bridged, format!("to {}{untouched}", at.seen.device.name));
                steps.push(Step {
                    device: bridge.into(),
                    device_kind: LinkKind::Bridge,
                    ..bridged
                });
            }
            steps.extend(describe(at).map(|(event, detail)| step(event, detail)));
            previous = Some(at);
        }
        if let Some(at) = previous.filter(|_| trip.is(Role::Request))
            && let Some(dst) = self.flow.unseen_translation(at)
        {
            self.add_translations(steps, number, at, at.tuple(), Tuple { dst, ..at.tuple() });
        }
        self.add_functions(steps, from, number, trip);
        if let Some(first) = steps.get_mut(from) {
            first.content = content(trip);
        }
    }

    /// Each goes before the first of the trip's steps that came later on its node.
    fn add_functions(&self, steps: &mut Vec<Step>, from: usize, number: usize, trip: &Trip) {
        for hit in &trip.functions {
            let Some((event, detail)) = describe(hit) else { continue };
            let step = self.step(number, trip, hit, event, detail);
            let is_before_all = hit.time < self.flow.began();
            let is_later = |it: &Step| {
                it.node == step.node
                    && (it.offset > step.offset || is_before_all && it.event != StepKind::Function)
            };
            let position =
                steps[from..].iter().position(is_later).map_or(steps.len(), |at| from + at);
            steps.insert(position, step);
        }
    }

    fn add_translations(
        &self,
        steps: &mut Vec<Step>,
        number: usize,
        at: &Sighting,
        before: Tuple,
        now: Tuple,
    ) {
        let trip = &self.flow.trips[number];
        steps.extend(self.translations(trip, before, now).map(|(event, detail)| {
            let rule = self.names.dnat_rule.filter(|_| event == StepKind::Dnat && number == 0);
            let detail = match self.names.rewriters.iter().find(|(time, _)| *time == at.time) {
                Some((_, who)) => format!("{detail}, by {who}"),
                None => detail,
            };
            Step {
                device: CompactString::default(),
                device_kind: LinkKind::default(),
                src: now.src,
                dst: now.dst,
                rule: rule.map(|(rule, entrance)| Box::new(super::shown(rule, entrance))),
                ..self.step(number, trip, at, event, detail)
            }
        }));
    }

    fn step(
        &self,
        number: usize,
        trip: &Trip,
        at: &Sighting,
        event: StepKind,
        detail: String,
    ) -> Step {
        let namespace = self.store.namespace(at.place());
        let link = namespace.and_then(|namespace| namespace.link(at.seen.device.index));
        let drop = at.drop().filter(|_| event == StepKind::Dropped);
        let device = match (&*at.seen.device.name, link) {
            ("", Some(link)) => &link.name,
            (name, _) => name,
        };
        Step {
            offset: at.time - self.flow.began(),
            packet: number as u32 + 1,
            direction: if trip.error().is_some() { "icmp" } else { trip.role.name() },
            node: self
                .nodes
                .get(&at.node)
                .map(|node| node.start.node.as_str().into())
                .unwrap_or_default(),
            namespace: namespace
                .map(|namespace| namespace.name.as_str().into())
                .unwrap_or_default(),
            device: device.into(),
            device_kind: link.map(|link| link.kind.clone()).unwrap_or_default(),
            event,
            src: at.reading().map_or(at.tuple().src, |it| it.source),
            dst: at.tuple().dst,
            content: String::new(),
            detail,
            conntrack: match (&at.seen.tracking, at.conntrack().map(|entry| entry.state)) {
                (Tracking::Untracked, _) => Some("untracked"),
                (_, Some(ConntrackState::New)) => Some("new"),
                (_, Some(ConntrackState::Established)) => Some("established"),
                (_, Some(ConntrackState::Related)) => Some("related"),
                (_, None) => None,
            },
            reason: drop.and_then(|drop| drop.reason.clone()),
            function: drop.map(|drop| drop.function.clone()),
            stack: drop.map(|drop| drop.stack.clone()).unwrap_or_default(),
            rule: None,
            fault: false,
            should_be: None,
        }
    }

    fn translations(
        &self,
        trip: &Trip,
        before: Tuple,
        now: Tuple,
    ) -> impl Iterator<Item = (StepKind, String)> {
        let is_request = trip.role == Role::Request;
        let destination = (before.dst != now.dst).then(|| {
            let endpoint = self
                .names
                .service
                .and_then(|port| port.endpoints.iter().find(|it| it.address == now.dst));
            let chain = self
                .names
                .dnat_rule
                .map(|(rule, _)| &*rule.chain)
                .or(endpoint.and_then(|it| it.chain.as_deref()));
            let is_ipvs = self.names.service.is_some_and(|port| port.backend.is_none())
                || trip.find(|event| matches!(event, Event::IpvsForward(_))).is_some();
            let by = if is_ipvs { Some("IPVS") } else { chain };
            let by = by.filter(|_| is_request).map(|by| format!(" ({by})")).unwrap_or_default();
            (
                if is_request { StepKind::Dnat } else { StepKind::UnSnat },
                format!("to {}{by}", now.dst),
            )
        });
        let source = (before.src != now.src).then(|| {
            (
                if is_request { StepKind::Snat } else { StepKind::UnDnat },
                format!("source becomes {}", now.src),
            )
        });
        destination.into_iter().chain(source)
    }

    /// The bridge that passed the packet straight from one of its ports to this one.
    fn bridge_before(&self, trip: &Trip, at: &Sighting) -> Option<&str> {
        let mut earlier =
            trip.within(at.place()).rev().skip_while(|other| !std::ptr::eq(*other, at)).skip(1);
        let arrival = earlier
            .find(|other| other.is_hop())
            .filter(|hop| hop.is_receive() && at.is_transmit())?;
        let namespace = self.store.namespace(at.place())?;
        let master = |hop: &Sighting| namespace.link(hop.seen.device.index)?.master;
        let bridge = namespace.link(master(at).filter(|&own| master(arrival) == Some(own))?)?;
        (bridge.kind == LinkKind::Bridge).then_some(&bridge.name)
    }

    fn mark_fault(&self, steps: &mut [Step], trip: &Trip, kind: BreakKind) {
        let target = self.flow.target();
        let at = match kind {
            BreakKind::WrongSource if trip.reading().is_some() => {
                steps.iter().rposition(|step| step.event == StepKind::Read)
            }
            BreakKind::WrongSource => {
                let place =
                    self.flow.translated_at().and_then(|at| self.store.namespace(at.place()));
                let leaves_nat = |step: &Step| {
                    step.event == StepKind::Out && place.is_some_and(|it| it.name == step.namespace)
                };
                steps
                    .iter()
                    .rposition(leaves_nat)
                    .or(steps.iter().rposition(|step| step.event == StepKind::Out))
            }
            _ => None,
        };
        let last = trip.last().time - self.flow.began();
        let at = at
            .or(steps
                .iter()
                .rposition(|step| step.offset == last && step.event != StepKind::Function))
            .or(steps.len().checked_sub(1));
        if let Some(step) = at.map(|at| &mut steps[at]) {
            step.fault = true;
            step.should_be = (kind == BreakKind::WrongSource).then_some(target);
        }
    }
}

/// What the packet is, said once at the start of its trip.
fn content(trip: &Trip) -> String {
    // A tracepoint cannot read a payload that lies in pages.
    let at = trip.sightings().iter().find(|at| at.packet.dns().is_some()).unwrap_or(trip.first());
    match &at.packet.body {
        _ if at.call().is_some() => String::new(),
        Body::Tcp(tcp) => {
            let names =
                [(Tcp::SYN, "SYN"), (Tcp::FIN, "FIN"), (Tcp::RST, "RST"), (Tcp::ACK, "ACK")];
            let flags: Vec<_> =
                names.iter().filter(|(flag, _)| tcp.has(*flag)).map(|(_, name)| *name).collect();
            match at.packet.payload_length {
                0 if tcp.window == 0 && !tcp.has(Tcp::RST) => "zero window".into(),
                0 => flags.join("-"),
                length => match trip.http() {
                    Some(Http::Request { method }) => format!("{method}, {length} bytes"),
                    _ => {
                        trip.status().map(|it| format!("HTTP {it}, ")).unwrap_or_default()
                            + &format!("{length} bytes")
                    }
                },
            }
        }
        Body::Udp(Some(dns)) if dns.is_response => {
            format!("{}{}", rcode_name(dns.rcode), if dns.truncated { ", truncated" } else { "" })
        }
        Body::Udp(Some(_)) => String::new(),
        Body::Udp(None) => format!("{} bytes", at.packet.payload_length),
        Body::Sctp(sctp) => sctp.chunk.map_or("", Chunk::name).into(),
        Body::Echo { sequence, .. } => format!("echo {sequence}"),
        Body::IcmpError(error) => {
            format!("{}, about the {}", error.kind.describe(), trip.role.name())
        }
        Body::Continuation => "a later fragment".into(),
    }
}

pub fn event_of(at: &Sighting) -> StepKind {
    describe(at).map_or(StepKind::Seen, |(event, _)| event)
}

fn describe(at: &Sighting) -> Option<(StepKind, String)> {
    let hop = |event| Some((event, wrapping(at)));
    let (event, detail) = match &at.seen.event {
        Event::Seen => return hop(StepKind::Seen),
        Event::Receive => return hop(StepKind::In),
        Event::Transmit => return hop(StepKind::Out),
        Event::Drop(_) if at.is_icmp_arrival() => (StepKind::Delivered, "delivered"),
        Event::Drop(drop) => {
            let outer = if at.tunnel().is_some() { "the outer packet: " } else { "" };
            return Some((StepKind::Dropped, format!("{outer}{}", reasons::describe(drop))));
        }
        Event::Deliver(_) if at.packet.tcp().is_some() => {
            (StepKind::Delivered, "delivered to a listener")
        }
        Event::Deliver(to) if to.connected => {
            (StepKind::Delivered, "delivered to a connected socket")
        }
        Event::Deliver(_) => (StepKind::Delivered, "delivered to an unconnected socket"),
        Event::Track if at.tunnel().is_some() => return None,
        Event::Track => (StepKind::Conntrack, "new conntrack entry"),
        Event::TableFull => (StepKind::Conntrack, "the conntrack table is full"),
        Event::Clash => (StepKind::Conntrack, "its entry clashes with another"),
        Event::Rule(hit) => match hit.action {
            Action::Reject => (StepKind::Rule, "rejected"),
            Action::Notrack => (StepKind::Rule, "met a conntrack or NOTRACK rule"),
            _ => return None,
        },
        Event::Held => (StepKind::Held, "until its next hop's MAC address is known"),
        Event::Call(call) => return Some((StepKind::Call, super::causes::call_in_words(call))),
        Event::Flood => (StepKind::Flooded, "to every port of the bridge"),
        Event::Redirect(_) => (StepKind::Redirected, "by tc"),
        Event::XdpRedirect => (StepKind::Redirected, "by XDP"),
        Event::Encrypt => (StepKind::Encrypted, ""),
        Event::Switch(pass) => return Some((StepKind::Switch, pass.to_string())),
        Event::Function(name) => return Some((StepKind::Function, name.to_string())),
        Event::Read(told) if told.source == at.tuple().src => {
            return Some((StepKind::Read, format!("as coming from {}", told.source)));
        }
        Event::Read(told) => {
            let by = programs::one_of(&told.programs);
            return Some((
                StepKind::Read,
                format!("as coming from {}, which {by} put back", told.source),
            ));
        }
        Event::IpvsSchedule => (StepKind::Ipvs, "schedules a new connection"),
        Event::IpvsNoServer => (StepKind::Ipvs, "has no server for it"),
        Event::IpvsForward(server) => {
            return Some((StepKind::Ipvs, format!("sends it to {server}")));
        }
    };
    Some((event, detail.into()))
}

fn wrapping(at: &Sighting) -> String {
    let Some(tunnel) = at.tunnel() else { return String::new() };
    let vni = match at.packet.seal {
        Some(Seal::Esp { spi, .. }) => format!(" SPI {spi:#x}"),
        _ => tunnel.vni.map(|vni| format!(" VNI {vni}")).unwrap_or_default(),
    };
    let is_unfinished = at.seen.checksum == ChecksumState::Unfinished && at.is_transmit();
    let checksum = if is_unfinished { ", checksum left to the card" } else { "" };
    format!("in {}{vni} {}{checksum}", tunnel.kind.name(), outer(at))
}
