//! A token bucket.

use std::time::Duration;

use events::Timestamp;

pub struct Allowance {
    burst: u32,
    every: Duration,
    /// When it will be full again.
    full_at: Timestamp,
}

impl Allowance {
    pub fn new(burst: u32, every: Duration) -> Self {
        Self { burst, every, full_at: Timestamp::default() }
    }

    pub fn take(&mut self, now: Timestamp) -> bool {
        let has_one = self.full_at - now <= self.every * (self.burst - 1);
        if has_one {
            self.full_at = self.full_at.max(now) + self.every;
        }
        has_one
    }
}
