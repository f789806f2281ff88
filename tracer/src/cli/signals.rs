//! Ends a live trace on a signal, even while the main thread is stuck writing its results.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::exit;

const SIGNALS: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
/// `sudo` and `timeout` can deliver one request twice.
const ECHO: Duration = Duration::from_secs(1);
/// How long the results may wait for a reader that takes nothing, unless a user is at the keys.
const PATIENCE: Duration = Duration::from_secs(3);
const GLANCE: Duration = Duration::from_millis(100);

static WANTS_SUMMARY: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn listen_for_summary() {
    // It fails only for a signal that cannot be caught.
    let _ = signal_hook::flag::register(SIGUSR1, WANTS_SUMMARY.clone());
}

/// SIGUSR1 has come since the last call.
pub fn wants_summary() -> bool {
    WANTS_SUMMARY.swap(false, Ordering::Relaxed)
}

/// The first signal asks for an orderly end. A later one exits at once.
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    /// `let_go` runs at the first signal, on another thread. `aftermath` is said on a forced exit.
    pub fn listen(
        let_go: impl FnOnce() + Send + 'static,
        aftermath: &'static str,
    ) -> io::Result<Self> {
        let is_asked = Arc::new(AtomicBool::new(false));
        let mut heeded = SIGNALS.to_vec();
        heeded.retain(|&signal| signal != SIGHUP || !is_under_nohup());
        for &signal in &heeded {
            signal_hook::flag::register(signal, is_asked.clone())?;
        }
        let mut signals = Signals::new(heeded)?;
        thread::Builder::new().name("signals".into()).spawn(move || {
            if let Some(first) = signals.forever().next() {
                let asked_at = Instant::now();
                let_go();
                see_out(signals, first, asked_at, aftermath);
            }
        })?;
        Ok(Self(is_asked))
    }

    pub fn is_asked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 << (SIGHUP - 1) != 0)
}

/// Runs until the process ends.
fn see_out(mut signals: Signals, first: i32, asked_at: Instant, aftermath: &str) {
    thread::sleep(ECHO.saturating_sub(asked_at.elapsed()));
    signals.pending().for_each(drop);
    // Letting go can take seconds on a busy machine, which is no fault of the reader's.
    let mut last_writable =
        if is_full(io::stdout()) && first != SIGINT { asked_at } else { Instant::now() };
    while signals.pending().next().is_none() && last_writable.elapsed() < PATIENCE {
        if first == SIGINT || !is_full(io::stdout()) {
            last_writable = Instant::now();
        }
        thread::sleep(GLANCE);
    }
    // Standard error may be the same full pipe.
    if !is_full(io::stderr()) {
        super::say(format_args!("error: stopped before all results were written; {aftermath}"));
    }
    exit(2)
}

fn is_full(output: impl AsFd) -> bool {
    poll(&mut [PollFd::new(output.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(0)
}
