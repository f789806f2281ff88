//! How wide the output may be, and whether it has colour.

use std::fmt::Display;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use engine::report::Verdict;
use events::text::printable;

const NARROWEST: usize = 60;
/// Longer lines of prose are hard to read, however wide the terminal.
const WIDEST_PROSE: usize = 110;
const PROSE_IN_A_PIPE: usize = 100;

pub const BOLD: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();

#[derive(Clone, Copy, Debug, Default)]
pub struct Page {
    /// Absent in a pipe, where no line is shortened to fit.
    pub columns: Option<usize>,
    pub has_colour: bool,
}

impl Page {
    pub fn of_stdout() -> Self {
        let stdout = io::stdout();
        let measured = terminal_size::terminal_size_of(&stdout).map(|(width, _)| width.0.into());
        let stated = || std::env::var("COLUMNS").ok()?.parse().ok();
        Self {
            columns: measured.or_else(stated).map(|columns: usize| columns.max(NARROWEST)),
            has_colour: anstream::AutoStream::choice(&stdout) != anstream::ColorChoice::Never,
        }
    }

    pub fn width(self) -> usize {
        self.columns.map_or(PROSE_IN_A_PIPE, |columns| columns.min(WIDEST_PROSE))
    }

    pub fn fits(self, length: usize) -> bool {
        self.columns.is_none_or(|columns| length <= columns)
    }

    pub fn paint(self, style: Style, text: impl Display) -> String {
        if self.has_colour { format!("{style}{text}{style:#}") } else { text.to_string() }
    }

    /// Writes `lead`, which fills `indent` columns, then anyone's `text`, wrapped under itself.
    pub fn wrap(
        self,
        out: &mut dyn Write,
        lead: &str,
        indent: usize,
        text: &str,
    ) -> io::Result<()> {
        self.wrap_styled(out, lead, indent, text, Style::new())
    }

    pub fn wrap_styled(
        self,
        out: &mut dyn Write,
        lead: &str,
        indent: usize,
        text: &str,
        style: Style,
    ) -> io::Result<()> {
        let room = self.width().saturating_sub(indent).max(NARROWEST / 3);
        for (number, line) in lines(&printable(text), room).iter().enumerate() {
            let margin = if number == 0 { lead.to_owned() } else { " ".repeat(indent) };
            writeln!(out, "{}", format!("{margin}{}", self.paint(style, line)).trim_end())?;
        }
        Ok(())
    }
}

pub fn verdict_style(verdict: Verdict) -> Style {
    match verdict {
        Verdict::Ok => AnsiColor::Green.on_default(),
        Verdict::Degraded => AnsiColor::Yellow.on_default().bold(),
        Verdict::Failed => AnsiColor::Red.on_default().bold(),
        Verdict::Unknown => FAINT,
    }
}

pub fn length(text: &str) -> usize {
    text.chars().count()
}

/// Never empty. A word is never broken, so that it can be searched for and copied.
fn lines(text: &str, room: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for piece in pieces(text, room) {
        match lines.last_mut() {
            Some(line) if line.is_empty() => line.push_str(&piece),
            Some(line) if length(line) + 1 + length(&piece) <= room => line.extend([" ", &piece]),
            _ => lines.push(piece),
        }
    }
    lines
}

/// The words, but a `command` stays in one piece, and so does "a → b" where it fits.
fn pieces(text: &str, room: usize) -> Vec<String> {
    let has_commands = text.matches('`').count().is_multiple_of(2);
    let (mut pieces, mut words) = (Vec::<String>::new(), text.split(' ').peekable());
    while let Some(word) = words.next() {
        let fits = |piece: &str, next: &str| length(piece) + 3 + length(next) <= room;
        match pieces.last_mut() {
            Some(open) if has_commands && !open.matches('`').count().is_multiple_of(2) => {
                open.extend([" ", word])
            }
            Some(from) if word == "→" && words.peek().is_some_and(|to| fits(from, to)) => {
                from.extend([" → "].into_iter().chain(words.next()));
            }
            _ => pieces.push(word.into()),
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::lines;

    #[test]
    fn a_command_is_never_broken_and_a_pair_of_addresses_only_if_it_must_be() {
        assert_eq!(lines("see `ip route show` now", 8), ["see", "`ip route show`", "now"]);
        assert_eq!(lines("sent a:1 → b:2", 10), ["sent", "a:1 → b:2"]);
        assert_eq!(lines("sent a:1 → b:2", 8), ["sent a:1", "→ b:2"]);
        assert_eq!(lines("a stray ` mark", 7), ["a stray", "` mark"]);
    }
}
