//! The kernel's own names for things, as types. A recording holds the names, since the numbers differ
//! between kernels.

use std::fmt;

use compact_str::CompactString;
use serde::{Deserialize, Serialize, Serializer};

/// An enum of the names that svctrace acts on, which keeps any other name as it is.
macro_rules! names {
    ($(#[$doc:meta])* $type:ident { $($variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
        #[serde(from = "CompactString")]
        pub enum $type {
            $($variant,)*
            Other(CompactString),
        }

        impl $type {
            pub fn name(&self) -> &str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Other(name) => name,
                }
            }
        }

        impl<T: AsRef<str>> From<T> for $type {
            fn from(name: T) -> Self {
                match name.as_ref() {
                    $($name => Self::$variant,)*
                    other => Self::Other(other.into()),
                }
            }
        }

        written_as_name!($type);
    };
}

macro_rules! written_as_name {
    ($type:ident) => {
        impl fmt::Display for $type {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str(self.name())
            }
        }

        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.serialize_str(self.name())
            }
        }
    };
}

names! {
    /// `enum skb_drop_reason` without its prefix, and `enum ovs_drop_reason`. The last four are
    /// svctrace's own, for what its probes see where the kernel gives no reason.
    DropReason {
        NotSpecified = "NOT_SPECIFIED",
        NoSocket = "NO_SOCKET",
        ReceiveBuffer = "SOCKET_RCVBUFF",
        ListenOverflow = "TCP_LISTEN_OVERFLOW",
        TcpChecksum = "TCP_CSUM",
        UdpChecksum = "UDP_CSUM",
        IcmpChecksum = "ICMP_CSUM",
        Netfilter = "NETFILTER_DROP",
        OtherHost = "OTHERHOST",
        IpHeader = "IP_INHDR",
        ReversePath = "IP_RPFILTER",
        NotForThisHost = "IP_INADDRERRORS",
        NoRouteIn = "IP_INNOROUTES",
        NoRouteOut = "IP_OUTNOROUTES",
        TooBig = "PKT_TOO_BIG",
        ReassemblyTimeout = "FRAG_REASM_TIMEOUT",
        NeighbourFailed = "NEIGH_FAILED",
        NeighbourQueueFull = "NEIGH_QUEUEFULL",
        NeighbourNotMade = "NEIGH_CREATEFAIL",
        TcIngress = "TC_INGRESS",
        TcEgress = "TC_EGRESS",
        UnknownVni = "VXLAN_VNI_NOT_FOUND",
        QueuePurge = "QUEUE_PURGE",
        Xdp = "XDP",
        IpsecPolicy = "XFRM_POLICY",
        SwitchLastAction = "OVS_DROP_LAST_ACTION",
        SwitchExplicit = "OVS_DROP_EXPLICIT",
        WireguardSource = "WIREGUARD_SOURCE_NOT_ALLOWED",
        IpsecNoState = "IPSEC_NO_STATE",
        IpsecIntegrity = "IPSEC_INTEGRITY",
        IpsecReplay = "IPSEC_REPLAY",
    }
}

names! {
    /// As `ip link` spells it. The kernel gives no kind to the first two.
    LinkKind {
        Card = "",
        Loopback = "loopback",
        Veth = "veth",
        Netkit = "netkit",
        Ipvlan = "ipvlan",
        Macvlan = "macvlan",
        Bridge = "bridge",
        Bond = "bond",
        OpenVswitch = "openvswitch",
        Dummy = "dummy",
        Ifb = "ifb",
        Vxlan = "vxlan",
        Geneve = "geneve",
        Ipip = "ipip",
        Ip6Tunnel = "ip6tnl",
        Sit = "sit",
        Wireguard = "wireguard",
    }
}

#[expect(clippy::derivable_impls, reason = "the macro takes no attributes on variants")]
impl Default for LinkKind {
    fn default() -> Self {
        Self::Card
    }
}

names! {
    /// As `ip neigh` spells it.
    NeighbourState {
        Incomplete = "INCOMPLETE",
        Failed = "FAILED",
        Permanent = "PERMANENT",
    }
}

/// The kernel function that dropped a packet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "CompactString")]
pub struct Function {
    name: CompactString,
    pub subsystem: Subsystem,
}

/// Where in the kernel a function is. That says who dropped a packet, and never why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Subsystem {
    /// A packet or raw socket, which gets only a copy.
    Sniffer,
    /// Empties the queues of a socket that has closed, or frees the parts of a reassembled packet.
    SocketTeardown,
    Icmp,
    Tcp,
    /// Past its entry, where it frees what it has reassembled or handed over as if it dropped that.
    Sctp,
    NetfilterHook,
    /// Hands packets to an NFQUEUE.
    Enqueue,
    /// Takes them back from one.
    Reinject,
    Routing,
    Bridge,
    Veth,
    Redirect,
    /// Gives up on the packets that wait for a neighbour.
    NeighbourQueue,
    /// Looks the next hop's neighbour entry up, or makes it.
    NeighbourLookup,
    Netkit,
    Xdp,
    Switch,
    Wireguard,
    IpsecOutput,
    #[default]
    Other,
}

