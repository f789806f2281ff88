//! One line on standard error that shows a quiet trace to be alive, and is wiped before any output.

use std::io::{IsTerminal, Write, stderr};
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use super::counted;
use super::summary::Counts;

const REDRAW_EVERY: Duration = Duration::from_millis(500);
const WIPE: &str = "\r\x1b[K";

pub struct StatusLine {
    began: Instant,
    changed: Instant,
    is_shown: bool,
    shares_screen: bool,
    progress: Option<Box<dyn Fn() -> String + Send>>,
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
            shares_screen: has_reader(),
            progress: None,
        })
    }

    /// Shows how much has been read, in place of the time.
    pub fn with_progress(mut self, progress: impl Fn() -> String + Send + 'static) -> Self {
        self.progress = Some(Box::new(progress));
        self
    }

    pub fn draw(&mut self, observations: u64, counts: &Counts) {
        if self.changed.elapsed() < REDRAW_EVERY {
            return;
        }
        let (seconds, events) = (self.began.elapsed().as_secs(), counted(observations, "event"));
        let flows = format!("{}, {} failed", counted(counts.flows, "flow"), counts.failed);
        let line = match (&self.progress, counts.flows) {
            (Some(progress), _) => format!("{}, {flows}", progress()),
            (None, 0) => format!("{seconds} s, {events}, no flow yet: repeat the failure now"),
            (None, _) => format!("{seconds} s, {events}, {flows}"),
        };
        self.draw_text(|| line);
    }

    pub fn draw_text(&mut self, line: impl FnOnce() -> String) {
        if self.changed.elapsed() < REDRAW_EVERY {
            return;
        }
        (self.changed, self.is_shown) = (Instant::now(), true);
        let line = line();
        let columns = terminal_size::terminal_size_of(stderr()).map_or(80, |(width, _)| width.0);
        let room = usize::from(columns).saturating_sub(1);
        // A terminal that has gone away needs no status.
        let _ = write!(stderr(), "{WIPE}{line:.room$}");
    }

    /// Results are about to be written, which matters unless they go to a file.
    pub fn make_way(&mut self) {
        if self.shares_screen {
            self.wipe();
        }
    }

    pub fn wipe(&mut self) {
        self.changed = Instant::now();
        if std::mem::take(&mut self.is_shown) {
            let _ = write!(stderr(), "{WIPE}");
        }
    }
}

/// Standard output is a terminal, or a pipe whose reader may print.
fn has_reader() -> bool {
    let kind = std::fs::metadata("/proc/self/fd/1").map(|found| found.file_type());
    std::io::stdout().is_terminal() || kind.is_ok_and(|kind| kind.is_fifo())
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.wipe();
    }
}
