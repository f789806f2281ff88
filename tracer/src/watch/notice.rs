//! Tells of an incident on standard output, and to the command of `--on-failure`.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use engine::report::Report;
use events::Timestamp;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Serialize;

use super::allowance::Allowance;
use super::outlet::Outlet;
use crate::cli::say;
use crate::view::json::write_line;
use crate::view::terminal::Page;
use crate::view::{Terminal, View};

const SHELL: &str = "/bin/sh";
const LONGEST_RUN: Duration = Duration::from_secs(30);
/// So many at once, and then one in this long.
const RUNS: (u32, Duration) = (10, Duration::from_secs(10));
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Notice {
    pub node: String,
    /// Absent if it could not be written.
    pub file: Option<PathBuf>,
    pub flows: u64,
    pub report: Arc<Report>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "incident")]
struct Line<'a> {
    cause: Option<&'static str>,
    node: &'a str,
    file: Option<String>,
    flows: u64,
    #[serde(flatten)]
    example: &'a Report,
}

impl Notice {
    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { node, file, flows, report } = self;
        let (cause, file) = (
            report.findings.first().map(|it| it.cause),
            file.as_ref().map(|it| it.display().to_string()),
        );
        write_line(out, &Line { cause, node, file, flows: *flows, example: report })
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let page = Page::of_stdout();
        Terminal::new(page, false, false).flow(out, &self.report)?;
        self.file
            .iter()
            .try_for_each(|file| page.wrap(out, "File  ", 6, &file.display().to_string()))?;
        writeln!(out)
    }
}

/// The watch goes on if nobody reads this any more.
pub fn printer(as_json: bool) -> io::Result<Outlet<Notice>> {
    Outlet::start("printer", move |notice: Notice, _| {
        let mut text = Vec::new();
        let made = if as_json { notice.write_json(&mut text) } else { notice.write(&mut text) };
        let _ = made.and_then(|()| io::stdout().write_all(&text));
    })
}

pub struct Hook {
    argv: Vec<String>,
}

impl Hook {
    /// A program's path needs no shell, of which the image has none.
    pub fn new(command: &str) -> Result<Self> {
        if command.contains('/') && Path::new(command).is_file() {
            return Ok(Self { argv: vec![command.into()] });
        }
        ensure!(
            Path::new(SHELL).exists(),
            "--on-failure: there is no {SHELL} here, so give a program's path alone"
        );
        Ok(Self { argv: [SHELL, "-c", command].map(String::from).into() })
    }

    pub(super) fn start(self) -> io::Result<Outlet<Notice>> {
        let (began, mut allowance) = (Instant::now(), Allowance::new(RUNS.0, RUNS.1));
        Outlet::start("on-failure", move |notice, is_over| {
            while !allowance.take(Timestamp::default() + began.elapsed()) {
                if is_over() {
                    return;
                }
                thread::sleep(10 * POLL);
            }
            if let Err(error) = self.run(&notice, is_over) {
                say(format_args!("warning: --on-failure: {error:#}"));
            }
        })
    }

    fn run(&self, notice: &Notice, is_over: &dyn Fn() -> bool) -> Result<()> {
        let mut command = Command::new(&self.argv[0]);
        command.args(&self.argv[1..]).stdin(Stdio::piped()).stdout(io::stderr()).process_group(0);
        let (mut child, began, notice) = (command.spawn()?, Instant::now(), notice.clone());
        // The command need not read it.
        let input = child.stdin.take();
        thread::Builder::new()
            .spawn(move || input.map(|mut input| notice.write_json(&mut input)))?;
        while began.elapsed() < LONGEST_RUN && !is_over() {
            match child.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => bail!("the command ended with {status}"),
                None => thread::sleep(POLL),
            }
        }
        killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL)?;
        child.wait()?;
        bail!("the command had not ended after {} s, and was killed", began.elapsed().as_secs())
    }
}
