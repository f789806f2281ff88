//! A flow as a sequence diagram. It is a table, so that it can be searched, copied and read aloud.
//!
//! The first packet each way and the one that went wrong are drawn hop by hop. Any other packet
//! is one arrow.

use std::ops::Range;

use maud::{Markup, html};

use super::flow::address;
use super::lanes::{Lanes, is_arrival};
use super::text;
use crate::view::counted;
use engine::report::{Report, Step, StepKind};
use events::Protocol;

/// Of a longer flow, the packets around its fault are shown as well.
const FIRST_PACKETS: usize = 8;
const AROUND_FAULT: usize = 3;

struct Diagram<'a> {
    steps: &'a [Step],
    protocol: Protocol,
    lanes: Lanes,
}

pub fn diagram(report: &Report) -> Markup {
    if report.timeline.is_empty() {
        return html! {};
    }
    let diagram =
        Diagram { steps: &report.timeline, protocol: report.protocol, lanes: Lanes::of(report) };
    html! {
        div.scroll tabindex="0" role="group" aria-label="Sequence diagram" {
            table.diagram style={ "--lanes:" (diagram.lanes.all.len()) } {
                thead { tr {
                    th.time scope="col" { "ms" }
                    th scope="col" { (diagram.heads()) }
                    th.what scope="col" { "What happened" }
                } }
                tbody { (diagram.packets()) }
            }
        }
    }
}

/// Cuts a range of steps wherever two neighbours do not belong together.
fn runs(all: Range<usize>, together: impl Fn(usize, usize) -> bool) -> Vec<Range<usize>> {
    let all: Vec<usize> = all.collect();
    all.chunk_by(|&a, &b| together(a, b)).map(|run| run[0]..run[0] + run.len()).collect()
}

fn is_bare(step: &Step, event: StepKind) -> bool {
    step.event == event && step.detail.is_empty() && !step.fault
}

