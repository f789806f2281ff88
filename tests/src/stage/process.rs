//! Other programs: short commands, and long-lived ones whose output is watched.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::sys;

/// How long to wait for something that must happen. Only a failing scenario waits this long.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// Runs a command in this thread's namespace, whatever its exit status.
pub fn output_of(argv: &[impl AsRef<str>], input: &str) -> Result<Output> {
    let program = argv[0].as_ref();
    let mut child = Command::new(program)
        .args(argv[1..].iter().map(AsRef::as_ref))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| {
            format!("cannot start {program}; `cargo xtask test` installs the tools")
        })?;
    if let Some(mut stdin) = child.stdin.take() {
        // A command that stops reading explains itself in its output.
        let _ = stdin.write_all(input.as_bytes());
    }
    Ok(child.wait_with_output()?)
}

/// Runs a command in this thread's namespace, and returns its output if it succeeds.
pub fn run_here(argv: &[impl AsRef<str>], input: &str) -> Result<String> {
    let output = output_of(argv, input)?;
    ensure!(
        output.status.success(),
        "`{}` failed: {}\n{input:.2000}",
        argv.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Checks a condition that gives no signal of its own until it holds.
pub fn poll_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        ensure!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// A running program. Dropping it kills it.
pub struct Process {
    child: Child,
    pub stdout: Transcript,
    pub stderr: Transcript,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Self::spawn_writing_to(command, Stdio::piped())
    }

    pub fn spawn_writing_to(command: &mut Command, stdout: Stdio) -> Result<Self> {
        sys::tie_to_thread(command);
        command.stdin(Stdio::piped()).stdout(stdout).stderr(Stdio::piped());
        let mut child =
            command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let stdout = Transcript::follow(child.stdout.take());
        let stderr = Transcript::follow(child.stderr.take());
        Ok(Self { child, stdout, stderr })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The bytes of its heap and stacks.
    pub fn anonymous_memory(&self) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        let kilobytes = line.context("it has exited")?.trim_end_matches("kB").trim();
        Ok(1024 * kilobytes.parse::<u64>()?)
    }

    /// After SIGSTOP, returns once no thread of the program runs.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.id() as i32);
        kill(pid, signal)?;
        if signal == Signal::SIGSTOP {
            // Threads stop one by one, and only the parent is told when the last has.
            let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            let status = waitid(Id::Pid(pid), flags)?;
            ensure!(matches!(status, WaitStatus::Stopped(..)), "it did not stop: {status:?}");
        }
        Ok(())
    }

    pub fn close_input(&mut self) {
        self.child.stdin.take();
    }

    pub fn has_exited(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    /// Waits for the exit and for the last of the output.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        poll_until("the process exits", || self.has_exited())?;
        self.close_input();
        self.stdout.await_end();
        self.stderr.await_end();
        Ok(self.child.wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The lines that a program has written so far.
#[derive(Clone, Default)]
pub struct Transcript(Arc<(Mutex<Lines>, Condvar)>);

#[derive(Default)]
struct Lines {
    lines: Vec<(Instant, String)>,
    ended: bool,
}

impl Transcript {
    fn follow(pipe: Option<impl Read + Send + 'static>) -> Self {
        let transcript = Self::default();
        let shared = transcript.clone();
        thread::spawn(move || {
            let lines = pipe.into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n'));
            for line in lines.map_while(Result::ok) {
                let line = (Instant::now(), String::from_utf8_lossy(&line).into_owned());
                shared.update(|all| all.lines.push(line));
            }
            shared.update(|all| all.ended = true);
        });
        transcript
    }

    fn update(&self, change: impl FnOnce(&mut Lines)) {
        change(&mut self.0.0.lock().unwrap());
        self.0.1.notify_all();
    }

    pub fn text(&self) -> String {
        self.0.0.lock().unwrap().lines.iter().map(|(_, line)| format!("{line}\n")).collect()
    }

    pub fn line_count(&self) -> usize {
        self.0.0.lock().unwrap().lines.len()
    }

    /// Waits for a line, and tells when it came.
    pub fn await_line(&self, wanted: impl Fn(&str) -> bool) -> Result<Instant> {
        let find = |all: &Lines| all.lines.iter().find(|(_, line)| wanted(line)).map(|(at, _)| *at);
        let pending = |all: &mut Lines| !all.ended && find(all).is_none();
        let found = {
            let guard = self.0.0.lock().unwrap();
            find(&self.0.1.wait_timeout_while(guard, DEADLINE, pending).unwrap().0)
        };
        match found {
            Some(at) => Ok(at),
            None => bail!("the awaited line never came; there was only:\n{}", self.text()),
        }
    }

    fn await_end(&self) {
        let guard = self.0.0.lock().unwrap();
        drop(self.0.1.wait_timeout_while(guard, DEADLINE, |all| !all.ended));
    }
}
