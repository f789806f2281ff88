//! The kernel stamps events with the monotonic clock; the stream has wall-clock times.

use std::time::Duration;

use nix::time::ClockId;

use events::Timestamp;

/// Fixed at the start, so that a step of the wall clock does not disturb a trace.
#[derive(Clone, Copy)]
pub struct Clock {
    boot: u64,
}

impl Clock {
    pub fn new() -> Self {
        Self { boot: nanos(ClockId::CLOCK_REALTIME).saturating_sub(monotonic()) }
    }

    pub fn at(self, monotonic: u64) -> Timestamp {
        Timestamp(self.boot + monotonic)
    }
}

pub fn monotonic() -> u64 {
    nanos(ClockId::CLOCK_MONOTONIC)
}

fn nanos(clock: ClockId) -> u64 {
    clock.now().map_or(0, |now| Duration::from(now).as_nanos() as u64)
}

/// The coarse clock steps once a jiffy.
pub fn jiffies_per_second() -> u32 {
    let step =
        ClockId::CLOCK_MONOTONIC_COARSE.res().map_or(Duration::from_millis(4), Duration::from);
    (1.0 / step.as_secs_f64()).round() as u32
}
