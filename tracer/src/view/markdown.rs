//! A short report for a ticket: the counts, and one example of each of the commonest failures.

use std::io::{self, Write};

use engine::report::{Finding, Report};
use events::Start;
use events::text::printable;

use super::doubts::{hop_in_words, is_open, open_questions};
use super::terminal::one_line::{self, Detail};
use super::terminal::{Page, timeline, totals};
use super::time::first_and_last;
use super::{Summary, View};

const MOST_ROWS: usize = 10;
const MOST_EXAMPLES: usize = 3;
const MOST_NODES: usize = 8;

#[derive(Default)]
pub struct Markdown {
    nodes: Vec<String>,
    /// One for each cause.
    examples: Vec<Report>,
}

/// Anyone's text, with nothing left in it that Markdown or HTML would act on.
fn plain(text: &str) -> String {
    let escape = |it: char| "\\`*_[]<>#|!&~@$".contains(it).then_some('\\').into_iter().chain([it]);
    printable(text).chars().flat_map(escape).collect()
}

/// The same, except that a `command` stays one.
fn prose(text: &str) -> String {
    if !text.matches('`').count().is_multiple_of(2) || text.contains("``") {
        return plain(text);
    }
    let piece = |(number, piece): (usize, &str)| match number % 2 {
        0 => plain(piece),
        _ => format!("`{}`", printable(piece)),
    };
    text.split('`').enumerate().map(piece).collect()
}

/// Its fence is longer than any run of backticks in it.
pub fn block(out: &mut dyn Write, text: &str) -> io::Result<()> {
    let longest = text.split(|it| it != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    writeln!(out, "\n{fence}\n{}\n{fence}", text.trim_end())
}

fn example(out: &mut dyn Write, report: &Report, finding: &Finding) -> io::Result<()> {
    let Finding { cause, certainty, headline, .. } = finding;
    writeln!(out, "\n### {} (`{cause}`, {})\n", plain(headline), certainty.name())?;
    writeln!(out, "{}\n", prose(&finding.summary))?;
    let hops = finding.chain.iter().map(|hop| format!("Through {}", hop_in_words(hop)));
    let seen = finding
        .evidence
        .iter()
        .skip(1)
        .filter(|it| !is_open(finding, it))
        .map(|it| format!("Seen: {it}"));
    let open = open_questions(finding).into_iter().map(|it| format!("Open: {it}"));
    hops.chain(seen).chain(open).try_for_each(|line| writeln!(out, "- {}", prose(&line)))?;
    let ends = format!("{} {}", one_line::ends(report, Detail::All), one_line::question(report));
    let mut path = format!("{}\n", printable(ends.trim_end())).into_bytes();
    timeline::write(&mut path, Page::default(), report, false)?;
    block(out, &String::from_utf8_lossy(&path))?;
    writeln!(out, "\n**Fix.** {}", prose(&finding.fix))?;
    let commands: Vec<_> = finding.commands.iter().map(|it| printable(it)).collect();
    if commands.is_empty() { Ok(()) } else { block(out, &commands.join("\n")) }
}

impl View for Markdown {
    fn begin(&mut self, out: &mut dyn Write, nodes: &[Start]) -> io::Result<()> {
        nodes.iter().try_for_each(|node| self.add_node(out, node))
    }

    fn add_node(
        &mut self,
        _: &mut dyn Write,
        Start { node, kernel, .. }: &Start,
    ) -> io::Result<()> {
        let name =
            kernel.as_ref().map_or(node.clone(), |kernel| format!("{node} (Linux {kernel})"));
        if self.nodes.len() < MOST_NODES && !self.nodes.contains(&name) {
            self.nodes.push(name);
        }
        Ok(())
    }

    fn early(&mut self, _: &mut dyn Write, _: &Report) -> io::Result<()> {
        Ok(())
    }

    fn waiting(&mut self, _: &mut dyn Write, _: &Report) -> io::Result<()> {
        Ok(())
    }

    fn flow(&mut self, _: &mut dyn Write, report: &Report) -> io::Result<()> {
        let Some(finding) = report.findings.first() else { return Ok(()) };
        let worth = |it: &Report| (!it.timeline.is_empty(), it.part_of.is_none());
        match self.examples.iter_mut().find(|it| it.findings[0].cause == finding.cause) {
            Some(known) if worth(known) < worth(report) => *known = report.clone(),
            Some(_) => {}
            None => self.examples.push(report.clone()),
        }
        Ok(())
    }

    fn end(&mut self, out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
        writeln!(
            out,
            "## svctrace on {}\n\n{}",
            plain(&self.nodes.join(", ")),
            totals::overview(summary)
        )?;
        if let Some(why) = summary.inconclusive {
            writeln!(out, "\n**Inconclusive:** {}.", why.in_words())?;
        }
        let blames = summary.blames();
        if !blames.is_empty() {
            writeln!(out, "\n| Flows | Cause | Target | Seen |\n|--:|---|---|---|")?;
        }
        for it in blames.iter().take(MOST_ROWS) {
            let (target, seen) =
                (totals::whereabouts(it), first_and_last([it.first_seen, it.last_seen]));
            writeln!(out, "| {} | `{}` | {} | {seen} |", it.flows, it.cause, plain(&target))?;
        }
        if blames.len() > MOST_ROWS {
            writeln!(out, "\nAnd {} more.", blames.len() - MOST_ROWS)?;
        }
        self.examples
            .sort_by_key(|it| blames.iter().position(|blame| blame.cause == it.findings[0].cause));
        self.examples
            .iter()
            .take(MOST_EXAMPLES)
            .try_for_each(|it| example(out, it, &it.findings[0]))?;
        writeln!(out, "\nMade by svctrace {}.", env!("CARGO_PKG_VERSION"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn others_text_makes_no_link_image_tag_or_mention() {
        assert_eq!(
            prose("see `ip a` or ![x](y) <b> @all"),
            r"see `ip a` or \!\[x\](y) \<b\> \@all"
        );
        assert_eq!(prose("a `` <b> ``"), r"a \`\` \<b\> \`\`");
        let mut fenced = Vec::new();
        block(&mut fenced, "```").unwrap();
        assert_eq!(fenced, b"\n````\n```\n````\n");
    }
}
