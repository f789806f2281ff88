//! Reads the kernel's count of lost events, and the ports that they had.

use std::time::Duration;

use aya::maps::{Array, MapData, PerCpuArray};

use super::abi::loss_stamp;
use crate::model::stream::Loss;

const PORTS: usize = 1 << 16;
/// Past this the list of ports would say little, and take much room.
const MOST_LISTED_PORTS: usize = 16384;
const STAMP_MASK: u16 = 0x7fff;

pub struct Losses {
    counts: PerCpuArray<MapData, u64>,
    stamps: Array<MapData, [u16; PORTS]>,
    reported: u64,
    checked_at: u64,
}

impl Losses {
    pub fn new(
        counts: PerCpuArray<MapData, u64>,
        stamps: Array<MapData, [u16; PORTS]>,
        now: u64,
    ) -> Self {
        Self { counts, stamps, reported: 0, checked_at: now }
    }

    /// What was lost since the last call.
    pub fn take(&mut self, now: u64) -> Option<Loss> {
        let since = std::mem::replace(&mut self.checked_at, now);
        let total: u64 = self.counts.get(&0, 0).ok()?.iter().sum();
        let events = total - std::mem::replace(&mut self.reported, total);
        (events > 0).then(|| Loss {
            events,
            within: Duration::from_nanos(now - since),
            ports: self.ports_since(since, now),
        })
    }

    fn ports_since(&self, since: u64, now: u64) -> Option<Vec<u16>> {
        let stamps = self.stamps.get(&0, 0).ok()?;
        // One more step, for what was lost while this was being read.
        let span = (now >> 28) - (since >> 28) + 1;
        let is_recent = |stamp: u16| {
            stamp != 0 && u64::from(stamp.wrapping_sub(loss_stamp(since)) & STAMP_MASK) <= span
        };
        let ports: Vec<u16> =
            (0..=u16::MAX).filter(|&port| is_recent(stamps[usize::from(port)])).collect();
        (ports.len() <= MOST_LISTED_PORTS).then_some(ports)
    }
}
