//! Reads the kernel's counts of what it could not record, and the ports that those packets had.

use std::os::fd::AsFd;
use std::time::Duration;

use aya::Ebpf;
use aya::maps::{Array, MapData, PerCpuArray};

use super::abi::{ANY_PORT, gap, loss_stamp};
use super::attached::Probe;
use super::sys;
use events::stream::Loss;

const PORTS: usize = 1 << 16;
/// Past this the list of ports would say little, and take much room.
const MOST_LISTED_PORTS: usize = 16384;
const STAMP_MASK: u16 = 0x7fff;

pub struct Losses {
    counts: PerCpuArray<MapData, [u64; 2]>,
    stamps: Array<MapData, [u16; PORTS]>,
    reported: [u64; 2],
    reported_misses: u64,
    checked_at: u64,
}

impl Losses {
    /// `since` must be no later than the first probe's attachment.
    pub fn new(
        counts: PerCpuArray<MapData, [u64; 2]>,
        stamps: Array<MapData, [u16; PORTS]>,
        since: u64,
    ) -> Self {
        Self { counts, stamps, reported: [0; 2], reported_misses: 0, checked_at: since }
    }

    /// What was lost, and what was shed, since the last call.
    pub fn take(&mut self, now: u64) -> [Option<Loss>; 2] {
        let Ok(counts) = self.counts.get(&0, 0) else { return [None, None] };
        let since = std::mem::replace(&mut self.checked_at, now);
        [gap::LOST, gap::SHED].map(|kind| {
            let total: u64 = counts.iter().map(|of_cpu| of_cpu[kind as usize]).sum();
            let events = total - std::mem::replace(&mut self.reported[kind as usize], total);
            (events > 0).then(|| Loss {
                events,
                within: Duration::from_nanos(now - since),
                ports: self.stamps.get(&kind, 0).ok().and_then(|all| recent(&all, since, now)),
                shed: kind == gap::SHED,
                missed_probes: 0,
            })
        })
    }

    /// The kernel skips a probe that would interrupt another, whatever packet it is for. It has
    /// counted that for kprobes since Linux 6.7.
    pub fn take_misses(&mut self, ebpf: &Ebpf, probes: &[Probe]) -> Option<Loss> {
        let programs = ebpf.programs().filter_map(|(_, program)| Some(program.fd().ok()?.as_fd()));
        let programs =
            programs.chain(probes.iter().filter_map(|it| Some(it.program.as_ref()?.as_fd())));
        let of_programs = programs.filter_map(|program| sys::program_misses(program).ok());
        let of_links = probes.iter().filter_map(|probe| sys::kprobe_misses(probe.link_id?).ok());
        let total: u64 = of_programs.chain(of_links).sum();
        let missed_probes =
            total.saturating_sub(std::mem::replace(&mut self.reported_misses, total));
        (missed_probes > 0).then(|| Loss {
            missed_probes,
            ports: Some(Vec::new()),
            ..Loss::default()
        })
    }
}

/// The ports stamped in that span, or `None` if any flow may have been touched.
fn recent(stamps: &[u16; PORTS], since: u64, now: u64) -> Option<Vec<u16>> {
    // One more step, for what was lost while this was being read.
    let span = (now >> 28) - (since >> 28) + 1;
    let is_recent = |port: &u16| {
        let stamp = stamps[usize::from(*port)];
        stamp != 0 && u64::from(stamp.wrapping_sub(loss_stamp(since)) & STAMP_MASK) <= span
    };
    let ports: Vec<u16> = (0..=u16::MAX).filter(is_recent).collect();
    (ports.len() <= MOST_LISTED_PORTS && !is_recent(&ANY_PORT)).then_some(ports)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn only_fresh_stamps_count_even_where_they_wrap() {
        for now in [100 * SECOND, (1 << 43) + SECOND / 2] {
            let mut stamps = [0; PORTS];
            stamps[40_000] = loss_stamp(now - 5 * SECOND);
            stamps[40_001] = loss_stamp(now - SECOND);
            stamps[40_002] = loss_stamp(now);
            assert_eq!(recent(&stamps, now - SECOND, now), Some(vec![40_001, 40_002]));
            stamps[usize::from(ANY_PORT)] = loss_stamp(now);
            assert_eq!(recent(&stamps, now - SECOND, now), None);
        }
    }
}
