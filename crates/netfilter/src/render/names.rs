//! The words that nft and iptables have for the kernel's numbers.

use compact_str::{CompactString, format_compact};

use crate::field::{Chooser, End, Field, Side};

pub type Names = &'static [(u128, &'static str)];

pub const PROTOCOLS: Names = &[
    (1, "icmp"),
    (2, "igmp"),
    (6, "tcp"),
    (17, "udp"),
    (47, "gre"),
    (50, "esp"),
    (51, "ah"),
    (58, "ipv6-icmp"),
    (132, "sctp"),
];
pub const STATES: Names =
    &[(1, "invalid"), (2, "established"), (4, "related"), (8, "new"), (64, "untracked")];
pub const XT_STATES: Names = &[
    (1, "invalid"),
    (8, "new"),
    (4, "related"),
    (2, "established"),
    (256, "untracked"),
    (64, "snat"),
    (128, "dnat"),
];
pub const STATUSES: Names = &[
    (1, "expected"),
    (2, "seen-reply"),
    (4, "assured"),
    (8, "confirmed"),
    (16, "snat"),
    (32, "dnat"),
];
pub const TCP_FLAGS: Names = &[
    (1, "fin"),
    (2, "syn"),
    (4, "rst"),
    (8, "psh"),
    (16, "ack"),
    (32, "urg"),
    (64, "ecn"),
    (128, "cwr"),
];
pub const FAMILIES: Names = &[(2, "ipv4"), (10, "ipv6")];
pub const ETHER_TYPES: Names =
    &[(0x0800, "ip"), (0x0806, "arp"), (0x8100, "vlan"), (0x86dd, "ip6")];
pub const ICMP_TYPES: Names = &[
    (0, "echo-reply"),
    (3, "destination-unreachable"),
    (8, "echo-request"),
    (11, "time-exceeded"),
];
pub const ICMPV6_TYPES: Names = &[
    (1, "destination-unreachable"),
    (2, "packet-too-big"),
    (3, "time-exceeded"),
    (128, "echo-request"),
    (129, "echo-reply"),
];
/// By `RTN_*` number.
pub const ROUTE_TYPES: [&str; 9] = [
    "unspec",
    "unicast",
    "local",
    "broadcast",
    "anycast",
    "multicast",
    "blackhole",
    "unreachable",
    "prohibit",
];
pub const TIME_UNITS: Names =
    &[(1, "second"), (60, "minute"), (3600, "hour"), (86_400, "day"), (604_800, "week")];
/// `NF_NAT_RANGE_*` flags, as nft and then iptables spells each.
pub const NAT_FLAGS: [(u32, &str, &str); 3] = [
    (4, "random", "--random"),
    (16, "fully-random", "--random-fully"),
    (8, "persistent", "--persistent"),
];

const META_KEYS: Names = &[
    (2, "priority"),
    (8, "iiftype"),
    (9, "oiftype"),
    (10, "skuid"),
    (11, "skgid"),
    (12, "nftrace"),
    (19, "pkttype"),
    (20, "cpu"),
    (21, "iifgroup"),
    (22, "oifgroup"),
    (23, "cgroup"),
    (24, "random"),
];
const CONNTRACK_KEYS: Names = &[(1, "direction"), (3, "mark"), (5, "expiration"), (17, "zone")];

pub fn name(names: Names, value: u128) -> String {
    let found = names.iter().find(|(number, _)| *number == value);
    found.map_or_else(|| value.to_string(), |(_, name)| (*name).into())
}

/// The names of the bits that are set, or the number if one has no name.
pub fn flags(names: Names, bits: u128) -> String {
    let set = names.iter().filter(|(bit, _)| bits & bit != 0);
    if bits == 0 || set.clone().map(|(bit, _)| bit).sum::<u128>() != bits {
        return format!("{bits:#x}");
    }
    set.map(|(_, name)| *name).collect::<Vec<_>>().join(",")
}

pub fn by_end<T>(end: End, source: T, destination: T) -> T {
    if end == End::Source { source } else { destination }
}

pub fn by_side<T>(side: Side, input: T, output: T) -> T {
    if side == Side::Input { input } else { output }
}