impl Diagram<'_> {
    fn heads(&self) -> Markup {
        html! { div.heads { @for lane in &self.lanes.all {
            div.lane.unseen[!lane.is_seen] {
                (text(&lane.title))
                small { (lane.role) @if let Some(node) = &lane.node { " on " (text(node)) } }
            }
        } } }
    }

    fn packets(&self) -> Markup {
        let steps = self.steps;
        let packets = runs(0..steps.len(), |a, b| steps[a].packet == steps[b].packet);
        let fault = packets.iter().position(|own| steps[own.clone()].iter().any(|it| it.fault));
        let is_shown = |at: usize| {
            at < FIRST_PACKETS || fault.is_some_and(|fault| fault.abs_diff(at) <= AROUND_FAULT)
        };
        let is_in_full = |at: usize| {
            let way = |packet: &Range<usize>| steps[packet.start].direction;
            let is_first = packets[..at].iter().all(|earlier| way(earlier) != way(&packets[at]));
            Some(at) == fault || (is_first && fault.is_none_or(|fault| at < fault))
        };
        html! { @for run in runs(0..packets.len(), |a, b| is_shown(a) == is_shown(b)) {
            @if !is_shown(run.start) {
                tr { td {} td.path {} td.what.faint { (counted(run.len() as u64, "more packet")) } }
            }
            @for at in run.filter(|&at| is_shown(at)) {
                @let packet = packets[at].clone();
                @if is_in_full(at) { (self.in_full(packet)) } @else { (self.in_brief(packet)) }
            }
        } }
    }

    fn in_full(&self, packet: Range<usize>) -> Markup {
        let (steps, lane) = (self.steps, &self.lanes.of_step);
        // Out of one device and in at the next is one arrow.
        let rows = runs(packet.clone(), |a, b| {
            let was_here = a == packet.start || lane[a - 1] == lane[a];
            is_bare(&steps[a], StepKind::Out) && was_here && is_bare(&steps[b], StepKind::In)
        });
        html! {
            tr.heading.(steps[packet.start].direction) {
                td {} td.path {} td.what { (self.heading(packet.clone())) }
            }
            @for row in rows {
                (self.row(&packet, row.clone(), html! { @for at in row.clone() {
                    @if at > row.start { ", " }
                    (self.words(&steps[at]))
                } }))
            }
        }
    }

    fn in_brief(&self, packet: Range<usize>) -> Markup {
        let last = &self.steps[packet.end - 1];
        let words = html! {
            (self.heading(packet.clone()))
            @if last.event == StepKind::Dropped { br; (self.words(last)) }
        };
        self.row(&packet, packet.clone(), words)
    }

    fn heading(&self, packet: Range<usize>) -> Markup {
        let steps = &self.steps[packet];
        let first = steps.iter().find(|step| !step.content.is_empty()).unwrap_or(&steps[0]);
        let protocol = if first.direction == "icmp" { Protocol::Icmp } else { self.protocol };
        html! {
            strong.way { (first.direction) " " }
            span.mono { (address(first.src, protocol)) " → " (address(first.dst, protocol)) }
            " " (text(&first.content))
        }
    }

    /// The lanes between which these steps of the packet take it.
    fn span(&self, packet: &Range<usize>, row: &Range<usize>) -> (f32, f32) {
        let Lanes { client, server, of_step, .. } = &self.lanes;
        let (first, last) = (&self.steps[row.start], &self.steps[row.end - 1]);
        let (sender, receiver) = match first.direction {
            "request" => (Some(*client), Some(*server)),
            "reply" => (Some(*server), Some(*client)),
            _ => (None, None),
        };
        let from = match row.start > packet.start {
            true => of_step[row.start - 1],
            false if is_arrival(first) => sender.unwrap_or(of_step[row.start]),
            false => self.lanes.of_maker(self.steps, row.start),
        };
        let here = of_step[row.end - 1];
        // Seen to leave and not to arrive: the arrow stops between two lanes.
        let has_left =
            row.end == packet.end && matches!(last.event, StepKind::Out | StepKind::Seen);
        let beyond = match receiver.filter(|&end| has_left && end != here) {
            Some(end) => {
                if end > here {
                    0.5
                } else {
                    -0.5
                }
            }
            None => 0.0,
        };
        (from as f32, here as f32 + beyond)
    }

    fn row(&self, packet: &Range<usize>, row: Range<usize>, words: Markup) -> Markup {
        let (first, last) = (&self.steps[row.start], &self.steps[row.end - 1]);
        let (from, to) = self.span(packet, &row);
        let is_end = last.fault || last.event == StepKind::Dropped;
        let rewrite = self.rewrite(last);
        let way = if from < to { "right" } else { "left" };
        html! {
            tr.(first.direction).fault[last.fault].whole[row == *packet && !last.fault] {
                td.time.mono { (format!("{:.3}", first.offset.as_secs_f64() * 1000.0)) }
                td.path aria-hidden="true" {
                    @if from != to {
                        i.arrow.(way) style={ "--from:" (from.min(to)) ";--to:" (from.max(to)) } {}
                    }
                    @if let Some(rewrite) = rewrite.filter(|_| !is_end) {
                        span.rewrite.mono style={ "--at:" (to) } { (rewrite) }
                    } @else if is_end || from == to {
                        span.spot.end[is_end] style={ "--at:" (to) } { @if is_end { "✗" } }
                    }
                }
                td.what { (words) }
            }
        }
    }

    fn rewrite(&self, step: &Step) -> Option<String> {
        let (end, now) = match step.event {
            StepKind::Dnat | StepKind::UnSnat => ("to", step.dst),
            StepKind::Snat | StepKind::UnDnat => ("from", step.src),
            _ => return None,
        };
        Some(format!("{}: {end} {}", step.event.label(), address(now, self.protocol)))
    }

    fn words(&self, step: &Step) -> Markup {
        html! {
            @if step.fault { strong.way { "It went wrong here: " } }
            b { (step.event.label()) }
            @if !step.device.is_empty() { " on " code { (text(&step.device)) } }
            @if !step.detail.is_empty() {
                @if step.device.is_empty() || step.event == StepKind::Bridged { " " } @else { ": " }
                span.faint { (text(&step.detail)) }
            }
            @if let Some(right) = step.should_be {
                dl.contrast {
                    dt { "source is" } dd.mono { (address(step.src, self.protocol)) }
                    dt { "should be" } dd.mono { (address(right, self.protocol)) }
                }
            }
        }
    }
}
