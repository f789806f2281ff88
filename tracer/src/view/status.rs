//! One line on standard error that shows a quiet trace to be alive, and is wiped before any output.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use super::counted;
use super::summary::Counts;

const REDRAW_EVERY: Duration = Duration::from_millis(500);
const WIPE: &str = "\r\x1b[K";

pub struct StatusLine {
    began: Instant,
    changed: Instant,
    is_shown: bool,
}

impl StatusLine {
    /// `None` unless standard error is a terminal that can wipe a line.
    pub fn new() -> Option<Self> {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        let now = Instant::now();
        (stderr().is_terminal() && !is_dumb).then_some(Self {
            began: now,
            changed: now,
            is_shown: false,
        })
    }

    pub fn draw(&mut self, observations: u64, counts: &Counts) {
        if self.changed.elapsed() < REDRAW_EVERY {
            return;
        }
        (self.changed, self.is_shown) = (Instant::now(), true);
        let flows = match counts.flows {
            0 => "no flow yet: repeat the failure now".into(),
            flows => format!("{}, {} failed", counted(flows, "flow"), counts.failed),
        };
        let (seconds, events) = (self.began.elapsed().as_secs(), counted(observations, "event"));
        let line = format!("{seconds} s, {events}, {flows}");
        let columns = terminal_size::terminal_size_of(stderr()).map_or(80, |(width, _)| width.0);
        let room = usize::from(columns).saturating_sub(1);
        // A terminal that has gone away needs no status.
        let _ = write!(stderr(), "{WIPE}{line:.room$}");
    }

    pub fn wipe(&mut self) {
        self.changed = Instant::now();
        if std::mem::take(&mut self.is_shown) {
            let _ = write!(stderr(), "{WIPE}");
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.wipe();
    }
}
