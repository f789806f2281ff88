//! The COMMAND that `trace` runs.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{AccessFlags, Pid, access};

const TIME_TO_EXIT: Duration = Duration::from_millis(500);

/// A running COMMAND. Dropping this ends it.
pub struct Child(process::Child);

/// Finds a mistyped name before anything is attached or printed.
pub fn check(program: &Path) -> Result<()> {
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
    pub fn spawn(program: &OsString, arguments: &[OsString], to_stderr: bool) -> Result<Self> {
        let mut command = Command::new(program);
        if to_stderr {
            command.stdout(io::stderr());
        }
        let child = command.args(arguments).spawn();
        child.map(Self).with_context(|| format!("cannot run '{}'", program.display()))
    }

    pub fn has_exited(&mut self) -> bool {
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
