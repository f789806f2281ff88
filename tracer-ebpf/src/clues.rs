//! What the kernel does just before a drop, for the kernels that give no reason for it.

use aya_ebpf::macros::{kprobe, kretprobe, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::{ProbeContext, RetProbeContext};

use crate::abi::clue;
use crate::kernel::{argument, jiffies, return_value, value};

const TC_ACT_SHOT: u32 = 2;

#[repr(C)]
struct Clue {
    /// The packet that a probed function was last given, which its return does not tell.
    examined: u64,
    skb: u64,
    noted_at: u32,
    what: u8,
}

#[map]
static CLUE: PerCpuArray<Clue> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn note(skb: u64, what: u8) -> u32 {
    if let Some(clue) = value(CLUE.get_ptr_mut(0)) {
        (clue.skb, clue.noted_at, clue.what) = (skb, jiffies(), what);
    }
    0
}

/// Sending an error can drop that in its turn, so a clue about another packet stays.
#[inline(always)]
pub fn take(skb: u64) -> u8 {
    let is_about = |it: &&mut Clue| it.skb == skb && jiffies().wrapping_sub(it.noted_at) < 100;
    let found = value(CLUE.get_ptr_mut(0)).filter(is_about);
    found.map_or(clue::NONE, |it| core::mem::replace(&mut it.what, clue::NONE))
}

/// These are called even where a rate limit keeps the error from being sent.
#[kprobe]
fn svctrace_icmp(context: ProbeContext) -> u32 {
    let what = match (argument(&context, 1) as u8, argument(&context, 2) as u8) {
        (3, 3) => clue::NO_SOCKET,
        (3, 4) => clue::TOO_BIG,
        (11, 0) => clue::EXPIRED,
        (11, 1) => clue::REASSEMBLY,
        _ => clue::NONE,
    };
    note(argument(&context, 0), what)
}

#[kprobe]
fn svctrace_icmp6(context: ProbeContext) -> u32 {
    let what = match (argument(&context, 1) as u8, argument(&context, 2) as u8) {
        (1, 4) => clue::NO_SOCKET,
        (2, _) => clue::TOO_BIG,
        (3, 0) => clue::EXPIRED,
        (3, 1) => clue::REASSEMBLY,
        _ => clue::NONE,
    };
    note(argument(&context, 0), what)
}

#[kprobe]
fn svctrace_reset(context: ProbeContext) -> u32 {
    let has_socket = argument(&context, 0) != 0;
    note(argument(&context, 1), if has_socket { clue::NONE } else { clue::NO_SOCKET })
}

#[kprobe]
fn svctrace_examine(context: ProbeContext) -> u32 {
    if let Some(clue) = value(CLUE.get_ptr_mut(0)) {
        clue.examined = argument(&context, 0);
    }
    0
}

#[inline(always)]
fn note_examined(is_so: bool, what: u8) -> u32 {
    CLUE.get(0).filter(|_| is_so).map_or(0, |clue| note(clue.examined, what))
}

#[kretprobe]
fn svctrace_summed(context: RetProbeContext) -> u32 {
    note_examined(return_value(context.regs.cast_const().cast()) as u16 != 0, clue::BAD_CHECKSUM)
}

#[kretprobe]
fn svctrace_shot(context: RetProbeContext) -> u32 {
    note_examined(return_value(context.regs.cast_const().cast()) as u32 == TC_ACT_SHOT, clue::SHOT)
}
