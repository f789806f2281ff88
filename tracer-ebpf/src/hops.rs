//! Packets coming in and going out on a device: tc where it is attached, tracepoints elsewhere.

use aya_ebpf::bindings::{__sk_buff, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::{RawTracePointContext, TcContext};

use crate::abi::{device_key, flag, kind};
use crate::buffer::{IPV4, IPV6, VLAN};
use crate::event::{Owner, Scratch, is_ring_crowded};
use crate::follow::{self, Interest};
use crate::headers::{Class, Headers, Linear, Source, Whole};
use crate::kernel::{Net, offset, read, setting};
use crate::select::{self, Match};
use crate::{loss, sample, sockets, steering};

#[map]
static TC_DEVICES: HashMap<u64, u8> = HashMap::with_max_entries(1024, 0);

#[classifier]
fn svctrace_in(context: TcContext) -> i32 {
    on_tc(context.skb.skb, Owner::Receive, kind::RECEIVE);
    TC_ACT_UNSPEC
}

#[classifier]
fn svctrace_out(context: TcContext) -> i32 {
    on_tc(context.skb.skb, Owner::Transmit, kind::TRANSMIT);
    TC_ACT_UNSPEC
}

/// Never attached. Whether it loads tells user space if kernel memory may be read.
#[classifier]
fn svctrace_peek(_: TcContext) -> i32 {
    read::<u8>(0, 0).into()
}

#[raw_tracepoint(tracepoint = "netif_receive_skb")]
fn svctrace_receive(context: RawTracePointContext) -> i32 {
    let skb: u64 = context.arg(0);
    let device = read(skb, offset!(skb_dev));
    if setting!(fenced) != 0 && !Net::of_device(device).is_traced() {
        return 0;
    }
    // The network header is not set yet, and a VLAN tag may still be in the way.
    let tag = match read(skb, offset!(skb_protocol)) {
        IPV4 | IPV6 => 0,
        VLAN => 4,
        _ => return 0,
    };
    let ip_header = read::<u64>(skb, offset!(skb_data)) + tag;
    let recorded = on_tracepoint(skb, device, ip_header, Owner::Receive, kind::RECEIVE);
    sockets::note_arrival(if recorded { skb } else { 0 });
    0
}

#[raw_tracepoint(tracepoint = "net_dev_start_xmit")]
fn svctrace_send(context: RawTracePointContext) -> i32 {
    let (skb, device): (u64, u64) = (context.arg(0), context.arg(1));
    if setting!(fenced) != 0 && !Net::of_device(device).is_traced() {
        return 0;
    }
    if !matches!(read(skb, offset!(skb_protocol)), IPV4 | IPV6) {
        return 0;
    }
    let start = read::<u16>(skb, offset!(skb_network_header));
    let ip_header = read::<u64>(skb, offset!(skb_head)) + u64::from(start);
    on_tracepoint(skb, device, ip_header, Owner::Transmit, kind::TRANSMIT);
    0
}

/// Returns whether the packet is one to record.
#[inline(always)]
fn on_tracepoint(skb: u64, device: u64, ip_header: u64, owner: Owner, kind: u32) -> bool {
    let Some(scratch) = Scratch::of(owner) else { return false };
    let recorded =
        scratch.headers.parse(Linear(ip_header)) && decide(&scratch.headers, device, skb);
    follow::note_buffer(skb, recorded);
    if !recorded {
        return false;
    }
    let net = Net::of_device(device);
    if TC_DEVICES.get_ptr(device_key(net.key(), read(device, offset!(dev_index)))).is_none() {
        scratch.buffer.load(skb);
        scratch.begin(kind);
        scratch.describe(net, device);
        scratch.copy_linear(ip_header, scratch.headers.wanted_length());
        send(scratch);
    }
    true
}

#[inline(always)]
fn on_tc(context: *const __sk_buff, owner: Owner, kind: u32) -> Option<()> {
    // SAFETY: tc always passes a valid context.
    let fields = unsafe { &*context };
    steering::enter_hook();
    let protocol = fields.protocol as u16;
    if protocol != IPV4 && protocol != IPV6 {
        return None;
    }
    let frame = Whole { context, ip_offset: 0, length: fields.len };
    let ip_offset = if frame.words::<1>(12)[0] as u16 == protocol { 14 } else { 0 };
    let packet = Whole { context, ip_offset, length: fields.len.saturating_sub(ip_offset) };
    let scratch = Scratch::of(owner)?;
    if !scratch.headers.parse(packet) {
        return None;
    }
    let (mut skb, mut device) = (0, u64::from(fields.ifindex) << 8);
    if setting!(can_read) != 0 {
        // SAFETY: both point into the scratch space. Going through it turns the context into a
        // plain number for the verifier; it is the address of the `sk_buff`.
        skb = unsafe {
            (&raw mut scratch.buffer.address).write_volatile(context as u64);
            (&raw const scratch.buffer.address).read_volatile()
        };
        device = read(skb, offset!(skb_dev));
    }
    // The tracepoints see this device too, and keep their own view of it.
    if !decide(&scratch.headers, device + 64, skb) {
        return None;
    }
    scratch.begin(kind);
    if setting!(can_read) != 0 {
        follow::note_buffer(skb, true);
        scratch.buffer.load(skb);
        scratch.describe(Net::of_device(device), device);
    } else {
        scratch.event.netns = setting!(only_netns);
        scratch.event.device_index = fields.ifindex;
    }
    if fields.vlan_present != 0 {
        scratch.event.flags |= flag::VLAN;
        scratch.event.vlan = fields.vlan_tci as u16;
    }
    scratch.copy_whole(packet, scratch.headers.wanted_length());
    send(scratch);
    None
}

#[inline(always)]
fn send(scratch: &Scratch) {
    if !scratch.send(false) {
        loss::count_packet(&scratch.headers);
    }
}

/// Whether to record this packet at this hop.
#[inline(never)]
fn decide(headers: &Headers, viewpoint: u64, skb: u64) -> bool {
    match headers.class {
        Class::Continuation => return follow::earlier(headers.fragment.into()) != Interest::None,
        Class::IcmpError => return true,
        _ => {}
    }
    let fingerprint = headers.fingerprint();
    let earlier = follow::earlier(fingerprint);
    let interest = sample::at_hop(headers, viewpoint, earlier);
    if interest == Interest::None {
        return false;
    }
    let mut selection = Match::Yes;
    if select::has_selector() && earlier == Interest::None {
        selection = select::check(headers, skb);
        if selection == Match::No || (selection == Match::NotYet && interest != Interest::Opening) {
            return false;
        }
    }
    let is_new_flow = interest == Interest::Opening && earlier == Interest::None;
    if is_ring_crowded() && (is_new_flow || loss::touches(headers)) {
        loss::count_packet(headers);
        return false;
    }
    if selection == Match::Yes {
        if select::has_selector() {
            select::watch(headers);
        }
        if earlier == Interest::None {
            follow::start(fingerprint, interest);
        }
        if headers.fragment != 0 {
            follow::start(headers.fragment.into(), Interest::Packet);
        }
    }
    true
}
