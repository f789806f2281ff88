//! Ends a live trace on a signal, even while the main thread is stuck writing its results.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::exit;

use crate::capture::Attached;

const SIGNALS: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
/// `sudo` and `timeout` can deliver one request twice.
const ECHO: Duration = Duration::from_secs(1);
/// How long the results may wait for a reader that takes nothing, unless a user is at the keys.
const PATIENCE: Duration = Duration::from_secs(3);
const GLANCE: Duration = Duration::from_millis(100);

/// Gives a flag that any signal to stop sets, in place of ending the process.
pub fn stop_on_signals() -> io::Result<Arc<AtomicBool>> {
    let is_stopped = Arc::new(AtomicBool::new(false));
    for signal in SIGNALS {
        signal_hook::flag::register(signal, is_stopped.clone())?;
    }
    Ok(is_stopped)
}

/// The first signal detaches the probes and asks for an orderly end. A later one exits at once.
pub struct Stop {
    is_asked: Arc<AtomicBool>,
    attached: Arc<OnceLock<Attached>>,
}

impl Stop {
    pub fn listen() -> io::Result<Self> {
        let stop = Self { is_asked: stop_on_signals()?, attached: Arc::default() };
        let (mut signals, attached) = (Signals::new(SIGNALS)?, stop.attached.clone());
        thread::Builder::new().name("signals".into()).spawn(move || {
            if let Some(first) = signals.forever().next() {
                let asked_at = Instant::now();
                attached.wait().detach();
                see_out(signals, first, asked_at);
            }
        })?;
        Ok(stop)
    }

    pub fn will_detach(&self, attached: Attached) {
        self.attached.get_or_init(|| attached);
    }

    pub fn is_asked(&self) -> bool {
        self.is_asked.load(Ordering::Relaxed)
    }
}

/// Runs until the process ends.
fn see_out(mut signals: Signals, first: i32, asked_at: Instant) {
    thread::sleep(ECHO.saturating_sub(asked_at.elapsed()));
    signals.pending().for_each(drop);
    let mut last_writable = asked_at;
    while signals.pending().next().is_none() && last_writable.elapsed() < PATIENCE {
        if first == SIGINT || !is_full(io::stdout()) {
            last_writable = Instant::now();
        }
        thread::sleep(GLANCE);
    }
    // Standard error may be the same full pipe.
    if !is_full(io::stderr()) {
        super::say("error: stopped before all results were written; the probes are detached");
    }
    exit(2)
}

fn is_full(output: impl AsFd) -> bool {
    poll(&mut [PollFd::new(output.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(0)
}
