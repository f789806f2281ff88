//! The lab's stand-ins for a CNI's programs. `cargo xtask bpf` builds them.

#![no_std]
#![no_main]

mod sockets;
mod vendors;
mod xdp;

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, TC_ACT_OK, TC_ACT_SHOT, TC_ACT_UNSPEC,
    bpf_fib_lookup as FibLookup,
};
use aya_ebpf::helpers::{bpf_fib_lookup, bpf_redirect, bpf_redirect_neigh, bpf_redirect_peer};
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;

const ETHER_TYPE_AT: usize = 12;
const SOURCE_AT: usize = 26;
const DESTINATION_AT: usize = 30;
const AF_INET: u8 = 2;

/// The IPv4 address, in network order, that the program treats specially. Set by the loader.
#[unsafe(no_mangle)]
static ADDRESS: u32 = 0;
/// Where a program that redirects sends packets. Set by the loader.
#[unsafe(no_mangle)]
static DEVICE: u32 = 0;

/// A Service's address and then its backend's, each as four words and a port, in network order. A
/// backend with the port 0 stands for none.
#[unsafe(no_mangle)]
static SERVICE: [[u32; 5]; 2] = [[0; 5]; 2];

/// Routes a pod's packets itself, past the host's stack, as Cilium's host routing does. `ADDRESS`
/// is the one local address that it knows; any other local address fails the lookup and is dropped.
#[classifier]
pub fn route_from_pod(ctx: TcContext) -> i32 {
    let Some((source, destination)) = addresses(&ctx) else { return TC_ACT_UNSPEC };
    if destination == setting(&ADDRESS) {
        return TC_ACT_OK;
    }
    // SAFETY: the lookup's parameters are plain integers, for which zero is valid.
    let mut lookup: FibLookup = unsafe { core::mem::zeroed() };
    lookup.family = AF_INET;
    lookup.__bindgen_anon_3.ipv4_src = source;
    lookup.__bindgen_anon_4.ipv4_dst = destination;
    // SAFETY: the context is the kernel's, and `lookup` has the size that is passed.
    let result = unsafe {
        lookup.ifindex = (*ctx.skb.skb).ifindex;
        bpf_fib_lookup(ctx.skb.skb.cast(), &mut lookup, size_of::<FibLookup>() as i32, 0)
    };
    match result as u32 {
        BPF_FIB_LKUP_RET_SUCCESS => match ctx.store(0, &[lookup.dmac, lookup.smac], 0) {
            Ok(()) => redirect(lookup.ifindex),
            Err(_) => TC_ACT_SHOT,
        },
        BPF_FIB_LKUP_RET_NO_NEIGH => TC_ACT_OK,
        _ => TC_ACT_SHOT,
    }
}

/// Sends packets for `ADDRESS` out of `DEVICE`.
#[classifier]
pub fn divert_address(ctx: TcContext) -> i32 {
    match addresses(&ctx) {
        Some((_, destination)) if destination == setting(&ADDRESS) => redirect(setting(&DEVICE)),
        _ => TC_ACT_UNSPEC,
    }
}

/// Puts packets for `ADDRESS` straight into the pod behind `DEVICE`.
#[classifier]
pub fn into_peer(ctx: TcContext) -> i32 {
    if is_for_address(&ctx) {
        // SAFETY: as in `redirect`.
        unsafe { bpf_redirect_peer(setting(&DEVICE), 0) as i32 }
    } else {
        TC_ACT_UNSPEC
    }
}

/// Sends them out of `DEVICE`, to whichever neighbour the route gives.
#[classifier]
pub fn to_neighbour(ctx: TcContext) -> i32 {
    // SAFETY: as in `redirect`; with a length of 0 the pointer is not read.
    let send = || unsafe { bpf_redirect_neigh(setting(&DEVICE), core::ptr::null_mut(), 0, 0) };
    if is_for_address(&ctx) { send() as i32 } else { TC_ACT_UNSPEC }
}

/// Drops packets for `ADDRESS`.
#[classifier]
pub fn deny_address(ctx: TcContext) -> i32 {
    match addresses(&ctx) {
        Some((_, destination)) if destination == setting(&ADDRESS) => TC_ACT_SHOT,
        _ => TC_ACT_UNSPEC,
    }
}

/// An innocent neighbour on the same hook.
#[classifier]
pub fn bystander(_ctx: TcContext) -> i32 {
    TC_ACT_UNSPEC
}

#[inline(always)]
fn addresses(ctx: &TcContext) -> Option<(u32, u32)> {
    if ctx.load::<u16>(ETHER_TYPE_AT).ok()? != 0x0800_u16.to_be() {
        return None;
    }
    Some((ctx.load(SOURCE_AT).ok()?, ctx.load(DESTINATION_AT).ok()?))
}

#[inline(always)]
fn is_for_address(ctx: &TcContext) -> bool {
    addresses(ctx).is_some_and(|(_, destination)| destination == setting(&ADDRESS))
}

#[inline(always)]
fn setting<T: Copy>(global: &T) -> T {
    // SAFETY: a reference is valid to read. Volatile, or the compiler folds in the initial zero.
    unsafe { core::ptr::read_volatile(global) }
}

#[inline(always)]
fn redirect(device: u32) -> i32 {
    // SAFETY: the helper takes plain integers, and the kernel checks the index.
    unsafe { bpf_redirect(device, 0) as i32 }
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
