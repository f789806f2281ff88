//! Sorts a flow's steps into lanes: its two ends, and each node, bridge and tunnel between.

use engine::report::{Report, Step, StepKind};
use events::kernel::LinkKind;
use events::kernel::Subsystem;

#[derive(Clone, Copy, PartialEq)]
enum Part<'a> {
    Namespace,
    Bridge(&'a str),
    Tunnel(&'a str),
}

pub struct Lane {
    pub title: String,
    pub role: &'static str,
    /// Given where the flow crosses several.
    pub node: Option<String>,
    /// No packet was seen at an end that is not.
    pub is_seen: bool,
}

pub struct Lanes {
    pub all: Vec<Lane>,
    /// One for each step of the timeline.
    pub of_step: Vec<usize>,
    pub client: usize,
    pub server: usize,
}

/// The packet was made elsewhere, if this is its first step.
pub fn is_arrival(step: &Step) -> bool {
    matches!(step.event, StepKind::In | StepKind::Seen)
}

fn same_place(a: &Step, b: &Step) -> bool {
    (&a.node, &a.namespace) == (&b.node, &b.namespace)
}

impl Lanes {
    pub fn of(report: &Report) -> Self {
        let steps = &report.timeline;
        let requests = || steps.iter().filter(|step| step.direction == "request");
        let client = requests().next().filter(|step| !is_arrival(step));
        let server = requests().find(|step| {
            step.event == StepKind::Delivered
                || report.backend_name.as_deref() == Some(&step.namespace)
        });
        let unseen = |name: &Option<String>, address: std::net::SocketAddr, role| Lane {
            title: name.clone().unwrap_or_else(|| address.ip().to_string()),
            role,
            node: None,
            is_seen: false,
        };
        let mut all = Vec::new();
        all.extend(client.is_none().then(|| unseen(&report.client_name, report.client, "client")));
        let (skipped, mut seen, mut of_step) = (all.len(), Vec::new(), Vec::new());
        let mut server_lane = None;
        let crosses_nodes = steps.iter().any(|step| step.node != steps[0].node);
        for passage in steps.chunk_by(|a, b| a.packet == b.packet && same_place(a, b)) {
            for (index, step) in passage.iter().enumerate() {
                let part = part(steps, passage, index);
                let key = (&step.node, &step.namespace, part);
                if let Some(known) = seen.iter().position(|known| *known == key) {
                    of_step.push(skipped + known);
                    continue;
                }
                let is = |end: Option<&Step>| end.is_some_and(|end| same_place(end, step));
                let (title, role) = match part {
                    Part::Bridge(name) => (name, "bridge"),
                    Part::Tunnel(name) => (name, "tunnel"),
                    Part::Namespace if is(client) && is(server) => {
                        (name(step), "client and server")
                    }
                    Part::Namespace if is(client) => (name(step), "client"),
                    Part::Namespace if is(server) => (name(step), "server"),
                    Part::Namespace if step.namespace.is_empty() => (name(step), "capture"),
                    Part::Namespace => (name(step), "node"),
                };
                if part == Part::Namespace && is(server) {
                    server_lane = Some(all.len());
                }
                let node = (crosses_nodes && title != step.node).then(|| step.node.to_string());
                of_step.push(all.len());
                all.push(Lane { title: title.into(), role, node, is_seen: true });
                seen.push(key);
            }
        }
        let server = server_lane.unwrap_or_else(|| {
            all.push(match report.backend {
                Some(backend) => unseen(&report.backend_name, backend, "server"),
                None => unseen(&report.service, report.target, "target"),
            });
            all.len() - 1
        });
        Self { all, of_step, client: 0, server }
    }

    /// A packet that is first seen leaving by a bridge or a tunnel was made by their node.
    pub fn of_maker(&self, steps: &[Step], first: usize) -> usize {
        let here = steps.iter().zip(&self.of_step).filter(|(it, _)| same_place(it, &steps[first]));
        let mut lanes = here.map(|(_, &lane)| lane);
        let own = lanes.find(|&lane| !matches!(self.all[lane].role, "bridge" | "tunnel"));
        own.unwrap_or(self.of_step[first])
    }
}

fn name(step: &Step) -> &str {
    if matches!(step.namespace.as_str(), "" | "host") { &step.node } else { &step.namespace }
}

/// `passage` is one packet's way through one namespace.
fn part<'a>(steps: &'a [Step], passage: &'a [Step], index: usize) -> Part<'a> {
    let step = &passage[index];
    let is_tunnel = |step: &Step, event| {
        step.event == event
            && matches!(step.device_kind, LinkKind::Vxlan | LinkKind::Geneve | LinkKind::Ipip)
    };
    // The outer packet's steps belong to the tunnel too.
    let entered = passage[..=index].iter().rfind(|earlier| is_tunnel(earlier, StepKind::Out));
    let left = passage[index..].iter().find(|later| is_tunnel(later, StepKind::In));
    if let Some(tunnel) = entered.or(left) {
        return Part::Tunnel(&tunnel.device);
    }
    let in_bridge_code =
        step.function.as_ref().is_some_and(|function| function.subsystem == Subsystem::Bridge);
    let bridge = match (step.event, step.device_kind == LinkKind::Bridge) {
        // Coming in on the bridge itself, the packet has left it for the node.
        (StepKind::In, true) => None,
        (StepKind::Out | StepKind::Bridged | StepKind::Flooded, true) => Some(step),
        (StepKind::In | StepKind::Out | StepKind::Flooded, false) => bridge_of(steps, step),
        (StepKind::Dropped, _) if in_bridge_code => bridge_of(steps, step),
        _ => None,
    };
    bridge.map_or(Part::Namespace, |bridge| Part::Bridge(&bridge.device))
}

/// A device is a bridge's port if some packet went straight from one to the other.
fn bridge_of<'a>(steps: &'a [Step], port: &Step) -> Option<&'a Step> {
    let is_hop = |step: &&Step| {
        matches!(step.event, StepKind::In | StepKind::Out | StepKind::Bridged)
            && same_place(step, port)
    };
    let hops = steps.iter().filter(is_hop);
    let mut pairs = hops.clone().zip(hops.skip(1)).filter(|(a, b)| a.packet == b.packet);
    pairs.find_map(|(from, to)| match (from.event, to.event) {
        (StepKind::In, StepKind::In | StepKind::Bridged) if from.device == port.device => {
            (to.device_kind == LinkKind::Bridge).then_some(to)
        }
        (StepKind::Out | StepKind::Bridged, StepKind::Out) if to.device == port.device => {
            (from.device_kind == LinkKind::Bridge).then_some(from)
        }
        _ => None,
    })
}
