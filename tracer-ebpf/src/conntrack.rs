//! New conntrack entries, and the two ways in which making one fails.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{kprobe, kretprobe, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::{ProbeContext, RetProbeContext};

use crate::abi::kind;
use crate::event::{evidence, remark};
use crate::kernel::{argument, jiffies, return_value, value};

const ENOMEM: i64 = 12;

/// When an allocation last failed on this CPU. The function is not told the packet, but the
/// packet is the next one dropped.
#[map]
static TABLE_FULL: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[kprobe]
fn svctrace_confirm(context: ProbeContext) -> u32 {
    remark(kind::TRACK, argument(&context, 0));
    0
}

#[kprobe]
fn svctrace_clash(context: ProbeContext) -> u32 {
    evidence(kind::CLASH, argument(&context, 0));
    0
}

#[kretprobe]
fn svctrace_alloc(context: RetProbeContext) -> u32 {
    if return_value(context.as_ptr().cast_const().cast()) as i64 == -ENOMEM
        && let Some(failed) = value(TABLE_FULL.get_ptr_mut(0))
    {
        *failed = 1 << 32 | u64::from(jiffies());
    }
    0
}

#[inline(always)]
pub fn take_table_full() -> bool {
    let failed = value(TABLE_FULL.get_ptr_mut(0)).map_or(0, core::mem::take);
    failed != 0 && jiffies().wrapping_sub(failed as u32) < 100
}