/// `protocol` is the transport that the rule is limited to.
pub fn nft_field(field: Field, protocol: Option<u8>) -> String {
    let ip = |v6| if v6 { "ip6" } else { "ip" };
    let address = |end| by_end(end, "saddr", "daddr");
    let unnamed = |kind, keys: Names, key: u8| match keys.iter().find(|known| known.0 == key.into())
    {
        Some((_, name)) => format!("{kind} {name}"),
        None => format!("{kind} [key {key}]"),
    };
    match field {
        Field::Address { end, v6 } => format!("{} {}", ip(v6), address(end)),
        Field::Port(end) => {
            let known = protocol.filter(|number| matches!(number, 6 | 17 | 132));
            let header = known.map_or("th".into(), |number| name(PROTOCOLS, number.into()));
            format!("{header} {}", by_end(end, "sport", "dport"))
        }
        Field::Protocol => "meta l4proto".into(),
        Field::NextHeader { v6 } => if v6 { "ip6 nexthdr" } else { "ip protocol" }.into(),
        Field::Family => "meta nfproto".into(),
        Field::EtherType => "meta protocol".into(),
        Field::TcpFlags => "tcp flags".into(),
        Field::IcmpType { v6 } => if v6 { "icmpv6 type" } else { "icmp type" }.into(),
        Field::IcmpTypeAndCode { .. } => "@th,0,16".into(),
        Field::DeviceName(side) => by_side(side, "iifname", "oifname").into(),
        Field::DeviceIndex(side) => by_side(side, "iif", "oif").into(),
        Field::Mark => "meta mark".into(),
        Field::Length => "meta length".into(),
        Field::State | Field::XtState { .. } => "ct state".into(),
        Field::Status => "ct status".into(),
        Field::OriginalAddress { end, v6 } => format!("ct original {} {}", ip(v6), address(end)),
        Field::OriginalPort(end) => format!("ct original proto-{}", by_end(end, "src", "dst")),
        Field::AddressType(end) => format!("fib {} type", address(end)),
        Field::Fib { result, flags: inputs } => {
            const INPUTS: Names =
                &[(1, "saddr"), (2, "daddr"), (4, "mark"), (8, "iif"), (16, "oif")];
            let inputs = flags(INPUTS, u128::from(inputs & 0x1f)).replace(',', " . ");
            format!(
                "fib {inputs} {}",
                name(&[(1, "oif"), (2, "oifname"), (3, "type")], result.into())
            )
        }
        Field::Choice { by: Chooser::Random, modulus } => format!("numgen random mod {modulus}"),
        Field::Choice { by: Chooser::Counter, modulus } => format!("numgen inc mod {modulus}"),
        Field::Choice { by: Chooser::Hash, modulus } => format!("[hash] mod {modulus}"),
        Field::Meta(key) => unnamed("meta", META_KEYS, key),
        Field::Conntrack(key) => unnamed("ct", CONNTRACK_KEYS, key),
        Field::Payload { base, offset, len } => {
            let base = name(&[(0, "ll"), (1, "nh"), (2, "th"), (3, "ih")], base.into());
            format!("@{base},{},{}", u32::from(offset) * 8, u32::from(len) * 8)
        }
    }
}

pub fn nft_reject(kind: u32, code: u32, v6: bool) -> CompactString {
    const ICMP: Names = &[
        (0, "net-unreachable"),
        (1, "host-unreachable"),
        (2, "prot-unreachable"),
        (9, "net-prohibited"),
        (10, "host-prohibited"),
        (13, "admin-prohibited"),
    ];
    const ICMPV6: Names =
        &[(0, "no-route"), (1, "admin-prohibited"), (3, "addr-unreachable"), (5, "policy-fail")];
    const EITHER: Names = &[(0, "no-route"), (2, "host-unreachable"), (3, "admin-prohibited")];
    let (protocol, codes, port_unreachable) = match kind {
        0 if v6 => ("icmpv6", ICMPV6, 4),
        0 => ("icmp", ICMP, 3),
        1 => return "reject with tcp reset".into(),
        _ => ("icmpx", EITHER, 1),
    };
    if code == port_unreachable {
        return "reject".into();
    }
    format_compact!("reject with {protocol} {}", name(codes, code.into()))
}

pub fn iptables_reject(with: u32, v6: bool) -> CompactString {
    const IPV4: Names = &[
        (0, "icmp-net-unreachable"),
        (1, "icmp-host-unreachable"),
        (2, "icmp-proto-unreachable"),
        (3, "icmp-port-unreachable"),
        (5, "icmp-net-prohibited"),
        (6, "icmp-host-prohibited"),
        (7, "tcp-reset"),
        (8, "icmp-admin-prohibited"),
    ];
    const IPV6: Names = &[
        (0, "icmp6-no-route"),
        (1, "icmp6-adm-prohibited"),
        (3, "icmp6-addr-unreachable"),
        (4, "icmp6-port-unreachable"),
        (6, "tcp-reset"),
        (7, "icmp6-policy-fail"),
        (8, "icmp6-reject-route"),
    ];
    format_compact!("-j REJECT --reject-with {}", name(if v6 { IPV6 } else { IPV4 }, with.into()))
}
