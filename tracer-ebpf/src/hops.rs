//! Packets coming in and going out on a device: tc where it is attached, tracepoints elsewhere.
//!
//! Reading a packet is what costs, so each crossing of a device or a veth pair is judged once. The
//! probes after the one that judged it take its word.

use aya_ebpf::bindings::{__sk_buff, TC_ACT_UNSPEC};
use aya_ebpf::macros::{classifier, map, raw_tracepoint};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::{RawTracePointContext, TcContext};

use crate::abi::{flag, kind};
use crate::buffer::{IPV4, IPV6, VLAN};
use crate::decide::decide;
use crate::devices::{self, Device};
use crate::event::{Owner, Scratch};
use crate::follow::{self, Note};
use crate::headers::{Linear, Whole};
use crate::kernel::{Net, offset, read, setting, value};
use crate::steering;

/// The packets that this CPU is in the middle of.
#[repr(C)]
pub struct Underway {
    /// From the receive tracepoint to tc, and on to the socket.
    pub arriving: Note,
    /// From tc to the transmit tracepoint.
    leaving: Note,
}

#[map]
static UNDERWAY: PerCpuArray<Underway> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn underway() -> Option<&'static mut Underway> {
    value(UNDERWAY.get_ptr_mut(0))
}

#[raw_tracepoint(tracepoint = "net_dev_start_xmit")]
fn svctrace_send(context: RawTracePointContext) -> i32 {
    on_send(context.arg(0), context.arg(1));
    0
}

#[inline(always)]
fn on_send(skb: u64, address: u64) -> Option<()> {
    let device = Device::at(address);
    if !device.is_traced() {
        return None;
    }
    let judgement = if device.has_tc() {
        underway()?.leaving.take(skb)
    } else {
        let scratch = Scratch::of(Owner::Transmit)?;
        scratch.buffer.load_positions(skb);
        let start = scratch.buffer.field::<u16>(offset!(skb_network_header));
        let ip_header = scratch.buffer.head() + u64::from(start);
        let is_ip = matches!(scratch.buffer.field(offset!(skb_protocol)), IPV4 | IPV6 | VLAN);
        let judgement = (is_ip && scratch.headers.parse(Linear { skb, ip_header })).then(|| {
            decide(
                &mut scratch.headers,
                Linear { skb, ip_header },
                device.sending_viewpoint(address),
                skb,
            )
        });
        if judgement == Some(true) {
            record_linear(scratch, kind::TRANSMIT, address, ip_header);
        }
        judgement
    };
    match judgement {
        Some(is_recorded) if device.has_twin() => follow::hand_over(skb, is_recorded),
        None if device.has_tc() => follow::cancel_handover(skb),
        _ => follow::note_buffer(skb, judgement == Some(true)),
    }
    None
}

#[raw_tracepoint(tracepoint = "netif_receive_skb")]
fn svctrace_receive(context: RawTracePointContext) -> i32 {
    on_receive(context.arg(0));
    0
}

#[inline(always)]
fn on_receive(skb: u64) -> Option<()> {
    let (underway, handed) = (underway()?, follow::take_handover(skb));
    underway.arriving = handed.map_or(Note::NONE, |is_recorded| Note::new(skb, is_recorded));
    if handed == Some(false) {
        return None;
    }
    let address = read(skb, offset!(skb_dev));
    let device = Device::at(address);
    if !device.is_traced() || device.has_tc() {
        return None;
    }
    let scratch = Scratch::of(Owner::Receive)?;
    scratch.buffer.load_positions(skb);
    // The network header is not set yet, and a VLAN tag may still be in the way.
    let protocol = scratch.buffer.field(offset!(skb_protocol));
    let ip_header =
        scratch.buffer.field::<u64>(offset!(skb_data)) + 4 * u64::from(protocol == VLAN);
    let is_recorded = matches!(protocol, IPV4 | IPV6 | VLAN)
        && scratch.headers.parse(Linear { skb, ip_header })
        && (underway.arriving.is_about(skb)
            || decide(&mut scratch.headers, Linear { skb, ip_header }, address, skb));
    follow::note_buffer(skb, is_recorded);
    if is_recorded {
        underway.arriving = Note::new(skb, true);
        record_linear(scratch, kind::RECEIVE, address, ip_header);
    }
    None
}

#[inline(never)]
fn record_linear(scratch: &mut Scratch, kind: u32, device: u64, ip_header: u64) {
    // The device may have left the fence since it was examined.
    let net = Net::of_device(device);
    if net.is_traced() {
        scratch.buffer.load(scratch.buffer.address);
        scratch.begin(kind);
        scratch.describe(net, device);
        scratch.add_note(net);
        scratch.copy_linear(ip_header, scratch.headers.wanted_length());
        scratch.send_packet(false);
    }
}

#[classifier]
fn svctrace_in(context: TcContext) -> i32 {
    steering::enter_hook();
    on_tc(context.skb.skb, true);
    TC_ACT_UNSPEC
}

#[classifier]
fn svctrace_out(context: TcContext) -> i32 {
    steering::enter_hook();
    on_tc(context.skb.skb, false);
    TC_ACT_UNSPEC
}

/// Never attached. Whether it loads tells user space if kernel memory may be read.
#[classifier]
fn svctrace_peek(_: TcContext) -> i32 {
    read::<u8>(0, 0).into()
}

#[inline(always)]
fn on_tc(context: *const __sk_buff, is_ingress: bool) -> Option<()> {
    let underway = underway()?;
    let note = if is_ingress { &mut underway.arriving } else { &mut underway.leaving };
    if is_ingress && *note == Note::new(context as u64, false) {
        return None;
    }
    if !is_ingress {
        *note = Note::NONE;
    }
    let scratch = Scratch::of(if is_ingress { Owner::Receive } else { Owner::Transmit })?;
    let packet = Whole::of(context).filter(|&packet| scratch.headers.parse(packet))?;
    // SAFETY: tc always passes a valid context.
    let fields = unsafe { &*context };
    let (mut skb, mut viewpoint) = (0, u64::from(fields.ifindex) << 8);
    if setting!(can_read) != 0 {
        skb = scratch.buffer.set_address(context as u64);
        let device =
            devices::with_index(fields.ifindex).unwrap_or_else(|| read(skb, offset!(skb_dev)));
        viewpoint = if is_ingress { device } else { Device::at(device).sending_viewpoint(device) };
    }
    let is_handed = is_ingress && setting!(can_read) != 0 && note.is_about(skb);
    let is_recorded = is_handed || decide(&mut scratch.headers, packet, viewpoint, skb);
    if setting!(can_read) != 0 {
        *note = Note::new(skb, is_recorded);
        follow::note_buffer(skb, is_recorded);
    }
    if !is_recorded {
        return None;
    }
    scratch.begin(if is_ingress { kind::RECEIVE } else { kind::TRANSMIT });
    if setting!(can_read) != 0 {
        scratch.buffer.load(skb);
        let device = scratch.buffer.field(offset!(skb_dev));
        let net = Net::of_device(device);
        scratch.describe(net, device);
        scratch.add_note(net);
    } else {
        scratch.add_talk();
        scratch.event.netns = setting!(only_netns);
        scratch.event.device_index = fields.ifindex;
    }
    if fields.vlan_present != 0 {
        scratch.event.flags |= flag::VLAN;
        scratch.event.vlan = fields.vlan_tci as u16;
    }
    scratch.copy_whole(packet, scratch.headers.wanted_length());
    scratch.send_packet(false);
    None
}
