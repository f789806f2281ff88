//! A troubled flow in full: the verdict, the path, why, the evidence and the fix.

use std::io::{self, Write};

use super::one_line::{self, Detail};
use super::page::{BOLD, FAINT, Page, length, verdict_style};
use super::timeline;
use crate::view::doubts::{hop_in_words, is_open, open_questions, ruled_out};
use engine::report::{Finding, Report};
use events::text::printable;

const MARGIN: usize = 6;

pub fn write(
    out: &mut dyn Write,
    page: Page,
    report: &Report,
    every_packet: bool,
) -> io::Result<()> {
    let Some(root) = report.findings.first() else { return Ok(()) };
    heading(out, page, report, root)?;
    let ends = printable(&one_line::ends(report, Detail::All))
        .replace(" → ", "\n→ ")
        .replace(" via ", "\nvia ");
    let question = format!(" {}", one_line::question(report));
    let process = report
        .process
        .as_ref()
        .map(|it| format!(" by {} (pid {})", it.name, it.pid))
        .unwrap_or_default();
    let label = format!(" flow {}", report.label);
    let mut lines = vec![String::new()];
    crate::view::time::push_time_of_day(&mut lines[0], report.time);
    lines[0].push(' ');
    for part in ends
        .split('\n')
        .chain([question.trim_end(), &process, &label])
        .filter(|part| !part.is_empty())
    {
        match lines.last_mut() {
            Some(line) if length(line) + 1 + length(part) <= page.width() => {
                line.extend([" ", part])
            }
            _ => lines.push(part.trim_start().into()),
        }
    }
    lines.iter().try_for_each(|line| page.wrap(out, "", 0, line))?;
    timeline::write(out, page, report, every_packet)?;
    report.findings.iter().try_for_each(|finding| reasoning(out, page, finding))
}

fn heading(out: &mut dyn Write, page: Page, report: &Report, root: &Finding) -> io::Result<()> {
    let (label, headline) = (one_line::label(report.verdict), printable(&root.headline));
    let lead = format!("{}  ", page.paint(verdict_style(report.verdict), label));
    let (indent, tag) = (label.len() + 2, format!("{}, {}", root.cause, root.certainty.name()));
    match page.width().checked_sub(indent + length(&headline) + tag.len()).filter(|&gap| gap >= 2) {
        Some(gap) => writeln!(out, "{lead}{}{:gap$}{tag}", page.paint(BOLD, headline), ""),
        None => {
            page.wrap_styled(out, &lead, indent, &headline, BOLD)?;
            writeln!(out, "{:indent$}{tag}", "")
        }
    }
}

fn reasoning(out: &mut dyn Write, page: Page, finding: &Finding) -> io::Result<()> {
    let label = |text: &str| page.paint(BOLD, format!("{text:MARGIN$}"));
    page.wrap(out, &label("Why"), MARGIN, &finding.summary)?;
    for (number, hop) in finding.chain.iter().enumerate() {
        let lead = format!("{}→ ", label(if number == 0 { "Chain" } else { "" }));
        page.wrap(out, &lead, MARGIN + 2, &hop_in_words(hop))?;
    }
    // The first line of evidence only names the flow, as the heading has.
    for (number, line) in
        finding.evidence.iter().skip(1).filter(|it| !is_open(finding, it)).enumerate()
    {
        let lead = format!("{}- ", label(if number == 0 { "Seen" } else { "" }));
        page.wrap_styled(out, &lead, MARGIN + 2, line, FAINT)?;
    }
    for (number, line) in open_questions(finding).iter().enumerate() {
        let lead = format!("{}- ", label(if number == 0 { "Open" } else { "" }));
        page.wrap(out, &lead, MARGIN + 2, line)?;
    }
    if let Some(line) = ruled_out(finding) {
        page.wrap_styled(out, &label("Not"), MARGIN, &line, FAINT)?;
    }
    page.wrap(out, &label("Fix"), MARGIN, &finding.fix)?;
    for command in &finding.commands {
        writeln!(out, "{:MARGIN$}{}", "", page.paint(BOLD, printable(command)))?;
    }
    Ok(())
}
