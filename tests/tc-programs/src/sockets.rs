//! Balancing at the socket, with Cilium's and Calico's program names, and Cilium's reverse maps.

use aya_ebpf::helpers::bpf_get_socket_cookie;
use aya_ebpf::macros::{cgroup_sock_addr, map};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::SockAddrContext;

use crate::{SERVICE, setting};

const PROCEED: i32 = 1;
const REFUSE: i32 = 0;

/// From a socket's cookie and its backend to the Service. A port is followed by two spare bytes.
#[map(name = "cilium_lb4_reverse_sk")]
static REVERSE4: LruHashMap<[u32; 4], [u32; 2]> = LruHashMap::with_max_entries(1024, 0);
#[map(name = "cilium_lb6_reverse_sk")]
static REVERSE6: LruHashMap<[u32; 8], [u32; 5]> = LruHashMap::with_max_entries(1024, 0);

/// The verifier allows only whole words of the context, and only those of the hook's family.
#[inline(always)]
fn address<const IPV6: bool>(ctx: &SockAddrContext) -> [u32; 5] {
    // SAFETY: the kernel passes a valid context.
    let call = unsafe { &*ctx.sock_addr };
    let word = |at: usize| setting(&call.user_ip6[at]);
    match IPV6 {
        true => [word(0), word(1), word(2), word(3), setting(&call.user_port)],
        false => [setting(&call.user_ip4), 0, 0, 0, setting(&call.user_port)],
    }
}

#[inline(always)]
fn set_address<const IPV6: bool>(ctx: &SockAddrContext, [a, b, c, d, port]: [u32; 5]) {
    // SAFETY: the kernel passes a valid context, and lets these fields be written.
    unsafe {
        let call = ctx.sock_addr;
        (&raw mut (*call).user_port).write_volatile(port);
        if IPV6 {
            (&raw mut (*call).user_ip6[0]).write_volatile(a);
            (&raw mut (*call).user_ip6[1]).write_volatile(b);
            (&raw mut (*call).user_ip6[2]).write_volatile(c);
            (&raw mut (*call).user_ip6[3]).write_volatile(d);
        } else {
            (&raw mut (*call).user_ip4).write_volatile(a);
        }
    }
}

#[inline(always)]
fn keys(ctx: &SockAddrContext, [a, b, c, d, port]: [u32; 5]) -> ([u32; 4], [u32; 8]) {
    // SAFETY: the kernel passes a valid context.
    let cookie = unsafe { bpf_get_socket_cookie(ctx.sock_addr.cast()) };
    let (low, high) = (cookie as u32, (cookie >> 32) as u32);
    ([low, high, a, port], [low, high, a, b, c, d, port, 0])
}

#[inline(always)]
fn balance<const IPV6: bool>(ctx: &SockAddrContext, remembers: bool) -> i32 {
    let ([service, backend], asked) = (setting(&SERVICE), address::<IPV6>(ctx));
    if (0..5).fold(0, |all, at| all | asked[at] ^ service[at]) != 0 {
        return PROCEED;
    }
    if backend[4] == 0 {
        return REFUSE;
    }
    let (four, six) = keys(ctx, backend);
    let stored = match (remembers, IPV6) {
        (false, _) => Ok(()),
        (true, false) => REVERSE4.insert(four, [service[0], service[4]], 0),
        (true, true) => REVERSE6.insert(six, service, 0),
    };
    set_address::<IPV6>(ctx, backend);
    stored.map_or(REFUSE, |()| PROCEED)
}

#[inline(always)]
fn restore<const IPV6: bool>(ctx: &SockAddrContext) -> i32 {
    let (four, six) = keys(ctx, address::<IPV6>(ctx));
    // SAFETY: the values are plain integers, copied at once.
    let service = unsafe {
        match IPV6 {
            true => REVERSE6.get(six).copied(),
            false => REVERSE4.get(four).map(|&[address, port]| [address, 0, 0, 0, port]),
        }
    };
    service.into_iter().for_each(|service| set_address::<IPV6>(ctx, service));
    PROCEED
}

macro_rules! programs {
    ($($name:ident on $hook:ident = $work:ident::<$ipv6:literal>($($remembers:literal)?);)*) => {$(
        #[cgroup_sock_addr($hook)]
        pub fn $name(ctx: SockAddrContext) -> i32 {
            $work::<$ipv6>(&ctx $(, $remembers)?)
        }
    )*};
}

programs! {
    cil_sock4_connect on connect4 = balance::<false>(true);
    cil_sock6_connect on connect6 = balance::<true>(true);
    cil_sock4_sendmsg on sendmsg4 = balance::<false>(true);
    cil_sock6_sendmsg on sendmsg6 = balance::<true>(true);
    cil_sock4_recvmsg on recvmsg4 = restore::<false>();
    cil_sock6_recvmsg on recvmsg6 = restore::<true>();
    cil_sock4_getpeername on getpeername4 = restore::<false>();
    cil_sock6_getpeername on getpeername6 = restore::<true>();
    calico_connect_v4 on connect4 = balance::<false>(false);
    forgetful_send6 on sendmsg6 = balance::<true>(false);
}
