//! What `svctrace watch` counted of one kind of failure, of which it stored a few flows.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Protocol, Timestamp};

/// With so many, a tally fits the room that an incident's file has for it.
const MOST_BACKENDS: usize = 32;

/// It includes the flows that are stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    /// The name that its file was given. Under any other, the file is the user's.
    pub file: String,
    pub cause: String,
    /// Absent where the cause had too many targets for each to get an incident.
    pub target: Option<(Protocol, SocketAddr)>,
    pub service: Option<String>,
    /// When the first and the last flow began, in nanoseconds after the entry's time.
    pub span: [i64; 2],
    /// No address stands for the flows that were not translated.
    pub backends: Vec<(Option<SocketAddr>, Flows)>,
    /// Those of further backends.
    pub unlisted: Flows,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flows {
    /// Between the first failure and the last.
    pub ok: u64,
    pub degraded: u64,
    pub failed: u64,
}

impl Flows {
    pub fn troubled(&self) -> u64 {
        self.degraded.saturating_add(self.failed)
    }

    pub fn add(&mut self, other: Self) {
        self.ok = self.ok.saturating_add(other.ok);
        self.degraded = self.degraded.saturating_add(other.degraded);
        self.failed = self.failed.saturating_add(other.failed);
    }
}

impl Tally {
    pub fn via(&mut self, backend: Option<SocketAddr>) -> &mut Flows {
        let known = self.backends.iter().position(|(own, _)| *own == backend);
        match known {
            Some(position) => &mut self.backends[position].1,
            None if self.backends.len() >= MOST_BACKENDS => &mut self.unlisted,
            None => &mut self.backends.push_mut((backend, Flows::default())).1,
        }
    }

    pub fn total(&self) -> Flows {
        let mut total = self.unlisted;
        self.backends.iter().for_each(|(_, flows)| total.add(*flows));
        total
    }

    /// `time` is its entry's.
    pub fn times(&self, time: Timestamp) -> [Timestamp; 2] {
        self.span.map(|nanos| Timestamp(time.0.saturating_add_signed(nanos)))
    }

    pub fn set_times(&mut self, time: Timestamp, times: [Timestamp; 2]) {
        self.span = times.map(|it| it.0.wrapping_sub(time.0).cast_signed());
    }
}
