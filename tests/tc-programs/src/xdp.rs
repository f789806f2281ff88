//! XDP programs that pass, drop or redirect.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::{ADDRESS, DESTINATION_AT, DEVICE, ETHER_TYPE_AT, redirect, setting};

#[xdp]
pub fn pass_all(_: XdpContext) -> u32 {
    XDP_PASS
}

#[xdp]
pub fn xdp_deny(ctx: XdpContext) -> u32 {
    if is_for_address(&ctx) { XDP_DROP } else { XDP_PASS }
}

#[xdp]
pub fn xdp_divert(ctx: XdpContext) -> u32 {
    if is_for_address(&ctx) { redirect(setting(&DEVICE)) as u32 } else { XDP_PASS }
}

#[inline(always)]
fn is_for_address(ctx: &XdpContext) -> bool {
    let start = ctx.data();
    // SAFETY: the first comparison keeps both reads inside the packet.
    start + DESTINATION_AT + 4 <= ctx.data_end()
        && unsafe {
            ((start + ETHER_TYPE_AT) as *const u16).read() == 0x0800_u16.to_be()
                && ((start + DESTINATION_AT) as *const u32).read_unaligned() == setting(&ADDRESS)
        }
}
