//! How long each target's backends take to answer.

use std::net::SocketAddr;
use std::time::Duration;

use engine::report::Report;
use events::Protocol;
use serde::Serialize;
use sketches_ddsketch::{Config, DDSketch};

/// A backend stands out if its median is this many times its fastest sibling's, and this much more.
const SLOWER: (f64, f64) = (3.0, 5.0);
const FEWEST_TO_COMPARE: usize = 3;

/// Exact to 2%, in a few hundred bytes.
pub struct Times(DDSketch);

impl Default for Times {
    fn default() -> Self {
        Self(DDSketch::new(Config::new(0.02, 512, 1e-3)))
    }
}

/// What a flow's user waited for: its slowest answer, or with none its handshake.
pub fn of(report: &Report) -> Option<Duration> {
    report.connection.slowest_answer.filter(|_| report.dns.is_none()).or(report.latency)
}

impl Times {
    pub fn add(&mut self, time: Duration) {
        self.0.add(time.as_secs_f64() * 1000.0);
    }

    pub fn merged<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        all.fold(Self::default(), |mut sum, it| {
            sum.0.merge(&it.0).expect("all have one configuration");
            sum
        })
    }

    pub fn spread(&self) -> Option<Spread> {
        let (least, worst) = (self.0.min()?, self.0.max()?);
        let rounded = |millis: f64| (millis * 1000.0).round() / 1000.0;
        // The nearest rank, so that a few flows' p99 is their worst.
        let at = |share: f64| {
            let count = self.0.count() as f64;
            let rank = ((share * count).ceil() - 0.5) / (count - 1.0).max(1.0);
            Some(rounded(self.0.quantile(rank.min(1.0)).ok()??.clamp(least, worst)))
        };
        Some(Spread {
            flows: self.0.count(),
            p50_ms: at(0.5)?,
            p99_ms: at(0.99)?,
            worst_ms: rounded(worst),
        })
    }
}

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub flows: usize,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub worst_ms: f64,
}

#[derive(Serialize)]
pub struct OfTarget {
    pub target: SocketAddr,
    pub protocol: Protocol,
    pub service: Option<String>,
    #[serde(flatten)]
    pub spread: Spread,
    /// The slowest first. Empty where no flow was translated.
    pub backends: Vec<OfBackend>,
}

#[derive(Serialize)]
pub struct OfBackend {
    pub backend: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend_name: Option<String>,
    #[serde(flatten)]
    pub spread: Spread,
    pub slower_than_siblings: bool,
}

pub fn compare(backends: &mut [OfBackend]) {
    backends.sort_by(|a, b| b.spread.p50_ms.total_cmp(&a.spread.p50_ms));
    let is_known = |it: &OfBackend| it.spread.flows >= FEWEST_TO_COMPARE;
    let fastest = backends.iter().rfind(|it| is_known(it)).map_or(f64::MAX, |it| it.spread.p50_ms);
    for it in backends {
        it.slower_than_siblings =
            is_known(it) && it.spread.p50_ms >= (fastest * SLOWER.0).max(fastest + SLOWER.1);
    }
}

pub fn in_words(millis: f64) -> String {
    super::terminal::span(Duration::from_secs_f64(millis / 1000.0))
}
