//! Recordings and plain captures, tested without privilege.

mod bad_input;
mod browser;
mod build;
mod command;
mod fixtures;
mod hostile;
mod html;
mod interleaving;
mod live_merge;
mod merge;
mod plain;
mod recorder;
mod round_trip;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(53), failure_persistence: None, ..Config::default() }
}
