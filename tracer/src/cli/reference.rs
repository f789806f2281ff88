//! `svctrace manual` and `svctrace completions`.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use super::{Cli, Outcome, unless_unread};

/// One page, with a section for each command.
pub fn manual() -> Result<Outcome> {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    let (mut page, whole) = (Vec::new(), Man::new(command.clone()));
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    whole.render_options_section(&mut page)?;
    verbatim(&mut page, &command)?;
    for command in command.get_subcommands().filter(|command| !command.is_hide_set()) {
        writeln!(page, ".SH \"SVCTRACE {}\"", command.get_name().to_uppercase())?;
        let (mut part, man) = (Vec::new(), Man::new(command.clone()));
        man.render_description_section(&mut part)?;
        man.render_synopsis_section(&mut part)?;
        man.render_options_section(&mut part)?;
        let part = String::from_utf8_lossy(&part).replace("\n.SH DESCRIPTION", "");
        page.extend(part.replace("\n.SH ", "\n.SS ").bytes());
        verbatim(&mut page, command)?;
    }
    print(&page)
}

/// The examples, which must keep their lines.
fn verbatim(page: &mut Vec<u8>, command: &clap::Command) -> io::Result<()> {
    let Some(text) = command.get_after_help() else { return Ok(()) };
    let text = text.to_string().replace('\\', r"\e").replace('-', r"\-").replace('\'', r"\(aq");
    writeln!(page, ".PP\n.nf\n\\&{}\n.fi", text.replace('\n', "\n\\&"))
}

pub fn completions(shell: Shell) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "svctrace", &mut script);
    print(&script)
}

fn print(text: &[u8]) -> Result<Outcome> {
    unless_unread(io::stdout().write_all(text)).map(|()| Outcome::NoFailure)
}
