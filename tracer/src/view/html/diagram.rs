//! A flow as a sequence diagram. It is a table, so that it can be searched, copied and read aloud.

use maud::{Markup, html};

use super::flow::address;
use super::lanes::{Lanes, is_arrival};
use super::text;
use crate::model::report::{Report, Step, StepKind};

/// Of a longer flow, the packets around its fault are shown as well.
const FIRST_PACKETS: u32 = 4;

pub fn diagram(report: &Report) -> Markup {
    let steps = &report.timeline;
    if steps.is_empty() {
        return html! {};
    }
    let lanes = Lanes::of(report);
    let fault = steps.iter().find(|step| step.fault).map(|step| step.packet);
    let is_shown = |step: &Step| {
        step.packet <= FIRST_PACKETS || fault.is_some_and(|fault| fault.abs_diff(step.packet) <= 1)
    };
    let packets = steps.chunk_by(|a, b| a.packet == b.packet);
    let left_out = packets.filter(|packet| !is_shown(&packet[0])).count();
    html! {
        div.scroll tabindex="0" role="group" aria-label="Sequence diagram" {
            table.diagram style={ "--lanes:" (lanes.all.len()) } {
                thead { tr {
                    th.time scope="col" { "ms" }
                    th scope="col" { div.heads {
                        @for lane in &lanes.all {
                            div.lane {
                                (text(&lane.title))
                                small { (lane.role) @if let Some(node) = &lane.node { " on " (text(node)) } }
                            }
                        }
                    } }
                    th.what scope="col" { "What happened" }
                } }
                tbody {
                    @for index in (0..steps.len()).filter(|&index| is_shown(&steps[index])) {
                        (row(report, &lanes, index))
                    }
                }
            }
        }
        @if left_out > 0 { p.faint { "Packets not shown: " (left_out) "." } }
    }
}

fn row(report: &Report, lanes: &Lanes, index: usize) -> Markup {
    let step = &report.timeline[index];
    let of_same_packet =
        |other: &usize| report.timeline.get(*other).is_some_and(|it| it.packet == step.packet);
    let previous = index.checked_sub(1).filter(of_same_packet);
    let (sender, receiver) = match step.direction {
        "request" => (Some(lanes.client), Some(lanes.server)),
        "reply" => (Some(lanes.server), Some(lanes.client)),
        _ => (None, None),
    };
    let here = lanes.of_step[index] as f32;
    let from = previous.map(|before| lanes.of_step[before]).or(sender.filter(|_| is_arrival(step)));
    let from = from.map_or(here, |lane| lane as f32);
    // Seen to leave and not to arrive: the arrow stops between two lanes.
    let to = match receiver.map(|lane| lane as f32) {
        Some(end)
            if step.event == StepKind::Out && !of_same_packet(&(index + 1)) && end != here =>
        {
            here + 0.5f32.copysign(end - here)
        }
        _ => here,
    };
    let way = if step.direction == "request" { "request" } else { "reply" };
    html! {
        tr.(way).fault[step.fault] {
            td.time.mono { (format!("{:.3}", step.offset.as_secs_f64() * 1000.0)) }
            td.path aria-hidden="true" {
                @if from != to {
                    i.arrow.(if from < to { "right" } else { "left" })
                        style={ "--from:" (from.min(to)) ";--to:" (from.max(to)) } {}
                }
                @if step.fault || step.event == StepKind::Dropped {
                    span.spot style={ "--at:" (to) } { "✗" }
                } @else if from == to {
                    span.spot style={ "--at:" (to) } { "●" }
                }
                @if let Some(rewrite) = rewrite(report, step) {
                    span.tag.rewrite.mono style={ "--at:" (here) } { (rewrite) }
                }
            }
            td.what { (words(report, step, previous.is_none())) }
        }
    }
}

fn rewrite(report: &Report, step: &Step) -> Option<String> {
    let (end, now) = match step.event {
        StepKind::Dnat | StepKind::UnSnat => ("to", step.dst),
        StepKind::Snat | StepKind::UnDnat => ("from", step.src),
        _ => return None,
    };
    Some(format!("{}: {end} {}", step.event.label(), address(now, report.protocol)))
}

fn words(report: &Report, step: &Step, is_first: bool) -> Markup {
    let at = |end| address(end, report.protocol);
    let of_packet = report.timeline.iter().filter(|other| other.packet == step.packet);
    let content = of_packet.map(|it| it.content.as_str()).find(|it| !it.is_empty()).unwrap_or("");
    html! {
        @if step.fault { strong.way { "It went wrong here: " } }
        @if is_first {
            strong.way { (step.direction) " " }
            span.mono { (at(step.src)) " → " (at(step.dst)) }
            " " (text(content)) br;
        }
        b { (step.event.label()) }
        @if !step.device.is_empty() { " on " code { (text(&step.device)) } }
        " " span.faint { (text(&step.detail)) }
        @if let Some(right) = step.should_be {
            dl.contrast {
                dt { "source is" } dd.mono { (at(step.src)) }
                dt { "should be" } dd.mono { (at(right)) }
            }
        }
    }
}
