//! Dropped packets, with the reason and the functions that led there.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::{bpf_get_stack, bpf_snprintf};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::RawTracePointContext;

use crate::abi::{STACK_FRAMES, SYMBOL_LENGTH, kind};
use crate::event::{Owner, Scratch};
use crate::follow::{self, Interest};
use crate::headers::{Class, Headers, Linear};
use crate::kernel::{offset, read_into, setting};
use crate::select::{self, Match};
use crate::{conntrack, loss, netfilter, ring, sample, steering};

/// The tracing machinery's own frames come first, and their number varies.
const SEARCHED_FRAMES: usize = 8;

/// Naming an address here spares user space from reading all of /proc/kallsyms.
#[map]
static SYMBOLS: HashMap<u64, [u8; SYMBOL_LENGTH]> = HashMap::with_max_entries(2048, 0);
static SYMBOL_FORMAT: [u8; 4] = *b"%pB\0";

#[raw_tracepoint(tracepoint = "kfree_skb")]
fn svctrace_drop(context: RawTracePointContext) -> i32 {
    on_drop(&context);
    0
}

#[inline(always)]
fn on_drop(context: &RawTracePointContext) -> Option<()> {
    let skb: u64 = context.arg(0);
    follow::cancel_handover(skb);
    let table_full = conntrack::take_table_full();
    let position = netfilter::take_position(skb);
    let scratch = Scratch::of(Owner::Drop)?;
    scratch.buffer.load(skb);
    let (net, device) = scratch.buffer.place(0)?;
    let ip_header = scratch.buffer.ip_header();
    if !net.is_traced() || ip_header == 0 {
        return None;
    }
    if !scratch.headers.parse(Linear { skb, ip_header }) || !is_wanted(&scratch.headers, skb) {
        return None;
    }
    if ring::is_nearly_full() && !follow::is_noted(skb) && !loss::is_troubled(&scratch.headers) {
        loss::shed(&scratch.headers);
        return None;
    }
    scratch.begin(kind::DROP);
    scratch.describe(net, device);
    scratch.copy_linear(ip_header, scratch.headers.wanted_length());
    scratch.clear_detail();
    if setting!(has_drop_reasons) != 0 {
        scratch.detail.drop_reason = context.arg::<u64>(2) as u32;
    }
    scratch.detail.table_full = table_full.into();
    scratch.detail.arrived_on = scratch.buffer.field(offset!(skb_iif));
    let route_device = scratch.buffer.route_device();
    read_into(&mut scratch.detail.route_index, route_device, offset!(dev_index));
    read_into(&mut scratch.detail.route_name, route_device, offset!(dev_name));
    steering::describe(scratch);
    if let Some(position) = position {
        position.describe_drop(&mut scratch.detail.rule, net);
    }
    note_frames(context, &mut scratch.detail.frames);
    if scratch.send_packet(true) {
        loss::note_trouble(&scratch.headers);
    }
    None
}

#[inline(never)]
fn is_wanted(headers: &Headers, skb: u64) -> bool {
    match headers.class {
        Class::Continuation => follow::earlier(headers.fragment.into()) != Interest::None,
        Class::IcmpError => true,
        _ if follow::earlier(headers.fingerprint()) != Interest::None => true,
        _ if select::has_selector()
            && matches!(select::check(headers, skb), Match::No | Match::NotYet) =>
        {
            false
        }
        _ => headers.is_dns() || sample::may_record_drop(headers),
    }
}

#[inline(never)]
fn note_frames(context: &RawTracePointContext, frames: &mut [u64; STACK_FRAMES]) {
    let location: u64 = context.arg(1);
    let mut stack = [0u64; SEARCHED_FRAMES + STACK_FRAMES];
    // SAFETY: the size is that of the target.
    unsafe {
        bpf_get_stack(context.as_ptr(), stack.as_mut_ptr().cast(), size_of_val(&stack) as u32, 0);
    }
    frames[0] = location;
    for window in stack.windows(STACK_FRAMES) {
        if window[0] == location {
            frames.copy_from_slice(window);
            break;
        }
    }
    if setting!(can_name_symbols) != 0 {
        frames.iter().for_each(name_symbol);
    }
}

#[inline(never)]
fn name_symbol(address: &u64) {
    if SYMBOLS.get_ptr(address).is_some() {
        return;
    }
    let mut name = [0u64; SYMBOL_LENGTH / 8];
    let (format, data) = (SYMBOL_FORMAT.as_ptr().cast(), (&raw const *address).cast_mut());
    // SAFETY: the sizes are those of `name` and `address`, and any bytes are a valid name.
    let name = unsafe {
        bpf_snprintf(name.as_mut_ptr().cast(), SYMBOL_LENGTH as u32, format, data, 8);
        &*name.as_ptr().cast::<[u8; SYMBOL_LENGTH]>()
    };
    // When the map is full, user space falls back to /proc/kallsyms.
    let _ = SYMBOLS.insert(address, name, 0);
}
