//! Where two flows' packets first went another way.

use engine::report::{Report, Step, StepKind};
use events::snapshot::POD_VETH;
use serde::Serialize;

use super::Side;

#[derive(Serialize)]
pub struct Parting {
    /// `request` or `reply`.
    pub direction: &'static str,
    /// The last step that both took.
    pub after_step: Option<String>,
    pub before: String,
    pub after: String,
}

/// A namespace by the part that it plays, since its name may have changed.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Client,
    /// Counted along the request's way.
    Node(usize),
    Server,
}

/// For namespaces in the order in which a request passed them, given which are nodes.
pub fn parts(are_nodes: impl IntoIterator<Item = bool>) -> Vec<Part> {
    let mut nodes = 0;
    let part = |(position, is_node)| match (position, is_node) {
        (_, true) => {
            nodes += 1;
            Part::Node(nodes)
        }
        (0, false) => Part::Client,
        _ => Part::Server,
    };
    are_nodes.into_iter().enumerate().map(part).collect()
}

struct Move<'a> {
    what: (Part, &'a str, StepKind),
    step: &'a Step,
}

/// The others depend on which probes a kernel has.
fn is_move(step: &Step) -> bool {
    use StepKind::*;
    matches!(step.event, Seen | In | Out | Dnat | Snat | UnDnat | UnSnat | Bridged | Dropped)
}

fn way<'a>(side: &'a Side, report: &'a Report, direction: &str) -> Vec<Move<'a>> {
    let place = |step: &'a Step| (&step.node, &step.namespace);
    let node = |name: &str| {
        side.namespaces.values().find(|it| it.name == name && (it.is_host || it.is_node()))
    };
    let mut places = Vec::new();
    for step in &report.timeline {
        places.extend((!places.contains(&place(step))).then_some(place(step)));
    }
    let parts = parts(places.iter().map(|(_, name)| name.is_empty() || node(name).is_some()));
    let packet =
        report.timeline.iter().find(|step| step.direction == direction).map(|step| step.packet);
    let steps = report.timeline.iter().filter(|step| Some(step.packet) == packet && is_move(step));
    let to_move = |step: &'a Step| {
        let part = parts[places.iter().position(|it| *it == place(step))?];
        let is_veth = matches!(part, Part::Node(_)) && side.has_pod_behind(&step.device);
        Some(Move { what: (part, if is_veth { POD_VETH } else { &step.device }, step.event), step })
    };
    steps.filter_map(to_move).collect()
}

fn in_words(Move { step, .. }: &Move, has_detail: bool) -> String {
    let device =
        if step.device.is_empty() { String::new() } else { format!(" on {}", step.device) };
    let place = if matches!(&*step.namespace, "" | "host") { &step.node } else { &step.namespace };
    let detail = if step.detail.is_empty() || !has_detail {
        String::new()
    } else {
        format!(": {}", step.detail)
    };
    format!("{}{device} in {place}{detail}", step.event.label())
}

pub fn parting(sides: [&Side; 2], reports: [&Report; 2]) -> Option<Parting> {
    ["request", "reply"].into_iter().find_map(|direction| {
        let [before, after] = [0, 1].map(|which| way(sides[which], reports[which], direction));
        let shared = before.iter().zip(&after).take_while(|(a, b)| a.what == b.what).count();
        let next = |way: &[Move]| match way.get(shared) {
            Some(next) => in_words(next, true),
            None if way.is_empty() => "there was none".into(),
            None => "it was seen no further".into(),
        };
        (shared < before.len().max(after.len())).then(|| Parting {
            direction,
            after_step: shared.checked_sub(1).map(|last| {
                in_words(&after[last], before[last].step.detail == after[last].step.detail)
            }),
            before: next(&before),
            after: next(&after),
        })
    })
}
