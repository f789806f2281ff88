//! A flow's steps, packet by packet. A packet that went the way of an earlier one takes one line.

use std::io::{self, Write};

use super::one_line::{address, span};
use super::page::{FAINT, Page, length, verdict_style};
use engine::report::{Report, Step, StepKind, Verdict};
use events::text::printable;

/// Unless every packet is asked for, this many are shown at the start and around the fault.
const OPENING: usize = 2;
const BEFORE_FAULT: usize = 2;
const AFTER_FAULT: usize = 3;
const WIDEST_PLACE: usize = 22;

struct Table<'a> {
    page: Page,
    report: &'a Report,
    has_many_nodes: bool,
    /// The widths of the place, device and event columns.
    widths: [usize; 3],
    time_width: usize,
}

pub fn write(
    out: &mut dyn Write,
    page: Page,
    report: &Report,
    every_packet: bool,
) -> io::Result<()> {
    let packets: Vec<&[Step]> = report.timeline.chunk_by(|a, b| a.packet == b.packet).collect();
    let fault = packets.iter().position(|steps| steps.iter().any(|step| step.fault));
    let is_near_fault = |at: usize| {
        fault.is_some_and(|fault| at + BEFORE_FAULT >= fault && at <= fault + AFTER_FAULT)
    };
    let is_shown = |at: usize| every_packet || at < OPENING || is_near_fault(at);
    let table = Table::new(page, report, every_packet);
    let mut expanded: Vec<&[Step]> = Vec::new();
    let numbers: Vec<usize> = (0..packets.len()).collect();
    for run in numbers.chunk_by(|&a, &b| is_shown(a) == is_shown(b)) {
        if !is_shown(run[0]) && run.len() > 1 {
            let count = crate::view::counted(run.len() as u64, "more packet");
            writeln!(out, "  {}", page.paint(FAINT, format!("{count} (--timelines shows them)")))?;
            continue;
        }
        for &at in run {
            let steps = packets[at];
            let is_repeat = Some(at) != fault && expanded.iter().any(|it| is_same_way(it, steps));
            // What the fault led to needs no path of its own.
            let is_effect = !every_packet && fault.is_some_and(|fault| at > fault);
            table.heading(out, steps, is_repeat, is_repeat || is_effect)?;
            if !is_repeat && !is_effect {
                table.rows(out, steps)?;
                expanded.push(steps);
            }
        }
    }
    Ok(())
}

fn millis(step: &Step) -> String {
    format!("{:.3}", step.offset.as_secs_f64() * 1000.0)
}

fn is_same_way(earlier: &[Step], later: &[Step]) -> bool {
    fn way(steps: &[Step]) -> impl Iterator<Item = impl PartialEq + '_> {
        let moves = steps.iter().filter(|step| {
            !matches!(step.event, StepKind::Conntrack | StepKind::Ipvs | StepKind::Delivered)
        });
        moves.map(|it| (it.direction, &it.node, &it.namespace, &it.device, it.event, it.dst.ip()))
    }
    way(earlier).eq(way(later))
}

impl<'a> Table<'a> {
    fn new(page: Page, report: &'a Report, every_packet: bool) -> Self {
        let steps = &report.timeline;
        let has_many_nodes = steps.iter().any(|step| step.node != steps[0].node);
        // Until the fault, the packets that are shown in full come early.
        let in_full = steps
            .iter()
            .position(|step| step.fault)
            .filter(|_| !every_packet)
            .map_or(steps.len(), |at| at + 1);
        let time_width =
            steps[..in_full].iter().map(|step| millis(step).len()).max().unwrap_or(0) + 1;
        let mut table = Self { page, report, has_many_nodes, widths: [0; 3], time_width };
        let widest = |of: &dyn Fn(&Step) -> usize| steps.iter().map(of).max().unwrap_or(0);
        table.widths = [
            widest(&|step| length(&table.place(step))),
            widest(&|step| length(&printable(&step.device))),
            widest(&|step| step.event.label().len()),
        ];
        table
    }

