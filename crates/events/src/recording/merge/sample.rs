//! A bounded sample of the packets that one input saw, and when.
//!
//! When it fills up it first gives up packets from the middle of TCP connections, then half of
//! the rest by their hash. Every input chooses alike, so a packet kept by one is kept by the others.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;

use crate::packet::Tcp;
use crate::{Event, Observation, Timestamp};

/// Sightings closer together are one packet on its way through a node; others are repeats.
pub const ONE_PASSAGE_NANOS: u64 = 50_000_000;

pub struct Sample {
    pub packets: HashMap<u64, Sighted>,
    capacity: usize,
    thinning: u32,
}

#[derive(Clone, Copy)]
pub struct Sighted {
    pub first: u64,
    /// From then to the last sighting of the first passage.
    pub passage_nanos: u32,
    /// From then to the last sighting of any repeat.
    pub span_millis: u32,
    /// Packets with one `path` pass between the same two addresses, in either direction.
    pub path: u32,
    pub ascending: bool,
    pub highest_ttl: u8,
    /// Whether it was first seen coming in, where the input says.
    pub came_in: Option<bool>,
    /// Whether it was last seen going out, where the input says.
    pub went_out: Option<bool>,
    is_bulk: bool,
}

impl Sample {
    pub fn new(capacity: usize) -> Self {
        Self { packets: HashMap::default(), capacity: capacity.max(1024), thinning: 0 }
    }

    pub fn add(&mut self, time: Timestamp, observation: &Observation) {
        let Some(packet) = observation.packet() else { return };
        let hasher = FixedState::default();
        let key = match packet.has_strong_fingerprint() {
            true => packet.fingerprint(),
            false => hasher.hash_one((packet.fingerprint(), packet.tuple)),
        };
        let is_bulk = packet.tcp().is_some_and(|tcp| !tcp.has(Tcp::SYN));
        if !is_kept(self.thinning, key, is_bulk) {
            return;
        }
        let goes_out = match observation.event {
            Event::Seen => None,
            Event::Transmit => Some(true),
            _ => Some(false),
        };
        let (src, dst) = (packet.tuple.src.ip(), packet.tuple.dst.ip());
        let sighted = self.packets.entry(key).or_insert_with(|| Sighted {
            first: time.0,
            passage_nanos: 0,
            span_millis: 0,
            path: hasher.hash_one((src.min(dst), src.max(dst))) as u32,
            ascending: src < dst,
            highest_ttl: 0,
            came_in: goes_out.map(|_| observation.event == Event::Receive),
            went_out: None,
            is_bulk,
        });
        let since = time.0.saturating_sub(sighted.first);
        sighted.span_millis = u32::try_from(since / 1_000_000).unwrap_or(u32::MAX);
        if since < ONE_PASSAGE_NANOS {
            sighted.passage_nanos = sighted.passage_nanos.max(since as u32);
            sighted.highest_ttl = sighted.highest_ttl.max(packet.ttl);
            sighted.went_out = goes_out;
        }
        while self.packets.len() > self.capacity {
            self.thinning += 1;
            self.packets.retain(|key, sighted| is_kept(self.thinning, *key, sighted.is_bulk));
        }
    }

    /// Makes room in a sample of a stream that never ends.
    pub fn forget_before(&mut self, time: Timestamp) {
        self.packets.retain(|_, sighted| sighted.first >= time.0);
        if self.packets.len() < self.capacity / 4 {
            self.thinning = self.thinning.saturating_sub(1);
        }
    }
}

fn is_kept(thinning: u32, key: u64, is_bulk: bool) -> bool {
    thinning == 0 || (!is_bulk && key.trailing_zeros() + 1 >= thinning)
}
