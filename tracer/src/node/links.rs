//! The devices of the calling thread's namespace.

use std::io;

use events::datapath::{Program, Xdp};
use events::kernel::LinkKind;
use ipnet::IpNet;

use super::rtnetlink::{self, address, u8_at, u16_at, u32_at};
use events::link::{Link, TunnelConfig};
use netlink::{Attributes, DUMP, put};

const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;

// From linux/if_link.h and linux/if_tunnel.h.
const IFLA_XDP_ATTACHED: u16 = 2;
const IFLA_XDP_PROG_ID: u16 = 4;
const XDP_ATTACHED_SKB: u8 = 2;
const IFLA_BRPORT_MODE: u16 = 4;
const IFLA_BR_NF_CALL_IPTABLES: u16 = 36;
const IFLA_BR_NF_CALL_IP6TABLES: u16 = 37;
const IFLA_VXLAN_ID: u16 = 1;
const IFLA_VXLAN_GROUP: u16 = 2;
const IFLA_VXLAN_LINK: u16 = 3;
const IFLA_VXLAN_LOCAL: u16 = 4;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_VXLAN_GROUP6: u16 = 16;
const IFLA_VXLAN_LOCAL6: u16 = 17;
const IFLA_VXLAN_COLLECT_METADATA: u16 = 25;
const IFLA_GENEVE_ID: u16 = 1;
const IFLA_GENEVE_REMOTE: u16 = 2;
const IFLA_GENEVE_PORT: u16 = 5;
const IFLA_GENEVE_COLLECT_METADATA: u16 = 6;
const IFLA_GENEVE_REMOTE6: u16 = 7;
const IFLA_IPTUN_LINK: u16 = 1;
const IFLA_IPTUN_LOCAL: u16 = 2;
const IFLA_IPTUN_REMOTE: u16 = 3;

/// Every device with its addresses, by rising index.
pub fn list() -> io::Result<Vec<Link>> {
    let mut netlink = rtnetlink::open()?;
    let mut request = vec![0; LINK_HEADER];
    put(&mut request, libc::IFLA_EXT_MASK, &libc::RTEXT_FILTER_SKIP_STATS.to_ne_bytes());
    let messages = netlink.request(libc::RTM_GETLINK, DUMP, &request)?;
    let mut links: Vec<Link> = messages.iter().map(|message| link(&message.payload)).collect();
    links.sort_by_key(|link| link.index);
    for message in netlink.request(libc::RTM_GETADDR, DUMP, &[0; ADDRESS_HEADER])? {
        let owner = links.binary_search_by_key(&u32_at(&message.payload, 4), |link| link.index);
        if let Ok(position) = owner {
            links[position].addresses.extend(local_address(&message.payload));
        }
    }
    Ok(links)
}

fn local_address(payload: &[u8]) -> Option<IpNet> {
    let attributes = Attributes::after(ADDRESS_HEADER, payload);
    // On a point-to-point device, IFA_ADDRESS is the other end's.
    let local = address(attributes, libc::IFA_LOCAL).or(address(attributes, libc::IFA_ADDRESS))?;
    // One that another host was found to have is never used.
    IpNet::new(local, u8_at(payload, 1))
        .ok()
        .filter(|_| u32::from(u8_at(payload, 2)) & libc::IFA_F_DADFAILED == 0)
}