    fn place(&self, step: &Step) -> String {
        let is_node = matches!(&*step.namespace, "" | "host");
        let name = match is_node {
            true if step.namespace.is_empty() && !self.has_many_nodes => "",
            true => &step.node,
            false => &step.namespace,
        };
        let name = printable(name);
        let room = if self.page.width() < 100 { WIDEST_PLACE - 6 } else { WIDEST_PLACE };
        match length(&name) > room {
            true => name.chars().take(room - 1).chain(['…']).collect(),
            false => name.into_owned(),
        }
    }

    fn heading(
        &self,
        out: &mut dyn Write,
        steps: &[Step],
        is_repeat: bool,
        is_all: bool,
    ) -> io::Result<()> {
        let first = steps.iter().find(|step| !step.content.is_empty()).unwrap_or(&steps[0]);
        let (src, dst) = (address(self.report, first.src), address(self.report, first.dst));
        let mut text = match first.direction {
            "icmp" => format!("from {}", first.src.ip()),
            _ if is_repeat => String::new(),
            _ => format!("{src} → {dst}"),
        };
        let end = steps.last().filter(|last| last.event == StepKind::Dropped);
        let remarks = [
            Some(first.content.clone()).filter(|content| !content.is_empty()),
            is_all.then(|| format!("at {}", span(first.offset))),
            is_repeat.then(|| "the same way".into()),
            end.filter(|_| is_all && !is_repeat).map(|_| "dropped".into()),
        ];
        let remarks: Vec<String> = remarks.into_iter().flatten().collect();
        text.extend([if text.is_empty() { "" } else { "  " }, &remarks.join(", ")]);
        self.page.wrap(out, &format!("  {:9}", first.direction), 11, &text)
    }

    fn rows(&self, out: &mut dyn Write, steps: &[Step]) -> io::Result<()> {
        let mut previous = String::new();
        for step in steps {
            let place = self.place(step);
            let shown_place = if place == previous { "" } else { &place };
            let cells = [shown_place, &printable(&step.device), step.event.label()];
            let mut row = format!("{:>1$} ms  ", millis(step), self.time_width);
            for (cell, width) in cells.into_iter().zip(self.widths).filter(|&(_, width)| width > 0)
            {
                row.push_str(&format!("{cell:width$}  "));
            }
            let detail = match step.should_be.map(|right| address(self.report, right)) {
                Some(right) => {
                    format!("source is {}, should be {right}", address(self.report, step.src))
                }
                None => step.detail.clone(),
            };
            let style =
                if step.fault { verdict_style(Verdict::Failed) } else { Default::default() };
            let lead = format!("{} {row}", if step.fault { '✗' } else { ' ' });
            let indent = length(&lead);
            let lead = if detail.is_empty() { lead.trim_end() } else { &lead };
            let (beside, below) = (self.page.width().saturating_sub(indent), self.time_width + 7);
            if length(&detail) > beside && beside < self.page.width() / 3 {
                writeln!(out, "{}", self.page.paint(style, lead.trim_end()))?;
                self.page.wrap_styled(out, &" ".repeat(below), below, &detail, style)?;
            } else {
                // "is" and "should be" are compared more easily one above the other.
                let halves = detail
                    .split_once(", should be ")
                    .filter(|_| step.fault && length(&detail) > beside);
                let first = halves.map_or(&*detail, |(is, _)| is);
                self.page.wrap_styled(out, &self.page.paint(style, lead), indent, first, style)?;
                if let Some((_, right)) = halves {
                    self.page.wrap_styled(
                        out,
                        &" ".repeat(indent),
                        indent,
                        &format!("should be {right}"),
                        style,
                    )?;
                }
            }
            for frame in &step.stack {
                let indent = self.time_width + 7;
                writeln!(out, "{:indent$}{}", "", self.page.paint(FAINT, printable(frame)))?;
            }
            previous = place;
        }
        Ok(())
    }
}
