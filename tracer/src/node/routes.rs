//! Route lookups and policy rules of the calling thread's namespace.

use std::fmt::Write;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::rtnetlink::{self, address, family, octets, parse_address, u8_at, u16_at, u32_at};
use events::link::{
    MAIN_TABLE, Route, RouteEntry, RouteKind, RouteQuery, Routes, RoutingRule, RuleSelectors,
    table_name,
};
use netlink::{Attributes, DUMP, Netlink, put};

/// `rtmsg` and `fib_rule_hdr` have the same size and much the same fields.
const HEADER: usize = 12;
const RTA_VIA: u16 = 18;
const RTPROT_RA: u8 = 9;

// From linux/fib_rules.h.
const FRA_DST: u16 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_GOTO: u16 = 4;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_OIFNAME: u16 = 17;
const FRA_L3MDEV: u16 = 19;
const FRA_UID_RANGE: u16 = 20;
const FRA_IP_PROTO: u16 = 22;
const FRA_SPORT_RANGE: u16 = 23;
const FRA_DPORT_RANGE: u16 = 24;
const FIB_RULE_INVERT: u32 = 2;

pub fn look_up(query: &RouteQuery) -> io::Result<Route> {
    let mut netlink = rtnetlink::open()?;
    let used = match ask(&mut netlink, query, libc::RTM_F_LOOKUP_TABLE) {
        Ok(used) => used,
        Err(error) => {
            let code = error.raw_os_error().ok_or(error)?;
            return Ok(Route { error: Some(code), ..Route::default() });
        }
    };
    let attributes = Attributes::after(HEADER, &used);
    let via = || parse_address(attributes.get(RTA_VIA)?.get(2..)?);
    // The first reply describes one packet's way; only the second names the route behind it.
    let matched = ask(&mut netlink, query, libc::RTM_F_FIB_MATCH).ok();
    Ok(Route {
        error: None,
        is_local: u8_at(&used, 7) == libc::RTN_LOCAL,
        device: attributes.u32(libc::RTA_OIF),
        gateway: address(attributes, libc::RTA_GATEWAY).or_else(via),
        table: attributes.u32(libc::RTA_TABLE).unwrap_or(u8_at(&used, 4).into()),
        is_advertised: matched.as_ref().map(|route| u8_at(route, 5) == RTPROT_RA),
        prefix: matched.and_then(|route| prefix(&route, query.dst)),
    })
}

fn prefix(route: &[u8], family_of: IpAddr) -> Option<IpNet> {
    let any = if family_of.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let network = address(Attributes::after(HEADER, route), libc::RTA_DST);
    IpNet::new(network.unwrap_or(any), u8_at(route, 1)).ok()
}

pub fn covering(dst: IpAddr) -> io::Result<Routes> {
    const MOST_TO_HOSTS: usize = 8;
    let (mut request, mut routes) = ([0; HEADER], Routes::default());
    request[0] = family(dst.is_ipv6());
    rtnetlink::open()?.request_each(libc::RTM_GETROUTE, DUMP, &request, |_, payload| {
        let Some(prefix) = prefix(payload, dst) else { return };
        let attributes = Attributes::after(HEADER, payload);
        let entry = RouteEntry {
            table: attributes.u32(libc::RTA_TABLE).unwrap_or(u8_at(payload, 4).into()),
            prefix,
            kind: match u8_at(payload, 7) {
                libc::RTN_UNICAST => RouteKind::Unicast,
                libc::RTN_THROW => RouteKind::Throw,
                libc::RTN_BLACKHOLE | libc::RTN_UNREACHABLE | libc::RTN_PROHIBIT => {
                    RouteKind::Refusing
                }
                _ => RouteKind::Local,
            },
            device: attributes.u32(libc::RTA_OIF),
            gateway: address(attributes, libc::RTA_GATEWAY),
            metric: attributes.u32(libc::RTA_PRIORITY).unwrap_or(0),
        };
        let is_to_host = prefix.prefix_len() == prefix.max_prefix_len()
            && (entry.table, entry.kind, entry.gateway) == (MAIN_TABLE, RouteKind::Unicast, None);
        if prefix.contains(&dst) {
            routes.covering.push(entry);
        } else if is_to_host && routes.to_hosts.len() < MOST_TO_HOSTS {
            routes.to_hosts.push(entry);
        }
    })?;
    Ok(routes)
}

