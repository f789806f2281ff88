//! The functions that the user has chosen with `--probe`.

use aya_ebpf::macros::kprobe;
use aya_ebpf::programs::ProbeContext;

use crate::abi::{flag, kind};
use crate::event::{Owner, Scratch};
use crate::headers::{Class, SYN};
use crate::kernel::{argument, instruction_pointer, setting};
use crate::select::{self, Match};
use crate::{drops, follow};

macro_rules! by_position {
    ($($program:ident = $position:literal),*) => {$(
        #[kprobe]
        fn $program(context: ProbeContext) -> u32 {
            on_function(argument(&context, $position), instruction_pointer(&context));
            0
        }
    )*};
}
by_position!(
    svctrace_any0 = 0,
    svctrace_any1 = 1,
    svctrace_any2 = 2,
    svctrace_any3 = 3,
    svctrace_any4 = 4
);

#[inline(always)]
fn on_function(skb: u64, address: u64) -> Option<()> {
    let scratch = Scratch::of(Owner::Kprobe)?;
    let site = scratch.examine(skb, 0)?;
    let headers = &scratch.headers;
    let is_early = !follow::is_followed(headers.fingerprint());
    if is_early {
        let may_open = headers.class != Class::Tcp || headers.tcp_flags() & SYN != 0;
        let is_selected = match select::has_selector() {
            true => matches!(select::check(headers, skb), Match::Yes | Match::Along),
            false => headers.class == Class::Tcp || headers.is_dns(),
        };
        (may_open && is_selected).then_some(())?;
    }
    scratch.begin_at(kind::FUNCTION, site);
    scratch.event.flags |= if is_early { flag::EARLY } else { 0 };
    scratch.clear_detail();
    // Addresses are named as if they followed a call.
    scratch.detail.frames[0] = address + 1;
    if setting!(can_name_symbols) != 0 {
        drops::name_symbol(&scratch.detail.frames[0]);
    }
    scratch.send_remark(true);
    None
}
