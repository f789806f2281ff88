//! Two recordings side by side, for a person and as JSON.

use std::io::{self, Write};

use engine::report::Verdict;
use events::text::printable;
use serde::Serialize;

use super::counted;
use super::json::write_line;
use super::latency::in_words;
use super::terminal::page::{BOLD, length, verdict_style};
use super::terminal::{Page, totals};
use crate::diff::{Change, Comparison, Figures, Outcome};

const MOST_BLOCKS: usize = 40;
const MOST_LINES: usize = 20;
const MARGIN: usize = 11;

/// The answer to "did it work?".
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Conclusion {
    Fails,
    NotTried,
    Overload,
    NoFlows,
    Fixed,
    NoFailure,
}

impl Conclusion {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Fails => "Something fails in AFTER.",
            Self::NotTried => {
                "Nothing fails in AFTER, but it does not repeat all that failed in BEFORE."
            }
            Self::Overload => "Nothing fails in AFTER, but overload left too much of it unjudged.",
            Self::NoFlows => "AFTER holds no flow that was seen to work.",
            Self::Fixed => "What failed now works, and nothing new fails.",
            Self::NoFailure => "Nothing fails in either.",
        }
    }
}

pub struct Diff<'a> {
    pub targets: &'a [Comparison],
    pub kernels: [&'a [String]; 2],
    pub conclusion: Conclusion,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Line<'a> {
    Target(&'a Comparison),
    Summary {
        conclusion: Conclusion,
        targets: usize,
        kernels_before: &'a [String],
        kernels_after: &'a [String],
    },
}

impl Diff<'_> {
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        self.targets.iter().try_for_each(|it| write_line(out, &Line::Target(it)))?;
        let ([kernels_before, kernels_after], conclusion) = (self.kernels, self.conclusion);
        write_line(
            out,
            &Line::Summary {
                conclusion,
                targets: self.targets.len(),
                kernels_before,
                kernels_after,
            },
        )
    }

    pub fn write(&self, out: &mut dyn Write, page: Page) -> io::Result<()> {
        self.targets.iter().take(MOST_BLOCKS).try_for_each(|it| block(out, page, it))?;
        if let Some(more @ 1..) = self.targets.len().checked_sub(MOST_BLOCKS) {
            writeln!(out, "And {}; --json lists them all.", counted(more as u64, "more target"))?;
        }
        let [before, after] = self.kernels.map(|all| all.join(", "));
        if before != after && !before.is_empty() && !after.is_empty() {
            page.wrap(out, "", 0, &format!("The kernel was {before}, and is {after}."))?;
        }
        page.wrap_styled(out, "", 0, self.conclusion.in_words(), BOLD)
    }
}

fn block(out: &mut dyn Write, page: Page, it: &Comparison) -> io::Result<()> {
    let (label, verdict) = match it.outcome {
        Outcome::StillFails => ("STILL FAILS", Verdict::Failed),
        Outcome::NewlyFails => ("NOW FAILS", Verdict::Failed),
        Outcome::NotTried => ("NOT TRIED", Verdict::Degraded),
        Outcome::NewlyDegraded => ("NOW DEGRADED", Verdict::Degraded),
        Outcome::Fixed => ("FIXED", Verdict::Ok),
        Outcome::Fine => ("no failure", Verdict::Unknown),
    };
    let name =
        it.service.iter().cloned().chain([totals::target_name(None, it.target, it.protocol)]);
    let lead = format!("{}  ", page.paint(verdict_style(verdict), label));
    page.wrap_styled(out, &lead, label.len() + 2, &Vec::from_iter(name).join(" "), BOLD)?;
    table(out, [it.before.as_ref(), it.after.as_ref()])?;
    let mut section = |title: &str, lines: Vec<String>| {
        let more = lines
            .len()
            .checked_sub(MOST_LINES)
            .filter(|&it| it > 0)
            .map(|it| format!("and {it} more"));
        lines.into_iter().take(MOST_LINES).chain(more).enumerate().try_for_each(|(number, line)| {
            let lead = format!("  {:1$}", if number == 0 { title } else { "" }, MARGIN - 2);
            page.wrap(out, &lead, MARGIN + 2, &line)
        })
    };
    section("Missing", it.not_tried.clone())?;
    if let Some(path) = &it.path {
        let from = path
            .after_step
            .as_ref()
            .map_or("from its start".into(), |it| format!("after \"{it}\""));
        let first = format!("the {} differs {from}", path.direction);
        section(
            "Path",
            vec![first, format!("BEFORE: {}", path.before), format!("AFTER:  {}", path.after)],
        )?;
    }
    let has_both = it.before.is_some() && it.after.is_some();
    match &it.changes {
        Some(changes) if !changes.is_empty() => {
            section("Set-up", changes.iter().map(change).collect())?
        }
        _ if it.outcome == Outcome::Fine || !has_both => {}
        Some(_) => section("Set-up", vec!["no difference in what was read along the path".into()])?,
        None => section(
            "Set-up",
            vec!["not compared: a recording holds no snapshot of this path".into()],
        )?,
    }
    writeln!(out)
}

fn table(out: &mut dyn Write, sides: [Option<&Figures>; 2]) -> io::Result<()> {
    let row = |cell: &dyn Fn(&Figures) -> Option<String>| sides.map(|it| it.and_then(cell));
    let mut rows = vec![("", ["BEFORE", "AFTER"].map(|it| Some(it.into())))];
    rows.push(("Flows", row(&|it| Some(totals::verdicts(&it.counts)))));
    for number in 0..sides.iter().flatten().map(|it| it.causes.len()).max().unwrap_or(0) {
        let cell = |it: &Figures| {
            it.causes.iter().nth(number).map(|(cause, flows)| format!("{flows} {cause}"))
        };
        rows.push((if number == 0 { "Causes" } else { "" }, row(&cell)));
    }
    let spread = |it: &Figures| {
        it.latency.map(|it| format!("p50 {}, p99 {}", in_words(it.p50_ms), in_words(it.p99_ms)))
    };
    rows.push(("Latency", row(&spread)));
    rows.retain(|(_, cells)| cells.iter().any(Option::is_some));
    let width = rows
        .iter()
        .filter_map(|(_, [before, _])| before.as_deref().map(length))
        .max()
        .unwrap_or(0)
        .max(26);
    rows.into_iter().try_for_each(|(title, cells)| {
        let [before, after] = cells.map(|it| it.unwrap_or("-".into()));
        writeln!(out, "  {title:0$}{before:width$}  {after}", MARGIN - 2)
    })
}

fn change(Change { place, device, name, before, after, kind }: &Change) -> String {
    let place = device.as_ref().map_or(place.clone(), |device| format!("{device} in {place}"));
    let is_rule = *kind == events::snapshot::Kind::Rule;
    let what = match (before.as_deref(), after.as_deref()) {
        (Some(rule), None) if is_rule => format!("no longer meets {}", printable(rule)),
        (None, Some(rule)) if is_rule => format!("now meets {}", printable(rule)),
        (before, after) => {
            format!("was {}, is {}", before.unwrap_or("absent"), after.unwrap_or("absent"))
        }
    };
    let route = if *kind == events::snapshot::Kind::Route { "the route " } else { "" };
    format!("{place}: {route}{name}: {what}")
}
