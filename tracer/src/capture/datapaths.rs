//! The probes that only some nodes need, and which of them this node does.

use super::btf::Btf;
use super::probes::{Kprobe, SKB, kprobe};
use super::{clues, layout};
use crate::node::loaded::{self, Kind};

const SOCKET_HOOK: &str = "__cgroup_bpf_run_filter_sock_addr";
const SOCKET: (usize, &str) = (0, "sock");

const HOOK: Kprobe =
    kprobe("svctrace_hook", SOCKET, &[(SOCKET_HOOK, "")]).and_return("svctrace_hooked");
const OLDER_HOOK: Kprobe =
    kprobe("svctrace_hook6", SOCKET, &[(SOCKET_HOOK, "")]).and_return("svctrace_hooked");
const READS: &[Kprobe] = &[
    kprobe("svctrace_reading", (1, "msghdr"), &[("udp_recvmsg", ""), ("udpv6_recvmsg", "")]),
    kprobe("svctrace_read", (1, SKB), &[("skb_consume_udp", "")]),
];
/// A BPF helper takes plain numbers.
const CILIUM: &[Kprobe] = &[kprobe("svctrace_cilium", (0, ""), &[("bpf_skb_event_output", "")])];
const XDP: &[Kprobe] = &[
    kprobe("svctrace_xdp", (1, "xdp_buff"), &[("xdp_do_redirect", "")]),
    kprobe("svctrace_xdp_skb", (1, SKB), &[("xdp_do_generic_redirect", "")]),
];
const IPSEC: &[Kprobe] = &[
    kprobe("svctrace_esp_send", (1, SKB), &[("xfrm_output", "")]),
    kprobe("svctrace_esp_open", (0, SKB), &[("xfrm_trans_queue", "")]),
    kprobe("svctrace_no_state", (0, SKB), &[("xfrm_audit_state_notfound", "")]),
    kprobe("svctrace_bad_key", (1, SKB), &[("xfrm_audit_state_icvfail", "")]),
    kprobe("svctrace_replay", (1, SKB), &[("xfrm_audit_state_replay", "")]),
];
/// Where their modules are not loaded, the functions do not exist.
pub const IN_MODULES: &[Kprobe] = &[
    kprobe("svctrace_switch", (2, "sw_flow_actions"), &[("ovs_execute_actions", "openvswitch")]),
    kprobe("svctrace_upcall", (2, "sw_flow_key"), &[("ovs_dp_upcall", "openvswitch")]),
    kprobe("svctrace_wg_send", (0, SKB), &[("wg_xmit", "wireguard")]),
    kprobe("svctrace_wg_source", (1, SKB), &[("wg_allowedips_lookup_src", "wireguard")])
        .and_return("svctrace_wg_owner"),
];

/// The kinds of BPF program and map that have been seen on the machine.
#[derive(Default)]
pub struct Census {
    seen: loaded::Cursor,
    pub has_socket_programs: bool,
    has_xdp: bool,
    has_cilium: bool,
}

impl Census {
    /// Looks only at what has been loaded since. Returns whether that needs further probes.
    pub fn update(&mut self) -> bool {
        let mut has_news = false;
        for kind in self.seen.advance() {
            let known = match kind {
                Kind::SocketProgram => &mut self.has_socket_programs,
                Kind::XdpProgram => &mut self.has_xdp,
                Kind::CiliumEvents => &mut self.has_cilium,
            };
            has_news |= !std::mem::replace(known, true);
        }
        has_news
    }
}

pub fn kprobes(btf: &Btf, census: &Census) -> impl Iterator<Item = &'static Kprobe> {
    // The hook's number is followed by two pointers, and a length came before it in Linux 6.7.
    let has_length = btf.argument_count(SOCKET_HOOK) > 5;
    let groups: [(bool, &[Kprobe]); 7] = [
        (clues::are_needed(btf), clues::PROBES),
        (census.has_socket_programs, if has_length { &[HOOK] } else { &[OLDER_HOOK] }),
        (census.has_socket_programs, READS),
        (census.has_cilium, CILIUM),
        (census.has_xdp, XDP),
        (layout::has_esp(btf), IPSEC),
        (true, IN_MODULES),
    ];
    groups.into_iter().filter(|(is_needed, _)| *is_needed).flat_map(|(_, probes)| probes)
}
