//! When a live trace ends by itself: after `--duration`, or when COMMAND has exited.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{AccessFlags, Pid, access};

use super::args;
use super::session::Session;

const TIME_TO_EXIT: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[group(id = "until")]
pub struct Args {
    /// Stop after this long, such as 30s or 5m
    #[arg(long, value_parser = args::duration)]
    pub duration: Option<Duration>,
    /// Run this here once tracing has begun, wait for its last answers, and stop
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

impl Args {
    /// Finds a mistyped COMMAND before anything is attached or printed.
    pub fn check(&self) -> Result<()> {
        self.command.first().map_or(Ok(()), |program| check(program.as_ref()))
    }

    /// Says that tracing has begun, and starts the clock and COMMAND.
    pub fn begin(&self, ready_line: &str, session: &mut Session) -> Result<Until> {
        let is_open_ended = self.command.is_empty() && self.duration.is_none();
        session
            .note(&format!("{ready_line}{}", if is_open_ended { " Ctrl-C to stop." } else { "" }));
        let deadline = self.duration.and_then(|duration| Instant::now().checked_add(duration));
        let spawn = |(program, arguments)| Child::spawn(program, arguments, session.owns_stdout());
        let child = self.command.split_first().map(spawn).transpose()?;
        match child {
            Some(_) => session.expect_flows(),
            None => session.show_status(),
        }
        Ok(Until { deadline, child })
    }
}

/// Dropping this ends COMMAND.
pub struct Until {
    pub deadline: Option<Instant>,
    child: Option<Child>,
}

impl Until {
    pub fn has_command_exited(&mut self) -> bool {
        self.child.as_mut().is_some_and(Child::has_exited)
    }
}

struct Child(process::Child);

fn check(program: &Path) -> Result<()> {
    let can_run = |path: &Path| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    let (name, is_path) = (program.display(), program.components().count() > 1);
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    match is_path {
        true if !can_run(program) => bail!("cannot run '{name}': it is not an executable file"),
        false if !std::env::split_paths(&folders).any(|folder| can_run(&folder.join(program))) => {
            bail!(
                "cannot run '{name}': it is not on PATH. Give its full path, with each argument as a word of its own"
            )
        }
        _ => Ok(()),
    }
}

impl Child {
    fn spawn(program: &OsString, arguments: &[OsString], to_stderr: bool) -> Result<Self> {
        let mut command = Command::new(program);
        if to_stderr {
            command.stdout(io::stderr());
        }
        let child = command.args(arguments).spawn();
        child.map(Self).with_context(|| format!("cannot run '{}'", program.display()))
    }

    fn has_exited(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.has_exited() {
            return;
        }
        // Either signal can fail only because it has just exited by itself.
        let _ = kill(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM);
        let asked = Instant::now();
        while !self.has_exited() && asked.elapsed() < TIME_TO_EXIT {
            std::thread::sleep(Duration::from_millis(10));
        }
        let _ = self.0.kill();
    }
}