/// Reads the payload of an RTM_NEWLINK message, which has no addresses.
pub fn link(payload: &[u8]) -> Link {
    let attributes = Attributes::after(LINK_HEADER, payload);
    let has_flag = |flag: libc::c_int| u32_at(payload, 8) & flag as u32 != 0;
    let hardware = u16_at(payload, 2);
    let info = attributes.nested(libc::IFLA_LINKINFO);
    let data = info.nested(libc::IFLA_INFO_DATA);
    let kind = match hardware {
        libc::ARPHRD_LOOPBACK => LinkKind::Loopback,
        _ => info.string(libc::IFLA_INFO_KIND).unwrap_or_default().into(),
    };
    let bridge_flag = |flag| kind == LinkKind::Bridge && is_set(data, flag);
    let is_bridge_port = info.string(libc::IFLA_INFO_SLAVE_KIND).as_deref() == Some("bridge");
    Link {
        index: u32_at(payload, 4),
        name: attributes.string(libc::IFLA_IFNAME).unwrap_or_default().into_owned(),
        up: has_flag(libc::IFF_UP),
        carrier: has_flag(libc::IFF_LOWER_UP),
        mtu: attributes.u32(libc::IFLA_MTU).unwrap_or(0),
        mac: rtnetlink::mac(attributes, libc::IFLA_ADDRESS)
            .filter(|_| matches!(hardware, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK)),
        addresses: Vec::new(),
        master: attributes.u32(libc::IFLA_MASTER),
        hairpin: is_bridge_port
            .then(|| is_set(info.nested(libc::IFLA_INFO_SLAVE_DATA), IFLA_BRPORT_MODE)),
        promiscuous: attributes.u32(libc::IFLA_PROMISCUITY).is_some_and(|count| count > 0),
        calls_iptables: bridge_flag(IFLA_BR_NF_CALL_IPTABLES),
        calls_ip6tables: bridge_flag(IFLA_BR_NF_CALL_IP6TABLES),
        tunnel: tunnel(&kind, data),
        has_xdp: is_set(attributes.nested(libc::IFLA_XDP), IFLA_XDP_ATTACHED),
        xdp: xdp(attributes.nested(libc::IFLA_XDP)),
        peer: attributes.u32(libc::IFLA_LINK).zip(attributes.u32(libc::IFLA_LINK_NETNSID)),
        kind,
    }
}

fn xdp(attributes: Attributes) -> Option<Xdp> {
    let id = attributes.u32(IFLA_XDP_PROG_ID)?;
    let program = Program { id, name: super::programs::name(id) };
    Some(Xdp { program, is_generic: attributes.u8(IFLA_XDP_ATTACHED) == Some(XDP_ATTACHED_SKB) })
}

fn is_set(attributes: Attributes, kind: u16) -> bool {
    attributes.u8(kind).is_some_and(|value| value != 0)
}

fn tunnel(kind: &LinkKind, data: Attributes) -> Option<TunnelConfig> {
    let end = |kinds: &[u16]| {
        kinds.iter().filter_map(|&kind| address(data, kind)).find(|end| !end.is_unspecified())
    };
    let device = |kind| data.u32(kind).filter(|&index| index != 0);
    match kind {
        LinkKind::Vxlan => Some(TunnelConfig {
            vni: data.u32(IFLA_VXLAN_ID).filter(|_| !is_set(data, IFLA_VXLAN_COLLECT_METADATA)),
            port: data.be16(IFLA_VXLAN_PORT),
            local: end(&[IFLA_VXLAN_LOCAL, IFLA_VXLAN_LOCAL6]),
            remote: end(&[IFLA_VXLAN_GROUP, IFLA_VXLAN_GROUP6]),
            device: device(IFLA_VXLAN_LINK),
        }),
        LinkKind::Geneve => Some(TunnelConfig {
            vni: data
                .u32(IFLA_GENEVE_ID)
                .filter(|_| data.get(IFLA_GENEVE_COLLECT_METADATA).is_none()),
            port: data.be16(IFLA_GENEVE_PORT),
            remote: end(&[IFLA_GENEVE_REMOTE, IFLA_GENEVE_REMOTE6]),
            ..TunnelConfig::default()
        }),
        LinkKind::Ipip | LinkKind::Ip6Tunnel | LinkKind::Sit => Some(TunnelConfig {
            local: end(&[IFLA_IPTUN_LOCAL]),
            remote: end(&[IFLA_IPTUN_REMOTE]),
            device: device(IFLA_IPTUN_LINK),
            ..TunnelConfig::default()
        }),
        _ => None,
    }
}