fn ask(netlink: &mut Netlink, query: &RouteQuery, flags: u32) -> io::Result<Vec<u8>> {
    let bits = |address: IpAddr| IpNet::from(address).prefix_len();
    let mut request = vec![family(query.dst.is_ipv6()), bits(query.dst), query.src.map_or(0, bits)];
    request.resize(8, 0);
    request.extend(flags.to_ne_bytes());
    put(&mut request, libc::RTA_DST, &octets(query.dst));
    if let Some(src) = query.src {
        put(&mut request, libc::RTA_SRC, &octets(src));
    }
    if let Some(input) = query.input {
        put(&mut request, libc::RTA_IIF, &input.to_ne_bytes());
    }
    put(&mut request, libc::RTA_MARK, &query.mark.to_ne_bytes());
    let reply = netlink.request(libc::RTM_GETROUTE, 0, &request)?.pop();
    reply.map(|message| message.payload).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

/// In the order in which they are tried.
pub fn rules(ipv6: bool) -> io::Result<Vec<RoutingRule>> {
    let mut request = [0; HEADER];
    request[0] = family(ipv6);
    let messages = rtnetlink::open()?.request(libc::RTM_GETRULE, DUMP, &request)?;
    Ok(messages.iter().map(|message| rule(&message.payload)).collect())
}

fn rule(payload: &[u8]) -> RoutingRule {
    let attributes = Attributes::after(HEADER, payload);
    let mut rule = RoutingRule {
        priority: attributes.u32(FRA_PRIORITY).unwrap_or(0),
        mark: match (attributes.u32(FRA_FWMARK), attributes.u32(FRA_FWMASK)) {
            (None, None) => None,
            (value, mask) => Some((value.unwrap_or(0), mask.unwrap_or(u32::MAX))),
        },
        table: attributes.u32(FRA_TABLE).unwrap_or(u8_at(payload, 4).into()),
        text: String::new(),
        selectors: Some(selectors(payload)),
    };
    let prefix = |kind, length| {
        let net = IpNet::new(address(attributes, kind)?, length).ok()?;
        Some(if length == net.max_prefix_len() { net.addr().to_string() } else { net.to_string() })
    };
    let ports = |kind| {
        let (first, last) = attributes.get(kind).map(|r| (u16_at(r, 0), u16_at(r, 2)))?;
        Some(if first == last { first.to_string() } else { format!("{first}-{last}") })
    };
    let mark = rule.mark.map(|(value, mask)| match mask {
        u32::MAX => format!("{value:#x}"),
        _ => format!("{value:#x}/{mask:#x}"),
    });
    let uids = attributes.get(FRA_UID_RANGE).map(|r| format!("{}-{}", u32_at(r, 0), u32_at(r, 4)));
    let protocol = attributes.u8(FRA_IP_PROTO).map(|number| match number {
        6 => "tcp".into(),
        17 => "udp".into(),
        132 => "sctp".into(),
        other => other.to_string(),
    });
    let conditions = [
        ("from", Some(prefix(FRA_SRC, u8_at(payload, 2)).unwrap_or("all".into()))),
        ("to", prefix(FRA_DST, u8_at(payload, 1))),
        ("tos", Some(u8_at(payload, 3)).filter(|&tos| tos != 0).map(|tos| format!("{tos:#04x}"))),
        ("fwmark", mark),
        ("iif", attributes.string(FRA_IIFNAME).map(Into::into)),
        ("oif", attributes.string(FRA_OIFNAME).map(Into::into)),
        ("uidrange", uids),
        ("ipproto", protocol),
        ("sport", ports(FRA_SPORT_RANGE)),
        ("dport", ports(FRA_DPORT_RANGE)),
    ];
    let not = if u32_at(payload, 8) & FIB_RULE_INVERT != 0 { " not" } else { "" };
    rule.text = format!("{}:{not}", rule.priority);
    for (word, value) in conditions {
        if let Some(value) = value {
            let _ = write!(rule.text, " {word} {value}");
        }
    }
    let _ = write!(rule.text, " {}", rule_action(u8_at(payload, 7), rule.table, attributes));
    rule
}

fn selectors(payload: &[u8]) -> RuleSelectors {
    let attributes = Attributes::after(HEADER, payload);
    let prefix = |kind, length| IpNet::new(address(attributes, kind)?, length).ok();
    let others =
        [FRA_OIFNAME, FRA_UID_RANGE, FRA_IP_PROTO, FRA_SPORT_RANGE, FRA_DPORT_RANGE, FRA_GOTO];
    RuleSelectors {
        from: prefix(FRA_SRC, u8_at(payload, 2)),
        to: prefix(FRA_DST, u8_at(payload, 1)),
        input: attributes.string(FRA_IIFNAME).map(Into::into),
        is_inverted: u32_at(payload, 8) & FIB_RULE_INVERT != 0,
        has_more: u8_at(payload, 3) != 0
            || others.iter().any(|&kind| attributes.get(kind).is_some())
            || attributes.u32(FRA_SUPPRESS_PREFIXLEN).is_some_and(|length| length != u32::MAX),
        refuses: matches!(u8_at(payload, 7), 6..=8),
    }
}

fn rule_action(action: u8, table: u32, attributes: Attributes) -> String {
    let table = match table {
        _ if attributes.u8(FRA_L3MDEV) == Some(1) => "[l3mdev-table]".into(),
        number => table_name(number),
    };
    match (action, attributes.u32(FRA_SUPPRESS_PREFIXLEN).filter(|&length| length != u32::MAX)) {
        (1, None) => format!("lookup {table}"),
        (1, Some(length)) => format!("lookup {table} suppress_prefixlength {length}"),
        (2, _) => format!("goto {}", attributes.u32(FRA_GOTO).unwrap_or(0)),
        (6, _) => "blackhole".into(),
        (7, _) => "unreachable".into(),
        (8, _) => "prohibit".into(),
        _ => "nop".into(),
    }
}
