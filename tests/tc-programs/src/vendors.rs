//! tc programs with Cilium's and Calico's names, tail calls and drop record. They know one Service,
//! whose port is its backend's, and one `ADDRESS` that policy denies.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, TC_ACT_OK, TC_ACT_SHOT};
use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::{PerfEventArray, ProgramArray};
use aya_ebpf::programs::TcContext;

use crate::{DESTINATION_AT, SERVICE, SOURCE_AT, addresses, is_for_address, setting};

const PROTOCOL_AT: usize = 23;
const IP_CHECKSUM_AT: usize = 24;
const TRANSPORT_AT: usize = 34;
const UDP: u8 = 17;
const POLICY_DENIED: u32 = 133;
const NO_BACKEND: u32 = 158;

/// The first version of Cilium's record.
#[repr(C)]
struct DropRecord {
    record_type: u8,
    reason: u8,
    endpoint: u16,
    hash: u32,
    length: u32,
    captured: u16,
    version: u16,
    identities: [u32; 2],
    rest: [u32; 3],
}

#[map(name = "cilium_events")]
static EVENTS: PerfEventArray<DropRecord> = PerfEventArray::new(0);
/// The loader puts `send_drop_notify` first, and `calico_tc_main` second.
#[map]
static CALLS: ProgramArray = ProgramArray::with_max_entries(2, 0);

#[classifier]
pub fn cil_from_container(ctx: TcContext) -> i32 {
    let [[service, ..], [backend, .., port]] = setting(&SERVICE);
    match addresses(&ctx) {
        _ if is_for_address(&ctx) => drop_for(&ctx, POLICY_DENIED),
        Some((_, dst)) if dst == service && port == 0 => drop_for(&ctx, NO_BACKEND),
        Some((_, dst)) if dst == service => rewrite(&ctx, DESTINATION_AT, service, backend),
        _ => TC_ACT_OK,
    }
}

#[classifier]
pub fn cil_to_container(ctx: TcContext) -> i32 {
    let [[service, ..], [backend, ..]] = setting(&SERVICE);
    match addresses(&ctx) {
        Some((src, _)) if src == backend => rewrite(&ctx, SOURCE_AT, backend, service),
        _ => TC_ACT_OK,
    }
}

#[inline(always)]
fn drop_for(ctx: &TcContext, reason: u32) -> i32 {
    // SAFETY: the kernel passes a valid context, whose `cb` is for this.
    unsafe {
        (*ctx.skb.skb).cb[2] = reason;
        CALLS.tail_call(ctx, 0);
    }
    TC_ACT_SHOT
}

#[classifier]
pub fn send_drop_notify(ctx: TcContext) -> i32 {
    let record = DropRecord {
        record_type: 1,
        // SAFETY: the kernel passes a valid context.
        reason: unsafe { (*ctx.skb.skb).cb[2] } as u8,
        endpoint: 2417,
        hash: 0,
        length: ctx.len(),
        captured: 0,
        version: 1,
        identities: [40_112, 51_877],
        rest: [0; 3],
    };
    EVENTS.output(&ctx, &record, 0);
    TC_ACT_SHOT
}

#[classifier]
pub fn cali_tc_preamble(ctx: TcContext) -> i32 {
    // SAFETY: the loader has put a tc program there.
    unsafe { CALLS.tail_call(&ctx, 1) };
    TC_ACT_SHOT
}

#[classifier]
pub fn calico_tc_main(ctx: TcContext) -> i32 {
    if is_for_address(&ctx) { TC_ACT_SHOT } else { TC_ACT_OK }
}

#[inline(always)]
fn rewrite(ctx: &TcContext, at: usize, from: u32, to: u32) -> i32 {
    let (checksum, flags) = match ctx.load(PROTOCOL_AT) {
        Ok(UDP) => (TRANSPORT_AT + 6, BPF_F_PSEUDO_HDR | BPF_F_MARK_MANGLED_0),
        _ => (TRANSPORT_AT + 16, BPF_F_PSEUDO_HDR),
    };
    let is_done = ctx.store(at, &to, 0).is_ok()
        && ctx.l3_csum_replace(IP_CHECKSUM_AT, from.into(), to.into(), 4).is_ok()
        && ctx.l4_csum_replace(checksum, from.into(), to.into(), u64::from(flags) | 4).is_ok();
    if is_done { TC_ACT_OK } else { TC_ACT_SHOT }
}