/// How the names of each one's functions begin. The first match counts.
#[rustfmt::skip]
const SUBSYSTEMS: &[(Subsystem, &[&str])] = &[
    (Subsystem::Sniffer, &["packet_", "tpacket_", "raw_", "rawv6_"]),
    (Subsystem::SocketTeardown, &[
        "sk_stream_kill_queues", "skb_queue_purge", "skb_rbtree_purge", "inet_sock_destruct",
        "udp_destruct", "tcp_disconnect", "skb_release_data",
    ]),
    (Subsystem::Icmp, &["icmp_rcv", "icmpv6_rcv", "ping_rcv"]),
    (Subsystem::Tcp, &["tcp_"]),
    (Subsystem::Other, &["sctp_rcv"]),
    (Subsystem::Sctp, &["sctp_", "__sctp_"]),
    (Subsystem::NetfilterHook, &["nf_hook_slow"]),
    (Subsystem::Enqueue, &["nf_queue"]),
    (Subsystem::Reinject, &["nf_reinject", "nfqnl_reinject"]),
    (Subsystem::Routing, &[
        "ip_rcv_finish", "ip6_rcv_finish", "ip_error", "ip6_pkt_drop", "ip6_forward", "dst_discard",
        "br_nf_pre_routing_finish",
    ]),
    (Subsystem::Bridge, &["br_", "__br_"]),
    (Subsystem::Veth, &["veth_xmit", "dev_forward_skb", "__dev_forward_skb"]),
    (Subsystem::Redirect, &["skb_do_redirect", "__bpf_redirect", "__bpf_tx", "tcf_mirred"]),
    (Subsystem::NeighbourQueue, &["arp_error_report", "ndisc_error_report", "neigh_invalidate"]),
    (Subsystem::NeighbourLookup, &["ip_finish_output2", "ip6_finish_output2"]),
    (Subsystem::Netkit, &["netkit_xmit"]),
    (Subsystem::Xdp, &["netif_receive_generic_xdp", "do_xdp_generic", "veth_xdp_rcv", "veth_poll"]),
    (Subsystem::Switch, &["ovs_", "do_execute_actions", "do_output"]),
    (Subsystem::Wireguard, &["wg_xmit"]),
    (Subsystem::IpsecOutput, &["xfrm_output"]),
];

impl Function {
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl<T: AsRef<str>> From<T> for Function {
    fn from(name: T) -> Self {
        let name = name.as_ref();
        let found =
            SUBSYSTEMS.iter().find(|(_, starts)| starts.iter().any(|it| name.starts_with(it)));
        Self { name: name.into(), subsystem: found.map_or(Subsystem::Other, |it| it.0) }
    }
}

written_as_name!(Function);

/// What a node can see. Each takes one of several attachments, which its `Coverage` lists by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Drops,
    Deliveries,
    NewEntries,
    Clashes,
    TableFull,
    Floods,
    Rules,
    Redirects,
    IpvsScheduling,
    IpvsForwarding,
    Holds,
    SocketPrograms,
    XdpRedirects,
    Switch,
    Wireguard,
    Ipsec,
}

impl Probe {
    #[rustfmt::skip]
    pub const ALL: [Self; Self::Ipsec as usize + 1] = {
        use Probe::*;
        [
            Drops, Deliveries, NewEntries, Clashes, TableFull, Floods, Rules, Redirects, IpvsScheduling,
            IpvsForwarding, Holds, SocketPrograms, XdpRedirects, Switch, Wireguard, Ipsec,
        ]
    };

    pub fn attachments(self) -> &'static [&'static str] {
        match self {
            Self::Drops => &["kfree_skb"],
            Self::Deliveries => {
                &["__udp_enqueue_schedule_skb", "sk_data_ready", "tcp_conn_request"]
            }
            Self::NewEntries => &["__nf_conntrack_confirm"],
            Self::Clashes => &["nf_ct_resolve_clash"],
            Self::TableFull => &["early_drop"],
            Self::Floods => &["br_flood"],
            Self::Rules => &["nft_do_chain", "ipt_do_table", "ip6t_do_table"],
            Self::Redirects => &["skb_do_redirect", "tcf_mirred_act"],
            Self::IpvsScheduling => &["ip_vs_schedule", "ip_vs_leave"],
            Self::Holds => &["neigh_event_send_done"],
            Self::SocketPrograms => &["__cgroup_bpf_run_filter_sock_addr"],
            Self::XdpRedirects => &["xdp_do_redirect", "xdp_do_generic_redirect"],
            Self::Switch => &["ovs_execute_actions"],
            Self::Wireguard => &["wg_xmit"],
            Self::Ipsec => &["xfrm_output"],
            Self::IpvsForwarding => &["ip_vs_nat_xmit", "ip_vs_nat_xmit_v6"],
        }
    }
}
